"""Reads tensors of integers: ranges, the results of a top-k, and the coordinates of a scatter."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tf_fused.fusion.analysis.axes import Atoms, Axis, View
from tf_fused.fusion.analysis.operations import ADDITIONS
from tf_fused.fusion.analysis.size import ONE
from tf_fused.fusion.patterns.experts.views import among, elementwise_inputs, fresh_view

# The integer types that are wide enough for the position of any token or expert.
INDEX_TYPES = (tf.int32, tf.int64)


def range_along(atoms: Atoms, view: View) -> Axis | None:
    """The atoms along which `view` counts 0, 1, 2 and so on, or None if it is no such range."""
    view = _origin(atoms, view, repeats=True)
    op, constants = view.tensor.op, atoms.sizes.constants
    if op.type == "Range":
        is_range = [constants.number(x) for x in op.inputs[::2]] == [0, 1]
    else:
        values = constants.array(view.tensor)
        is_range = values is not None and np.array_equal(values.ravel(), np.arange(values.size))
    # A range of one number could be broadcast along an axis, and would not count along it.
    is_whole = list(map(atoms.size, view.axes)) == atoms.sizes.of(view.tensor)
    return atoms.of(view) if is_range and is_whole and view.tensor.dtype in INDEX_TYPES else None


def names_each_once(atoms: Atoms, index: View, slots: Axis, count: int) -> bool:
    """Whether a token's slots are shown to name different experts, all of which exist."""
    origin = _origin(atoms, index, repeats=False)
    op = origin.tensor.op
    if op.type != "TopKV2" or origin.tensor is not op.outputs[1]:
        return False
    is_along_slots = atoms.leaves(origin.axes[-1]) == atoms.leaves(slots)
    is_whole = atoms.sizes.of(origin.tensor)[-1] == atoms.size(slots)
    return is_along_slots and is_whole and op.inputs[0].shape[-1] == count


def scattered_index(atoms: Atoms, scatter: View, hot: int) -> View | None:
    """The experts that a scatter writes to for each token: its coordinates along the axis `hot`.

    Returns None unless each of its other coordinates is a range over all tokens of that axis.
    """
    op = scatter.tensor.op
    coordinates = _coordinates(atoms, op.inputs[op.type != "ScatterNd"])
    if len(coordinates) != len(scatter.axes):
        return None
    tokens: dict[int, Axis] = {}
    for i, size in enumerate(atoms.sizes.of(scatter.tensor)):
        if i == hot or size == ONE:
            continue
        along = range_along(atoms, coordinates[i])
        if along is None or len(along) != 1 or along[0] in tokens:
            return None
        if atoms.size(along) != size:
            return None
        tokens[along[0]] = scatter.axes[i]
    index = coordinates[hot]
    while merged := [x for y in map(atoms.leaves, index.axes) if y[1:] for x in y if x in tokens]:
        # A token axis whose size may still broadcast must not be merged with another axis, so this
        # goes back to before the reshape that merged it.
        if all(atoms.size([x]) == atoms.size(tokens[x]) for x in merged):
            break
        if not (earlier := atoms.step_back(index)):
            return None
        index = earlier
    if any(atoms.leaves([x]) != (x,) for x in tokens):
        return None
    axes = [atoms.leaves(*(tokens.get(x, (x,)) for x in atoms.leaves(y))) for y in index.axes]
    return atoms.view(index.tensor, axes)


def _coordinates(atoms: Atoms, indices: tf.Tensor) -> list[View]:
    """The tensors that were stacked or joined along the last axis of `indices`."""
    whole = fresh_view(atoms, indices)
    joined = _origin(atoms, whole, repeats=False)
    op, rank = joined.tensor.op, len(joined.axes)
    if op.type == "Pack":
        parts, place = op.inputs, [op.get_attr("axis")]
    elif op.type == "ConcatV2":
        parts, place = op.inputs[:-1], atoms.sizes.constants.integers(op.inputs[-1]) or []
    else:
        return []
    if not place or len(parts) != indices.shape[-1]:
        return []
    axis, last = place[0] % rank, atoms.leaves(whole.axes[-1])
    if not atoms.leaves(joined.axes[axis]) == last == among(atoms, joined, last):
        return []
    if op.type == "ConcatV2" and any(x.shape[axis] != 1 for x in parts):
        return []
    axes = [*joined.axes[:axis], *[()] * (op.type == "ConcatV2"), *joined.axes[axis + 1 :]]
    return [atoms.view(x, axes) for x in parts]


def _origin(atoms: Atoms, view: View, repeats: bool) -> View:
    """Goes back through the ops that change no integer, such as `tf.meshgrid`'s product by 1."""
    while True:
        view = atoms.source(view, repeats, trained=False)
        op = view.tensor.op
        if op.type == "Cast" and {op.inputs[0].dtype, view.tensor.dtype} <= {*INDEX_TYPES}:
            view = atoms.input_of(view, 0)
        elif repeats and op.type in ("Mul", *ADDITIONS):
            numbers = list(map(atoms.sizes.constants.number, op.inputs))
            if (neutral := int(op.type == "Mul")) not in numbers:
                return view
            view = elementwise_inputs(atoms, view)[1 - numbers.index(neutral)]
        else:
            return view
