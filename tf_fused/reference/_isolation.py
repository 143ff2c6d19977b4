"""Attention's two products, written so that a hidden infinity or NaN spreads to no result.

A weight of zero is not enough, since 0 * NaN is NaN. So each product multiplies only the finite
entries, and the others are added afterward to just the results, and gradients, that see them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def products(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Returns `query @ key^T`, whose gradients use only the other operand's finite entries."""
    finite = tf.matmul(_cleared(query), _cleared(key), transpose_b=True)
    whole = tf.matmul(tf.stop_gradient(query), tf.stop_gradient(key), transpose_b=True)
    return finite + tf.where(tf.math.is_finite(whole), tf.zeros([], whole.dtype), whole)


def weighted_values(weights: tf.Tensor, value: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
    """Returns `weights @ value`, summed over the visible keys alone."""
    weights = tf.where(visible, weights, tf.zeros([], weights.dtype))
    counts = tf.cast(visible, value.dtype) @ _flags_of_value(value)
    finite = _with_gradient_split(weights @ _cleared(value), counts)
    # Multiplying by the sum of the weights passes an infinity or a NaN, in a row's result or in its
    # upstream gradient, on to the gradient of that row's weights.
    return finite + _non_finite(counts) * tf.reduce_sum(weights, -1, keepdims=True)


def _finite_part(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(x), x, tf.zeros([], x.dtype))


@tf.custom_gradient
def _cleared(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """Zeroes the infinities and NaNs of `x`, but passes the gradient on to every entry.

    That is right in a product, where an operand's gradient does not depend on its own values.
    """
    return _finite_part(x), tf.identity


def _flags(x: tf.Tensor) -> tf.Tensor:
    """Returns ones where `x` is +inf, joined on the last axis to ones for -inf. A NaN has both."""
    return tf.cast(tf.logical_not(tf.concat([x < math.inf, x > -math.inf], -1)), x.dtype)


def _non_finite(counts: tf.Tensor) -> tf.Tensor:
    """Turns sums of `_flags` into the sums of the flagged numbers: 0, inf, -inf or NaN."""
    infinities = tf.where(counts > 0, tf.constant(math.inf, counts.dtype), tf.zeros_like(counts))
    above, below = tf.split(infinities, 2, -1)
    return above - below


# These two reuse `visible @ flags` in the backward pass. The flags of the upstream gradient flow
# back through that product, and so reach only the values that each query sees.
@tf.custom_gradient
def _flags_of_value(value: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    return _flags(value), _non_finite


@tf.custom_gradient
def _with_gradient_split(output: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    return tf.identity(output), lambda upstream: (_finite_part(upstream), _flags(upstream))
