"""Runs the benchmarks of every op family, and prints one table."""

from __future__ import annotations

from absl import app, flags

if not __package__:
    import _as_file  # noqa: F401

from benchmarks import (
    additive_scores,
    attention,
    block_einsum,
    einsum,
    gather_scatter,
    qkv_projection,
)
from benchmarks.harness import program
from benchmarks.workloads.workload import Workload


def workloads() -> list[Workload]:
    if flags.FLAGS.shape:
        raise app.UsageError("--shape differs by op; pass it to that op's own program")
    families = (gather_scatter, additive_scores, qkv_projection, einsum, block_einsum, attention)
    return [workload for family in families for workload in family.workloads()]


if __name__ == "__main__":
    program.main(workloads, einsum.summarize_sweep)
