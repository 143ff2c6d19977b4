"""Reads a stock op into a function that does the same to `[tokens, slots, channels]`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused.fusion.analysis.operations import (
    BROADCASTING,
    NEW_AXIS,
    SELECTIONS,
    UNARY,
    Unfusable,
    require,
    slices_of,
)
from tf_fused.fusion.analysis.size import Size
from tf_fused.fusion.analysis.sizes import Sizes

ELEMENTWISE = (*UNARY, *BROADCASTING, *SELECTIONS, "BiasAdd")
CUTS = ("Slice", "Split", "SplitV", "StridedSlice")
_WHOLE = slice(None, None, 1)


def elementwise(op: tf.Operation) -> Callable[..., tf.Tensor]:
    """A function that applies the elementwise `op`, with its attributes, to other inputs."""
    if op.type in ("BiasAdd", *SELECTIONS):
        return tf.add if op.type == "BiasAdd" else tf.where
    names = [x.name for x in op.op_def.input_arg]
    inferred = {x.type_attr for x in op.op_def.input_arg}
    attributes = {x.name: op.get_attr(x.name) for x in op.op_def.attr if x.name not in inferred}
    raw_op = getattr(tf.raw_ops, op.type)
    return lambda *inputs: raw_op(**dict(zip(names, inputs, strict=True)), **attributes)


def source_of_cut(op: tf.Operation) -> tf.Tensor:
    return op.inputs[op.type == "Split"]


def cut(op: tf.Operation, sizes: Sizes) -> tuple[int, Callable[[tf.Tensor], Any]]:
    """Returns the one axis that a split or slice cuts, and a function to cut a last axis alike."""
    source = source_of_cut(op)
    rank = len(sizes.of(source))
    if op.type in ("Split", "SplitV"):
        axes = sizes.constants.integers(op.inputs[0 if op.type == "Split" else 2])
        widths = [x.shape[axes[0]] for x in op.outputs] if axes else [None]
        if not axes or None in widths:
            raise Unfusable("its axis or its sizes are unknown")
        return axes[0] % rank, functools.partial(tf.split, num_or_size_splits=widths, axis=-1)
    cuts = _strided_cuts(op, sizes) if op.type == "StridedSlice" else _plain_cuts(op, sizes)
    cuts = [(axis, part) for axis, part in cuts if part != _WHOLE]
    require(len(cuts) <= 1, "it cuts several axes")
    axis, part = cuts[0] if cuts else (rank - 1, _WHOLE)
    return axis, lambda x: [x[..., part]]


def _strided_cuts(op: tf.Operation, sizes: Sizes) -> list[tuple[int, Any]]:
    cuts = slices_of(op, sizes.constants.entries)
    if cuts is None or any(axis == NEW_AXIS or isinstance(x, int) for axis, x in cuts):
        raise Unfusable("it cuts an axis, and adds or drops one")
    bounds = [y for _, x in cuts if isinstance(x, slice) for y in (x.start, x.stop, x.step)]
    require(not any(x and math.isnan(x) for x in bounds), "its bounds are unknown")
    return cuts


def _plain_cuts(op: tf.Operation, sizes: Sizes) -> list[tuple[int, Any]]:
    starts = sizes.constants.integers(op.inputs[1])
    require(starts is not None, "its bounds are unknown")
    cuts = []
    pairs = zip(starts or (), sizes.of(op.inputs[0]), sizes.of(op.outputs[0]), strict=True)
    for axis, (start, before, after) in enumerate(pairs):
        if before != after:
            require(after == Size(after.factor), "its bounds are unknown")
            cuts.append((axis, slice(start, start + after.factor)))
    return cuts
