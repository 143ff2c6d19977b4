"""Attention's options that depend on positions, as tensors over all pairs of query and key."""

from __future__ import annotations

import math

import tensorflow as tf

from tf_fused.base._arguments import Arguments
from tf_fused.base._attention_arguments import UNBOUNDED
from tf_fused.base._shapes import Size, as_shape, expand, sizes_of, with_sizes

_LARGEST = tf.int64.max


class Positions:
    """Computes what causality, the window, the segment ids and the relative bias do to each pair.

    The results broadcast to `[batch, H, Lq, Lk]`, where `batch` merges the leading dimensions.
    """

    def __init__(self, arguments: Arguments, leading: list[Size], queries: Size, keys: Size):
        self._arguments = arguments
        self._leading, self._queries, self._keys = leading, queries, keys

    def visibility(self) -> list[tf.Tensor]:
        """Returns a list of masks. A query sees a key where all of them are True."""
        left, right = self._arguments["window"] or (UNBOUNDED, UNBOUNDED)
        right = 0 if self._arguments["causal"] else right
        rules = []
        # The offset is clamped, so that adding a bound of the window cannot overflow.
        if left != UNBOUNDED:
            rules.append(self._distances() >= tf.maximum(self._offset(), left - _LARGEST) - left)
        if right != UNBOUNDED:
            rules.append(self._distances() <= tf.minimum(self._offset(), _LARGEST - right) + right)
        if self._arguments["query_ids"]:
            query_ids = self._ids("query_ids", self._queries)
            rules.append(tf.equal(query_ids[..., None], self._ids("key_ids", self._keys)[:, None]))
        return [rule[:, None] if rule.shape.rank == 3 else rule for rule in rules]

    def look_up(self, table: tf.Tensor, heads: Size) -> tf.Tensor:
        """Returns the entry of the relative bias `table` for every pair."""
        *outer, size = sizes_of(table)
        reach = size // 2
        table = with_sizes("relative_bias", table, [*outer, 2 * reach + 1])
        table = self._batched("relative_bias", table, heads, size)
        offset = tf.clip_by_value(self._offset(), -_LARGEST // 2, _LARGEST // 2)
        entries = tf.maximum(tf.minimum(self._distances() - offset, reach), -reach) + reach
        terms = tf.gather(table, entries, axis=2, batch_dims=entries.shape.rank - 2)
        # Most pairs read the table's first or last entry. Those two are broadcast instead, because
        # a gather's gradient adds its terms one by one, which loses precision.
        entries = entries[..., None, :, :]
        terms = tf.where(tf.equal(entries, 0), table[..., :1, None], terms)
        return tf.where(tf.equal(entries, size - 1), table[..., -1:, None], terms)

    def _distances(self) -> tf.Tensor:
        queries, keys = (tf.range(size, dtype=tf.int64) for size in (self._queries, self._keys))
        return keys - queries[:, None]

    def _offset(self) -> tf.Tensor:
        """Returns `query_offset` as a scalar, or as `[batch, 1, 1]`."""
        (offset,) = self._arguments["query_offset"] or [tf.zeros([], tf.int64)]
        if offset.shape.rank:
            offset = tf.reshape(with_sizes("query_offset", offset, self._leading), [-1, 1, 1])
        return tf.cast(offset, tf.int64)

    def _ids(self, name: str, length: Size) -> tf.Tensor:
        ids = tf.cast(self._arguments[name][0], tf.int64)
        ids = with_sizes("segment_ids", ids, [*sizes_of(ids)[:-1], length])
        return self._batched("segment_ids", ids, length)

    def _batched(self, name: str, tensor: tf.Tensor, *tail: Size) -> tf.Tensor:
        tensor = expand(name, tensor, [*self._leading, *tail])
        return tf.reshape(tensor, as_shape([math.prod(self._leading), *tail]))
