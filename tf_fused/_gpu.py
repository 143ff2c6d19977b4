"""Whether the CUDA kernels can serve a call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_fused._conversion import TensorLike, is_plain_data
from tf_fused._core import MAX_GPU_HEAD_SIZE
from tf_fused._library import build_info

_OLDEST_CAPABILITY = (8, 0)
_NEWEST_MAJOR = 9


def attracts(operands: Sequence[TensorLike]) -> bool:
    """Whether TensorFlow, left to itself, would place a native op on a GPU. It sees only types."""
    return bool(build_info()["cuda"]) and not _becomes_float64(operands)


def why_no_kernel(device_type: str, operands: Sequence[TensorLike], has_heads: bool) -> str | None:
    """None if there is one. Bad operands pass: the op's own checks have the better message."""
    info = build_info()
    if device_type != "GPU" or not info["cuda"]:
        return f"This build of tf_fused has no {device_type} kernels"
    built, driver = tuple(info["cuda_version"]), _driver_version()
    # A later card compiles the PTX itself, and for that the minor version counts too.
    compiles_ptx = any(capability[0] > _NEWEST_MAJOR for capability in _visible_capabilities())
    if driver and driver < (built if compiles_ptx else built[:1]):
        ours, theirs = (".".join(map(str, version)) for version in (built, driver))
        return f"tf_fused was built with CUDA {ours}, and the driver runs only CUDA {theirs}"
    if any(capability < _OLDEST_CAPABILITY for capability in _visible_capabilities()):
        return "tf_fused has no GPU kernels for compute capabilities below 8.0"
    if _becomes_float64(operands):
        return "tf_fused has no GPU kernels for float64"
    if has_heads and any(_last_size(operand) > MAX_GPU_HEAD_SIZE for operand in operands):
        return f"tf_fused has no GPU kernels for head sizes over {MAX_GPU_HEAD_SIZE}"
    return None


@functools.cache
def _driver_version() -> tuple[int, int] | None:
    """None on a machine without a driver, which may still trace a graph for one that has it."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def _visible_capabilities() -> list[tuple[int, int]]:
    return [_capability_of(device) for device in tf.config.get_visible_devices("GPU")]


@functools.cache
def _capability_of(device: tf.config.PhysicalDevice) -> tuple[int, int]:
    return tf.config.experimental.get_device_details(device).get("compute_capability", (0, 0))


def _becomes_float64(operands: Sequence[TensorLike]) -> bool:
    """Operands take the type of the tensors among them, else that of the first float array."""
    typed = [x for x in tf.nest.flatten(operands) if hasattr(x, "dtype")]
    tensors = [x for x in typed if not is_plain_data(x)]
    leaders = tensors or [x for x in typed if "float" in x.dtype.name]
    return bool(leaders) and getattr(leaders[0].dtype, "name", leaders[0].dtype) == "float64"


def _last_size(operand: TensorLike) -> int:
    """0 if it is unknown."""
    shape = tf.TensorShape(operand.shape if hasattr(operand, "shape") else np.shape(operand))
    return (shape[-1] or 0) if shape.rank else 0
