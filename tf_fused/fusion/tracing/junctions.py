"""Lets a result be replaced after the program has gone on to use it.

When a call ends, Python variables and open tapes already refer to the stock result. So that result
first passes through an identity, its *junction*, which is all that the program ever sees. A rewrite
points the junction at another tensor, and tells the tapes so.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator

import tensorflow as tf

from tf_fused.fusion.tracing import private


@dataclasses.dataclass(frozen=True)
class Junction:
    tensor: tf.Tensor
    # How many tapes followed the result when it was made; see `private.tape_level`.
    tape_level: int

    def is_on_a_closed_tape(self) -> bool:
        """Whether a tape that recorded it has closed. That tape would keep the stock gradient."""
        return private.tape_level([self.tensor]) < self.tape_level

    def record(self, source: tf.Tensor) -> None:
        if self.tape_level:
            private.record_again([self.tensor], [source], lambda upstream: [upstream])


def is_junction(op: tf.Operation) -> bool:
    return hasattr(op, "is_junction")


def results_of(op: tf.Operation) -> list[tf.Tensor]:
    """What the program and its tapes take for the op's results."""
    return [getattr(tensor, "junction", tensor) for tensor in op.outputs]


@contextlib.contextmanager
def inserting(
    op_types: Collection[str], wants_one: Callable[[tf.Operation], object]
) -> Iterator[dict[tf.Operation, Junction]]:
    """Gives the junctions that it puts behind new ops of these types, on this thread."""
    junctions: dict[tf.Operation, Junction] = {}

    def exchange(result: tf.Tensor) -> tf.Tensor:
        op = result.op
        if op.type not in op_types or not wants_one(op):
            return result
        with private.registered_gradients(op.graph):
            tensor = tf.identity(result, "junction")
        result.junction, tensor.op.is_junction = tensor, True
        junctions[op] = Junction(tensor, private.tape_level(op.inputs))
        return tensor

    with private.watching_new_ops(exchange):
        yield junctions
