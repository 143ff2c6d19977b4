"""Measures the memory that a call takes."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import tensorflow as tf

_Result = TypeVar("_Result")


def kilobytes(path: str, field: str) -> int:
    """Reads a field of a file in /proc."""
    return int(Path(path).read_text().split(field)[1].split()[0])


def with_peak_megabytes(
    call: Callable[[], _Result], device: str = "CPU:0"
) -> tuple[_Result, float | None]:
    """Returns the result of `call`, and the most memory that it added, or None if unknown."""
    try:
        tf.config.experimental.reset_memory_stats(device)
    except (ValueError, tf.errors.OpError):
        return _with_resident_megabytes(call) if "CPU" in device else (call(), None)
    before = tf.config.experimental.get_memory_info(device)["current"]
    results = call()
    peak = tf.config.experimental.get_memory_info(device)["peak"]
    return results, (peak - before) / 1e6 if peak > before else None


def _with_resident_megabytes(call: Callable[[], _Result]) -> tuple[_Result, float | None]:
    """Like `with_peak_megabytes`, but measures the resident memory of the process.

    Without oneDNN, TensorFlow allocates with malloc and keeps no count of its own.
    """
    # The first call is not measured, because it also traces and compiles.
    call()
    # XLA's first call leaves tensors in cycles. Freed during a later call, they hide its peak.
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return call(), None
    before = kilobytes("/proc/self/status", "VmRSS:")
    results = call()
    return results, (kilobytes("/proc/self/status", "VmHWM:") - before) * 1024 / 1e6
