"""Tells `tf.vectorized_map`, and so `tape.jacobian`, to run each native op in a loop.

A call already uses every thread. One call on the whole stack would also change what dropout drops,
and would sum the gradients that each entry is to have for itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from tf_fused.base._broadcasting import is_half, with_gradient_for
from tf_fused.base._library import raw_ops
from tf_fused.base._shapes import widened


def _reader(x: tf.Tensor, stacked: bool) -> Callable[[tf.Tensor], tf.Tensor]:
    """Gives an input's value for one entry."""
    if stacked:
        return lambda i: x[i]
    if not is_half(x):
        return lambda _: x
    # The loop sums a shared input's gradient in the type that it captures.
    wide = widened(x)
    return lambda _: with_gradient_for(x, wide)


def _in_a_loop(given: Any) -> list[Any]:
    op, length = given.op, given.pfor.loop_len_vector
    known = tf.get_static_value(length)
    count = length[0] if known is None else int(known[0])

    readers = [_reader(x, stacked) for x, stacked, _ in given.inputs]

    def run(i: tf.Tensor) -> list[tf.Tensor]:
        inputs = [read(i) for read in readers]
        graph = tf.compat.v1.get_default_graph()
        with graph.device(op.device):
            return list(graph.create_op(op.type, inputs, attrs=dict(op.node_def.attr)).outputs)

    # TensorFlow's own fallback does not bound its loop, and so has no gradient under XLA.
    specs = [tf.TensorSpec(output.shape, output.dtype) for output in op.outputs]
    stacks = tf.map_fn(run, tf.range(count), fn_output_signature=specs)
    return [pfor.wrap(stack, True) for stack in stacks]


for _name in dir(raw_ops):
    if _name.startswith("TfFused"):
        pfor.RegisterPFor(_name)(_in_a_loop)
