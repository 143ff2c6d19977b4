"""Tells `tf.vectorized_map`, and so `tape.jacobian`, to run each native op in a loop.

A call already uses every thread. One call on the whole stack would also change what dropout drops,
and would sum the gradients that each entry is to have for itself.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from tf_fused._library import raw_ops


def _in_a_loop(given: Any) -> list[Any]:
    op, length = given.op, given.pfor.loop_len_vector
    known = tf.get_static_value(length)
    count = length[0] if known is None else int(known[0])

    def run(i: tf.Tensor) -> list[tf.Tensor]:
        inputs = [x[i] if stacked else x for x, stacked, _ in given.inputs]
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
