"""Reads the ops that only move, add, drop or cut axes."""

from __future__ import annotations

import tensorflow as tf

from tf_fused.fusion.analysis.constants import Constants
from tf_fused.fusion.analysis.operations import COPIES, NEW_AXIS, slices_of

# Marks an axis of which a slice keeps only a part.
CUT_AXIS = -2


def source_axes(op: tf.Operation, constants: Constants) -> list[int] | None:
    """For each axis of the op's result, the input's axis that it comes from.

    An added axis has `NEW_AXIS`, and a sliced one `CUT_AXIS`. Returns None for other kinds of op.
    """
    if not op.inputs or None in (op.inputs[0].shape.rank, op.outputs[0].shape.rank):
        return None
    given, result = op.inputs[0].shape, op.outputs[0].shape
    axes = list(range(given.rank))
    # TensorFlow's NumPy behaviour casts every operand, if only to its own type.
    if op.type in COPIES or (op.type == "Cast" and op.inputs[0].dtype == op.outputs[0].dtype):
        return axes
    if op.type == "Transpose":
        order = constants.integers(op.inputs[1])
        return order and [axes[i] for i in order]
    if op.type == "ExpandDims" and (place := constants.integers(op.inputs[1])):
        axes.insert(place[0] % result.rank, NEW_AXIS)
        return axes
    if op.type == "Squeeze":
        dropped = [axes[i] for i in op.get_attr("squeeze_dims")]
        return [i for i in axes if (i not in dropped if dropped else given[i] != 1)]
    if op.type == "StridedSlice" and (cuts := slices_of(op, constants.entries)) is not None:
        kept = [(axis, cut) for axis, cut in cuts if not isinstance(cut, int)]
        return [axis if cut == slice(None, None, 1) else CUT_AXIS for axis, cut in kept]
    return None


def moved_axes(op: tf.Operation, constants: Constants) -> list[int] | None:
    """Returns `source_axes` if the op keeps every element of its input, and else None."""
    axes = source_axes(op, constants)
    if axes is None or CUT_AXIS in axes:
        return None
    dropped = (size for i, size in enumerate(op.inputs[0].shape) if i not in axes)
    return axes if op.type == "Squeeze" or all(x == 1 for x in dropped) else None
