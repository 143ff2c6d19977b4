"""What this machine can do at best: multiply-adds in registers, and bytes to and from memory."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tf_fused import _core

_TRIALS = 7


def _best_rate(work: Callable[[int], float], threads: int) -> float:
    """`work(thread)` releases the GIL and returns how much it did."""
    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIALS):
            start = time.perf_counter()
            amount = sum(pool.map(work, range(threads)))
            best = max(best, amount / (time.perf_counter() - start))
    return best


@functools.cache
def flops_per_second(dtype: str, threads: int) -> float:
    return _best_rate(lambda _: _core.multiply_add_loop(dtype, 10_000_000), threads)


@functools.cache
def bytes_per_second(threads: int) -> float:
    """The best of copying and of reading, counting reads plus writes, far outside the cache."""
    sources = [np.ones((1 << 30) // threads, np.uint8) for _ in range(threads)]
    targets = [source.copy() for source in sources]

    def copy(thread: int) -> float:
        np.copyto(targets[thread], sources[thread])
        return 2 * sources[thread].nbytes

    def read(thread: int) -> float:
        sources[thread].max()
        return sources[thread].nbytes

    return max(_best_rate(copy, threads), _best_rate(read, threads))
