"""`additive_scores` in stock ops."""

from __future__ import annotations

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._conversion import TensorLike
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import check, sizes_of, widened, with_sizes


@unconverted
def additive_scores(
    query: TensorLike,
    keys: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """`tf_fused.additive_scores` in stock ops.

    Args:
      The same as for `tf_fused.additive_scores`.

    Returns:
      The scores, `[..., Tq, Tk]`.

    >>> import tf_fused
    >>> query, keys = [[0.0, 0.0]], [[0.0, 0.0], [50.0, 0.0], [50.0, -50.0]]
    >>> tf_fused.reference.additive_scores(query, keys, weight=[3.0, 1.0]).numpy().round(3)
    array([[0., 3., 2.]], dtype=float32)
    """
    with tf.name_scope(name or "additive_scores"):
        arguments = _arguments.additive_scores(query, keys, weight, bias)
        check("AdditiveScores", arguments)
        query, keys = arguments["query"], arguments["keys"]
        *leading, _, channels = sizes_of(query)
        return score(
            query,
            with_sizes("keys", keys, [*leading, sizes_of(keys)[-2], channels]),
            with_sizes("weight", arguments["weight"], [channels]),
            [with_sizes("bias", bias, [channels]) for bias in arguments["bias"]],
        )


def score(query: tf.Tensor, keys: tf.Tensor, weight: tf.Tensor, bias: list[tf.Tensor]) -> tf.Tensor:
    """Computes the scores from arguments that are already converted and checked."""
    query = sum(map(widened, bias), widened(query))
    hidden = tf.tanh(tf.expand_dims(query, -2) + tf.expand_dims(widened(keys), -3))
    return tf.cast(tf.reduce_sum(widened(weight) * hidden, -1), keys.dtype)
