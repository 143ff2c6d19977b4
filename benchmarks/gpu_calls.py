"""Each job as a call of a core op on PyTorch's tensors, with what that call must equal."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jobs
import oracles
import torch
import torch_jobs
from torch_jobs import Function


@dataclasses.dataclass(frozen=True)
class CoreCall:
    op: str
    arguments: dict[str, Any]
    # For each output of the gradient op, the input that it belongs to.
    gradients: Sequence[int]
    # The gradient op's names for the upstream gradients.
    upstreams: Sequence[str] = ("upstream",)
    # The job's definition, where its eager version in PyTorch computes something else.
    exact: Function | None = None


@functools.singledispatch
def core_call(job: jobs.Job, *inputs: Any) -> CoreCall:
    raise NotImplementedError(f"{job.name} has no call of the core")


@core_call.register
def _attention(job: jobs.Attention, q: Any, k: Any, v: Any, *terms: Any) -> CoreCall:
    biases, mask = job.split(terms)
    arguments = {"query": q, "key": k, "value": v, "biases": list(biases), "causal": job.causal}
    if mask is not None:
        arguments["mask"] = mask
    exact = None
    if job.dropout_rate:
        arguments |= {"dropout_rate": job.dropout_rate, "seed": torch.tensor(job.seed)}
        kept = torch.tensor(oracles.dropout_keeps(job.seed, job.logits_shape, job.dropout_rate))
        exact = torch_jobs.eager_attention(job, lambda x, rate: x * kept / (1 - rate)).whole
    return CoreCall("Attention", arguments, range(3 + len(biases)), exact=exact)


@core_call.register
def _scatter(job: jobs.Scatter, x: Any, index: Any, source: Any, *scaling: Any) -> CoreCall:
    arguments = {"input": x, "index": index, "source": source, "scaling": list(scaling)}
    arguments["alpha"] = torch.tensor(job.alpha)
    return CoreCall("ScaledIndexAdd", arguments, range(2, 3 + len(scaling)))


@core_call.register
def _gather(job: jobs.Gather, *inputs: Any) -> CoreCall:
    count = len(job.sources)
    sources, indices = list(inputs[:count]), list(inputs[count:])
    empty = [x.new_empty((0, *x.shape)) for x in sources]
    arguments = {"sources": sources, "source_shapes": empty, "indices": indices}
    return CoreCall("IndexSelectCat", arguments, range(count))


@core_call.register
def _qkv_projection(job: jobs.QkvProjection, x: Any, *parameters: Any) -> CoreCall:
    arguments = {"x": x, "kernels": list(parameters[:3]), "biases": list(parameters[3:])}
    arguments |= {"bias_owners": [0, 1, 2], "num_heads": job.heads, "heads_first": True}
    return CoreCall("QkvProjection", arguments, range(7), ("dquery", "dkey", "dvalue"))


@core_call.register
def _einsum(job: jobs.Einsum, a: Any, b: Any) -> CoreCall:
    return CoreCall("Einsum", {"a": a, "b": b, "equation": job.equation}, range(2))


@core_call.register
def _block_einsum(job: jobs.BlockEinsum, a: Any, b: Any) -> CoreCall:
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

    arguments = {"a": a, "b": b, "equation": job.equation, "block_mask": mask, "block_size": size}
    arguments |= {"num_blocks": int(mask.sum()), "packed": ("a", "b", "out").index(job.packed)}
    return CoreCall("BlockEinsum", arguments, range(2), exact=exact)


@core_call.register
def _additive_scores(job: jobs.AdditiveScores, *inputs: Any) -> CoreCall:
    arguments = dict(zip(("query", "keys", "weight", "bias"), inputs, strict=True))
    return CoreCall("AdditiveScores", arguments, range(4))


@core_call.register
def _expert_matmul(job: jobs.ExpertMatmul, x: Any, kernels: Any, index: Any) -> CoreCall:
    return CoreCall("ExpertMatmul", {"x": x, "kernels": kernels, "index": index}, range(2))
