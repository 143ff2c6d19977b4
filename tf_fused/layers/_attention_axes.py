"""Runs attention over several axes, or an inner one, by reshaping them into one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused.base._broadcasting import is_half, with_gradient_for
from tf_fused.base._shapes import Size, sizes_of
from tf_fused.layers._tensors import share_batch
from tf_fused.ops.attention import attention_with_hiding


def attend_over(
    axes: Sequence[int],
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    biases: Sequence[tf.Tensor],
    mask: tf.Tensor | None,
    **options: Any,
) -> tf.Tensor:
    """Runs `attention_with_hiding` among all positions along `axes` of `[..., H, D]` tensors.

    The biases and the mask broadcast to `[other axes..., H, query axes..., key axes...]`.
    """
    rank = query.shape.rank
    batch_axes = [axis for axis in range(rank - 2) if axis not in axes]
    order = [*batch_axes, *axes, rank - 2, rank - 1]
    batch_rank = len(batch_axes)
    query, key, value = share_batch([_permute(x, order) for x in (query, key, value)], batch_rank)
    if len(axes) == 1:
        result = attention_with_hiding(query, key, value, biases, mask=mask, **options)
    else:
        query_shape, key_shape = sizes_of(query, tf.int32), sizes_of(key, tf.int32)
        grids = query_shape[batch_rank:-2], key_shape[batch_rank:-2]
        result = attention_with_hiding(
            *(_merge_positions(x, batch_rank) for x in (query, key, value)),
            [_merge_pairs(bias, *grids) for bias in biases],
            mask=None if mask is None else _merge_pairs(mask, *grids),
            **options,
        )
        result = tf.reshape(result, [*query_shape[:-1], value.shape[-1]])
    return _permute(result, np.argsort(order).tolist())


def _permute(tensor: tf.Tensor, order: list[int]) -> tf.Tensor:
    return tensor if order == sorted(order) else tf.transpose(tensor, order)


def _merge_positions(tensor: tf.Tensor, batch_rank: int) -> tf.Tensor:
    shape = sizes_of(tensor, tf.int32)
    return tf.reshape(tensor, [*shape[:batch_rank], math.prod(shape[batch_rank:-2]), *shape[-2:]])


def _merge_pairs(tensor: tf.Tensor, query_grid: list[Any], key_grid: list[Any]) -> tf.Tensor:
    """Reshapes a bias or a mask from `[..., query axes..., key axes...]` to `[..., Lq, Lk]`.

    `Lq` or `Lk` stays 1 if all of its axes have size 1.
    """
    count = len(query_grid)
    tensor = tensor[(None,) * max(0, 2 * count - tensor.shape.rank) + (...,)]
    leading = sizes_of(tensor, tf.int32)[: -2 * count]
    sides = tensor.shape[-2 * count : -count], tensor.shape[-count:]
    queries, keys = (
        [1] * count if side.num_elements() == 1 else grid
        for side, grid in zip(sides, (query_grid, key_grid), strict=True)
    )
    source = tensor
    for axis, size in enumerate([*queries, *keys], len(leading)):
        tensor = _stretch(tensor, axis, size)
    if is_half(tensor) and tensor is not source:
        tensor = with_gradient_for(tensor, source)
    return tf.reshape(tensor, [*leading, math.prod(queries), math.prod(keys)])


def _stretch(tensor: tf.Tensor, axis: int, size: Size) -> tf.Tensor:
    """Broadcasts one axis to `size`.

    `tf.broadcast_to` stops at rank 5. Tiling by `size // own` fails where XLA knows only an upper
    bound for a size, so an axis of unknown size is gathered.
    """
    own = sizes_of(tensor, tf.int32)[axis]
    if isinstance(own, int) and isinstance(size, int) and own == size:
        return tensor
    if isinstance(own, int) and own == 1:
        return tf.tile(tensor, [size if i == axis else 1 for i in range(tensor.shape.rank)])
    fits = tf.equal(own, 1) | tf.equal(own, size)
    message = ["a mask or a bias has size", own, "along an attended axis of size", size]
    with tf.control_dependencies([tf.debugging.Assert(fits, message)]):
        return tf.gather(tensor, tf.minimum(tf.range(size), own - 1), axis=axis)
