"""Tries a family of CUDA kernels on one tiny case, before "auto" first trusts it."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused import reference
from tf_fused.base import _arguments, _private
from tf_fused.base._block_pattern import BlockPattern
from tf_fused.base._library import raw_ops
from tf_fused.reference import _block_layout as reference_layout

# Of the largest value in each tensor: a few roundings of the type.
TOLERANCES = {tf.float32: 1e-5, tf.bfloat16: 4e-2, tf.float16: 5e-3, tf.float64: 1e-13}


@dataclasses.dataclass(frozen=True)
class _Trial:
    """`native` uses no stock op, so that nothing else can be to blame."""

    shapes: list[tuple[int, ...]]
    native: Callable[..., Any]
    reference: Callable[..., Any]


def _attend(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, *biases: tf.Tensor) -> tf.Tensor:
    absent: dict[str, Any] = {name: [] for name in ("mask", "query_offset", "seed")}
    return raw_ops.tf_fused_attention(
        query=query, key=key, value=value, biases=biases, **absent, causal=bool(biases)
    ).output


def _project(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> list[tf.Tensor]:
    arguments = _arguments.qkv_projection(x, kernel, bias, 2, False)
    return raw_ops.tf_fused_qkv_projection(**arguments)[:3]


def _multiply_blocks(x: tf.Tensor, blocks: tf.Tensor) -> tf.Tensor:
    _, arguments = _arguments.block_einsum("tc,ck->tk", x, blocks, (None, _LAYOUT, None))
    return raw_ops.tf_fused_block_einsum(**arguments)


def _softmax_of_blocks(dense: tf.Tensor) -> tf.Tensor:
    blocks = raw_ops.tf_fused_block_pack(**_arguments.block_layout(_LAYOUT, dense=dense))
    return raw_ops.tf_fused_block_softmax(**_arguments.block_layout(_LAYOUT, blocks=blocks))


_LAYOUT = BlockPattern([[True, False], [True, True], [False, True]], 16)
_ROWS = [4, 0, 4]
_TRIALS = {
    # Masked tiles with a bias, and then decoding: whole tiles, and keys that blocks share out.
    "attention": _Trial(
        [(70, 2, 64), (70, 1, 64), (70, 1, 64), (70, 70), (1, 2, 64), (520, 1, 64), (520, 1, 64)],
        lambda *x: [_attend(*x[:4]), _attend(*x[4:])],
        lambda *x: [reference.attention(*x[:4], causal=True), reference.attention(*x[4:])],
    ),
    "qkv_projection": _Trial(
        [(20, 40), (40, 48), (48,)],
        _project,
        functools.partial(reference.qkv_projection, num_heads=2),
    ),
    "einsum": _Trial(
        [(2, 20, 33), (33, 2, 40)],
        lambda a, b: raw_ops.tf_fused_einsum(a=a, b=b, equation="bik,kbj->bij"),
        functools.partial(tf.einsum, "bik,kbj->bij"),
    ),
    "block_einsum": _Trial(
        [(20, 48), (4, 16, 16)],
        _multiply_blocks,
        functools.partial(reference.block_einsum, "tc,ck->tk", b_layout=_LAYOUT),
    ),
    "BlockLayout": _Trial(
        [(48, 32)],
        _softmax_of_blocks,
        lambda x: reference_layout.softmax(_LAYOUT, reference_layout.pack(_LAYOUT, x, None), None),
    ),
    "scaled_index_add": _Trial(
        [(5, 40), (3, 40), (40,)],
        lambda x, source, scaling: raw_ops.tf_fused_scaled_index_add(
            **_arguments.scaled_index_add(x, _ROWS, source, scaling, 0.5)
        ),
        lambda x, source, scaling: reference.scaled_index_add(x, _ROWS, source, scaling, 0.5),
    ),
    "index_select_cat": _Trial(
        [(5, 40)],
        lambda x: raw_ops.tf_fused_index_select_cat(**_arguments.index_select_cat([x], [_ROWS])),
        lambda x: reference.index_select_cat([x], [_ROWS]),
    ),
    "additive_scores": _Trial(
        [(5, 40), (9, 40), (40,), (40,)],
        lambda *inputs: raw_ops.tf_fused_additive_scores(**_arguments.additive_scores(*inputs)),
        reference.additive_scores,
    ),
}

_lock = threading.Lock()
_faults: dict[tuple[str, tf.DType], str | None] = {}


class _TrialThread(threading.Thread):
    """A new thread is outside the caller's graph, tapes, devices and strategy."""


def fault_of(family: str, dtype: tf.DType) -> str | None:
    """None if the family's kernels are right on every visible card."""
    # A trial's own gradient asks too, and the protein layers have no kernels to try.
    if isinstance(threading.current_thread(), _TrialThread) or family not in _TRIALS:
        return None
    with _lock:
        if (key := (family, dtype)) not in _faults:
            thread = _TrialThread(target=lambda: _faults.update({key: _find_fault(*key)}))
            thread.start()
            thread.join()
        return _faults.setdefault(key, f"tf_fused could not check its kernels of {family}")


def _devices() -> list[str]:
    return [f"GPU:{i}" for i in range(len(tf.config.get_visible_devices("GPU")))]


def _find_fault(family: str, dtype: tf.DType) -> str | None:
    if not (devices := _devices()):
        return None
    trial = _TRIALS[family]
    with _private.eager_mode():
        expected = _results_and_gradients(trial.reference, trial.shapes, tf.float64, "CPU:0")
        for device in devices:
            fault = f"tf_fused's {dtype.name} kernels of {family} failed a check on {device}"
            try:
                actual = _results_and_gradients(trial.native, trial.shapes, dtype, device)
            except tf.errors.OpError as error:
                return f"{fault} ({error.message})"
            for ours, theirs in zip(actual, expected, strict=True):
                if not np.abs(ours - theirs).max() <= TOLERANCES[dtype] * np.abs(theirs).max():
                    return f"{fault}: they differ from the reference"
    return None


def _results_and_gradients(
    call: Callable[..., Any], shapes: list[tuple[int, ...]], dtype: tf.DType, device: str
) -> list[np.ndarray]:
    random = np.random.default_rng(0)

    def draw(shape: Any) -> tf.Tensor:
        # Eighths are exact in every type.
        return tf.constant((random.integers(-12, 12, shape) / 8).astype(dtype.as_numpy_dtype))

    with tf.device(device):
        inputs = list(map(draw, shapes))
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = tf.nest.flatten(call(*inputs))
        gradients = tape.gradient(results, inputs, [draw(x.shape) for x in results])
        return [np.asarray(tf.convert_to_tensor(x), np.float64) for x in results + gradients]
