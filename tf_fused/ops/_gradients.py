"""Registers gradients, and calls a gradient op with arguments taken from its forward op.

The gradient of `Name` is `NameGrad`. It shares inputs and attributes with `Name` by their names,
and its output `dx` is the gradient of the input `x`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tf_fused.base._private import definition_of
from tf_fused.dispatch import gradient_scope

# A gradient or None for each input of an op.
Gradients: TypeAlias = list[tf.Tensor | None]


def _first_input(op: tf.Operation) -> dict[str, Any]:
    return {"operands": op.inputs[:1]}


def gradient_of(
    op_type: str, facts_of: Callable[[tf.Operation], dict[str, Any]] = _first_input
) -> Callable[[Callable[..., Gradients]], Callable[..., Gradients]]:
    """Like `tf.RegisterGradient`, but places the gradient on a device that has the kernels.

    `facts_of` returns, from the forward op, the arguments for `choose` other than the op's name.
    """
    stem = op_type.removeprefix("TfFused").removesuffix("Grad")
    is_method = stem in ("BlockPack", "BlockUnpack", "BlockSoftmax")
    family = "BlockLayout" if is_method else re.sub(r"\B(?=[A-Z])", "_", stem).lower()

    def register(function: Callable[..., Gradients]) -> Callable[..., Gradients]:
        @tf.RegisterGradient(op_type)
        def placed(op: tf.Operation, *upstreams: tf.Tensor) -> Gradients:
            with gradient_scope(family, functools.partial(facts_of, op)):
                return function(op, *upstreams)

        return function

    return register


def _positions(op: tf.Operation) -> dict[str, int | range]:
    """Returns where each named input lies in `op.inputs`. A list of inputs has a range."""
    positions: dict[str, int | range] = {}
    start = 0
    for argument in definition_of(op.type).input_arg:
        if argument.number_attr:
            count = op.get_attr(argument.number_attr)
        elif argument.type_list_attr:
            count = len(op.get_attr(argument.type_list_attr))
        else:
            positions[argument.name] = start
            start += 1
            continue
        positions[argument.name] = range(start, start + count)
        start += count
    return positions


def named_inputs(op: tf.Operation) -> dict[str, Any]:
    """Returns the op's inputs by name, each a tensor or a list of tensors."""
    return {
        name: op.inputs[where] if isinstance(where, int) else [op.inputs[i] for i in where]
        for name, where in _positions(op).items()
    }


def attributes_of(op: tf.Operation, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: op.get_attr(name) for name in names}
    # A graph's op returns a string attribute as bytes, and a tape's op returns it as it was given.
    return {name: x.decode() if isinstance(x, bytes) else x for name, x in values.items()}


def in_input_order(op: tf.Operation, **named: Any) -> Gradients:
    """Orders gradients that are given by name as `op.inputs` is ordered, with None for the rest."""
    gradients: Gradients = [None] * len(op.inputs)
    positions = _positions(op)
    for name, value in named.items():
        where = positions[name]
        gradients[where if isinstance(where, int) else slice(where.start, where.stop)] = value
    return gradients


def backpropagate(
    op: tf.Operation,
    gradient_op: Callable[..., Any],
    attributes: tuple[str, ...] = (),
    **more_inputs: Any,
) -> Gradients:
    """Calls `gradient_op`, and returns a gradient or None for each of `op.inputs`.

    Args:
      op: The forward op.
      gradient_op: The raw gradient op.
      attributes: The names of the attributes of `op` that the gradient op takes too.
      **more_inputs: The gradient op's inputs that `op` does not have. Sparse ones are densified.
    """
    definition = definition_of(op.type + "Grad")
    positions = _positions(op)
    targets: list[int] = []
    for output in definition.output_arg:
        where = positions[output.name.removeprefix("d")]
        targets += [where] if isinstance(where, int) else where

    # Unwanted gradients are skipped. A tape says here which inputs it does not watch. In a graph,
    # the kernel finds out for itself which of its outputs nothing reads.
    unwatched = getattr(op, "skip_input_indices", None) or ()
    gradients: Gradients = [None] * len(op.inputs)
    skip = [i for i, target in enumerate(targets) if target in unwatched]
    if len(skip) == len(targets):
        return gradients

    available = {**named_inputs(op), **tf.nest.map_structure(tf.convert_to_tensor, more_inputs)}
    results = gradient_op(
        **{argument.name: available[argument.name] for argument in definition.input_arg},
        **attributes_of(op, attributes),
        skip=skip,
    )
    for target, result in zip(targets, tf.nest.flatten(results), strict=True):
        if target not in unwatched:
            gradients[target] = result
    return gradients
