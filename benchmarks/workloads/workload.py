"""What a benchmark program hands to the harness."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.workloads.jobs import Input, Job


@dataclasses.dataclass(frozen=True)
class Workload:
    """A job in TensorFlow."""

    job: Job
    fused: Callable[..., Any]
    stock: Callable[..., Any]
    # Other ways to write the stock version. Each baseline uses whichever is fastest for it.
    other_stock: Sequence[Callable[..., Any]] = ()
    # Whether bfloat16 can use dot-product instructions, which have their own ceiling.
    has_products: bool = True
    # Whether it writes next to nothing, so that its ceiling is the rate of reading memory.
    only_reads: bool = False
    # The elements of the largest temporary that the stock version makes.
    stock_temporary: int = 0
    # The stock version's own inputs, if it works on other tensors. It then needs `exact`.
    stock_inputs: Sequence[Input] | None = None
    # What the fused version must equal, where the stock one computes something else.
    exact: Callable[..., Any] | None = None
    # Names of the trained inputs, to report each gradient on a line of its own.
    separate_gradients: Sequence[str] = ()
