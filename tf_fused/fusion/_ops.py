"""Reads stock ops: what their axes mean, and which of their inputs are constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
ADDITIONS = ("Add", "AddV2")
SELECTIONS = ("Select", "SelectV2")
COPIES = ("Identity", "EnsureShape", "Snapshot")
# These read only the shape of their input.
SHAPE_READERS = ("Shape", "Size", "Rank", "OnesLike", "ZerosLike")


class Unfusable(Exception):
    """Says why a site stays stock."""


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


def rank_of(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        raise Unfusable(f"the rank of {tensor.name} is unknown")
    return tensor.shape.rank


def integers_of(tensor: tf.Tensor) -> list[int] | None:
    value, op = tf.get_static_value(tensor), tensor.op
    if value is None and op.type in _ORDERING and tensor.dtype.is_integer:
        parts = list(map(integers_of, op.inputs))
        value = None if None in parts else _ORDERING[op.type](*parts)
    return None if value is None else [int(x) for x in np.ravel(value)]


# How tf.nn.softmax computes the order that brings another axis last.
_ORDERING: dict[str, Callable[..., Any]] = {
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1]),
    "Pack": lambda *parts: parts,
    "Range": lambda *bounds: np.arange(*np.ravel(bounds)),
    "Sub": np.subtract,
    "AddV2": np.add,
    "FloorMod": np.mod,
}


def constant_of(tensor: tf.Tensor) -> np.ndarray | None:
    """The values of a constant. A graph holds a small one, and captures a large one."""
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
        return None
    if not tf.is_symbolic_tensor(tensor) or tensor.op.type == "Const":
        return np.asarray(tf.get_static_value(tensor))
    outer = captured_by(tensor)
    return None if outer is None else constant_of(outer)


def captured_by(tensor: tf.Tensor) -> tf.Tensor | None:
    """The tensor outside its function that a placeholder stands for."""
    captures = getattr(tensor.graph, "captures", ()) if tensor.op.type == "Placeholder" else ()
    return next((outer for outer, inner in captures if inner is tensor), None)


def uniform_value(tensor: tf.Tensor) -> float | None:
    """The number that fills `tensor`, if the graph says so."""
    op = tensor.op
    if op.type in ("OnesLike", "ZerosLike"):
        return float(op.type == "OnesLike")
    if op.type in (*COPIES, "BroadcastTo", "Reshape", "ExpandDims", "Fill"):
        return uniform_value(op.inputs[op.type == "Fill"])
    if op.type in _ARITHMETIC:
        operands = []
        for given in op.inputs:
            if (value := uniform_value(given)) is None:
                return None
            operands.append(np.float64(value))
        with np.errstate(all="ignore"):
            result = np.asarray(_ARITHMETIC[op.type](*operands))
            return float(result.astype(tensor.dtype.as_numpy_dtype))
    if op.type == "Const" and tensor.dtype != tf.string:
        values = np.ravel(tf.get_static_value(tensor))
        return float(values[0].real) if values.size and (values == values[0]).all() else None
    if op.type == "StridedSlice" and tensor.shape.rank == 0 and tensor.dtype.is_integer:
        size = integers_of(tensor)
        return float(size[0]) if size else None
    return None


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ADDITIONS, np.add),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Cast": lambda x: x,
}

NEW_AXIS, CUT_AXIS = -1, -2


def source_axes(op: tf.Operation) -> list[int] | None:
    """For an op that only moves axes or cuts them: the input's axis behind each of the result's."""
    if not op.inputs or None in (op.inputs[0].shape.rank, op.outputs[0].shape.rank):
        return None
    given, result = op.inputs[0].shape, op.outputs[0].shape
    axes = list(range(given.rank))
    if op.type in COPIES:
        return axes
    if op.type == "Transpose":
        order = integers_of(op.inputs[1])
        return order and [axes[i] for i in order]
    if op.type == "ExpandDims" and (place := integers_of(op.inputs[1])):
        axes.insert(place[0] % result.rank, NEW_AXIS)
        return axes
    if op.type == "Squeeze":
        dropped = [axes[i] for i in op.get_attr("squeeze_dims")]
        return [i for i in axes if (i not in dropped if dropped else given[i] != 1)]
    if op.type == "StridedSlice" and (cuts := slices_of(op)) is not None:
        kept = [(axis, cut) for axis, cut in cuts if not isinstance(cut, int)]
        return [axis if cut == slice(None, None, 1) else CUT_AXIS for axis, cut in kept]
    return None


def only_moves_axes(op: tf.Operation, axes: Sequence[int]) -> bool:
    dropped = (size for i, size in enumerate(op.inputs[0].shape) if i not in axes)
    return CUT_AXIS not in axes and (op.type == "Squeeze" or all(x == 1 for x in dropped))


def slices_of(op: tf.Operation) -> list[tuple[int, slice | int]] | None:
    """A `StridedSlice` as pairs of an axis and its index. A bound that is unknown is NaN."""
    count = op.inputs[1].shape.num_elements()
    if count is None:
        return None
    unknown: list[Any] = [math.nan] * count
    begin, end, strides = (integers_of(x) or unknown for x in op.inputs[1:])
    masks = {
        name: op.get_attr(f"{name}_mask")
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    rank, whole = rank_of(op.inputs[0]), slice(None, None, 1)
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
            # An index that is unknown drops its axis all the same.
            index = int(np.nan_to_num(begin[i], nan=2**62))
            cuts.append((axis, index if "shrink_axis" in has else cut))
            axis += 1
    return cuts + [(i, whole) for i in range(axis, rank)]
