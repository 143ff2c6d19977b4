"""`attention` in stock ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused.base import _attention_arguments
from tf_fused.base._arguments import Arguments
from tf_fused.base._conversion import TensorLike
from tf_fused.base._hiding import Hiding
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import (
    Size,
    as_shape,
    check,
    check_size,
    expand,
    sizes_of,
    widened,
    with_sizes,
)
from tf_fused.reference import _isolation
from tf_fused.reference._dropout import kept_weights
from tf_fused.reference._positions import Positions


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
    """`tf_fused.attention` in stock ops.

    Args:
      The same as for `tf_fused.attention`.

    Returns:
      The output, `[..., Lq, H, Dv]`, or with `return_logsumexp` that and the log-sum-exp.

    With equal logits, each causal query gets the mean of the values so far:

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> query = key = tf.zeros([3, 1, 1])  # three tokens, and one head of size 1
    >>> value = tf.reshape([2.0, 4.0, 9.0], [3, 1, 1])
    >>> tf_fused.reference.attention(query, key, value, causal=True)[:, 0, 0].numpy().round(3)
    array([2., 3., 5.], dtype=float32)
    """
    return attention_with_hiding(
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
        window=window,
        segment_ids=segment_ids,
        relative_bias=relative_bias,
        soft_cap=soft_cap,
        sinks=sinks,
        return_logsumexp=return_logsumexp,
        hiding=None,
        name=name,
    )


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
    """`attention`, with the private option `hiding`. Unlike the kernels, it skips no key."""
    with tf.name_scope(name or "attention"):
        arguments = _attention_arguments.attention(
            query, key, value, biases, hiding=hiding, **options
        )
        return checked_attention(arguments)


def checked_attention(arguments: Arguments) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Checks converted arguments, and returns what `attention` does."""
    check("Attention", arguments)
    results = _attend(arguments)
    return tuple(results) if arguments["with_logsumexp"] else results[0]


def attend(arguments: Arguments) -> list[tf.Tensor]:
    """Returns a list of the output and, if it is asked for, the log-sum-exp.

    Second derivatives call this. Under `ForwardAccumulator` the arguments' ranks may be unknown,
    and then their leading dimensions are first reshaped into one.
    """
    tensors = [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x)]
    if all(x.shape.rank is not None for x in tensors):
        return _attend(arguments)
    leading, (queries, heads, _) = _split_shape(arguments["query"])
    keys = _split_shape(arguments["value"])[1][0]
    batch = tf.reduce_prod(leading)

    def batched(x: tf.Tensor, *tail: Size) -> tf.Tensor:
        x = tf.broadcast_to(x, tf.concat([leading, as_shape(tail)], 0))
        return tf.reshape(x, as_shape([batch, *tail]))

    ranked = {
        name: batched(arguments[name], *_split_shape(arguments[name])[1])
        for name in ("query", "key", "value")
    }
    for name in ("biases", "hidden_biases"):
        ranked[name] = [batched(widened(x), heads, queries, keys) for x in arguments[name]]
    ranked["mask"] = [batched(x, heads, queries, keys) for x in arguments["mask"]]
    for name, tail in ("query_offset", []), ("query_ids", [queries]), ("key_ids", [keys]):
        ranked[name] = [batched(x, *tail) for x in arguments[name]]
    ranked["query_mask"] = [batched(x, queries) for x in arguments["query_mask"]]
    ranked["relative_bias"] = [
        batched(widened(x), heads, tf.shape(x, tf.int64)[-1]) for x in arguments["relative_bias"]
    ]
    ranked["sinks"] = [tf.reshape(x, [-1]) for x in arguments["sinks"]]
    return [
        tf.reshape(x, tf.concat([leading, tf.shape(x, tf.int64)[1:]], 0))
        for x in _attend(arguments | ranked)
    ]


def _split_shape(x: tf.Tensor) -> tuple[tf.Tensor, list[Size]]:
    shape = tf.shape(x, tf.int64)
    return shape[:-3], tf.unstack(shape[-3:], 3)


