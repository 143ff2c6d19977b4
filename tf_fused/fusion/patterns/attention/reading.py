"""What a chain computes, as far as it has been read, and the rules for its two products."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused.fusion.analysis.axes import Atoms, Axis, View
from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import labels_of, require
from tf_fused.fusion.patterns.attention.masks import Masks, Test
from tf_fused.fusion.patterns.attention.terms import Factor, Term

FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


@dataclasses.dataclass(frozen=True)
class Fill:
    """A key that fails `test`, and passes that of each later fill, has the logit `sum(terms)`."""

    test: Test
    terms: tuple[Term, ...]


@dataclasses.dataclass(frozen=True)
class Reading:
    """Each rule takes one and returns the next. Where no fill applies, a logit is

    cap * tanh(scale * factors * query . key) + sum(biases), or without a cap
    scale * factors * query . key + sum(biases).
    """

    facts: Facts
    atoms: Atoms
    masks: Masks
    # The chain's latest tensor, and its axes.
    tensor: tf.Tensor
    layout: tuple[Axis, ...]
    # From the first product. The softmax puts the query first.
    operands: tuple[View, View]
    features: Axis

    scale: float = 1.0
    factors: tuple[Factor, ...] = ()
    cap: float | None = None
    biases: tuple[Term, ...] = ()
    fills: tuple[Fill, ...] = ()
    sink: View | None = None
    sink_is_attached: bool = False
    # The axis whose maximum was subtracted, and the tensors that gave it.
    shifted_axis: Axis | None = None
    side_tensors: tuple[tf.Tensor, ...] = ()

    # From the softmax.
    keys: Axis = ()
    softmax_layout: tuple[Axis, ...] = ()

    # A weight that fails one of these is set to zero.
    kept: tuple[Test, ...] = ()
    noise: tf.Operation | None = None
    dropout_rate: float = 0.0
    output_scale: float = 1.0
    output_factors: tuple[Factor, ...] = ()

    # From the second product, after which `layout` is its result's.
    value: View | None = None
    value_features: Axis = ()

    def but(self, **changes: Any) -> Reading:
        return dataclasses.replace(self, **changes)

    def meeting(self, tensor: tf.Tensor) -> tuple[Reading, View]:
        """`tensor` meets the chain in an elementwise op, which may give the chain more axes."""
        layout, view = self.atoms.broadcast(self.layout, tensor)
        return self.but(layout=layout), view

    def varies_by_key(self, view: View) -> bool:
        return bool({*self.atoms.leaves(self.keys)} & {*self.atoms.of(view)})


def first_product(op: tf.Operation, facts: Facts) -> Reading:
    atoms = Atoms(facts.sizes, facts.uses.can_bypass)
    *terms, result = _plain_labels(op)
    axes: dict[Hashable, Axis] = {}
    left, right = (_operand(atoms, *pair, axes) for pair in zip(op.inputs, terms, strict=True))
    features = atoms.leaves(*(axis for label, axis in axes.items() if label not in result))
    require(all({*features} <= {*atoms.of(x)} for x in (left, right)), "it sums one operand alone")
    layout = tuple(axes[label] for label in result)
    return Reading(
        facts, atoms, Masks(atoms, facts), op.outputs[0], layout, (left, right), features
    )


def second_product(reading: Reading, op: tf.Operation) -> Reading:
    require(not reading.sink_is_attached, "the extra logit has a value")
    atoms, side, labels = reading.atoms, op.inputs[1] is reading.tensor, _plain_labels(op)
    weights, values, result = labels[side], labels[not side], labels[2]
    axes = dict(zip(weights, reading.layout, strict=True))
    summed = [label for label in weights if label not in result and axes[label]]
    require(
        {*atoms.leaves(*map(axes.__getitem__, summed))} == {*atoms.leaves(reading.keys)},
        "the softmax is over another axis than this product sums",
    )
    value = _operand(atoms, op.inputs[not side], values, axes)
    is_paired = {*summed} <= {*values} <= {*weights, *result}
    has_no_other_sum = not any(axes[x] for x in weights if x not in (*result, *summed))
    require(is_paired and has_no_other_sum, "it sums one operand alone")
    return reading.but(
        value=value,
        value_features=atoms.leaves(*(axes[x] for x in values if x not in weights)),
        layout=tuple(axes[label] for label in result),
    )


def _plain_labels(product: tf.Operation) -> list[list[Hashable]]:
    labels = labels_of(product)
    require(all(len(set(x)) == len(x) for x in labels), "it takes a diagonal")
    for tensor in (*product.inputs, *product.outputs):
        require(tensor.dtype in FLOATS, f"{tensor.name} has type {tensor.dtype.name}")
    return labels


def _operand(
    atoms: Atoms, tensor: tf.Tensor, labels: Sequence[Hashable], axes: dict[Hashable, Axis]
) -> View:
    """Adds the operand's labels to `axes`."""
    own = []
    for label, size in zip(labels, atoms.sizes.of(tensor), strict=True):
        axes[label], axis = atoms.meet(axes.get(label, ()), size)
        own.append(axis)
    return atoms.view(tensor, own)
