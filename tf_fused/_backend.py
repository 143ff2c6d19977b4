"""Decides whether a call uses the native kernels or stock TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf
from tensorflow.python.eager import context as eager_context
from tensorflow.python.util import _pywrap_util_port

from tf_fused import _gpu
from tf_fused._conversion import TensorLike

_NAMES = ("auto", "native", "reference")
_VARIABLE = "TF_FUSED_BACKEND"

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
        "auto" is "native", except where the device has no kernel for a call, and for plain
        matrix products on a GPU, or in bfloat16 on a processor with AMX. Outside any block, the
        environment variable `TF_FUSED_BACKEND` decides, and its default is "auto".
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
        return eager_context.context().device_spec.device_type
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


def is_reference() -> bool:
    return _current_name() == "reference"


@functools.cache
def _tensorflow_uses_amx() -> bool:
    try:
        has_amx = "amx_bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
    return has_amx and _pywrap_util_port.IsMklEnabled()


def runs_on_gpu() -> bool:
    return (_requested_device_type() or _default_device_type()) == "GPU"


def vendor_library_wins(dtype: tf.DType) -> bool:
    """Whether "auto" is in force, and TensorFlow's dense product has hardware that ours lacks."""
    if _current_name() != "auto":
        return False
    if runs_on_gpu():
        # Float32 must not turn into TF32, which TensorFlow's products use unless told otherwise.
        return dtype != tf.float32 or not tf.config.experimental.tensor_float_32_execution_enabled()
    return dtype == tf.bfloat16 and _tensorflow_uses_amx()


def uses_native_kernels(*operands: TensorLike, has_heads: bool = False) -> bool:
    """`operands` are the op's float inputs. With `has_heads`, their last size is a head size."""
    name = _current_name()
    if name == "reference":
        return False
    stays_on_host = name == "native" and not _gpu.attracts(operands)
    device_type = _requested_device_type() or ("CPU" if stays_on_host else _default_device_type())
    if device_type == "CPU":
        return True
    reason = _gpu.why_no_kernel(device_type, operands, has_heads)
    if reason and name == "native":
        raise ValueError(f"{reason}, but the backend is 'native'")
    if reason:
        _warn_once(reason)
    return not reason


def off_an_unfit_gpu(
    operands: Sequence[TensorLike], has_heads: bool
) -> contextlib.AbstractContextManager[object]:
    """A scope for the gradient of a native op, which a tape would not keep on that op's device."""
    at_risk = _default_device_type() == "GPU" and _gpu.attracts(operands)
    if at_risk and _gpu.why_no_kernel("GPU", operands, has_heads):
        return tf.device("CPU")
    return contextlib.nullcontext()
