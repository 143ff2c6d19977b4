"""Additive (Bahdanau) attention scores."""

from __future__ import annotations

import tensorflow as tf

from tf_fused import reference
from tf_fused.base import _arguments
from tf_fused.base._conversion import TensorLike
from tf_fused.base._library import raw_ops
from tf_fused.base._private import unconverted
from tf_fused.dispatch import choose
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import Gradients, backpropagate, gradient_of
from tf_fused.reference._additive_scores import score


@unconverted
def additive_scores(
    query: TensorLike,
    keys: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Computes `sum(weight * tanh(query[..., i, :] + keys[..., j, :] + bias))` for all `i`, `j`.

    Nothing of size `Tq * Tk * N` is stored, forward or backward.

    Args:
      query: `[..., Tq, N]`.
      keys: `[..., Tk, N]`, with the same leading dimensions.
      weight: `[N]`.
      bias: `[N]`, or None.
      name: A name for the op.

    Returns:
      A tensor of shape `[..., Tq, Tk]`.

    >>> import tf_fused
    >>> query, keys = [[0.0, 0.0]], [[0.0, 0.0], [50.0, 0.0], [50.0, -50.0]]
    >>> tf_fused.additive_scores(query, keys, weight=[3.0, 1.0]).numpy().round(3)
    array([[0., 3., 2.]], dtype=float32)
    """
    if not choose("additive_scores", [query, keys, weight, bias]).is_kernel:
        return reference.additive_scores(query, keys, weight, bias, name=name)
    arguments = _arguments.additive_scores(query, keys, weight, bias)
    return raw_ops.tf_fused_additive_scores(**arguments, name=name)


@gradient_of("TfFusedAdditiveScores")
def _gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return backpropagate(op, raw_ops.tf_fused_additive_scores_grad, upstream=upstream)


@gradient_of("TfFusedAdditiveScoresGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    return higher.through_reference(op, directions, score)
