"""Tries each variant of the CUDA kernels on tiny cases, before "auto" first trusts it."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused.base import _private
from tf_fused.dispatch import _trials
from tf_fused.dispatch._call import Call

# The error that a check allows, relative to the tensor's largest value: a few roundings.
TOLERANCES = {tf.float32: 1e-5, tf.bfloat16: 4e-2, tf.float16: 5e-3, tf.float64: 1e-13}


@dataclasses.dataclass(frozen=True)
class Variant:
    """A part of the CUDA kernels that is checked on its own, since it alone may be wrong."""

    op: str
    dtype: tf.DType
    # The size to which attention pads its heads, or 0.
    head_size: int = 0
    # A key of `_trials.ATTENTION_OPTIONS`, or None for the plain call.
    option: str | None = None
    # XLA calls the same kernels through another adapter.
    under_xla: bool = False

    def __str__(self) -> str:
        details = [
            f"heads of up to {self.head_size}" if self.head_size else None,
            self.option,
            "under XLA" if self.under_xla else None,
        ]
        listed = ", ".join(filter(None, details))
        return f"{self.dtype.name} kernels of {self.op}" + (f" ({listed})" if listed else "")


def variants_of(call: Call) -> list[Variant]:
    """The variants that a call may run, the plainest first."""
    head_size = _trials.padded_head_size(call.head_size) if call.op == "attention" else 0
    plain = Variant(call.op, call.dtype, head_size)
    variants = [plain, *(dataclasses.replace(plain, option=x) for x in sorted(call.options))]
    # XLA may compile any trace later, and the function is not traced again for it.
    if not tf.executing_eagerly():
        variants.append(dataclasses.replace(plain, under_xla=True))
    return variants


def fault_of(call: Call) -> str | None:
    """Says which of a call's variants failed its check on a visible card, or returns None."""
    return next(filter(None, map(fault_of_variant, variants_of(call))), None)


_lock = threading.Lock()
_faults: dict[Variant, str | None] = {}


class _TrialThread(threading.Thread):
    """Checks one variant, outside the caller's graph, tapes, device scopes and strategy."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self._variant = variant
        self.fault: str | None = f"tf_fused could not check its {variant}"
        self.lacked_memory = False

    def run(self) -> None:
        try:
            with _private.eager_mode():
                self.fault = _find_fault(self._variant)
        except Exception as error:
            if not _is_lack_of_memory(error):
                raise
            self.lacked_memory = True


def fault_of_variant(variant: Variant) -> str | None:
    """Says how `variant` failed its check, or returns None. The check runs once in a process."""
    # The gradients in a check call `choose` too, and must not start another check.
    if isinstance(threading.current_thread(), _TrialThread):
        return None
    with _lock:
        if variant not in _faults:
            thread = _TrialThread(variant)
            thread.start()
            thread.join()
            # A lack of memory says nothing about the kernels, so the next call checks again.
            if thread.lacked_memory:
                return f"There is no memory yet to check tf_fused's {variant}"
            _faults[variant] = thread.fault
        return _faults[variant]


def _devices() -> list[str]:
    return [f"GPU:{i}" for i in range(len(tf.config.get_visible_devices("GPU")))]


def _find_fault(variant: Variant) -> str | None:
    """Compares a variant with the reference on each card, and describes the first failure.

    An error from a lack of memory is raised instead, since it is no fault of the kernels.
    """
    if not (devices := _devices()):
        return None
    trials = _trials.trials_of(variant.op, variant.head_size, variant.option)
    # XLA is slow to compile, and one case is enough to check its adapter.
    for trial in trials[:1] if variant.under_xla else trials:
        random = np.random.default_rng(0)
        inputs = [_draw(random, shape) for shape in trial.shapes]
        with tf.device("CPU:0"):
            results = tf.nest.flatten(trial.reference(*map(tf.constant, inputs)))
        upstreams = [_draw(random, x.shape) for x in results]
        expected = _run(trial.reference, inputs, upstreams, tf.float64, "CPU:0", False)
        for device in devices:
            fault = f"tf_fused's {variant} failed a check on {device}"
            try:
                actual = _run(
                    trial.native, inputs, upstreams, variant.dtype, device, variant.under_xla
                )
            except tf.errors.OpError as error:
                if _is_lack_of_memory(error):
                    raise
                return f"{fault} ({error.message})"
            tolerance = TOLERANCES[variant.dtype]
            for ours, theirs in zip(actual, expected, strict=True):
                if not np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max():
                    return f"{fault}: they differ from the reference"
    return None


def _draw(random: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    """Draws multiples of 1/8, which are exact in every float type."""
    return random.integers(-12, 12, shape) / 8


def _run(
    function: Callable[..., Any],
    inputs: Sequence[np.ndarray],
    upstreams: Sequence[np.ndarray],
    dtype: tf.DType,
    device: str,
    under_xla: bool,
) -> list[np.ndarray]:
    """The results of `function`, and then its gradients."""

    def step(inputs: list[tf.Tensor], upstreams: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = tf.nest.flatten(function(*inputs))
        return results + tape.gradient(results, inputs, upstreams)

    run = tf.function(step, jit_compile=True, autograph=False) if under_xla else step
    with tf.device(device):
        tensors = (
            [tf.constant(x.astype(dtype.as_numpy_dtype)) for x in arrays]
            for arrays in (inputs, upstreams)
        )
        return [np.asarray(tf.convert_to_tensor(x), np.float64) for x in run(*tensors)]


def _is_lack_of_memory(error: Exception) -> bool:
    """Whether `error` says that a card or the host is out of memory.

    On a full card, a copy, a launch and the very first op each raise a different type of error.
    """
    signs = ("Dst tensor is not initialized", "out of memory", "Failed to allocate")
    return isinstance(error, MemoryError | tf.errors.ResourceExhaustedError) or any(
        sign in str(error) for sign in signs
    )
