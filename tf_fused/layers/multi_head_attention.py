"""The stand-in for `keras.layers.MultiHeadAttention`."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_fused.layers._dot_product_attention import DotProductStandIn
from tf_fused.layers._masks import get_keras_mask, set_keras_mask


@keras.saving.register_keras_serializable("tf_fused")
class MultiHeadAttention(DotProductStandIn, keras.layers.MultiHeadAttention):
    """`keras.layers.MultiHeadAttention`, without storing the attention weights.

    Weight files and results are that layer's, except that dropout draws differently, and that a
    query which sees no key always attends to nothing. `attention_bias` and `segment_ids` are new.

    Args:
      The same as for `keras.layers.MultiHeadAttention`.

    Call arguments:
      query: `[B, Lq, C]`.
      value: `[B, Lk, Cv]`.
      key: `[B, Lk, Ck]`. Defaults to `value`.
      query_mask: The Keras mask on `query`, which Keras fills in.
      value_mask: The Keras mask on `value`, likewise.
      key_mask: The Keras mask on `key`, likewise.
      attention_mask: Bool `[B, Lq, Lk]`, True to attend.
      return_attention_scores: Whether to return the weights too. Keras's code then runs, and
        stores them.
      training: Whether to apply dropout.
      use_causal_mask: Whether a query sees only the keys up to its own position.
      attention_bias: A float tensor, or a list of them, to add to the logits. Each broadcasts to
        `[B, H, Lq, Lk]` for `H` query heads, and is not rounded to a half type.
      segment_ids: Integers `[B, L]`, or a tuple of the queries' and the keys'. A query sees only
        the keys with its own id.

    Returns:
      The output, by default `[B, Lq, C]`. With `return_attention_scores`, a tuple of that and the
      weights `[B, H, Lq, Lk]`.

    Two sequences that are packed into one row do not see each other:

    >>> import numpy as np
    >>> import tensorflow as tf
    >>> import tf_fused
    >>> layer = tf_fused.layers.MultiHeadAttention(num_heads=2, key_dim=4)
    >>> x = tf.random.normal([1, 5, 8])
    >>> packed = layer(x, x, segment_ids=tf.constant([[0, 0, 0, 1, 1]]))
    >>> np.allclose(packed[:, :3], layer(x[:, :3], x[:, :3]), atol=1e-5)
    True
    """

    _KERAS_CLASS = keras.layers.MultiHeadAttention
    _WINDOW_ATTRIBUTE = "_sliding_window"
    _GATE_ATTRIBUTE = "_use_gate"

    def _attended_axes(self) -> tuple[int, ...]:
        return tuple(self._attention_axes)

    def _configured_dropout(self) -> float:
        return self._dropout

    def _head_count_and_size(self) -> tuple[int, int]:
        return self._num_heads, max(self._key_dim, self._value_dim)

    def _logit_scale(self) -> float:
        return self._inverse_sqrt_key_dim

    def _resolve_query_mask(
        self, inputs: Sequence[tf.Tensor], query_mask: tf.Tensor | None
    ) -> tf.Tensor | None:
        """Returns the mask that the query carries, and clears all inputs' masks, as Keras does."""
        attached = get_keras_mask(inputs[0])
        for tensor in inputs:
            set_keras_mask(tensor, None)
        return attached

    def _compute_attention(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        attention_mask: tf.Tensor | None = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Runs the kernels for a subclass that has its own `call`, such as one with a cache."""
        call = (query, key, value), attention_mask, training, use_causal_mask
        if not return_attention_scores:
            if self._serves_own_call(*call):
                return self._attend(*call), None
            if mask := self._mask_for_keras(*call):
                return super()._compute_attention(query, key, value, mask, False, True)[0], None
        arguments = query, key, value, attention_mask, training, return_attention_scores
        return super()._compute_attention(*arguments, use_causal_mask=use_causal_mask)
