"""The definition of a job in PyTorch, where its eager version computes something else."""

from __future__ import annotations

from typing import Any

import oracles
import torch

from benchmarks.peers import torch_jobs
from benchmarks.workloads import jobs


def definition_of(job: jobs.Job) -> torch_jobs.Function | None:
    """Returns None if the eager version is the definition."""
    if isinstance(job, jobs.Attention) and job.dropout_rate:
        return _with_our_dropout(job)
    return _on_packed_blocks(job) if isinstance(job, jobs.BlockEinsum) else None


def _with_our_dropout(job: jobs.Attention) -> torch_jobs.Function:
    kept = torch.tensor(oracles.dropout_keeps(job.seed, job.logits_shape, job.dropout_rate))
    return torch_jobs.eager_attention(job, lambda x, rate: x * kept / (1 - rate)).whole


def _on_packed_blocks(job: jobs.BlockEinsum) -> torch_jobs.Function:
    mask, count, size = torch.tensor(job.block_mask), job.count, job.size

    def unpack(blocks: Any) -> Any:
        grid = blocks.new_zeros((count, count, size, size)).index_put((mask,), blocks)
        return grid.transpose(1, 2).reshape(count * size, count * size)

    def exact(*operands: Any) -> Any:
        pairs = zip("ab", operands, strict=True)
        y = torch.einsum(job.equation, *(unpack(x) if n == job.packed else x for n, x in pairs))
        if job.packed != "out":
            return y
        return y.reshape(count, size, count, size).transpose(1, 2)[mask]

    return exact
