"""Benchmarks tf_fused.einsum.

--shape gives the size of each label of --equation, in the order of their first appearance.
"""

from __future__ import annotations

import functools
import re
import statistics
from collections.abc import Sequence

import tensorflow as tf
from absl import flags

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import program
from benchmarks.harness.report import Row
from benchmarks.workloads import workload_list
from benchmarks.workloads.jobs import Einsum, labels_of
from benchmarks.workloads.workload import Workload

_EQUATION = flags.DEFINE_string("equation", "btc,ck->btk", "The equation to run with --shape.")
flags.register_validator(
    _EQUATION,
    lambda text: re.fullmatch("[a-zA-Z]*,[a-zA-Z]*->[a-zA-Z]*", text),
    "must have two operands, an output, and no ellipsis",
)


def _workload(job: Einsum) -> Workload:
    return Workload(
        job,
        functools.partial(tf_fused.einsum, job.equation),
        functools.partial(tf.einsum, job.equation),
        separate_gradients=("a", "b"),
        only_reads=job.name.startswith("thin_"),
    )


def workloads() -> list[Workload]:
    if shape := program.custom_shape(",".join(labels_of(_EQUATION.value))):
        return [_workload(Einsum("custom", _EQUATION.value, tuple(shape)))]
    return list(map(_workload, workload_list.of_kind(Einsum)))


def summarize_sweep(rows: Sequence[Row]) -> None:
    swept = [r for r in rows if r.workload.startswith("sweep_") and r.contender == "fused"]
    for dtype in dict.fromkeys(row.dtype for row in swept):
        for mode in ("forward", "both"):
            ratios = [getattr(row, f"{mode}_ratio") for row in swept if row.dtype == dtype]
            if all(ratios):
                mean = statistics.geometric_mean(ratios)
                print(f"sweep, {dtype}, {mode}: geometric mean {mean:.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    program.main(workloads, summarize_sweep)
