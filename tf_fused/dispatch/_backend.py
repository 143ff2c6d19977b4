"""Decides whether a call uses the native kernels or stock TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from tf_fused.base import _private
from tf_fused.base._conversion import TensorLike
from tf_fused.dispatch import _first_use, _gpu

_NAMES = ("auto", "native", "reference")
_VARIABLE = "TF_FUSED_BACKEND"
_LEAST_FLOAT32_LOGITS_ON_A_GPU = (256 << 20) // 4

# The open `backend` blocks of all threads, oldest first. Threads may leave theirs in any order.
_open_blocks: dict[object, str] = {}


def _checked(name: str, source: str) -> str:
    if name not in _NAMES:
        raise ValueError(f"{source} is {name!r}, but must be one of {', '.join(_NAMES)}")
    return name


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Chooses, for the whole process, what ops that are called or traced in this block run.

    Args:
      name: "native" uses the kernels or raises. "reference" uses stock TensorFlow ops only.
        "auto" is "native", except where the device has no kernel for a call or the kernel failed
        its check on first use, and where stock ops should be faster: plain matrix products and
        small float32 attention on a GPU, and plain products in bfloat16 on a processor with AMX.
        Outside any block, the environment variable `TF_FUSED_BACKEND` decides, and its default is
        "auto".
    """
    block = object()
    _open_blocks[block] = _checked(name, "backend name")
    try:
        yield
    finally:
        del _open_blocks[block]


def _requested_device_type() -> str | None:
    """The type that the enclosing `tf.device` asks for."""
    if tf.executing_eagerly():
        return _private.eager_device_type()
    # A graph's device scopes may be functions, so only an op can tell where it would land.
    device = tf.no_op(name="device_probe").device
    if not device:
        with tf.init_scope():
            if tf.executing_eagerly():
                return _requested_device_type()
    return tf.DeviceSpec.from_string(device).device_type


@functools.cache
def _machine_has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def _default_device_type() -> str:
    return "GPU" if _machine_has_gpu() and tf.config.get_visible_devices("GPU") else "CPU"


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"{reason}, so such ops use stock TensorFlow (tf_fused.reference) on that device instead "
        "of moving their tensors to the host.",
        stacklevel=4,
    )


def _current_name() -> str:
    blocks = list(_open_blocks.values())
    return blocks[-1] if blocks else _checked(os.environ.get(_VARIABLE) or "auto", _VARIABLE)


def is_native() -> bool:
    return _current_name() == "native"


def is_reference() -> bool:
    return _current_name() == "reference"


@functools.cache
def _tensorflow_uses_amx() -> bool:
    try:
        has_amx = "amx_bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
    return has_amx and _private.uses_onednn()


def runs_on_gpu() -> bool:
    return (_requested_device_type() or _default_device_type()) == "GPU"


def runs_on_cpu() -> bool:
    """Whether an op that has kernels for the CPU alone would get there, and belongs there."""
    device_type = _requested_device_type() or _default_device_type()
    return device_type == "CPU" and not _may_be_compiled_for_a_gpu()


def vendor_library_wins(dtype: tf.DType) -> bool:
    """Whether "auto" is in force, and TensorFlow's dense product has hardware that ours lacks."""
    if _current_name() != "auto":
        return False
    return runs_on_gpu() or (dtype == tf.bfloat16 and _tensorflow_uses_amx())


def stock_attention_wins(dtype: tf.DType, logits_shape: Sequence[object]) -> bool:
    """Whether "auto" is in force, and a GPU has room for logits that cuBLAS computes faster."""
    sizes = [size for size in logits_shape if isinstance(size, int)]
    is_small = len(sizes) == len(logits_shape) and math.prod(sizes) < _LEAST_FLOAT32_LOGITS_ON_A_GPU
    return dtype == tf.float32 and is_small and _current_name() == "auto" and runs_on_gpu()


def grappler_lowers_precision(dtype: tf.DType) -> bool:
    """Whether TensorFlow's own mixed precision would narrow stock products, but not ours."""
    options = tf.config.optimizer.get_experimental_options().items()
    is_on = any(value for name, value in options if name.startswith("auto_mixed_precision"))
    return is_on and dtype == tf.float32 and not tf.executing_eagerly()


def attention_falls_back(dtype: tf.DType, logits_shape: Sequence[object], head_size: int) -> bool:
    """Whether a layer that `fuse` switched is better off with Keras's own code."""
    if grappler_lowers_precision(dtype):
        return True
    return _current_name() == "auto" and (
        stock_attention_wins(dtype, logits_shape)
        or not uses_native_kernels("attention", tf.TensorSpec([head_size], dtype))
    )


def _may_be_compiled_for_a_gpu() -> bool:
    """XLA puts a whole function on one device, whatever `tf.device` says inside it."""
    return (
        _current_name() == "auto"
        and _default_device_type() == "GPU"
        and _private.is_tracing_for_xla()
    )


def _may_move_to_a_gpu(operands: Sequence[TensorLike]) -> bool:
    """A function that is first called in `tf.device("CPU")` keeps its trace for later calls."""
    if tf.executing_eagerly() or _default_device_type() != "GPU":
        return False
    return _gpu.attracts(operands) or _may_be_compiled_for_a_gpu()


def uses_native_kernels(family: str, *operands: TensorLike) -> bool:
    """`family` names a trial in `_first_use`, and `operands` are the op's float inputs."""
    name = _current_name()
    if name == "reference":
        return False
    is_forced = name == "native"
    stays_on_host = is_forced and not _gpu.attracts(operands)
    device_type = _requested_device_type() or ("CPU" if stays_on_host else _default_device_type())
    if device_type == "CPU":
        if is_forced or not _may_move_to_a_gpu(operands):
            return True
        device_type = "GPU"
    reason = _gpu.why_no_kernel(device_type, family, operands)
    if is_forced:
        if reason:
            raise ValueError(
                f"{reason}, but the backend is 'native'. Under 'auto', such ops use stock ops"
            )
        return True
    reason = reason or _gpu.why_in_doubt(family, operands)
    if reason:
        _warn_once(reason)
    return not reason


def off_an_unfit_gpu(
    family: str, operands: Sequence[tf.Tensor]
) -> contextlib.AbstractContextManager[object]:
    """A scope for the gradient of a native op, which a tape would not keep on that op's device."""
    at_risk = _default_device_type() == "GPU" and _gpu.attracts(operands)
    if at_risk and (
        _gpu.why_no_kernel("GPU", family, operands)
        or (not is_native() and _first_use.fault_of(family, operands[0].dtype))
    ):
        return tf.device("CPU")
    return contextlib.nullcontext()
