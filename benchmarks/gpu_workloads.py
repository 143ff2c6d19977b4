"""The workloads of gpu.py: each is one call of a core op, and the same job in PyTorch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    op: str
    # The shapes of the float inputs.
    shapes: Sequence[tuple[int, ...]]
    # From those inputs to the op's arguments by name.
    arguments: Callable[..., dict[str, Any]]
    # From those inputs to the results. In float64, it is also what the op must equal.
    eager: Function
    other_baselines: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    # For each output of the gradient op, the input that it belongs to. By default, all in order.
    gradients: Sequence[int] | None = None
    frozen: Sequence[int] = ()
    # What the forward pass must read and write, if memory is what bounds it.
    elements_moved: int = 0
    # The job to time in PyTorch, if that works on other tensors.
    rival: Workload | None = None


def _attention(
    name: str,
    shape: tuple[int, ...],
    *biases: tuple[int, ...],
    frozen: Sequence[int] = (),
    causal: bool = False,
) -> Workload:
    *leading, length, heads, size = shape

    def eager(q: Any, k: Any, v: Any, *terms: Any) -> Any:
        logits = sum(terms, torch.einsum("...qhd,...khd->...hqk", q * size**-0.5, k))
        if causal:
            logits = logits + torch.full_like(logits[0, 0], -torch.inf).triu(1)
        return torch.einsum("...hqk,...khd->...qhd", logits.softmax(-1), v)

    def sdpa(q: Any, k: Any, v: Any, *terms: Any) -> Any:
        # It takes one leading dimension and one bias.
        bias = None
        if terms:
            bias = sum(terms[1:], terms[0]).expand(*leading, heads, length, length).flatten(0, -4)
        q, k, v = (x.flatten(0, -4).transpose(1, 2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, bias, is_causal=causal).transpose(1, 2).reshape(shape)

    def arguments(q: Any, k: Any, v: Any, *terms: Any) -> dict[str, Any]:
        return {"query": q, "key": k, "value": v, "biases": list(terms), "causal": causal}

    shapes = [shape, shape, shape, *biases]
    return Workload(name, "Attention", shapes, arguments, eager, {"sdpa": sdpa}, frozen=frozen)


def _evoformer(name: str, rows: int, length: int, heads: int, size: int) -> Workload:
    biases = (1, rows, 1, 1, length), (1, 1, heads, length, length)
    return _attention(name, (1, rows, length, heads, size), *biases, frozen=[3])


def _scatter(kept: int, rows: int, m: int, d: int) -> Workload:
    index, alpha = torch.randperm(rows)[:kept], 0.73
    named = {"index": index, "alpha": torch.tensor(alpha)}
    return Workload(
        "scaled_index_add",
        "ScaledIndexAdd",
        [(rows, m, d), (kept, m, d), (d,)],
        lambda x, source, scaling: {"input": x, "source": source, "scaling": scaling, **named},
        lambda x, source, scaling: x.index_add(0, index, source * scaling, alpha=alpha),
        gradients=[1, 2],
        elements_moved=(2 * rows + kept) * m * d,
    )


def _gather(*shapes: tuple[int, int]) -> Workload:
    indices = [torch.randperm(rows)[: rows * 3 // 5] for rows, _ in shapes]

    def arguments(*sources: Any) -> dict[str, Any]:
        empty = [x.new_empty((0, *x.shape)) for x in sources]
        return {"sources": list(sources), "source_shapes": empty, "indices": indices}

    def eager(*sources: Any) -> Any:
        pairs = zip(sources, indices, strict=True)
        return torch.cat([x.index_select(0, index).flatten() for x, index in pairs])

    moved = sum(2 * len(index) * size for index, (_, size) in zip(indices, shapes, strict=True))
    return Workload(
        "index_select_cat", "IndexSelectCat", shapes, arguments, eager, elements_moved=moved
    )


def _qkv(name: str, batch: int, length: int, heads: int, size: int) -> Workload:
    width = heads * size
    options = {"bias_owners": [0, 1, 2], "num_heads": heads, "heads_first": True}

    def eager(x: Any, *parameters: Any) -> Any:
        return [
            torch.addmm(bias, x.flatten(0, 1), kernel)
            .view(batch, length, heads, size)
            .transpose(1, 2)
            .contiguous()
            for kernel, bias in zip(parameters[:3], parameters[3:], strict=True)
        ]

    return Workload(
        name,
        "QkvProjection",
        [(batch, length, width), *[(width, width)] * 3, *[(width,)] * 3],
        lambda x, *p: {"x": x, "kernels": list(p[:3]), "biases": list(p[3:]), **options},
        eager,
    )


def _einsum(name: str, equation: str, a: tuple[int, ...], b: tuple[int, ...]) -> Workload:
    return Workload(
        name,
        "Einsum",
        [a, b],
        lambda a, b: {"a": a, "b": b, "equation": equation},
        functools.partial(torch.einsum, equation),
    )


def _block_einsum(packed: int, count: int, length: int, size: int) -> Workload:
    """One block in ten, against the dense product. `packed` counts a, b and the result."""
    mask = torch.randperm(count**2).view(count, count) < count**2 / 10
    kept, edge = int(mask.sum()), count * size
    equation = ("rc,ct->rt", "tr,rc->tc", "rt,ct->rc")[packed]
    terms = equation.split("->")[0].split(",")
    a, b = (tuple(length if c == "t" else edge for c in term) for term in terms)

    def unpack(blocks: Any) -> Any:
        grid = blocks.new_zeros((count, count, size, size)).index_put((mask,), blocks)
        return grid.transpose(1, 2).reshape(edge, edge)

    def exact(*operands: Any) -> Any:
        y = torch.einsum(
            equation, *(unpack(x) if i == packed else x for i, x in enumerate(operands))
        )
        return y.reshape(count, size, count, size).transpose(1, 2)[mask] if packed == 2 else y

    layout = {"block_mask": mask, "block_size": size, "num_blocks": kept, "packed": packed}
    return Workload(
        f"block_{('a', 'b', 'out')[packed]}",
        "BlockEinsum",
        [(kept, size, size) if i == packed else shape for i, shape in enumerate((a, b))],
        lambda a, b: {"a": a, "b": b, "equation": equation, **layout},
        exact,
        rival=_einsum("dense", equation, a, b),
    )


def _additive_scores(name: str, batch: int, queries: int, keys: int, channels: int) -> Workload:
    return Workload(
        name,
        "AdditiveScores",
        [(batch, queries, channels), (batch, keys, channels), (channels,), (channels,)],
        lambda *inputs: dict(zip(("query", "keys", "weight", "bias"), inputs, strict=True)),
        lambda q, k, weight, bias: torch.tanh((q + bias)[:, :, None] + k[:, None]) @ weight,
        elements_moved=batch * (keys + 1) * channels if queries == 1 else 0,
    )


def workloads(tiny: bool) -> list[Workload]:
    """`tiny` shrinks every size to what the emulator can run."""

    def sizes(*full: int) -> tuple[Any, ...]:
        return tuple(min(size, 6) for size in full) if tiny else full

    return [
        _evoformer("evoformer", *sizes(256, 256, 4, 32)),
        _evoformer("triangle", *sizes(384, 384, 4, 32)),
        _attention("t5", sizes(8, 512, 8, 64), sizes(8, 512, 512)),
        _attention("causal", sizes(1, 2048, 12, 64), causal=True),
        _scatter(*sizes(28, 48, 257, 1536)),
        _gather(sizes(48, 257 * 1536), sizes(50, 192 * 1536)),
        _qkv("qkv_bert_large", *sizes(24, 512, 16, 64)),
        _einsum("einsum_dense", "btc,ck->btk", sizes(4, 1024, 1024), sizes(1024, 1024)),
        _einsum(
            "einsum_product_key", "bchak,hank->bchan", sizes(4, 256, 8, 2, 64), sizes(8, 2, 512, 64)
        ),
        _additive_scores("bahdanau_mlperf", *sizes(1280, 1, 66, 1024)),
        _additive_scores("bahdanau_nvidia", *sizes(128, 10, 128, 1024)),
        *(_block_einsum(packed, *sizes(128, 1024, 32)) for packed in range(3)),
    ]
