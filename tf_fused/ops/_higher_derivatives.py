"""Differentiates the gradient ops, as second derivatives and `ForwardAccumulator` need.

A gradient op maps inputs `x` and an upstream gradient `u` to `J(x)^T u`, where `J` is the Jacobian.
The gradient that arrives at this result has the shape of `x`, and is called a direction here. So
each op's module differentiates `<u, J(x) direction>`: with the kernels if the op is linear in each
input, and otherwise through the reference.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused.base._private import definition_of
from tf_fused.ops._gradients import Gradients, attributes_of, in_input_order, named_inputs


def filled_in(
    op: tf.Operation, directions: Sequence[Any], zeros: Callable[[int], tf.Tensor]
) -> list[tf.Tensor]:
    """Returns the directions as dense tensors, with `zeros(i)` for a missing or skipped one."""
    skipped = op.get_attr("skip")
    return [
        zeros(i) if direction is None or i in skipped else tf.convert_to_tensor(direction)
        for i, direction in enumerate(directions)
    ]


def named_directions(op: tf.Operation, directions: Sequence[Any]) -> dict[str, Any]:
    """Returns the direction at each result `dx` of a gradient op, under the name `x`, in order."""
    inputs = named_inputs(op)
    names = [output.name.removeprefix("d") for output in definition_of(op.type).output_arg]
    structure = [inputs[name] for name in names]
    flat = tf.nest.flatten(structure)
    dense = filled_in(op, directions, lambda i: tf.zeros_like(flat[i]))
    return dict(zip(names, tf.nest.pack_sequence_as(structure, dense), strict=True))


def of_product(
    op: tf.Operation,
    directions: Sequence[Any],
    product: Callable[..., tf.Tensor],
    gradient_op: Callable[..., Any],
    attributes: tuple[str, ...],
) -> Gradients:
    """Differentiates `op`, the gradient op of a `product` that is linear in each of `a` and `b`."""
    fixed = {**named_inputs(op), **attributes_of(op, attributes)}
    a, b, upstream = (fixed.pop(name) for name in ("a", "b", "upstream"))
    along = named_directions(op, directions)
    da, db = gradient_op(**along, upstream=upstream, **fixed)
    dupstream = product(a=along["a"], b=b, **fixed) + product(a=a, b=along["b"], **fixed)
    return in_input_order(op, a=da, b=db, upstream=dupstream)


def through_reference(
    op: tf.Operation,
    directions: Sequence[Any],
    reference: Callable[..., Any],
    upstream_names: tuple[str, ...] = ("upstream",),
) -> Gradients:
    """Differentiates the gradient op `op` by differentiating `reference` twice.

    `reference` is the forward op in stock ops. It takes by name the inputs whose gradients `op`
    computes, and returns a result for each of `upstream_names`. The tensors that the forward op
    saved for `op` get no gradient, because the reference computes them again from those inputs.
    """
    along = named_directions(op, directions)
    inputs = named_inputs(op)

    def gradients(trained: list[Any], upstreams: list[Any]) -> list[Any]:
        return _pull_back(
            lambda *xs: reference(**dict(zip(along, xs, strict=True))), trained, upstreams
        )

    arguments = [[inputs[name] for name in names] for names in (along, upstream_names)]
    results, dupstreams = _pull_back(gradients, arguments, list(along.values()))
    named = zip([*along, *upstream_names], [*results, *dupstreams], strict=True)
    return in_input_order(op, **dict(named))


def _pull_back(function: Callable[..., Any], arguments: list[Any], upstreams: Any) -> list[Any]:
    """Returns the gradients of `function(*arguments)`, nested as the arguments are."""
    # The arguments are copied, so that a tensor that is given twice gets two gradients.
    arguments = tf.nest.map_structure(tf.identity, arguments)
    sources, upstreams = tf.nest.flatten(arguments), tf.nest.flatten(upstreams)
    zero = tf.UnconnectedGradients.ZERO
    if tf.executing_eagerly():
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = tf.nest.flatten(function(*arguments))
        gradients = tape.gradient(results, sources, upstreams, zero)
    else:
        results = tf.nest.flatten(function(*arguments))
        gradients = tf.gradients(results, sources, upstreams, unconnected_gradients=zero)
    return tf.nest.pack_sequence_as(arguments, [tf.convert_to_tensor(x) for x in gradients])
