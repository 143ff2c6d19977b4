"""Each job in PyTorch, in its best forms, for the CPU's benchmarks and the GPU's."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.workloads import jobs

Function = Callable[..., Any]
Call = Callable[[], list[Any]]


def results_of(function: Function, inputs: Sequence[Any]) -> list[Any]:
    results = function(*inputs)
    return results if isinstance(results, list) else [results]


def with_gradients(
    function: Function, inputs: Sequence[Any], upstreams: Sequence[Any]
) -> list[Any]:
    """The results, and then the gradient of each input that requires one."""
    results = results_of(function, inputs)
    gradients = torch.autograd.grad(results, [x for x in inputs if x.requires_grad], upstreams)
    return [*(result.detach() for result in results), *gradients]


@dataclasses.dataclass(frozen=True)
class Version:
    """Only `function` is timed. A program in PyTorch would keep its tensors in that layout."""

    function: Function
    # From the job's inputs to the function's, and from the function's result to the job's.
    arrange: Function = lambda *inputs: inputs
    restore: Function = lambda result: result

    def whole(self, *inputs: Any) -> Any:
        return self.restore(self.function(*self.arrange(*inputs)))

    def timed_calls(self, inputs: Sequence[Any]) -> tuple[Call, Call]:
        """Forward, and forward with backward."""
        trained = [x.detach().requires_grad_(x.requires_grad) for x in self.arrange(*inputs)]
        frozen = [x.detach() for x in trained]
        forward = functools.partial(results_of, self.function, frozen)
        upstreams = list(map(torch.randn_like, forward()))
        return forward, functools.partial(with_gradients, self.function, trained, upstreams)


@functools.singledispatch
def versions(job: jobs.Job) -> dict[str, Version]:
    """By name. There is always "eager", which is the job's formula in plain ops."""
    raise NotImplementedError(f"{job.name} has no version in PyTorch")


def eager_attention(job: jobs.Attention, dropout: Function | None = None) -> Version:
    """`dropout` takes the place of PyTorch's own, to drop the very weights that tf_fused does."""
    *_, keys, key_heads, size = job.key_shape
    groups = key_heads, job.group

    def arrange(q: Any, k: Any, v: Any, *terms: Any) -> list[Any]:
        biases, mask = job.split(terms)
        hidden = [] if mask is None else [~mask]
        if job.causal:
            hidden.append(q.new_ones((job.shape[-3], keys), dtype=torch.bool).triu(1))
        return [q, k, v, *biases, *hidden]

    def attend(q: Any, k: Any, v: Any, *terms: Any) -> Any:
        q = (q * size**-0.5).unflatten(-2, groups)
        logits = torch.einsum("...qhgd,...khd->...hgqk", q, k).flatten(-4, -3)
        for term in terms:
            logits = (
                logits + term if term.is_floating_point() else logits.masked_fill(term, -math.inf)
            )
        weights = logits.softmax(-1)
        if job.dropout_rate:
            weights = (dropout or torch.nn.functional.dropout)(weights, job.dropout_rate)
        output = torch.einsum("...hgqk,...khd->...qhgd", weights.unflatten(-3, groups), v)
        return output.flatten(-3, -2)

    return Version(attend, arrange)


def _fused_attention(job: jobs.Attention, folded: bool = False) -> Version:
    """It takes `[B, H, L, D]` and one bias or mask. `folded` makes a group's heads into rows."""
    *leading, queries, heads, size = job.shape

    def as_one_term(biases: tuple[Any, ...], mask: Any) -> list[Any]:
        if not biases and mask is None:
            return []
        term = sum(biases[1:], biases[0]) if biases else mask
        if biases and mask is not None:
            term = torch.where(mask, term, -math.inf)
        if math.prod(term.shape[:-3]) > 1:
            term = term.expand(*leading, *term.shape[-3:])
        return [term.reshape(-1, *term.shape[-3:]).contiguous()]

    def arrange(q: Any, k: Any, v: Any, *terms: Any) -> list[Any]:
        q, k, v = (x.flatten(0, -4).transpose(1, 2).contiguous() for x in (q, k, v))
        q = q.view(*k.shape[:2], -1, size) if folded else q
        return [q, k, v, *as_one_term(*job.split(terms))]

    def restore(output: Any) -> Any:
        return output.reshape(-1, heads, queries, size).transpose(1, 2).reshape(job.shape)

    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        dropout_p=job.dropout_rate,
        is_causal=job.causal,
        enable_gqa=job.group > 1 and not folded,
    )
    return Version(attend, arrange, restore)


@versions.register
def _attention(job: jobs.Attention) -> dict[str, Version]:
    forms = {"eager": eager_attention(job), "sdpa": _fused_attention(job)}
    if job.group > 1 and not job.causal and not job.biases:
        forms["folded"] = _fused_attention(job, folded=True)
    return forms


@versions.register
def _scatter(job: jobs.Scatter) -> dict[str, Version]:
    def eager(x: Any, index: Any, source: Any, *scaling: Any) -> Any:
        return x.index_add(0, index, source * scaling[0] if scaling else source, alpha=job.alpha)

    return {"eager": Version(eager)}


@versions.register
def _gather(job: jobs.Gather) -> dict[str, Version]:
    count = len(job.sources)

    def eager(*tensors: Any) -> Any:
        pairs = zip(tensors[:count], tensors[count:], strict=True)
        return torch.cat([x.index_select(0, index).flatten() for x, index in pairs])

    return {"eager": Version(eager)}


@versions.register
def _qkv_projection(job: jobs.QkvProjection) -> dict[str, Version]:
    def eager(x: Any, *parameters: Any) -> Any:
        return [
            torch.addmm(bias, x.flatten(0, 1), kernel)
            .view(job.batch, job.length, job.heads, job.size)
            .transpose(1, 2)
            .contiguous()
            for kernel, bias in zip(parameters[:3], parameters[3:], strict=True)
        ]

    return {"eager": Version(eager)}


@versions.register(jobs.Einsum)
@versions.register(jobs.BlockEinsum)
def _dense_product(job: jobs.Einsum | jobs.BlockEinsum) -> dict[str, Version]:
    """A block einsum's version takes its `dense_inputs`."""
    return {"eager": Version(lambda a, b: torch.einsum(job.equation, a, b))}


@versions.register
def _additive_scores(job: jobs.AdditiveScores) -> dict[str, Version]:
    def eager(query: Any, keys: Any, weight: Any, bias: Any) -> Any:
        return torch.tanh((query + bias)[:, :, None] + keys[:, None]) @ weight

    return {"eager": Version(eager)}


def loop_over_experts(x: Any, kernels: Sequence[Any], index: Any, loads: Sequence[int]) -> Any:
    """One sort and one gather, and then a product for each expert whose load is not zero."""
    order = index.flatten().argsort(stable=True)
    rows = x.flatten(0, 1).index_select(0, order // (index.shape[1] // x.shape[1]))
    pairs = zip(rows.split(loads), kernels, loads, strict=True)
    y = torch.cat([group @ kernel for group, kernel, load in pairs if load])
    return torch.empty_like(y).index_copy(0, order, y).unflatten(0, index.shape)


@versions.register
def _expert_matmul(job: jobs.ExpertMatmul) -> dict[str, Version]:
    """The loop is told the experts' loads, for which a model would wait for the device."""
    loads = [int((job.index == expert).sum()) for expert in range(job.experts)]

    def eager(x: Any, kernels: Any, index: Any) -> Any:
        return loop_over_experts(x, kernels.unbind(), index, loads)

    return {"eager": Version(eager)}
