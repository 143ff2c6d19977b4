"""Whether the CUDA kernels can serve a call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_fused._core import MAX_GPU_HEAD_SIZE
from tf_fused.base._conversion import FLOAT_TYPES, TensorLike, is_plain_data
from tf_fused.base._library import build_info
from tf_fused.dispatch import _first_use

_OLDEST_CAPABILITY = (8, 0)


def attracts(operands: Sequence[TensorLike]) -> bool:
    """Whether TensorFlow, left to itself, would place a native op on a GPU. It sees only types."""
    return bool(build_info()["cuda"]) and _common_type(operands) != tf.float64


def why_no_kernel(device_type: str, family: str, operands: Sequence[TensorLike]) -> str | None:
    """None if there is one. Bad operands pass: the op's own checks have the better message."""
    info = build_info()
    if device_type != "GPU" or not info["cuda"]:
        return f"This build of tf_fused has no {device_type} kernels"
    for name, capability in _visible_cards():
        if capability < _OLDEST_CAPABILITY:
            return (
                f"tf_fused has no GPU kernels for compute capabilities below 8.0, and {name} has "
                f"{capability[0]}.{capability[1]}"
            )
    built, driver = tuple(info["cuda_version"]), _driver_version()
    # A card without code of its own compiles the PTX, and for that the minor version counts too.
    compiles_ptx = not all(_has_code_for(capability) for _, capability in _visible_cards())
    if driver and driver < (built if compiles_ptx else built[:1]):
        ours, theirs = (".".join(map(str, version)) for version in (built, driver))
        return f"tf_fused was built with CUDA {ours}, and the driver runs only CUDA {theirs}"
    if _common_type(operands) == tf.float64:
        return "tf_fused has no GPU kernels for float64"
    if any((size or 0) > MAX_GPU_HEAD_SIZE for size in _head_sizes(family, operands)):
        return f"tf_fused has no GPU kernels for head sizes over {MAX_GPU_HEAD_SIZE}"
    return None


def why_in_doubt(family: str, operands: Sequence[TensorLike]) -> str | None:
    """Why a kernel that exists may still fail."""
    if None in _head_sizes(family, operands):
        return (
            f"tf_fused has no GPU kernels for head sizes over {MAX_GPU_HEAD_SIZE}, and this one is "
            "unknown while tracing"
        )
    return _first_use.fault_of(family, _common_type(operands))


def _has_code_for(capability: tuple[int, int]) -> bool:
    built = (divmod(int(name.removeprefix("sm_")), 10) for name in build_info()["cuda"])
    return any(major == capability[0] and minor <= capability[1] for major, minor in built)


@functools.cache
def _driver_version() -> tuple[int, int] | None:
    """None on a machine without a driver, which may still trace a graph for one that has it."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def _visible_cards() -> list[tuple[str, tuple[int, int]]]:
    """The name and the compute capability of each."""
    return [_card_of(device) for device in tf.config.get_visible_devices("GPU")]


@functools.cache
def _card_of(device: tf.config.PhysicalDevice) -> tuple[str, tuple[int, int]]:
    details = tf.config.experimental.get_device_details(device)
    return details.get("device_name", device.name), details.get("compute_capability", (0, 0))


def _common_type(operands: Sequence[TensorLike]) -> tf.DType:
    """Operands take the type of the tensors among them, else that of the first float array."""
    typed = [x for x in tf.nest.flatten(operands) if hasattr(x, "dtype")]
    tensors = [x for x in typed if not is_plain_data(x)]
    names = (getattr(x.dtype, "name", x.dtype) for x in tensors or typed)
    return next(
        (dtype for name in names for dtype in FLOAT_TYPES if dtype.name == name), tf.float32
    )


def _head_sizes(family: str, operands: Sequence[TensorLike]) -> list[int | None]:
    if family != "attention":
        return []
    shapes = (tf.TensorShape(x.shape if hasattr(x, "shape") else np.shape(x)) for x in operands)
    return [shape[-1] for shape in shapes if shape.rank]
