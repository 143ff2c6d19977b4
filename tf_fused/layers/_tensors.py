"""Small steps on tensors that several layers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused.base._broadcasting import broadcast, is_half, with_gradient_for
from tf_fused.base._conversion import accumulator_of, to_tensor
from tf_fused.base._shapes import Size, sizes_of
from tf_fused.layers._masks import get_keras_mask, set_keras_mask


def cast_inputs(tensors: Sequence[tf.Tensor], dtype: str) -> list[tf.Tensor]:
    """Casts the tensors, and keeps their Keras masks. One that is listed twice is cast once."""
    results = {}
    for tensor in tensors:
        if id(tensor) not in results:
            results[id(tensor)] = result = tf.cast(tensor, dtype)
            set_keras_mask(result, get_keras_mask(tensor))
    return [results[id(tensor)] for tensor in tensors]


def to_biases(name: str, biases: Any, compute_dtype: str) -> list[tf.Tensor]:
    """Converts one bias, or a list, for `attention`. No bias is rounded to a half type."""
    dtype = tf.as_dtype(compute_dtype)
    tensors = []
    for bias in biases if isinstance(biases, (list, tuple)) else [biases]:
        if bias is None:
            continue
        if isinstance(bias, (list, tuple, int, float)):
            raise TypeError(f"{name} holds a {type(bias).__name__}, but must be tensors or arrays")
        bias = to_tensor(name, bias)
        if not bias.dtype.is_floating:
            raise TypeError(f"{name} has type {bias.dtype.name}, but must be float")
        tensors.append(bias if bias.dtype == dtype else tf.cast(bias, accumulator_of(dtype)))
    return tensors


def share_batch(tensors: Sequence[tf.Tensor], batch_rank: int) -> list[tf.Tensor]:
    """Broadcasts leading axes of size 1, as a learned query has, since the ops need equal sizes."""
    results = list(tensors)
    for axis in range(batch_rank):
        full = next((x for x in tensors if x.shape[axis] != 1), None)
        for i, tensor in enumerate(results):
            if full is not None and tensor.shape[axis] == 1:
                shape = sizes_of(tensor, tf.int32)
                shape[axis] = sizes_of(full, tf.int32)[axis]
                results[i] = with_batch(tensor, shape)
    return results


def with_batch(x: tf.Tensor, shape: list[Size]) -> tf.Tensor:
    """Broadcasts `x` to a `shape` of int32 sizes, which XLA needs if it knows only their bounds."""
    if x.shape.rank > 5:
        # tf.broadcast_to stops at rank 5.
        sizes = [size if isinstance(size, int) else tf.cast(size, tf.int64) for size in shape]
        return broadcast("an input", x, sizes)
    copies = tf.broadcast_to(x, shape)
    return with_gradient_for(copies, x) if is_half(x) else copies


def masked_softmax(
    logits: tf.Tensor, mask: tf.Tensor | None, axes: Sequence[int] = (-1,)
) -> tf.Tensor:
    """Returns the softmax in at least float32. As in `attention`, a hidden row gives zeros."""
    logits = tf.cast(logits, accumulator_of(logits.dtype))
    if mask is not None:
        logits = tf.where(mask, logits, tf.constant(-np.inf, logits.dtype))
    largest = tf.stop_gradient(tf.reduce_max(logits, axes, keepdims=True))
    powers = tf.exp(logits - tf.maximum(largest, logits.dtype.min))
    return tf.math.divide_no_nan(powers, tf.reduce_sum(powers, axes, keepdims=True))