def _attend(arguments: Arguments) -> list[tf.Tensor]:
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    *leading, queries, heads, key_size = sizes_of(query)
    *_, keys, key_heads, _ = sizes_of(key)
    value_size = sizes_of(value)[-1]
    key = with_sizes("key", key, [*leading, keys, key_heads, key_size])
    value = with_sizes("value", value, [*leading, keys, key_heads, value_size])

    if not (isinstance(heads, int) and isinstance(key_heads, int)):
        groups = heads // tf.maximum(tf.cast(key_heads, tf.int64), 1)
        query = with_sizes("query", query, [*leading, queries, groups * key_heads, key_size])
    seeds = [with_sizes("seed", seed, [2]) for seed in arguments["seed"]]

    # Stock ops limit the rank, so the leading dimensions are merged into one.
    batch = math.prod(leading)
    logits_shape = [*leading, heads, queries, keys]
    check_size("the logits", logits_shape)

    def like_logits(name: str, term: tf.Tensor) -> tf.Tensor:
        return tf.reshape(expand(name, term, logits_shape), as_shape([batch, heads, queries, keys]))

    def each_bias(name: str) -> list[tf.Tensor]:
        biases = enumerate(arguments[name])
        return [like_logits(f"{name}[{i}]", tf.cast(bias, q.dtype)) for i, bias in biases]

    q, k, v = (_per_query_head(x, batch, heads) for x in (query, key, value))
    positions = Positions(arguments, leading, queries, keys)
    rules = positions.visibility()
    # Zeroing the keys that no query sees keeps a hidden NaN out of the results only if all queries
    # see the same keys. Otherwise the products of `_isolation` are needed.
    isolates = bool(rules) or any(x.shape[-2:-1].num_elements() != 1 for x in arguments["mask"])
    rules += [like_logits("mask", mask) for mask in arguments["mask"]]
    # With hidden biases, hidden keys stay in the softmax. `Hiding` then says whether their products
    # with the query count, and whether their weights do.
    stays = bool(arguments["hidden_biases"])
    if stays and not rules:
        # A rule that hides nothing gives the hidden biases gradients of zero, as the kernels do.
        rules = [tf.constant(True)]
    hides_products = bool(rules) and not (stays and arguments["hidden_adds"])
    hides_values = bool(rules) and (not stays or arguments["hidden_zeroes"])
    zero = tf.zeros([], q.dtype)
    visible = None
    if rules:
        visible = functools.reduce(tf.logical_and, rules)
        visible = tf.broadcast_to(visible, as_shape([batch, heads, queries, keys]))
        # A weight of zero would not cancel a NaN in a hidden key or query.
        seen = tf.expand_dims(tf.reduce_any(visible, -2), -1)
        if hides_products:
            k = tf.where(seen, k, zero)
            q = tf.where(tf.reduce_any(visible, -1, keepdims=True), q, zero)
        if hides_values:
            v = tf.where(seen, v, zero)
    isolates_products, isolates_values = isolates and hides_products, isolates and hides_values

    if arguments["scale"]:
        scale = tf.constant(float(arguments["scale"]), q.dtype)
    else:
        scale = tf.cast(1 / tf.sqrt(tf.maximum(tf.cast(key_size, tf.float64), 1.0)), q.dtype)
    logits = _isolation.products(q, k) if isolates_products else tf.matmul(q, k, transpose_b=True)
    logits *= scale
    if arguments["soft_cap"]:
        cap = float(arguments["soft_cap"])
        if isolates_products:
            # Hidden logits are zeroed, since the gradient of tanh at a NaN would be NaN.
            logits = tf.where(visible, logits, zero)
        logits = cap * tf.tanh(logits / cap)
    # The biases are summed first, so that large ones which cancel do not round the product away.
    tables = [positions.look_up(tf.cast(x, q.dtype), heads) for x in arguments["relative_bias"]]
    if terms := each_bias("biases") + tables:
        logits += functools.reduce(tf.add, terms)
    if stays:
        fill = functools.reduce(tf.add, each_bias("hidden_biases"))
        logits = tf.where(visible, logits, fill if hides_products else fill + logits)
    elif visible is not None:
        logits = tf.where(visible, logits, tf.constant(-math.inf, q.dtype))
    for mask in arguments["query_mask"]:
        mask = with_sizes("query_mask", mask, [*sizes_of(mask)[:-1], queries])
        mask = expand("query_mask", mask, [*leading, queries])
        mask = tf.reshape(mask, as_shape([batch, 1, queries, 1]))
        logits = tf.where(mask, logits, tf.constant(-math.inf, q.dtype))

    weights, sees_nothing = _softmax(logits)
    sinks = [with_sizes("sinks", tf.cast(x, q.dtype), [heads]) for x in arguments["sinks"]]
    if sinks or arguments["with_logsumexp"]:
        share, sums = _share_and_logsumexp(logits, sinks[0][:, None, None] if sinks else None)
        weights = weights * share if sinks else weights
    if stays and hides_values:
        weights = tf.where(visible, weights, zero)
    if rate := float(arguments["dropout_rate"]):
        kept = kept_weights(seeds[0], [batch, heads, queries, keys], rate)
        weights = tf.where(kept, weights / (1 - rate), zero)
    output = _isolation.weighted_values(weights, v, visible) if isolates_values else weights @ v
    output = tf.where(sees_nothing, zero, output)
    output = tf.cast(tf.transpose(output, [0, 2, 1, 3]), query.dtype)
    results = [tf.reshape(output, as_shape([*leading, queries, heads, value_size]))]
    if arguments["with_logsumexp"]:
        sums = tf.transpose(sums[..., 0], [0, 2, 1])
        results.append(tf.reshape(sums, as_shape([*leading, queries, heads])))
    return results


