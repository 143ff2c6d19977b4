"""The stand-in for `keras.layers.AdditiveAttention`."""

from __future__ import annotations

import keras
import tensorflow as tf

from tf_fused.layers._stand_in import StandIn
from tf_fused.layers._tensors import share_batch
from tf_fused.ops.additive_scores import additive_scores


@keras.saving.register_keras_serializable("tf_fused")
class AdditiveAttention(StandIn, keras.layers.AdditiveAttention):
    """`keras.layers.AdditiveAttention`, without its tensors of size `[B, Tq, Tv, dim]`.

    Arguments, weight files and results are that layer's.
    """

    _KERAS_CLASS = keras.layers.AdditiveAttention
    _REPLACED_METHODS = ("_calculate_scores",)

    def _calculate_scores(self, query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        rank, channels = len(query.shape), query.shape[-1]
        if channels is None or (len(key.shape), key.shape[-1]) != (rank, channels):
            # Only Keras's code broadcasts channels and ranks.
            return super()._calculate_scores(query, key)
        weight = tf.cast(self.scale if self.use_scale else tf.ones([channels]), query.dtype)
        return additive_scores(*share_batch([query, key], rank - 2), weight)
