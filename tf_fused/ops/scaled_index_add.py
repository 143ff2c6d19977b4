"""Adds scaled rows to chosen rows of a tensor."""

from __future__ import annotations

import tensorflow as tf

from tf_fused import reference
from tf_fused.base import _arguments
from tf_fused.base._conversion import TensorLike
from tf_fused.base._library import raw_ops
from tf_fused.base._private import unconverted
from tf_fused.dispatch import choose
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import (
    Gradients,
    backpropagate,
    gradient_of,
    in_input_order,
    named_inputs,
)


@unconverted
def scaled_index_add(
    input: TensorLike,
    index: TensorLike,
    source: TensorLike,
    scaling: TensorLike | None = None,
    alpha: TensorLike = 1.0,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Returns `input` with `alpha * scaling * source[i]` added to row `index[i]`.

    Args:
      input: `[B, ..., D]`.
      index: `[n]`, int32 or int64, each in `[0, B)`. Repeated indices add up.
      source: `[n, ..., D]`.
      scaling: `[D]`, or None.
      alpha: A number, or a scalar tensor of any float type. It gets no gradient.
      name: A name for the op.

    Returns:
      A new tensor of the shape and the type of `input`.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> input, source = tf.zeros([3, 2]), [[1.0, 2.0]]
    >>> tf_fused.scaled_index_add(input, [2], source, alpha=10.0).numpy().tolist()
    [[0.0, 0.0], [0.0, 0.0], [10.0, 20.0]]
    """
    if not choose("scaled_index_add", [input, source, scaling]).is_kernel:
        return reference.scaled_index_add(input, index, source, scaling, alpha, name=name)
    arguments = _arguments.scaled_index_add(input, index, source, scaling, alpha)
    return raw_ops.tf_fused_scaled_index_add(**arguments, name=name)


@gradient_of("TfFusedScaledIndexAdd")
def _gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    upstream = tf.convert_to_tensor(upstream)
    gradients = backpropagate(op, raw_ops.tf_fused_scaled_index_add_grad, upstream=upstream)
    return [upstream, *gradients[1:]]


@gradient_of("TfFusedScaledIndexAddGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    inputs, along = named_inputs(op), higher.named_directions(op, directions)
    fixed = {"index": inputs["index"], "alpha": inputs["alpha"]}
    add, upstream = raw_ops.tf_fused_scaled_index_add, inputs["upstream"]
    zeros = tf.zeros_like(upstream)
    total = add(input=zeros, source=along["source"], scaling=inputs["scaling"], **fixed)
    if not inputs["scaling"]:
        return in_input_order(op, upstream=total)
    total = add(input=total, source=inputs["source"], scaling=along["scaling"], **fixed)
    dsource, dscaling = raw_ops.tf_fused_scaled_index_add_grad(upstream=upstream, **along, **fixed)
    return in_input_order(op, upstream=total, source=dsource, scaling=dscaling)
