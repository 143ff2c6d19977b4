"""Biased attention."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fused import _arguments, reference
from tf_fused._backend import uses_native_kernels
from tf_fused._conversion import TensorLike, accumulator_of
from tf_fused._library import raw_ops
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import (
    Gradients,
    attributes_of,
    backpropagate,
    gradient_of,
    named_inputs,
)
from tf_fused.reference._attention import attend

_ATTRIBUTES = ("scale", "causal", "dropout_rate")


@tf.autograph.experimental.do_not_convert
def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    biases: TensorLike | Sequence[TensorLike | None] = (),
    *,
    mask: TensorLike | None = None,
    scale: float | None = None,
    causal: bool = False,
    query_offset: TensorLike = 0,
    dropout_rate: float = 0.0,
    seed: TensorLike | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Computes `softmax(scale * query @ key^T + sum(biases)) @ value` without storing the logits.

    A query that sees no key gives zeros and passes no gradient.

    Args:
      query: `[..., Lq, H, D]`.
      key: `[..., Lk, Hk, D]`, where `Hk` divides `H`. Query head `h` reads head `h // (H // Hk)`.
      value: `[..., Lk, Hk, Dv]`.
      biases: One tensor, or a list of them in which None is skipped. Each broadcasts to the
        logits `[..., H, Lq, Lk]`, and has the query's type or float32.
      mask: Bool, True to attend. It broadcasts like a bias, and has rank 1, 2 or the logits' rank.
      scale: Defaults to `D ** -0.5`.
      causal: Whether query `i` sees only the keys `j <= i + query_offset`.
      query_offset: An integer scalar, or one integer for each entry of the leading dimensions.
      dropout_rate: The share of the attention weights to drop, in `[0, 1)`.
      seed: Two integers that fix what is dropped; None draws new ones on every call. Under
        `tf.recompute_grad`, pass a seed that was drawn outside, or the two passes disagree.
      name: A name for the op.

    Returns:
      A tensor of shape `[..., Lq, H, Dv]`.
    """
    if not uses_native_kernels(query, key, value, has_heads=True):
        return reference.attention(
            query,
            key,
            value,
            biases,
            mask=mask,
            scale=scale,
            causal=causal,
            query_offset=query_offset,
            dropout_rate=dropout_rate,
            seed=seed,
            name=name,
        )
    arguments = _arguments.attention(
        query, key, value, biases, mask, scale, causal, query_offset, dropout_rate, seed
    )
    accumulator = accumulator_of(arguments["query"].dtype)
    return raw_ops.tf_fused_attention(**arguments, Taccumulator=accumulator, name=name).output


@gradient_of("TfFusedAttention")
def _gradient(op: tf.Operation, upstream: tf.Tensor, _: tf.Tensor) -> Gradients:
    return backpropagate(
        op,
        raw_ops.tf_fused_attention_grad,
        _ATTRIBUTES,
        output=op.outputs[0],
        statistics=op.outputs[1],
        upstream=upstream,
    )


@gradient_of("TfFusedAttentionGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    arguments = {**named_inputs(op), **attributes_of(op, _ATTRIBUTES)}
    return higher.through_reference(op, directions, lambda **trained: attend(arguments | trained))
