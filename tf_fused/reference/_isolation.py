"""Attention's two products, such that an infinity or a NaN reaches only those who see it.

A weight of zero does not hide one from a product. So each product takes its operands' finite part,
and the rest is added where it is seen, forward and backward.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def products(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """`query @ key^T`."""
    finite = tf.matmul(_cleared(query), _cleared(key), transpose_b=True)
    whole = tf.matmul(tf.stop_gradient(query), tf.stop_gradient(key), transpose_b=True)
    return finite + tf.where(tf.math.is_finite(whole), tf.zeros([], whole.dtype), whole)


def weighted_values(weights: tf.Tensor, value: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
    """`weights @ value`, over the visible keys alone."""
    weights = tf.where(visible, weights, tf.zeros([], weights.dtype))
    counts = tf.cast(visible, value.dtype) @ _flags_of_value(value)
    finite = _with_gradient_split(weights @ _cleared(value), counts)
    # Through this factor, a row's own weights learn that its result or its gradient is not finite.
    return finite + _non_finite(counts) * tf.reduce_sum(weights, -1, keepdims=True)


def _finite_part(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(x), x, tf.zeros([], x.dtype))


@tf.custom_gradient
def _cleared(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """The finite part. An operand's gradient does not depend on that operand, so it all passes."""
    return _finite_part(x), tf.identity


def _flags(x: tf.Tensor) -> tf.Tensor:
    """Ones for +inf, and beside them ones for -inf. A NaN has both."""
    return tf.cast(tf.logical_not(tf.concat([x < math.inf, x > -math.inf], -1)), x.dtype)


def _non_finite(counts: tf.Tensor) -> tf.Tensor:
    """From sums of flags, the sum of the numbers that they stand for."""
    infinities = tf.where(counts > 0, tf.constant(math.inf, counts.dtype), tf.zeros_like(counts))
    above, below = tf.split(infinities, 2, -1)
    return above - below


# Backward, the flags of the upstream gradient take the way of the values' flags in reverse.
@tf.custom_gradient
def _flags_of_value(value: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    return _flags(value), _non_finite


@tf.custom_gradient
def _with_gradient_split(output: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    return tf.identity(output), lambda upstream: (_finite_part(upstream), _flags(upstream))
