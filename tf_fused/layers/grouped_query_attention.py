"""The stand-in for `keras.layers.GroupQueryAttention`."""

from __future__ import annotations

import keras
import tensorflow as tf

from tf_fused.layers._dot_product_attention import DotProductStandIn


@keras.saving.register_keras_serializable("tf_fused")
class GroupedQueryAttention(DotProductStandIn, keras.layers.GroupQueryAttention):
    """`keras.layers.GroupQueryAttention`, without repeating keys or storing attention weights.

    Weight files and results are that layer's, except that dropout draws differently, and that a
    query which sees no key always attends to nothing. `attention_bias` and `segment_ids` are new.

    Args:
      The same as for `keras.layers.GroupQueryAttention`.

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

    >>> import keras
    >>> import numpy as np
    >>> import tensorflow as tf
    >>> import tf_fused
    >>> sizes = {"head_dim": 4, "num_query_heads": 4, "num_key_value_heads": 2}
    >>> stock = keras.layers.GroupQueryAttention(**sizes)
    >>> fused = tf_fused.layers.GroupedQueryAttention(**sizes)
    >>> x = tf.random.normal([1, 5, 8])
    >>> expected = stock(x, x)
    >>> fused.build(x.shape, x.shape)
    >>> fused.set_weights(stock.get_weights())
    >>> np.allclose(fused(x, x), expected, atol=1e-5)
    True
    """

    _KERAS_CLASS = keras.layers.GroupQueryAttention
    _WINDOW_ATTRIBUTE = "sliding_window"
    _GATE_ATTRIBUTE = "use_gate"
    _return_attention_scores: bool

    def _attended_axes(self) -> tuple[int, ...]:
        return (1,)

    def _configured_dropout(self) -> float:
        return self.dropout

    def _head_count_and_size(self) -> tuple[int, int]:
        return self.num_query_heads, self.head_dim

    def _logit_scale(self) -> float:
        return self._inverse_sqrt_head_dim

    def _compute_attention(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        attention_mask: tf.Tensor | None = None,
        training: bool | None = None,
        use_causal_mask: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Runs the kernels for a subclass that has its own `call`, such as one with a cache."""
        call = (query, key, value), attention_mask, training, use_causal_mask
        if not self._return_attention_scores:
            if self._serves_own_call(*call):
                return self._attend(*call), None
            if mask := self._mask_for_keras(*call):
                # Keras may bypass `_masked_softmax` unless it is asked for the scores.
                self._return_attention_scores = True
                try:
                    return super()._compute_attention(query, key, value, mask, False)[0], None
                finally:
                    self._return_attention_scores = False
        return super()._compute_attention(
            query, key, value, attention_mask, training, use_causal_mask=use_causal_mask
        )
