"""The kinds of stock ops, and what the attributes of products and slices mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
ADDITIONS = ("Add", "AddV2")
SELECTIONS = ("Select", "SelectV2")
COPIES = ("Identity", "EnsureShape", "Snapshot")
# Each element of their result is an element of their first input.
REARRANGEMENTS = (
    *COPIES,
    *("BroadcastTo", "ExpandDims", "Reshape", "Slice", "Squeeze", "StridedSlice", "Tile"),
    "Transpose",
)
# Each element of their result comes from the same element of their one input.
UNARY = (
    *("Abs", "Atan", "Cast", "Ceil", "Cos", "Elu", "Erf", "Erfc", "Exp", "Expm1", "Floor"),
    *("LeakyRelu", "Log", "Log1p", "LogicalNot", "Neg", "OnesLike", "Reciprocal", "Relu", "Relu6"),
    *("Round", "Rsqrt", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Square"),
    *("StopGradient", "Tanh", "ZerosLike"),
)
COMPARISONS = ("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual")
# The same for several inputs, which broadcast.
BROADCASTING = (
    *ADDITIONS,
    *COMPARISONS,
    *("BitwiseAnd", "DivNoNan", "LogicalAnd", "LogicalOr", "Maximum", "Minimum", "Mul", "Pow"),
    *("RealDiv", "SelectV2", "SquaredDifference", "Sub"),
)
# They write into a copy of their first input.
SCATTERS_INTO = ("TensorScatterAdd", "TensorScatterUpdate")
# These read only the shape of their input.
SHAPE_READERS = ("Shape", "Size", "Rank", "OnesLike", "ZerosLike")

NEW_AXIS = -1
# Stands for an index of a slice that is not known while tracing.
UNKNOWN_INDEX = 2**62


class Unfusable(Exception):
    """Says why a site stays stock."""


class FasterInStock(Unfusable):
    """Says why a site that could be fused should be faster as it is."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unfusable(otherwise)


def rank_of(tensor: tf.Tensor) -> int:
    require(tensor.shape.rank is not None, f"the rank of {tensor.name} is unknown")
    return tensor.shape.rank


def labels_of(product: tf.Operation) -> list[list[Hashable]]:
    """The axes of both operands and of the result, as an einsum would name them."""
    ranks = [rank_of(x) for x in (*product.inputs, *product.outputs)]
    if product.type == "Einsum":
        terms = product.get_attr("equation").decode().replace("->", ",").split(",")
    else:
        names = ("transpose_a", "transpose_b") if product.type == "MatMul" else ("adj_x", "adj_y")
        a, b = map(product.get_attr, names)
        terms = ["...ki" if a else "...ik", "...jk" if b else "...kj", "...ij"]
    labels: list[list[Hashable]] = []
    for term, rank in zip(terms, ranks, strict=True):
        before, _, after = term.partition("...")
        labels.append([*before, *range(len(before + after) - rank, 0), *after])
    return labels


def slices_of(
    op: tf.Operation, entries_of: Callable[[tf.Tensor], list[int | None] | None]
) -> list[tuple[int, slice | int]] | None:
    """A `StridedSlice` as pairs of an axis and its index. A bound that is unknown is NaN."""
    count, rank = op.inputs[1].shape.num_elements(), op.inputs[0].shape.rank
    if count is None or rank is None:
        return None
    begin, end, strides = (_with_nans(entries_of(x) or [None] * count) for x in op.inputs[1:])
    masks = {
        name: op.get_attr(f"{name}_mask")
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    whole = slice(None, None, 1)
    spanned = rank - count + masks["new_axis"].bit_count() + 1
    cuts: list[tuple[int, slice | int]] = []
    axis = 0
    for i in range(count):
        has = {name for name, mask in masks.items() if mask >> i & 1}
        if "ellipsis" in has:
            cuts += [(axis + j, whole) for j in range(spanned)]
            axis += spanned
        elif "new_axis" in has:
            cuts.append((NEW_AXIS, whole))
        else:
            start = None if "begin" in has or begin[i] == 0 < strides[i] else begin[i]
            cut = slice(start, None if "end" in has else end[i], strides[i])
            index = UNKNOWN_INDEX if math.isnan(begin[i]) else begin[i]
            cuts.append((axis, index if "shrink_axis" in has else cut))
            axis += 1
    return cuts + [(i, whole) for i in range(axis, rank)]


def sliced(entries: list[Any], cuts: list[tuple[int, slice | int]] | None) -> list[Any] | None:
    """What `cuts` leave of a vector's entries, if their bounds are known."""
    if not cuts or len(cuts) > 1 or cuts[0][0] == NEW_AXIS:
        return None
    cut = cuts[0][1]
    if isinstance(cut, int):
        return [entries[cut]] if -len(entries) <= cut < len(entries) else None
    is_known = not any(x and math.isnan(x) for x in (cut.start, cut.stop, cut.step))
    return entries[cut] if is_known and cut.step else None


def _with_nans(entries: list[Any]) -> list[Any]:
    return [math.nan if x is None else x for x in entries]
