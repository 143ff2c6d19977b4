"""`python -m tf_fused`: describes the build, and checks every op on every visible device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import tf_fused
from tf_fused.dispatch._first_use import TOLERANCES

_Shapes = list[tuple[int, ...]]

_LAYOUT = tf_fused.BlockLayout([[True, False], [True, True], [False, True]], 16)


def _attend_in_two_parts(ops: Any, q: Any, k: Any, v: Any, sinks: Any) -> tf.Tensor:
    first = ops.attention(q, k[:30], v[:30], sinks=sinks, return_logsumexp=True)
    second = ops.attention(q, k[30:], v[30:], return_logsumexp=True)
    return ops.merge_attention(*zip(first, second, strict=True))[0]


_SEQUENCES: _Shapes = [(70, 4, 24)] * 3

# How to call each op, given the module that holds it, and the shapes of its float inputs.
_CHECKS: dict[str, tuple[Callable[..., Any], _Shapes]] = {
    "attention": (
        lambda ops, q, k, v, bias: ops.attention(q, k, v, bias, causal=True),
        [(2, 70, 4, 24), (2, 70, 2, 24), (2, 70, 2, 16), (4, 70, 70)],
    ),
    "merge_attention": (_attend_in_two_parts, [*_SEQUENCES, (4,)]),
    "t5_relative_bias": (
        lambda ops, q, k, v, weights: ops.attention(
            q, k, v, relative_bias=ops.t5_relative_bias(weights, 20), window=(40, 9)
        ),
        [*_SEQUENCES, (16, 4)],
    ),
    "alibi_relative_bias": (
        lambda ops, *qkv: ops.attention(
            *qkv,
            relative_bias=ops.alibi_relative_bias(4, 69),
            segment_ids=np.arange(70) // 25,
            soft_cap=2,
        ),
        _SEQUENCES,
    ),
    "qkv_projection": (
        lambda ops, x, kernel, bias: tf.stack(ops.qkv_projection(x, kernel, bias, num_heads=4)),
        [(2, 15, 40), (40, 120), (120,)],
    ),
    "einsum": (
        lambda ops, a, b: ops.einsum("bik,kbj->bij", a, b),
        [(3, 20, 33), (33, 3, 70)],
    ),
    "block_einsum": (
        lambda ops, x, blocks: ops.block_einsum("tc,ck->tk", x, blocks, b_layout=_LAYOUT),
        [(20, 48), (4, 16, 16)],
    ),
    "scaled_index_add": (
        lambda ops, x, source, scaling: ops.scaled_index_add(x, [4, 0, 4], source, scaling, 0.5),
        [(5, 3, 40), (3, 3, 40), (40,)],
    ),
    "index_select_cat": (
        lambda ops, a, b: ops.index_select_cat([a, b], [[2, 0, 2], [1]]),
        [(3, 50), (2, 4, 9)],
    ),
    "additive_scores": (
        lambda ops, *inputs: ops.additive_scores(*inputs),
        [(2, 5, 40), (2, 9, 40), (40,), (40,)],
    ),
}


def _result_and_gradients(call: Callable[..., Any], ops: Any, inputs: list[tf.Tensor]) -> list[Any]:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        result = call(ops, *inputs)
    # Quarters are exact in every type.
    upstream = np.random.default_rng(1).integers(-8, 8, result.shape) / 4
    gradients = tape.gradient(result, inputs, tf.cast(upstream, result.dtype))
    return [tf.cast(tensor, tf.float64) for tensor in (result, *gradients)]


def _error(call: Callable[..., Any], shapes: _Shapes, dtype: tf.DType, xla: bool) -> float:
    """The largest error of the result and the gradients, against the reference in float64."""
    random = np.random.default_rng(0)
    inputs = [tf.cast(random.normal(size=shape), dtype) for shape in shapes]

    def step(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return _result_and_gradients(call, tf_fused, inputs)

    actual = (tf.function(step, jit_compile=True, autograph=False) if xla else step)(inputs)
    exact = [tf.cast(tensor, tf.float64) for tensor in inputs]
    expected = _result_and_gradients(call, tf_fused.reference, exact)
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.abs(a - e).max() / np.abs(e).max() for a, e in pairs]))


def main() -> int:
    # Where the reference stands in on a GPU, TF32 would make it look wrong.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.get_logger().setLevel("ERROR")
    for key, value in tf_fused.build_info().items():
        print(f"{key}: {value}")
    failures = 0
    for device in tf.config.list_logical_devices():
        print(f"\n{device.name}: largest relative error of results and gradients")
        print(
            " " * 20
            + "".join(f"{dtype.name:>14}" for dtype in TOLERANCES)
            + "float32, XLA".rjust(14)
        )
        for name, (call, shapes) in _CHECKS.items():
            cells = []
            for dtype, xla in [*((dtype, False) for dtype in TOLERANCES), (tf.float32, True)]:
                with tf.device(device.name):
                    error = _error(call, shapes, dtype, xla)
                passed = error <= TOLERANCES[dtype]
                failures += not passed
                cells.append(f"{error:.0e} {'ok' if passed else 'WRONG'}".rjust(14))
            print(name.ljust(20) + "".join(cells))
    print(f"\n{failures} checks failed." if failures else "\nAll checks passed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