def _per_query_head(x: tf.Tensor, batch: Size, heads: Size) -> tf.Tensor:
    """Turns `[..., L, h, D]` into `[batch, heads, L, D]`, repeating each of the `h` heads."""
    length, own_heads, size = sizes_of(x)[-3:]
    x = tf.transpose(
        tf.reshape(widened(x), as_shape([batch, length, own_heads, size])), [0, 2, 1, 3]
    )
    if isinstance(own_heads, int) and isinstance(heads, int) and own_heads == heads:
        return x
    group = heads // tf.maximum(tf.cast(own_heads, tf.int64), 1)
    x = tf.broadcast_to(x[:, :, None], as_shape([batch, own_heads, group, length, size]))
    return tf.reshape(x, as_shape([batch, heads, length, size]))


def _softmax(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the weights, and which rows are all -inf. Those rows get zeros instead of NaN."""
    sees_nothing = tf.reduce_all(tf.equal(logits, -math.inf), -1, keepdims=True)
    zero = tf.zeros([], logits.dtype)
    logits = tf.where(sees_nothing, zero, logits)
    if logits.shape[-1]:
        weights = tf.nn.softmax(logits)
    else:
        # The gradient of tf.nn.softmax fails on rows of length 0, so rows that may be so are
        # padded.
        padding = tf.where(sees_nothing, zero, zero - math.inf)
        weights = tf.nn.softmax(tf.concat([logits, padding], -1))[..., :-1]
    return tf.where(sees_nothing, zero, weights), sees_nothing


def _share_and_logsumexp(logits: tf.Tensor, sink: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the share of each row's weight that the sink leaves the keys, and the log-sum-exp."""
    zero = tf.zeros([], logits.dtype)
    sink = zero - math.inf if sink is None else sink
    largest = tf.stop_gradient(tf.maximum(tf.reduce_max(logits, -1, keepdims=True), sink))
    is_empty = tf.equal(largest, -math.inf)
    shift = tf.where(is_empty, zero, largest)
    of_keys = tf.reduce_sum(tf.exp(logits - shift), -1, keepdims=True)
    total = tf.where(is_empty, zero + 1, of_keys + tf.exp(sink - shift))
    return of_keys / total, largest + tf.math.log(total)
