"""Tells `tf.vectorized_map`, and so `tape.jacobian`, to run each native op in a loop.

A loop loses little, because each call already uses every thread. A single call on the whole batch
would change what dropout drops, and would add up gradients that each entry needs separately.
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
    """Returns a function from an entry's number to its value of the input `x`.

    If `stacked`, `x` has a row for each entry. Otherwise all entries share it.
    """
    if stacked:
        return lambda i: x[i]
    if not is_half(x):
        return lambda _: x
    # A loop sums a shared input's gradient in the type that it captured, so it captures float32.
    wide = widened(x)
    return lambda _: with_gradient_for(x, wide)


def _in_a_loop(given: Any) -> list[Any]:
    """Runs the op `given.op` once for each entry, and stacks the results."""
    op, length = given.op, given.pfor.loop_len_vector
    known = tf.get_static_value(length)
    count = length[0] if known is None else int(known[0])

    readers = [_reader(x, stacked) for x, stacked, _ in given.inputs]

    def run(i: tf.Tensor) -> list[tf.Tensor]:
        inputs = [read(i) for read in readers]
        graph = tf.compat.v1.get_default_graph()
        with graph.device(op.device):
            return list(graph.create_op(op.type, inputs, attrs=dict(op.node_def.attr)).outputs)

    # TensorFlow's own fallback loop has no maximum count, and so has no gradient under XLA.
    specs = [tf.TensorSpec(output.shape, output.dtype) for output in op.outputs]
    stacks = tf.map_fn(run, tf.range(count), fn_output_signature=specs)
    return [pfor.wrap(stack, True) for stack in stacks]


for _name in dir(raw_ops):
    if _name.startswith("TfFused"):
        pfor.RegisterPFor(_name)(_in_a_loop)
