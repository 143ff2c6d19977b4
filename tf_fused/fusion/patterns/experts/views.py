"""Says what the axes of an op's inputs are, given those of its result."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import tensorflow as tf

from tf_fused.fusion.analysis.axes import Atoms, Axis, View
from tf_fused.fusion.analysis.operations import PRODUCTS, labels_of, require
from tf_fused.fusion.analysis.size import ONE, Size


def fresh_view(atoms: Atoms, tensor: tf.Tensor) -> View:
    """A view of `tensor` with a new atom for each of its axes."""
    return atoms.view(tensor, list(map(atoms.new_axis, atoms.sizes.of(tensor))))


def elementwise_inputs(atoms: Atoms, view: View) -> list[View]:
    """The views of all inputs of the elementwise op that made `view`."""
    op = view.tensor.op
    # Two ops may not broadcast from the last axis: the older `Select` lines a vector up with the
    # first axis, and `BiasAdd` in the format NCHW with the second.
    if op.type == "Select":
        require(op.inputs[0].shape.rank in (0, len(view.axes)), "its condition is for whole rows")
    if op.type == "BiasAdd":
        require(op.get_attr("data_format") == b"NHWC", "its channels are not last")
    return [atoms.input_of(view, i) for i in range(len(op.inputs))]


def summed_inputs(atoms: Atoms, view: View) -> tuple[list[View], Axis]:
    """The operands of a product or of a reduction, and the new atoms that it sums over."""
    op = view.tensor.op
    *terms, result = labels_of(op) if op.type in PRODUCTS else _labels_of_reduction(atoms, op)
    require(all(len({*x}) == len(x) for x in (*terms, result)), "it takes a diagonal")
    operands = list(zip(terms, op.inputs, map(atoms.sizes.of, op.inputs), strict=False))
    sizes: dict[Hashable, Size] = {}
    for term, _, shape in operands:
        sizes |= {x: sizes.get(x, ONE).broadcast(n) for x, n in zip(term, shape, strict=True)}
    summed = {label: atoms.new_axis(size) for label, size in sizes.items() if label not in result}
    named = dict(zip(result, view.axes, strict=True)) | summed
    views = [
        atoms.view(tensor, [() if n == ONE else named[x] for x, n in zip(term, shape, strict=True)])
        for term, tensor, shape in operands
    ]
    return views, atoms.leaves(*summed.values())


def among(atoms: Atoms, view: View, others: Axis) -> Axis:
    """The atoms of `view` that are among `others`."""
    wanted = atoms.leaves(others)
    return tuple(x for x in atoms.of(view) if x in wanted)


def without(atoms: Atoms, axes: Sequence[Axis], *others: Axis) -> Axis:
    """The atoms of `axes` that are not among `others`."""
    unwanted = atoms.leaves(*others)
    return tuple(x for x in atoms.leaves(*axes) if x not in unwanted)


def _labels_of_reduction(atoms: Atoms, op: tf.Operation) -> list[list[Hashable]]:
    rank, axes = len(atoms.sizes.of(op.inputs[0])), atoms.sizes.constants.integers(op.inputs[1])
    require(axes is not None, "its axes are unknown")
    reduced = {x % rank for x in axes or ()}
    kept = [i for i in range(rank) if i not in reduced or op.get_attr("keep_dims")]
    return [[*range(rank)], [f"kept {i}" if i in reduced else i for i in kept]]
