"""The stand-in for `keras.layers.AdditiveAttention`."""

from __future__ import annotations

import keras
import tensorflow as tf

from tf_fused.base._shapes import sizes_of
from tf_fused.layers._stand_in import StandIn
from tf_fused.layers._tensors import share_batch, with_batch
from tf_fused.ops.additive_scores import additive_scores


@keras.saving.register_keras_serializable("tf_fused")
class AdditiveAttention(StandIn, keras.layers.AdditiveAttention):
    """`keras.layers.AdditiveAttention`, without its tensors of size `[B, Tq, Tv, dim]`.

    Weight files and results are that layer's.

    Args:
      The same as for `keras.layers.AdditiveAttention`.

    Call arguments:
      inputs: A list of the query `[B, Tq, dim]`, the value `[B, Tv, dim]`, and optionally the key
        `[B, Tv, dim]`, which defaults to the value.
      mask: A list of the query's mask `[B, Tq]` and the value's `[B, Tv]`.
      training: Whether to apply dropout.
      return_attention_scores: Whether to return the weights too.
      use_causal_mask: Whether a query sees only the keys up to its own position.

    Returns:
      The output `[B, Tq, dim]`. With `return_attention_scores`, a tuple of that and the weights
      `[B, Tq, Tv]`.

    With equal keys, the result is the mean of the values:

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> query, key = tf.ones([1, 1, 1]), tf.ones([1, 2, 1])
    >>> value = tf.constant([[[2.0], [4.0]]])
    >>> tf_fused.layers.AdditiveAttention()([query, value, key]).numpy().round(3)
    array([[[3.]]], dtype=float32)
    """

    _KERAS_CLASS = keras.layers.AdditiveAttention
    _REPLACED_METHODS = ("_calculate_scores",)

    def _calculate_scores(self, query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        rank, channels = len(query.shape), query.shape[-1]
        if channels is None or (len(key.shape), key.shape[-1]) != (rank, channels):
            # Only Keras's code broadcasts channels and ranks.
            return super()._calculate_scores(query, key)
        if self._runs_the_code_of_keras("additive_scores", [query, key], [query]):
            return super()._calculate_scores(query, key)
        weight = tf.cast(self.scale if self.use_scale else tf.ones([channels]), query.dtype)
        if not (query.shape[:-2] + key.shape[:-2]).is_fully_defined():
            query, key = _with_batch_of(query, key), _with_batch_of(key, query)
        return additive_scores(*share_batch([query, key], rank - 2), weight)


def _with_batch_of(x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """Broadcasts to `other` those leading axes of `x` whose size turns out to be 1 at run time.

    If there are none, this copies nothing.
    """
    own, others = tf.shape(x)[:-2], tf.shape(other)[:-2]
    # Where XLA knows only an upper bound for a size, broadcast_dynamic_shape gives the bound. So
    # such a size, which tf.broadcast_to could not repeat, stays as it is, and the op checks it.
    is_one = tf.cast(tf.equal(tf.broadcast_dynamic_shape(own, own), 1), own.dtype)
    batch = is_one * others + (1 - is_one) * own
    return with_batch(x, tf.unstack(batch, x.shape.rank - 2) + sizes_of(x, tf.int32)[-2:])
