"""Computes bounds on the logits at run time, from a few reductions. They have no gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from tf_fused.base._conversion import accumulator_of
from tf_fused.base._hiding import Hiding
from tf_fused.fusion.patterns.attention.hiding import FAINT, Visibility

# A margin on the bound of `query . key`, larger than what rounding can add to it.
_SLACK = 1.01


def hiding_of(
    visibility: Visibility,
    query: tf.Tensor,
    key: tf.Tensor,
    scale: float,
    cap: float | None,
    biases: Sequence[tf.Tensor],
    hidden: Sequence[tf.Tensor],
) -> Hiding | None:
    """Builds the op's `Hiding`, or returns None if no key is hidden by a finite number.

    Its ceiling bounds the logits of the hidden and the faint keys. It is the sum of each term's
    maximum, which holds after rounding too, since rounding keeps the order of numbers.
    """
    if not (hidden or visibility.faint):
        return None
    dtype = accumulator_of(query.dtype)
    largest = functools.cache(lambda i: _largest(biases[i], dtype))

    @functools.cache
    def product() -> tf.Tensor:
        if cap is not None:
            return tf.constant(_SLACK * cap, dtype)
        features = tf.cast(tf.shape(query)[-1], dtype)
        return _SLACK * abs(scale) * features * _magnitude(query, dtype) * _magnitude(key, dtype)

    def own_logit(lowered: dict[int, tf.Tensor]) -> tf.Tensor:
        terms = (lowered[i] if i in lowered else largest(i) for i in range(len(biases)))
        return functools.reduce(tf.add, [*terms, product()])

    ceilings, faint = [], []
    if hidden:
        filled = functools.reduce(tf.add, (_largest(x, dtype) for x in hidden))
        ceilings.append(own_logit({}) + filled if visibility.adds else filled)
    for i in visibility.faint:
        bias = tf.stop_gradient(biases[i])
        faint.append(bias < FAINT)
        low = tf.where(faint[-1], bias, tf.constant(-math.inf, bias.dtype))
        ceilings.append(own_logit({i: _largest(low, dtype)}))
    return Hiding(
        ceiling=tf.stop_gradient(functools.reduce(tf.maximum, ceilings)),
        biases=hidden,
        adds=visibility.adds,
        zeroes=visibility.zeroes,
        faint=functools.reduce(tf.logical_or, faint) if faint else None,
    )


def balancing_factor(left: Sequence[tf.Tensor], right: Sequence[tf.Tensor]) -> tf.Tensor:
    """The power of two p where `product(left) / p` is about as large as `product(right) * p`."""
    dtype = accumulator_of(left[0].dtype)

    def logarithm(factors: Sequence[tf.Tensor]) -> tf.Tensor:
        # A tensor of zeros, or with no elements, counts as one of ones.
        sizes = (_magnitude(x, dtype) for x in factors)
        return tf.add_n([tf.math.log(tf.where(x > 0, x, tf.ones([], dtype))) for x in sizes])

    limit = 1000 if dtype == tf.float64 else 120
    exponent = tf.round((logarithm(left) - logarithm(right)) / math.log(4))
    exponent = tf.clip_by_value(exponent, -limit, limit)
    return tf.stop_gradient(tf.cast(tf.pow(tf.constant(2, dtype), exponent), left[0].dtype))


def _largest(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.reduce_max(tf.stop_gradient(tensor)), dtype)


def _magnitude(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The largest absolute value in `tensor`. Two reductions cost less than storing its `abs`."""
    tensor = tf.stop_gradient(tensor)
    return tf.cast(tf.maximum(tf.reduce_max(tensor), -tf.reduce_min(tensor)), dtype)
