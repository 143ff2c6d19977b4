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
    """The identity behind one site's result."""

    tensor: tf.Tensor
    # The `private.tape_level` of the result when it was made.
    tape_level: int

    def is_on_a_closed_tape(self) -> bool:
        """Whether a tape that recorded the result has closed, and so keeps the stock gradient."""
        return private.tape_level([self.tensor]) < self.tape_level

    def record(self, source: tf.Tensor) -> None:
        """Tells the open tapes that the junction now copies `source`."""
        if self.tape_level:
            private.record_again([self.tensor], [source], lambda upstream: [upstream])


def is_junction(op: tf.Operation) -> bool:
    return hasattr(op, "is_junction")


def results_of(op: tf.Operation) -> list[tf.Tensor]:
    """The results of `op` as the program and its tapes see them: through any junction."""
    return [getattr(tensor, "junction", tensor) for tensor in op.outputs]


@contextlib.contextmanager
def inserting(
    op_types: Collection[str], wants_one: Callable[[tf.Operation], object]
) -> Iterator[dict[tf.Operation, Junction]]:
    """While open, puts a junction behind each op of `op_types` that `wants_one` accepts.

    It sees the ops that this thread traces, and yields a dict that it fills with their junctions.
    """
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
