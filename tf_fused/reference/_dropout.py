"""Attention's dropout in stock ops, with the same hash as cc/core/ops/attention/dropout.h."""

from __future__ import annotations

import math

import tensorflow as tf

from tf_fused.base._shapes import Size, as_shape

_GOLDEN_RATIO = 0x9E3779B9


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


def _fold(x: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, _word(shift)))


def _mix(x: tf.Tensor) -> tf.Tensor:
    x = _fold(x, 16) * _word(0x85EBCA6B)
    x = _fold(x, 13) * _word(0xC2B2AE35)
    return _fold(x, 16)


def _absorb(state: tf.Tensor, word: tf.Tensor) -> tf.Tensor:
    for half in tf.unstack(tf.bitcast(word, tf.uint32), 2, axis=-1):
        state = _mix(tf.bitwise.bitwise_xor(state + _word(_GOLDEN_RATIO), half))
    return state


def kept_weights(seed: tf.Tensor, logits_shape: list[Size], rate: float) -> tf.Tensor:
    """Returns a bool tensor of the logits' shape, which is True where dropout keeps the weight."""
    *rows, keys = logits_shape
    first, second = tf.unstack(tf.cast(seed, tf.int64), 2)
    state = _absorb(_absorb(_word(0), first), second)
    row_states = _absorb(state, tf.range(math.prod(rows), dtype=tf.int64))
    columns = tf.cast(tf.range(keys, dtype=tf.int64), tf.uint32) * _word(_GOLDEN_RATIO)
    draws = _mix(tf.bitwise.bitwise_xor(row_states[:, None], columns))
    return tf.reshape(tf.cast(draws, tf.int64) >= int(rate * 2**32), as_shape(logits_shape))
