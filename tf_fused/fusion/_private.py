"""What editing a traced graph needs of TensorFlow's private API."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import op_callbacks


def redirect(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that reads `old` read `new`."""
    old.replacement = new
    for consumer in old.consumers():
        for i, given in enumerate(consumer.inputs):
            if given is old:
                set_input(consumer, i, new)


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def position_of(op: tf.Operation) -> int:
    """Grows with each op that is made."""
    return op._id


def is_on_a_tape(tensors: Sequence[tf.Tensor]) -> bool:
    return record.should_record_backprop(list(tensors))


def record_again(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> None:
    """A tape keeps one producer for each tensor: the last that it was told of."""
    record.record_operation_backprop_only("Fused", list(outputs), list(inputs), backward)


@contextlib.contextmanager
def watching_new_ops(callback: Callable[..., Any]) -> Iterator[None]:
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def has_own_gradient(op: tf.Operation) -> bool:
    return "_gradient_op_type" in op.node_def.attr
