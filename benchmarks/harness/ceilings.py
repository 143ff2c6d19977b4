"""Loops that run at the machine's best: multiply-adds in registers, and plain moves of memory.

They are timed in turn with the contenders, because a machine's speed drifts.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tf_fused import _core

_STEPS = 3_000_000
# Far beyond any cache, and enough for the C library to copy with streaming stores.
_BYTES = 1 << 29


@dataclasses.dataclass(frozen=True)
class Loop:
    run: Callable[[], Any]
    # The floating-point operations, or the bytes read plus written, of one run.
    amount: float


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def _on_threads(work: Callable[[int], Any], threads: int) -> Callable[[], Any]:
    """`work(thread)` releases the GIL."""
    processors = sorted(os.sched_getaffinity(0))

    def pinned(thread: int) -> None:
        # Threads that wake together otherwise often share a processor for much of a short loop.
        os.sched_setaffinity(0, [processors[thread % len(processors)]])
        work(thread)

    return lambda: list(_pool(threads).map(pinned, range(threads)))


def multiply_adds(dtype: str, threads: int) -> Loop:
    run = _on_threads(lambda _: _core.multiply_add_loop(dtype, _STEPS), threads)
    return Loop(run, _core.multiply_add_loop(dtype, 1) * _STEPS * threads)


@functools.cache
def memory_copy(threads: int) -> Loop:
    # TensorFlow's own tensors lie on small pages; NumPy would ask for huge ones.
    def buffer() -> np.ndarray:
        return np.frombuffer(bytearray(b"1" * (_BYTES // threads)), np.uint8)

    pairs = [(buffer(), buffer()) for _ in range(threads)]
    return Loop(_on_threads(lambda thread: np.copyto(*pairs[thread]), threads), 2 * _BYTES)


@functools.cache
def memory_read(threads: int) -> Loop:
    buffers = [np.ones(_BYTES // threads // 4, np.int32) for _ in range(threads)]
    return Loop(_on_threads(lambda thread: buffers[thread].max(), threads), _BYTES)
