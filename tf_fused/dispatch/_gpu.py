"""Whether this build's CUDA kernels can run on the visible cards."""

from __future__ import annotations

import ctypes
import functools

import tensorflow as tf

from tf_fused.base._library import build_info

_OLDEST_CAPABILITY = (8, 0)


def attracts(dtype: tf.DType) -> bool:
    """Whether TensorFlow, left to itself, would place a native op on a GPU. It sees only types."""
    return bool(build_info()["cuda"]) and dtype != tf.float64


def why_unfit(device_type: str) -> str | None:
    """None if the build, the cards and the driver let kernels run on devices of this type."""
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
    return None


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
