"""Broadcasting ops whose gradients are summed in float32.

The gradient of a broadcast tensor is a long sum. TensorFlow may add it up in the tensor's own type,
and in bfloat16 256 + 1 is 256. These functions run the stock op forward, and keep no float32 copy
for the backward pass. In float32 and float64 they are just the stock op.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tf_fused.base._private import unconverted
from tf_fused.base._shapes import Size, expand, widened

_WithGradient: TypeAlias = tuple[tf.Tensor, Callable[..., Any]]


def is_half(x: tf.Tensor) -> bool:
    return x.dtype in (tf.float16, tf.bfloat16)


@unconverted
def broadcast(name: str, x: tf.Tensor, shape: list[Size]) -> tf.Tensor:
    """Broadcasts `x` to `shape`. Errors call it `name`."""
    if not is_half(x) or (x.shape.is_fully_defined() and _is_known_to_be(shape, x.shape)):
        return expand(name, x, shape)
    return with_gradient_for(expand(name, x, shape), x)


@unconverted
def add(x: tf.Tensor, term: tf.Tensor) -> tf.Tensor:
    """Returns `x + term`, where `term` broadcasts to the shape of `x`."""
    return _add(x, tf.convert_to_tensor(term)) if is_half(x) else x + term


@unconverted
def multiply(x: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Returns `x * factor`, where `factor` broadcasts to the shape of `x`."""
    return _multiply(x, tf.convert_to_tensor(factor)) if is_half(x) else x * factor


@unconverted
def where(condition: tf.Tensor, x: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """Returns `tf.where(condition, x, otherwise)`, where the others broadcast to `x`."""
    return (_where if is_half(x) else tf.where)(condition, x, otherwise)


# The functions below must not use tf.stop_gradient: ForwardAccumulator ignores a custom gradient,
# and differentiates the ops inside.
@tf.custom_gradient
def with_gradient_for(copies: tf.Tensor, source: tf.Tensor) -> _WithGradient:
    """Returns `copies`, a broadcast or a cast of `source`, and sends their gradient to `source`."""

    def gradient(upstream: tf.Tensor) -> tuple[None, tf.Tensor]:
        return None, _summed_like(source, widened(tf.convert_to_tensor(upstream)))

    return tf.identity(copies), gradient


@tf.custom_gradient
def _add(x: tf.Tensor, term: tf.Tensor) -> _WithGradient:
    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        upstream = tf.convert_to_tensor(upstream)
        return upstream, _summed_like(term, widened(upstream))

    return x + term, gradient


@tf.custom_gradient
def _multiply(x: tf.Tensor, factor: tf.Tensor) -> _WithGradient:
    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        upstream = tf.convert_to_tensor(upstream)
        wide = widened(upstream)
        return tf.cast(wide * widened(factor), x.dtype), _summed_like(factor, wide * widened(x))

    return x * factor, gradient


@tf.custom_gradient
def _where(condition: tf.Tensor, x: tf.Tensor, otherwise: tf.Tensor) -> _WithGradient:
    def gradient(upstream: tf.Tensor) -> tuple[None, tf.Tensor, tf.Tensor]:
        upstream, zero = tf.convert_to_tensor(upstream), tf.zeros([], otherwise.dtype)
        rest = widened(tf.where(condition, zero, upstream))
        return None, tf.where(condition, upstream, zero), _summed_like(otherwise, rest)

    return tf.where(condition, x, otherwise), gradient


def _summed_like(x: tf.Tensor, terms: tf.Tensor) -> tf.Tensor:
    """Sums `terms` over the axes along which `x` was broadcast, and casts to the type of `x`."""
    if x.shape.is_fully_defined() and terms.shape.rank is not None:
        shape = x.shape.as_list()
        padded = [1] * (terms.shape.rank - len(shape)) + shape
        axes = [axis for axis, size in enumerate(padded) if size == 1]
    else:
        # Where XLA knows only an upper bound for a size, it can reshape with int32 sizes only.
        shape = tf.shape(x, tf.int32)
        axes = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(terms, tf.int32))[0]
    return tf.cast(tf.reshape(tf.reduce_sum(terms, axes), shape), x.dtype)


def _is_known_to_be(sizes: list[Size], shape: tf.TensorShape) -> bool:
    return all(isinstance(size, int) for size in sizes) and sizes == shape.as_list()
