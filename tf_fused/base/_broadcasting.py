"""Broadcasts whose gradients are summed in float32.

TensorFlow may sum them in the tensor's own type, where 256 + 1 is 256 in bfloat16. These keep the
stock forward op and save nothing wide. In float32 and float64 they are the stock op alone.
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
    if not is_half(x) or (x.shape.is_fully_defined() and _is_known_to_be(shape, x.shape)):
        return expand(name, x, shape)
    return with_gradient_for(expand(name, x, shape), x)


@unconverted
def add(x: tf.Tensor, term: tf.Tensor) -> tf.Tensor:
    """`x + term`, which has the shape of `x`."""
    return _add(x, tf.convert_to_tensor(term)) if is_half(x) else x + term


@unconverted
def multiply(x: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """`x * factor`, which has the shape of `x`."""
    return _multiply(x, tf.convert_to_tensor(factor)) if is_half(x) else x * factor


@unconverted
def where(condition: tf.Tensor, x: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """`tf.where`, whose result has the shape of `x`."""
    return (_where if is_half(x) else tf.where)(condition, x, otherwise)


# ForwardAccumulator takes its tangents from the forward ops, so none of them may stop a gradient.
@tf.custom_gradient
def with_gradient_for(copies: tf.Tensor, source: tf.Tensor) -> _WithGradient:
    """`copies`, a broadcast or a cast of `source`, whose gradient goes straight to that."""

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
    if x.shape.is_fully_defined() and terms.shape.rank is not None:
        shape = x.shape.as_list()
        padded = [1] * (terms.shape.rank - len(shape)) + shape
        axes = [axis for axis, size in enumerate(padded) if size == 1]
    else:
        # XLA can reshape a bounded axis to an int32 size only.
        shape = tf.shape(x, tf.int32)
        axes = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(terms, tf.int32))[0]
    return tf.cast(tf.reshape(tf.reduce_sum(terms, axes), shape), x.dtype)


def _is_known_to_be(sizes: list[Size], shape: tf.TensorShape) -> bool:
    return all(isinstance(size, int) for size in sizes) and sizes == shape.as_list()
