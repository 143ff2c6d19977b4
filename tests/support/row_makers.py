"""A row is one case of an op, with its oracle. A new op gets a function here that makes its rows.

`op_table` runs a row through TensorFlow, and `tests/cuda/cases.py` through the core's CUDA kernels.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import oracles
import plain


@dataclasses.dataclass(frozen=True)
class Row:
    # The shapes of the float inputs.
    shapes: list
    oracle: Callable
    # The core's op, and a function from the float inputs to its arguments by name.
    op: str
    operands: Callable
    # What the function of `op_table` for this kind needs to know beyond the shapes.
    options: dict = dataclasses.field(default_factory=dict)
    # The yardstick of the tolerance where there is no TensorFlow.
    plain: Callable | None = None
    # The standard deviation of each input, if not 1.
    scales: tuple = ()
    # From the drawn inputs to those to use, as float64 arrays: `lambda q, k, v: (q, k, v + 64)`.
    transform: Callable | None = None
    # The positions of inputs that are float32 whatever the type of the others.
    float32_inputs: tuple = ()
    kind: str = ""


class Layout(NamedTuple):
    block_mask: np.ndarray
    block_size: int


def _makes_rows(make):
    """Names the rows' kind, and lets any of them take `scales` and `transform`."""

    @functools.wraps(make)
    def maker(*arguments, scales=(), transform=None, **options):
        row = make(*arguments, **options)
        scales, transform = scales or row.scales, transform or row.transform
        return dataclasses.replace(row, kind=make.__name__, scales=scales, transform=transform)

    return maker


def extended(row):
    """Where sums cancel, an oracle in float64 errs as much as the float64 call that it judges."""

    def cast(arrays, dtype):
        return [np.asarray(x, dtype) for x in arrays]

    def in_long_double(*inputs):
        results, backward = row.oracle(*cast(inputs, np.longdouble))
        return cast(results, float), lambda *us: cast(backward(*cast(us, np.longdouble)), float)

    return dataclasses.replace(row, oracle=in_long_double)


TERM_NAMES = ("biases", "relative_bias", "sinks", "hidden_biases")


class Hiding(NamedTuple):
    """As `tf_fused.base._hiding.Hiding`, but the biases are shapes."""

    biases: tuple = ()
    # Added to the first of them, and where `faint` is True to the first ordinary bias.
    fill: float = -1024
    adds: bool = False
    zeroes: bool = False
    faint: np.ndarray | None = None
    query_mask: np.ndarray | None = None

    @property
    def ceiling(self):
        """Drawn logits stay within this margin."""
        return self.fill + 30.0

    def lowered(self, *inputs):
        inputs = list(inputs)
        if self.biases:
            inputs[-len(self.biases)] = inputs[-len(self.biases)] + self.fill
        if self.faint is not None:
            inputs[3] = inputs[3] + self.fill * self.faint
        return inputs


@_makes_rows
def attention(query, key=None, biases=(), value_size=None, float32_biases=False, **options):
    """`options` are `tf_fused.attention`'s, but `relative_bias` is a shape and `sinks` a flag.

    The float inputs are the query, key, value, biases, table, sinks and the biases of `hiding`.
    """
    key = key or query
    value = (*key[:-1], key[-1] if value_size is None else value_size)
    tables = [options["relative_bias"]] if "relative_bias" in options else []
    terms = [*biases, *tables, *[query[-2:-1]] * options.get("sinks", False)]
    hiding = options.get("hiding")
    terms += hiding.biases if hiding else ()

    def operands(q, k, v, *terms):
        given = dict(options)
        for name in {"mask", "query_offset", "seed"} & set(given):
            given[name] = np.asarray(given[name])
        if (ids := given.pop("segment_ids", None)) is not None:
            given["query_ids"], given["key_ids"] = ids if isinstance(ids, tuple) else (ids, ids)
        given["window"] = [-1 if x is None else x for x in given.get("window", ())]
        given["with_logsumexp"] = given.pop("return_logsumexp", False)
        if given.pop("hiding", None):
            given["ceiling"] = np.array(hiding.ceiling, np.float32)
            masks = {"faint": hiding.faint, "query_mask": hiding.query_mask}
            given |= {name: mask for name, mask in masks.items() if mask is not None}
            given |= {"hidden_adds": hiding.adds, "hidden_zeroes": hiding.zeroes}
        named = zip(TERM_NAMES, oracles.attention_terms(terms, **options), strict=True)
        return {"query": q, "key": k, "value": v, **given, **dict(named)}

    return Row(
        [query, key, value, *terms],
        functools.partial(oracles.attention, **options),
        "Attention",
        operands,
        options,
        functools.partial(plain.attention, **options),
        transform=hiding and hiding.lowered,
        float32_inputs=tuple(range(3, 3 + len(terms))) if float32_biases else (),
    )


@_makes_rows
def qkv_projection(
    x, heads, form="matrix", biased=(True,) * 3, heads_first=False, with_residual=False
):
    """`heads` is one (H, D) or three. `form` is "matrix", "keras" or "packed"."""
    heads = [heads] * 3 if isinstance(heads[0], int) else heads
    features = {
        "matrix": [(count * size,) for count, size in heads],
        "keras": heads,
        "packed": [(3 * heads[0][0] * heads[0][1],)],
    }[form]
    count = len(features)
    owners = [i for i in range(count) if biased[i]]
    num_heads = None if form == "keras" else heads[0][0]
    flags = {"heads_first": heads_first, "with_residual": with_residual}

    def split(parameters):
        """The kernels, and a bias or None for each."""
        biases = dict(zip(owners, parameters[count:], strict=True))
        return list(parameters[:count]), [biases.get(i) for i in range(count)]

    def operands(x, *parameters):
        return {
            "x": x,
            "kernels": list(parameters[:count]),
            "biases": list(parameters[count:]),
            "bias_owners": owners,
            "num_heads": num_heads or 0,
            "heads_first": heads_first,
        }

    return Row(
        [x, *((x[-1], *shape) for shape in features), *(features[i] for i in owners)],
        lambda x, *parameters: oracles.qkv_projection(x, *split(parameters), heads, **flags),
        "QkvProjection",
        operands,
        {"split": split, "heads": heads, "num_heads": num_heads, **flags},
    )


