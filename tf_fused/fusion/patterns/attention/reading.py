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
    """A mask that replaces logits, as `where` does.

    A key that fails `test`, and passes the test of each later fill, has the logit `sum(terms)`.
    """

    test: Test
    terms: tuple[Term, ...]


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a chain computes up to `tensor`. Each rule takes a reading and returns the next.

    With `s = scale * factors * query . key`, a logit to which no fill applies is
    `cap * tanh(s) + sum(biases)`, or without a cap `s + sum(biases)`.
    """

    facts: Facts
    atoms: Atoms
    masks: Masks
    # The chain's latest tensor, and its axes.
    tensor: tf.Tensor
    layout: tuple[Axis, ...]
    # The first product's operands, and the axis that it sums. Once the softmax has been read, the
    # query is the first operand.
    operands: tuple[View, View]
    features: Axis

    # Set by the steps on the logits.
    scale: float = 1.0
    factors: tuple[Factor, ...] = ()
    cap: float | None = None
    biases: tuple[Term, ...] = ()
    fills: tuple[Fill, ...] = ()
    # A sink is one more logit in each row, without a value. It is attached from the concat that
    # appends it to the slice that drops its weight.
    sink: View | None = None
    sink_is_attached: bool = False
    # The axis whose maximum was subtracted, and the tensors that gave it.
    shifted_axis: Axis | None = None
    side_tensors: tuple[tf.Tensor, ...] = ()

    # Set by the softmax: its axis, and all the axes at that point.
    keys: Axis = ()
    softmax_layout: tuple[Axis, ...] = ()

    # Set by the steps on the weights. A weight that fails a test in `kept` is set to zero, and
    # `noise` is the op that draws for dropout.
    kept: tuple[Test, ...] = ()
    noise: tf.Operation | None = None
    dropout_rate: float = 0.0
    output_scale: float = 1.0
    output_factors: tuple[Factor, ...] = ()

    # Set by the second product, after which `layout` is that of its result.
    value: View | None = None
    value_features: Axis = ()

    def but(self, **changes: Any) -> Reading:
        return dataclasses.replace(self, **changes)

    def meeting(self, tensor: tf.Tensor) -> tuple[Reading, View]:
        """Broadcasts `tensor` against the chain. Returns the new reading, and the tensor's view."""
        layout, view = self.atoms.broadcast(self.layout, tensor)
        return self.but(layout=layout), view

    def varies_by_key(self, view: View) -> bool:
        return bool({*self.atoms.leaves(self.keys)} & {*self.atoms.of(view)})


def first_product(op: tf.Operation, facts: Facts) -> Reading:
    """Starts a reading at the product of the query and the key."""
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
    """Ends a reading at the product of the weights and the values."""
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
    """The labels of a product. Raises `Unfusable` if it takes a diagonal, or is not of floats."""
    labels = labels_of(product)
    require(all(len(set(x)) == len(x) for x in labels), "it takes a diagonal")
    for tensor in (*product.inputs, *product.outputs):
        require(tensor.dtype in FLOATS, f"{tensor.name} has type {tensor.dtype.name}")
    return labels


def _operand(
    atoms: Atoms, tensor: tf.Tensor, labels: Sequence[Hashable], axes: dict[Hashable, Axis]
) -> View:
    """Returns the view of a product's operand, and records the atoms of its labels in `axes`."""
    own = []
    for label, size in zip(labels, atoms.sizes.of(tensor), strict=True):
        axes[label], axis = atoms.meet(axes.get(label, ()), size)
        own.append(axis)
    return atoms.view(tensor, own)
