"""Benchmarks tf_fused.block_einsum in its three modes, against the dense product.

--shape=N,T,S runs an N by N layout with blocks of size S against T dense rows.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence

import tensorflow as tf
from absl import flags

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import program
from benchmarks.harness.report import Row
from benchmarks.workloads import workload_list
from benchmarks.workloads.jobs import BlockEinsum
from benchmarks.workloads.workload import Workload

_DENSITIES = flags.DEFINE_list(
    "densities", str(workload_list.BLOCK_PERCENT), "The percentages of blocks to keep."
)
_PLOT = flags.DEFINE_string("plot", None, "Draw forward time against density into this file.")
flags.register_validator(
    _DENSITIES,
    lambda values: all(value.isdigit() and 0 < int(value) <= 100 for value in values),
    "must be whole numbers from 1 to 100",
)
flags.register_validator(
    _PLOT, lambda path: not path or importlib.util.find_spec("matplotlib"), "needs matplotlib"
)


def _workload(job: BlockEinsum) -> Workload:
    options = {f"{job.packed}_layout": tf_fused.BlockLayout(job.block_mask, job.size)}
    return Workload(
        job,
        functools.partial(tf_fused.block_einsum, job.equation, **options),
        functools.partial(tf.einsum, job.equation),
        exact=functools.partial(tf_fused.reference.block_einsum, job.equation, **options),
        stock_inputs=job.dense_inputs(),
    )


def workloads() -> list[Workload]:
    shape, percents = program.custom_shape("N,T,S") or [], map(int, _DENSITIES.value)
    return [_workload(job) for p in percents for job in workload_list.block_modes(p, *shape)]


def _plot(rows: Sequence[Row]) -> None:
    if not _PLOT.value:
        return
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.dtype == rows[0].dtype and row.forward_ms]
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for packed, equation in BlockEinsum.equations.items():
        own = [r for r in rows if r.contender == "fused" and r.workload.split("_")[1] == packed]
        percents = [int(row.workload.split("_")[2]) for row in own]
        times = [row.forward_ms or 0 for row in own]
        axes.plot(percents, times, "o-", label=f"{packed}_layout: {equation}")
    if dense := [row.forward_ms or 0 for row in rows if row.contender in ("stock", "xla")]:
        axes.axhline(min(dense), color="gray", linestyle="--", label="fastest dense baseline")
    axes.set(xlabel="blocks kept (%)", ylabel=f"forward, {rows[0].dtype} (ms)", xlim=0, ylim=0)
    axes.legend()
    figure.savefig(_PLOT.value)


if __name__ == "__main__":
    program.main(workloads, _plot)
