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
# Ops in which each element of the result is an element of the first input.
REARRANGEMENTS = (
    *COPIES,
    *("BroadcastTo", "ExpandDims", "Reshape", "Slice", "Squeeze", "StridedSlice", "Tile"),
    "Transpose",
)
# Elementwise ops with one input.
UNARY = (
    *("Abs", "Atan", "Cast", "Ceil", "Cos", "Elu", "Erf", "Erfc", "Exp", "Expm1", "Floor"),
    *("LeakyRelu", "Log", "Log1p", "LogicalNot", "Neg", "OnesLike", "Reciprocal", "Relu", "Relu6"),
    *("Round", "Rsqrt", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Square"),
    *("StopGradient", "Tanh", "ZerosLike"),
)
COMPARISONS = ("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual")
# Elementwise ops with several inputs, which broadcast.
BROADCASTING = (
    *ADDITIONS,
    *COMPARISONS,
    *("BitwiseAnd", "DivNoNan", "LogicalAnd", "LogicalOr", "Maximum", "Minimum", "Mul", "Pow"),
    *("RealDiv", "SelectV2", "SquaredDifference", "Sub"),
)
# Scatters that write into a copy of their first input.
SCATTERS_INTO = ("TensorScatterAdd", "TensorScatterUpdate")
# Ops that read only the shape of their input.
SHAPE_READERS = ("Shape", "Size", "Rank", "OnesLike", "ZerosLike")

# Marks an axis that an op adds, and that so comes from no axis of its input.
NEW_AXIS = -1
# Stands for an index of a slice that is not known while tracing.
UNKNOWN_INDEX = 2**62


class Unfusable(Exception):
    """Raised when a site must stay stock. Its message is the reason in the report."""


class FasterInStock(Unfusable):
    """Raised when a site could be fused, but should be faster as it is."""


def require(condition: object, otherwise: str) -> None:
    """Raises `Unfusable` with the reason `otherwise`, unless `condition` is true."""
    if not condition:
        raise Unfusable(otherwise)


def rank_of(tensor: tf.Tensor) -> int:
    require(tensor.shape.rank is not None, f"the rank of {tensor.name} is unknown")
    return tensor.shape.rank


def labels_of(product: tf.Operation) -> list[list[Hashable]]:
    """The labels that an einsum would give the axes of a product's operands and result.

    The axes of an ellipsis are labelled by negative ints, counted from its end.
    """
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
    """Reads a `StridedSlice` into pairs of an input axis and its slice or index.

    An unknown bound is NaN, and an unknown index is `UNKNOWN_INDEX`.
    """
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
    """Applies the result of `slices_of` to a vector's entries. None if a bound is unknown."""
    if not cuts or len(cuts) > 1 or cuts[0][0] == NEW_AXIS:
        return None
    cut = cuts[0][1]
    if isinstance(cut, int):
        return [entries[cut]] if -len(entries) <= cut < len(entries) else None
    is_known = not any(x and math.isnan(x) for x in (cut.start, cut.stop, cut.step))
    return entries[cut] if is_known and cut.step else None


def _with_nans(entries: list[Any]) -> list[Any]:
    return [math.nan if x is None else x for x in entries]
