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

    Arguments, weight files and results are that layer's, except that dropout draws differently
    and that a query which sees no key always attends to nothing.

    Call arguments:
      attention_bias: A float tensor, or a list of them, to add to the logits. Each broadcasts to
        `[B, H, Lq, Lk]`, and is not rounded to a half type.
      segment_ids: Integers `[B, L]`, or a tuple of the queries' and the keys'. A query sees only
        the keys with its own id.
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
        arguments = query, key, value, attention_mask, training
        # Older versions of Keras lack this argument.
        options = {"use_causal_mask": True} if use_causal_mask else {}
        return super()._compute_attention(*arguments, return_attention_scores, **options)
