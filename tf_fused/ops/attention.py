"""Attention with biases, masks and dropout, which never stores the logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused.base import _attention_arguments, _recomputation
from tf_fused.base._arguments import Arguments
from tf_fused.base._conversion import TensorLike, accumulator_of
from tf_fused.base._hiding import Hiding
from tf_fused.base._library import raw_ops
from tf_fused.base._private import unconverted
from tf_fused.dispatch import choose
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import (
    Gradients,
    attributes_of,
    backpropagate,
    gradient_of,
    named_inputs,
)
from tf_fused.reference._attention import attend, checked_attention

_ATTRIBUTES = (
    "scale",
    "causal",
    "dropout_rate",
    "window",
    "soft_cap",
    "with_logsumexp",
    "hidden_adds",
    "hidden_zeroes",
)


@unconverted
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
    window: tuple[int | None, int | None] | None = None,
    segment_ids: TensorLike | tuple[TensorLike, TensorLike] | None = None,
    relative_bias: TensorLike | None = None,
    soft_cap: float | None = None,
    sinks: TensorLike | None = None,
    return_logsumexp: bool = False,
    name: str | None = None,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Computes `softmax(scale * query @ key^T + sum(biases)) @ value` without storing the logits.

    Query `i` stands at position `p = i + query_offset`, and key `j` at `j`. A query that sees no
    key gives zeros and passes no gradient. Every option combines with every other.

    Args:
      query: `[..., Lq, H, D]`.
      key: `[..., Lk, Hk, D]`, where `Hk` divides `H`. Query head `h` reads head `h // (H // Hk)`.
      value: `[..., Lk, Hk, Dv]`.
      biases: One tensor, or a list of them in which None is skipped. Each broadcasts to the
        logits `[..., H, Lq, Lk]`, and has the query's type or float32.
      mask: Bool, True to attend. It broadcasts like a bias, and has rank 1, 2 or the logits' rank.
      scale: Defaults to `D ** -0.5`.
      causal: Whether a query sees only the keys `j <= p`.
      query_offset: An integer scalar, or one integer for each entry of the leading dimensions.
      dropout_rate: The share of the attention weights to drop, in `[0, 1)`.
      seed: Two integers that fix what is dropped; None draws new ones on every call, and
        `tf.recompute_grad` gets the same ones in both its passes.
      window: `(left, right)`: a query sees only the keys `p - left <= j <= p + right`. Each is 0
        or more, or None for no bound.
      segment_ids: Integers `[..., L]`, or a tuple of the queries' and the keys'. A query sees only
        the keys with its own id.
      relative_bias: A table `[..., H, 2R + 1]` in the query's type or float32, which broadcasts
        over all but its last axis. Adds `table[h, clip(j - p, -R, R) + R]`.
      soft_cap: `c`, over 0. The scaled product `s` becomes `c * tanh(s / c)`, before any bias.
      sinks: `[H]`, in the query's type or float32. One more logit for each head, which takes its
        share of the softmax but has no value to add to the output.
      return_logsumexp: Whether to return the logarithm of the softmax's sum too.
      name: A name for the op.

    Returns:
      A tensor of shape `[..., Lq, H, Dv]`. With `return_logsumexp`, a tuple of that and one of
      shape `[..., Lq, H]` in float32 (float64 for float64), which is -inf where there is no key
      and no sink.

    With equal logits, each causal query gets the mean of the values so far:

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> query = key = tf.zeros([3, 1, 1])  # three tokens, and one head of size 1
    >>> value = tf.reshape([2.0, 4.0, 9.0], [3, 1, 1])
    >>> tf_fused.attention(query, key, value, causal=True)[:, 0, 0].numpy().round(3)
    array([2., 3., 5.], dtype=float32)
    """
    options: dict[str, Any] = {
        "mask": mask,
        "scale": scale,
        "causal": causal,
        "query_offset": query_offset,
        "dropout_rate": dropout_rate,
        "seed": seed,
        "window": window,
        "segment_ids": segment_ids,
        "relative_bias": relative_bias,
        "soft_cap": soft_cap,
        "sinks": sinks,
        "return_logsumexp": return_logsumexp,
    }
    return attention_with_hiding(query, key, value, biases, hiding=None, name=name, **options)


@unconverted
def attention_with_hiding(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    biases: TensorLike | Sequence[TensorLike | None] = (),
    *,
    hiding: Hiding | None,
    name: str | None = None,
    **options: Any,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """`attention`, with the private option `hiding`, which says how hidden keys are treated."""
    arguments = _attention_arguments.attention(query, key, value, biases, hiding=hiding, **options)
    if choose("attention", **_facts_of(arguments)).is_kernel:
        return attention_on_the_kernel(arguments, name)
    with tf.name_scope(name or "attention"):
        return checked_attention(arguments)


def attention_on_the_kernel(
    arguments: Arguments, name: str | None = None
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Runs the native op on converted arguments, for a caller that has already asked `choose`."""
    accumulator = accumulator_of(arguments["query"].dtype)
    results = raw_ops.tf_fused_attention(**arguments, Taccumulator=accumulator, name=name)
    if not arguments["with_logsumexp"]:
        return results.output
    # The gradient op takes the whole gradient of the log-sum-exp through `largest`.
    largest, total = tf.unstack(results.statistics, 2, -1)
    return results.output, largest + tf.math.log(tf.stop_gradient(total))


def _facts_of(arguments: Arguments) -> dict[str, Any]:
    """Returns the arguments with which `choose` is asked about this call."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    options = {
        **{name: arguments[name] for name in ("biases", "mask", "relative_bias", "sinks")},
        "window": arguments["causal"] or arguments["window"],
        "segment_ids": arguments["query_ids"],
        "dropout": float(arguments["dropout_rate"] or 0),
        "soft_cap": arguments["soft_cap"],
        "logsumexp": arguments["with_logsumexp"],
        "hiding": arguments["ceiling"],
    }
    facts = {"operands": [query, key, value], "options": [x for x in options if options[x]]}
    of_query, of_key = query.shape, key.shape
    if min(of_query.rank or 0, of_key.rank or 0) < 3:
        return facts
    *batch, queries, heads, _ = of_query.as_list()
    return facts | {"logits": [*batch, heads, queries, of_key[-3]]}


def _facts_of_op(op: tf.Operation) -> dict[str, Any]:
    return _facts_of(named_inputs(op) | attributes_of(op, _ATTRIBUTES))


@gradient_of("TfFusedAttention", _facts_of_op)
def _gradient(op: tf.Operation, upstream: tf.Tensor, dstatistics: tf.Tensor) -> Gradients:
    with_logsumexp = op.get_attr("with_logsumexp")
    for seed in named_inputs(op)["seed"]:
        upstream = _recomputation.checked(seed, upstream)
    return backpropagate(
        op,
        raw_ops.tf_fused_attention_grad,
        _ATTRIBUTES,
        output=op.outputs[0],
        statistics=op.outputs[1],
        upstream=upstream,
        dlogsumexp=tf.unstack(dstatistics, 2, -1)[:1] if with_logsumexp else [],
    )


@gradient_of("TfFusedAttentionGrad", _facts_of_op)
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    arguments = {**named_inputs(op), **attributes_of(op, _ATTRIBUTES)}
    arguments["with_logsumexp"] = bool(arguments["dlogsumexp"])
    return higher.through_reference(
        op, directions, lambda **trained: attend(arguments | trained), ("upstream", "dlogsumexp")
    )
