"""Whether this build's CUDA kernels can run on the visible cards."""

from __future__ import annotations

import ctypes
import functools

import tensorflow as tf

from tf_fused.base._library import build_info

_OLDEST_CAPABILITY = (8, 0)


def attracts(dtype: tf.DType) -> bool:
    """Whether TensorFlow, left to itself, would place our op of this type on a GPU.

    It does so whenever a GPU kernel is registered for the type, even if that cannot run.
    """
    return bool(build_info()["cuda"]) and dtype != tf.float64


def why_unfit(device_type: str) -> str | None:
    """Says why the build, a card or the driver rules out kernels on such a device, or None."""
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
    # For a card without machine code in the build, the driver compiles the PTX. Then it must be as
    # new as the toolkit in its minor version too.
    compiles_ptx = not all(_has_code_for(capability) for _, capability in _visible_cards())
    if driver and driver < (built if compiles_ptx else built[:1]):
        ours, theirs = (".".join(map(str, version)) for version in (built, driver))
        return f"tf_fused was built with CUDA {ours}, and the driver runs only CUDA {theirs}"
    return None


def _has_code_for(capability: tuple[int, int]) -> bool:
    """Whether the build holds machine code that a card of this compute capability runs."""
    built = (divmod(int(name.removeprefix("sm_")), 10) for name in build_info()["cuda"])
    return any(major == capability[0] and minor <= capability[1] for major, minor in built)


@functools.cache
def _driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver runs, or None if there is no driver.

    A machine without one may still trace a graph for a machine that has one.
    """
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def _visible_cards() -> list[tuple[str, tuple[int, int]]]:
    """The name and the compute capability of each visible GPU."""
    return [_card_of(device) for device in tf.config.get_visible_devices("GPU")]


@functools.cache
def _card_of(device: tf.config.PhysicalDevice) -> tuple[str, tuple[int, int]]:
    details = tf.config.experimental.get_device_details(device)
    return details.get("device_name", device.name), details.get("compute_capability", (0, 0))
