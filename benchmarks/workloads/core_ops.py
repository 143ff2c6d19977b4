"""Each job as a call of an op of the C++ core, on NumPy's arrays or on PyTorch's tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from benchmarks.workloads import jobs

# Turns an array of constants into the same kind of tensor as the inputs.
_Convert = Callable[[np.ndarray], Any]


@dataclasses.dataclass(frozen=True)
class CoreCall:
    op: str
    arguments: dict[str, Any]
    # For each output of the gradient op, the input of the job that it belongs to.
    gradients: Sequence[int]
    # The gradient op's names for the upstream gradients, and for the outputs of the forward op.
    upstreams: Sequence[str] = ("upstream",)
    outputs: Sequence[str] = ()

    def gradient_arguments(
        self, outputs: Sequence[Any], upstreams: Sequence[Any]
    ) -> dict[str, Any]:
        saved = dict(zip(self.outputs, outputs, strict=False))
        return self.arguments | saved | dict(zip(self.upstreams, upstreams, strict=True))

    def skipped(self, trained: Collection[int]) -> list[int]:
        """The outputs of the gradient op that belong to none of these inputs."""
        return [i for i, owner in enumerate(self.gradients) if owner not in trained]


@functools.singledispatch
def core_call(job: jobs.Job, convert: _Convert, *inputs: Any) -> CoreCall:
    raise NotImplementedError(f"{job.name} has no call of the core")


@core_call.register
def _attention(
    job: jobs.Attention, convert: _Convert, q: Any, k: Any, v: Any, *terms: Any
) -> CoreCall:
    biases, mask = job.split(terms)
    arguments = {"query": q, "key": k, "value": v, "biases": list(biases), "causal": job.causal}
    if mask is not None:
        arguments["mask"] = mask
    if job.dropout_rate:
        arguments |= {"dropout_rate": repr(job.dropout_rate), "seed": convert(np.array(job.seed))}
    outputs = "output", "statistics"
    return CoreCall("Attention", arguments, range(3 + len(biases)), outputs=outputs)


@core_call.register
def _scatter(
    job: jobs.Scatter, convert: _Convert, x: Any, index: Any, source: Any, *scaling: Any
) -> CoreCall:
    arguments = {"input": x, "index": index, "source": source, "scaling": list(scaling)}
    arguments["alpha"] = convert(np.array(job.alpha, np.float32))
    return CoreCall("ScaledIndexAdd", arguments, range(2, 3 + len(scaling)))


@core_call.register
def _gather(job: jobs.Gather, _: _Convert, *inputs: Any) -> CoreCall:
    count = len(job.sources)
    sources, indices = list(inputs[:count]), list(inputs[count:])
    # The gradient op reads each source's shape from an empty tensor of one more axis.
    empty = [x[None][:0] for x in sources]
    arguments = {"sources": sources, "source_shapes": empty, "indices": indices}
    return CoreCall("IndexSelectCat", arguments, range(count))


@core_call.register
def _qkv_projection(job: jobs.QkvProjection, _: _Convert, x: Any, *parameters: Any) -> CoreCall:
    arguments = {"x": x, "kernels": list(parameters[:3]), "biases": list(parameters[3:])}
    arguments |= {"bias_owners": [0, 1, 2], "num_heads": job.heads, "heads_first": True}
    return CoreCall("QkvProjection", arguments, range(7), ("dquery", "dkey", "dvalue"))


@core_call.register
def _einsum(job: jobs.Einsum, _: _Convert, a: Any, b: Any) -> CoreCall:
    return CoreCall("Einsum", {"a": a, "b": b, "equation": job.equation}, range(2))


@core_call.register
def _block_einsum(job: jobs.BlockEinsum, convert: _Convert, a: Any, b: Any) -> CoreCall:
    arguments = {"a": a, "b": b, "equation": job.equation, "block_size": job.size}
    arguments |= {"block_mask": convert(job.block_mask), "num_blocks": int(job.block_mask.sum())}
    arguments["packed"] = ("a", "b", "out").index(job.packed)
    return CoreCall("BlockEinsum", arguments, range(2))


@core_call.register
def _additive_scores(job: jobs.AdditiveScores, _: _Convert, *inputs: Any) -> CoreCall:
    arguments = dict(zip(("query", "keys", "weight", "bias"), inputs, strict=True))
    return CoreCall("AdditiveScores", arguments, range(4))


@core_call.register
def _expert_matmul(job: jobs.ExpertMatmul, _: _Convert, *inputs: Any) -> CoreCall:
    arguments = dict(zip(("x", "kernels", "index"), inputs, strict=True))
    return CoreCall("ExpertMatmul", arguments, range(2))


@core_call.register
def _triangle(job: jobs.TriangleMultiplication, _: _Convert, *inputs: Any) -> CoreCall:
    arguments = dict(zip(("pair", "projections", "output_map", "mask"), inputs, strict=True))
    arguments["incoming"] = job.incoming
    outputs = "output", "left", "right", "product"
    return CoreCall("TriangleMultiplication", arguments, range(3), outputs=outputs)


@core_call.register
def _outer_product_mean(job: jobs.OuterProductMean, _: _Convert, *inputs: Any) -> CoreCall:
    arguments = dict(zip(("msa", "projections", "output_map", "mask"), inputs, strict=True))
    return CoreCall("OuterProductMean", arguments, range(3), outputs=("output", "sides"))
