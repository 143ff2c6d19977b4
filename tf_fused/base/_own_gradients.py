"""Gives a group of ops one custom gradient, and tells which tensors a tape records.

`tf.custom_gradient` alone is not enough. An eager tape would keep every tensor that the group
makes, and `ForwardAccumulator` would differentiate the ops inside, which fails for a loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf
from tensorflow.python.eager import record

from tf_fused.base._call_stack import trace_opened_a_tape

# A gradient function. It takes a flag for each input, True if that needs a gradient, and then an
# upstream gradient for each result. It returns a gradient or None for each input.
Backward: TypeAlias = Callable[..., list[tf.Tensor | None]]


def taped(tensors: Sequence[tf.Tensor]) -> list[bool]:
    """Returns for each tensor whether a tape records it, and will whenever this code runs.

    A tape that is open around a trace records the trace's variables too. It does not count, because
    the traced function may be called again without it.
    """
    recorded = [record.should_record_backprop([tensor]) for tensor in tensors]
    counts = any(recorded) and (tf.executing_eagerly() or trace_opened_a_tape())
    return recorded if counts else [False] * len(tensors)


def with_own_gradient(
    forward: Callable[..., tuple[list[tf.Tensor], Backward]], inputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Returns the results of `forward(*inputs)`, which tapes record as a single op.

    `forward` returns a list of results and their `Backward`, and must read no tensor but its
    arguments. The `Backward` must open no tape, since a tape that is opened while
    `ForwardAccumulator` calls it records nothing.
    """
    # The identity captures any tensor of an outer graph now, while the tapes still record.
    inputs = [x if tf.executing_eagerly() else tf.identity(x) for x in inputs]
    recorded = [record.should_record_backprop([x]) for x in inputs]
    every = [True] * len(inputs)
    backwards: list[Backward] = []

    # The custom gradient serves `tf.gradients`, and so a trace that is differentiated later.
    @tf.custom_gradient
    def call(*arguments: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
        results, backward = forward(*arguments)
        backwards.append(backward)
        return results, lambda *upstreams: backward(every, *upstreams)

    with record.stop_recording():
        results = call(*inputs)
    name = forward.__name__
    for_tapes, for_tangents = (functools.partial(backwards[0], x) for x in (recorded, every))
    record.record_operation_backprop_only(name, results, inputs, for_tapes)
    record.record_operation_forwardprop_only(name, results, inputs, for_tangents, None)
    return results
