"""Gathers rows from several tensors into one vector."""

from __future__ import annotations

from collections.abc import Sequence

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
def index_select_cat(
    sources: Sequence[TensorLike], indices: Sequence[TensorLike], *, name: str | None = None
) -> tf.Tensor:
    """Returns the rows `sources[i][indices[i]]` of every source, flattened and joined.

    Args:
      sources: Tensors of one float type. They may differ in shape and rank.
      indices: For each source, an int32 or int64 vector of its rows. Repeats are allowed.
      name: A name for the op.

    Returns:
      A vector of all the selected elements, source after source.

    >>> import tf_fused
    >>> matrix, vector = [[1.0, 2.0], [3.0, 4.0]], [5.0, 6.0, 7.0]
    >>> tf_fused.index_select_cat([matrix, vector], [[1], [2, 0]]).numpy()
    array([3., 4., 7., 5.], dtype=float32)
    """
    if not choose("index_select_cat", [sources]).is_kernel:
        return reference.index_select_cat(sources, indices, name=name)
    arguments = _arguments.index_select_cat(sources, indices)
    return raw_ops.tf_fused_index_select_cat(**arguments, name=name)


def _empty_with_shape_of(source: tf.Tensor) -> tf.Tensor:
    """Returns an empty tensor `[0, *source.shape]`, so that the gradient need not keep `source`."""
    if source.shape.is_fully_defined():
        return tf.zeros([0, *source.shape], source.dtype)
    empty = tf.zeros(tf.concat([[0], tf.shape(source, tf.int64)], 0), source.dtype)
    empty.set_shape(tf.TensorShape([0]).concatenate(source.shape))
    return empty


@gradient_of("TfFusedIndexSelectCat")
def _gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return backpropagate(
        op,
        raw_ops.tf_fused_index_select_cat_grad,
        source_shapes=[_empty_with_shape_of(source) for source in named_inputs(op)["sources"]],
        upstream=upstream,
    )


@gradient_of("TfFusedIndexSelectCatGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    inputs = named_inputs(op)
    # Summing such an empty tensor over its first axis gives zeros in the shape of its source.
    sources = higher.filled_in(
        op, directions, lambda i: tf.reduce_sum(inputs["source_shapes"][i], 0)
    )
    selected = raw_ops.tf_fused_index_select_cat(sources=sources, indices=inputs["indices"])
    return in_input_order(op, upstream=selected)
