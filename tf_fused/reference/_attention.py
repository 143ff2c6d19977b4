from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_fused import _arguments
from tf_fused._arguments import Arguments
from tf_fused._conversion import TensorLike
from tf_fused._shapes import (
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
    """`tf_fused.attention` in stock ops."""
    with tf.name_scope(name or "attention"):
        arguments = _arguments.attention(
            query, key, value, biases, mask, scale, causal, query_offset, dropout_rate, seed
        )
        check("Attention", arguments)
        return _attend(arguments)


def attend(arguments: Arguments) -> tf.Tensor:
    """The native op in stock ops. `ForwardAccumulator` may have forgotten the arguments' ranks."""
    tensors = [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x)]
    if all(x.shape.rank is not None for x in tensors):
        return _attend(arguments)
    leading, (queries, heads, _) = _split_shape(arguments["query"])
    keys, _, value_size = _split_shape(arguments["value"])[1]
    batch = tf.reduce_prod(leading)

    def batched(x: tf.Tensor, *tail: Size) -> tf.Tensor:
        x = tf.broadcast_to(x, tf.concat([leading, as_shape(tail)], 0))
        return tf.reshape(x, as_shape([batch, *tail]))

    ranked = {
        name: batched(arguments[name], *_split_shape(arguments[name])[1])
        for name in ("query", "key", "value")
    }
    for name in ("biases", "mask"):
        ranked[name] = [batched(x, heads, queries, keys) for x in arguments[name]]
    ranked["query_offset"] = [batched(x) for x in arguments["query_offset"]]
    output = _attend(arguments | ranked)
    return tf.reshape(output, tf.concat([leading, [queries, heads, value_size]], 0))


def _split_shape(x: tf.Tensor) -> tuple[tf.Tensor, list[Size]]:
    shape = tf.shape(x, tf.int64)
    return shape[:-3], tf.unstack(shape[-3:], 3)


def _attend(arguments: Arguments) -> tf.Tensor:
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

    # Stock ops limit the rank, so the leading dimensions become one.
    batch = math.prod(leading)
    logits_shape = [*leading, heads, queries, keys]
    check_size("the logits", logits_shape)

    def like_logits(name: str, term: tf.Tensor) -> tf.Tensor:
        return tf.reshape(expand(name, term, logits_shape), as_shape([batch, heads, queries, keys]))

    q, k, v = (_per_query_head(x, batch, heads) for x in (query, key, value))
    visible = _visible(arguments, logits_shape)
    # Then it is not enough to clear the keys that no query sees.
    isolates = visible is not None and visible.shape[-2:-1].num_elements() != 1
    if visible is not None:
        # A weight of zero would not cancel a NaN in a hidden key or query.
        visible = like_logits("mask", visible)
        seen = tf.reduce_any(visible, -2)[..., None]
        k, v = (tf.where(seen, x, tf.zeros([], x.dtype)) for x in (k, v))
        q = tf.where(tf.reduce_any(visible, -1, keepdims=True), q, tf.zeros([], q.dtype))

    if arguments["scale"]:
        scale = tf.constant(float(arguments["scale"]), q.dtype)
    else:
        scale = tf.cast(1 / tf.sqrt(tf.maximum(tf.cast(key_size, tf.float64), 1.0)), q.dtype)
    logits = (_isolation.products(q, k) if isolates else tf.matmul(q, k, transpose_b=True)) * scale
    for i, bias in enumerate(arguments["biases"]):
        logits += like_logits(f"biases[{i}]", tf.cast(bias, q.dtype))
    if visible is not None:
        logits = tf.where(visible, logits, tf.constant(-math.inf, q.dtype))

    weights, sees_nothing = _softmax(logits)
    if rate := float(arguments["dropout_rate"]):
        kept = kept_weights(seeds[0], [batch, heads, queries, keys], rate)
        weights = tf.where(kept, weights / (1 - rate), tf.zeros([], q.dtype))
    output = _isolation.weighted_values(weights, v, visible) if isolates else weights @ v
    output = tf.where(sees_nothing, tf.zeros([], q.dtype), output)
    output = tf.cast(tf.transpose(output, [0, 2, 1, 3]), query.dtype)
    return tf.reshape(output, as_shape([*leading, queries, heads, value_size]))


def _per_query_head(x: tf.Tensor, batch: Size, heads: Size) -> tf.Tensor:
    """`[..., L, h, D]` as `[batch, heads, L, D]`, with each of the `h` heads repeated."""
    length, own_heads, size = sizes_of(x)[-3:]
    x = tf.transpose(
        tf.reshape(widened(x), as_shape([batch, length, own_heads, size])), [0, 2, 1, 3]
    )
    if isinstance(own_heads, int) and isinstance(heads, int) and own_heads == heads:
        return x
    group = heads // tf.maximum(tf.cast(own_heads, tf.int64), 1)
    x = tf.broadcast_to(x[:, :, None], as_shape([batch, own_heads, group, length, size]))
    return tf.reshape(x, as_shape([batch, heads, length, size]))


def _visible(arguments: Arguments, logits_shape: list[Size]) -> tf.Tensor | None:
    """What broadcasts to the logits and is True where a query sees a key; None if all do."""
    mask = arguments["mask"][0] if arguments["mask"] else None
    if not arguments["causal"]:
        return mask
    *leading, _, queries, keys = logits_shape
    distance = tf.range(keys, dtype=tf.int64) - tf.range(queries, dtype=tf.int64)[:, None]
    offset = tf.zeros([], tf.int64)
    for given in arguments["query_offset"]:
        offset = tf.cast(given, tf.int64)
        if offset.shape.rank:
            offset = tf.reshape(with_sizes("query_offset", offset, leading), [-1, 1, 1])
    causal = distance <= offset
    if offset.shape.rank:
        causal = tf.reshape(causal, as_shape([*leading, 1, queries, keys]))
    if mask is None:
        return causal
    return expand("query_offset", causal, logits_shape) & expand("mask", mask, logits_shape)


def _softmax(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The weights, and which rows are all -inf. Those get zeros, where tf.nn.softmax gives NaN."""
    sees_nothing = tf.reduce_all(tf.equal(logits, -math.inf), -1, keepdims=True)
    zero = tf.zeros([], logits.dtype)
    weights = tf.nn.softmax(tf.where(sees_nothing, zero, logits))
    return tf.where(sees_nothing, zero, weights), sees_nothing
