"""The stock versions that the ops are timed against, as one would write them by hand.

`tf_fused.reference` would be an unfairly slow baseline. It computes half types in float32, and
spends extra products on keeping hidden NaNs out of the results.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# A bias that hides a key, and that is finite even in float16.
_VERY_NEGATIVE = -3e4


def _logits(q: tf.Tensor, k: tf.Tensor) -> tf.Tensor:
    return tf.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, _for_each_head(k, q.shape[2]))


def _mix(weights: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    return tf.einsum("bhqk,bkhd->bqhd", weights, _for_each_head(v, weights.shape[1]))


def _for_each_head(x: tf.Tensor, heads: int) -> tf.Tensor:
    return x if x.shape[2] == heads else tf.repeat(x, heads // x.shape[2], axis=2)


def _distances(q: tf.Tensor) -> np.ndarray:
    """Returns `[L, L]`: each key's position minus each query's."""
    positions = np.arange(q.shape[1], dtype=np.int32)
    return positions - positions[:, None]


def _hiding(visible: np.ndarray, dtype: tf.DType) -> tf.Tensor:
    return tf.constant(np.where(visible, 0, _VERY_NEGATIVE).astype(dtype.as_numpy_dtype))


def causal_attention(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return _mix(tf.nn.softmax(_logits(q, k) + (bias + _hiding(_distances(q) <= 0, q.dtype))), v)


def attention_with_sinks(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, sinks: tf.Tensor) -> tf.Tensor:
    logits, sinks = _logits(q, k), sinks[:, None, None]
    shift = tf.stop_gradient(tf.maximum(tf.reduce_max(logits, -1, keepdims=True), sinks))
    weights = tf.exp(logits - shift)
    totals = tf.reduce_sum(weights, -1, keepdims=True) + tf.exp(sinks - shift)
    return _mix(weights, v) / tf.transpose(totals, [0, 2, 1, 3])


def windowed_attention(
    q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, table: tf.Tensor, window: tuple[int, int]
) -> tf.Tensor:
    distances, reach = _distances(q), table.shape[1] // 2
    entries = np.clip(distances, -reach, reach) + reach
    bias = tf.transpose(tf.gather(tf.transpose(table), entries), [2, 0, 1])
    bias += _hiding((-window[0] <= distances) & (distances <= window[1]), q.dtype)
    return _mix(tf.nn.softmax(_logits(q, k) + bias), v)


def packed_attention(
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    relative_bias: tf.Tensor,
    segment_ids: np.ndarray,
    soft_cap: float,
) -> tf.Tensor:
    """Attention within segments, with a soft cap and ALiBi's bias.

    Each head's slope is read from `relative_bias`, at the entry for a distance of 1.
    """
    slopes = tf.cast(relative_bias[:, relative_bias.shape[1] // 2 + 1, None, None], q.dtype)
    bias = slopes * np.abs(_distances(q)).astype(q.dtype.as_numpy_dtype)
    bias += _hiding(segment_ids == segment_ids[:, None], q.dtype)
    return _mix(tf.nn.softmax(soft_cap * tf.tanh(_logits(q / soft_cap, k)) + bias), v)


def _project(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.nn.bias_add(tf.reshape(x, [-1, x.shape[-1]]) @ kernel, bias)


def _heads_first(y: tf.Tensor, x: tf.Tensor, heads: int) -> tf.Tensor:
    return tf.transpose(tf.reshape(y, [*x.shape[:2], heads, -1]), [0, 2, 1, 3])


def one_projection(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, heads: int) -> list[tf.Tensor]:
    return [_heads_first(y, x, heads) for y in tf.split(_project(x, kernel, bias), 3, -1)]


def three_projections(
    x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, heads: int
) -> list[tf.Tensor]:
    parts = zip(tf.split(kernel, 3, -1), tf.split(bias, 3), strict=True)
    return [_heads_first(_project(x, *part), x, heads) for part in parts]


def gather_and_join(sources: Sequence[tf.Tensor], indices: Sequence[np.ndarray]) -> tf.Tensor:
    return tf.concat([tf.reshape(rows, [-1]) for rows in map(tf.gather, sources, indices)], 0)


def _hidden(query: tf.Tensor, keys: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.tanh((query + bias)[:, :, None] + keys[:, None])


def additive_scores_by_product(
    query: tf.Tensor, keys: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor
) -> tf.Tensor:
    return tf.tensordot(_hidden(query, keys, bias), weight, 1)


def additive_scores_by_sum(
    query: tf.Tensor, keys: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor
) -> tf.Tensor:
    return tf.reduce_sum(weight * _hidden(query, keys, bias), -1)


def cross_entropy(
    hidden: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, labels: np.ndarray
) -> tf.Tensor:
    logits = tf.cast(tf.tensordot(hidden, kernel, 1) + bias, tf.float32)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def expert_by_expert(
    x: tf.Tensor, kernels: tf.Tensor, biases: tf.Tensor, index: np.ndarray
) -> tf.Tensor:
    """Runs one product for each expert.

    `index` is known while tracing, so nothing is sorted at run time, and XLA can compile this.
    """
    order = np.argsort(index, axis=None)
    counts = np.bincount(index.ravel(), minlength=kernels.shape[0])
    groups = tf.split(tf.gather(x[:, 0], order // index.shape[1]), counts)
    products = list(map(_project, groups, tf.unstack(kernels), tf.unstack(biases)))
    return tf.gather(tf.concat(products, 0), np.argsort(order).reshape(index.shape))
