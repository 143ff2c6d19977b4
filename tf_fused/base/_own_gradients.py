"""Gives a composition of ops a gradient of its own, and tells which inputs a tape records.

`tf.custom_gradient` alone would not do. An eager tape keeps every tensor that is made inside it,
and `ForwardAccumulator` takes its tangents from the inner ops, which it cannot do for a loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf
from tensorflow.python.eager import record

from tf_fused.base._call_stack import trace_opened_a_tape

# From which inputs need a gradient, and an upstream gradient for each result, to a gradient or None
# for each input.
Backward: TypeAlias = Callable[..., list[tf.Tensor | None]]


def taped(tensors: Sequence[tf.Tensor]) -> list[bool]:
    """Whether a tape records each of them, and will do so whenever this code runs.

    A tape that is open around a trace sees the trace's variables too. It does not count, because
    the trace may be called again without it.
    """
    recorded = [record.should_record_backprop([tensor]) for tensor in tensors]
    counts = any(recorded) and (tf.executing_eagerly() or trace_opened_a_tape())
    return recorded if counts else [False] * len(tensors)


def with_own_gradient(
    forward: Callable[..., tuple[list[tf.Tensor], Backward]], inputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Calls `forward(*inputs)`, which returns its results and their `Backward`, hidden from tapes.

    `forward` must read no tensor but its arguments. Its `Backward` must open no tape, since one
    that is opened while `ForwardAccumulator` calls it records nothing.
    """
    # This captures a tensor of an outer graph while the tapes can see that happen.
    inputs = [x if tf.executing_eagerly() else tf.identity(x) for x in inputs]
    recorded = [record.should_record_backprop([x]) for x in inputs]
    every = [True] * len(inputs)
    backwards: list[Backward] = []

    # This part is for `tf.gradients`, and so for a trace that is differentiated later.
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
