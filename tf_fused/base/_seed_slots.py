"""Lets each call hand a traced function its seeds, although its Python code does not run again.

The function captures a constant for each seed, called a slot. A captured tensor stays an input
through nesting, gradients, XLA and SavedModels, so a call can pass a seed in its place. TensorFlow
has no hook for that, so this wraps the private method that all such calls go through.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

Draw: TypeAlias = Callable[[], tf.Tensor]

# SavedModels hold the next three numbers, so they must never change. A slot is recognized by its
# size and its value, since nothing else about it is saved.
EMPTY = 0x7466_6675_7365_6401
_NOT_OURS = EMPTY + 1
# TensorFlow copies a constant of up to 128 elements into the graph instead of capturing it.
_SIZE = 130


def random_seed() -> tf.Tensor:
    return tf.random.uniform([2], maxval=np.int64(tf.int64.max), dtype=tf.int64)


def add_slot(graph: tf.Graph, draw: Draw | None) -> tf.Tensor:
    """Adds a slot to `graph`, and returns its two integers.

    They are `EMPTY` unless a call fills them with a seed from `draw`. If `draw` is None, the slot
    only tells callers that the function draws a seed of the user's, which cannot be replayed.
    """
    with tf.init_scope():
        slot = tf.constant(np.full(_SIZE, EMPTY if draw else _NOT_OURS, np.int64))
    slot.draw_seed = draw
    return graph.capture(slot, name="seed_slot")[:2]


def fill_slots_with(seed_for: Callable[[Draw | None], tf.Tensor | None]) -> None:
    """Makes every later call of a traced function fill each slot with `seed_for(draw)`.

    `draw` is the one that the slot was added with. A result of None leaves the slot empty.
    """
    call = ConcreteFunction._call_flat

    @functools.wraps(call)
    def call_with_seeds(self: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        slots = vars(self).get("_tf_fused_slots")
        if slots is None:
            slots = self._tf_fused_slots = _slots_among(captured_inputs)
        for position, draw in slots:
            if (seed := seed_for(draw)) is not None:
                captured_inputs = list(captured_inputs)
                captured_inputs[position] = tf.tile(seed, [_SIZE // 2])
        return call(self, tensor_inputs, captured_inputs)

    ConcreteFunction._call_flat = call_with_seeds


def _slots_among(captures: Sequence[Any]) -> list[tuple[int, Draw | None]]:
    slots = []
    for position, x in enumerate(captures):
        if isinstance(x, tf.Tensor) and x.dtype == tf.int64 and x.shape == [_SIZE]:
            value = tf.get_static_value(x)
            if value is not None and value[0] in (EMPTY, _NOT_OURS):
                # A loaded function has lost its layers' generators, and uses the global one.
                default = random_seed if value[0] == EMPTY else None
                slots.append((position, getattr(x, "draw_seed", default)))
    return slots
