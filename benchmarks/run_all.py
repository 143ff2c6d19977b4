"""Runs the benchmarks of every op family, and prints one table."""

from __future__ import annotations

import additive_scores
import attention
import block_einsum
import einsum
import gather_scatter
import harness
import qkv_projection
from absl import app, flags
from workload import Workload


def workloads() -> list[Workload]:
    if flags.FLAGS.shape:
        raise app.UsageError("--shape differs by op; pass it to that op's own program")
    families = (gather_scatter, additive_scores, qkv_projection, einsum, block_einsum, attention)
    return [workload for family in families for workload in family.workloads()]


if __name__ == "__main__":
    harness.main(workloads, einsum.summarize_sweep)