@_makes_rows
def einsum(equation, *shapes):
    """The core's op takes two operands. Python makes any other einsum out of it."""
    return Row(
        list(shapes),
        functools.partial(oracles.einsum, equation),
        "Einsum",
        lambda a, b: {"a": a, "b": b, "equation": equation},
        {"equation": equation},
    )


def _layout_operands(layout):
    mask = layout.block_mask
    return {"block_mask": mask, "block_size": layout.block_size, "num_blocks": int(mask.sum())}


def _packed_shape(shape, layout):
    return (*shape[:-2], int(layout.block_mask.sum()), layout.block_size, layout.block_size)


@_makes_rows
def block_einsum(equation, a, b, packed, layout):
    """`a` and `b` are unpacked shapes, and `packed` is "a", "b" or "out"."""
    mask, size = layout.block_mask, layout.block_size
    attributes = {"equation": equation, "packed": ("a", "b", "out").index(packed)}
    return Row(
        [_packed_shape(x, layout) if name == packed else x for name, x in (("a", a), ("b", b))],
        functools.partial(oracles.block_einsum, equation, packed, mask, size),
        "BlockEinsum",
        lambda a, b: {"a": a, "b": b, **attributes, **_layout_operands(layout)},
        {"equation": equation, "dense_shapes": (a, b), "packed": packed, "layout": layout},
    )


@_makes_rows
def block_method(name, leading, layout):
    """`name` is "pack", "unpack" or "softmax"."""
    dense = (*leading, *(layout.block_size * count for count in layout.block_mask.shape))
    return Row(
        [dense if name == "pack" else _packed_shape(dense, layout)],
        functools.partial(getattr(oracles, f"block_{name}"), layout.block_mask, layout.block_size),
        f"Block{name.title()}",
        lambda x: {"dense" if name == "pack" else "blocks": x, **_layout_operands(layout)},
        {"name": name, "layout": layout},
    )


@_makes_rows
def scaled_index_add(shape, index, scaled=True, alpha=0.73):
    index = np.asarray(index, np.int64)
    given = {"index": index, "alpha": np.asarray(alpha, np.float32)}
    return Row(
        [shape, (len(index), *shape[1:]), *[shape[-1:]] * scaled],
        lambda x, source, scaling=None: oracles.scaled_index_add(x, index, source, scaling, alpha),
        "ScaledIndexAdd",
        lambda x, source, *rest: {"input": x, "source": source, "scaling": list(rest), **given},
        {"index": index, "alpha": alpha},
    )


@_makes_rows
def index_select_cat(shapes, indices):
    # One call may mix the two index types.
    indices = [np.asarray(x, (np.int32, np.int64)[i % 2]) for i, x in enumerate(indices)]

    def operands(*sources):
        empty = [np.empty((0, *x.shape), x.dtype) for x in sources]
        return {"sources": list(sources), "source_shapes": empty, "indices": indices}

    return Row(
        list(shapes),
        lambda *sources: oracles.index_select_cat(sources, indices),
        "IndexSelectCat",
        operands,
        {"indices": indices},
    )


@_makes_rows
def additive_scores(leading, queries, keys, channels, biased=True, scale=1.0):
    shapes = [(*leading, queries, channels), (*leading, keys, channels), (channels,)]
    return Row(
        shapes + [(channels,)] * biased,
        oracles.additive_scores,
        "AdditiveScores",
        lambda q, k, weight, *bias: {"query": q, "keys": k, "weight": weight, "bias": list(bias)},
        plain=plain.additive_scores,
        scales=(scale, scale, 1, *[scale] * biased),
    )


@_makes_rows
def expert_matmul(index, kernels, shared=True, biased=True, transpose_kernels=False):
    """`kernels` is (E, C, M) even if they are transposed. If `shared`, a token has one row of x."""
    experts, channels, outputs = kernels
    options = {"index": np.asarray(index), "transpose_kernels": transpose_kernels}
    *tokens, choices = np.shape(index)
    return Row(
        [
            (*tokens, 1 if shared else choices, channels),
            (experts, outputs, channels) if transpose_kernels else kernels,
            *[(experts, outputs)] * biased,
        ],
        functools.partial(oracles.expert_matmul, **options),
        "ExpertMatmul",
        lambda x, kernels, *biases: {"x": x, "kernels": kernels, "biases": list(biases), **options},
        options,
    )


def random_layout(rows, columns, size, share=0.4):
    """With an empty row and an empty column, where there is room for them."""
    mask = random_mask((rows, columns), share)
    mask[1:2] = mask[:, 2:3] = False
    return Layout(mask, size)


def random_mask(shape, share=0.7):
    return np.random.default_rng(5).random(shape) < share


def runs(length, *starts):
    """The ids of packed sequences, of which all but the first begin at `starts`."""
    return np.searchsorted(starts, np.arange(length), "right")


def random_ids(shape, count):
    return np.random.default_rng(7).integers(count, size=shape, dtype=np.int32) - 1


def random_index(count, rows):
    return np.random.default_rng(6).integers(0, rows, count)


def routing(counts, choices):
    """An index `[tokens, choices]` in no order, which gives expert `e` `counts[e]` slots."""
    slots = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return np.random.default_rng(8).permutation(slots).reshape(-1, choices)
