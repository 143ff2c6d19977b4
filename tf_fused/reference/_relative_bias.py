"""Makes the tables that attention takes as `relative_bias`."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.base._conversion import TensorLike
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import widened

_MOST_DISTANCE = 2**24
_MOST_HEADS = 2**12


@unconverted
def t5_relative_bias(
    weights: TensorLike,
    max_distance: int = 128,
    bidirectional: bool = True,
    name: str | None = None,
) -> tf.Tensor:
    """Returns T5's bias by distance, as a table for attention's `relative_bias`.

    T5 sorts the distances from query to key into buckets, and trains a bias for each. In each
    direction, half of the buckets hold one distance each. The others grow logarithmically, and the
    last holds everything from `max_distance` on, so the table is exact at any length.

    Args:
      weights: `[buckets, H]`, as T5's checkpoints store it. It gets a gradient.
      max_distance: Where the buckets stop growing.
      bidirectional: Whether later keys have buckets of their own, as in the encoder. Otherwise they
        share the first bucket.
      name: A name for the op.

    Returns:
      A tensor of shape `[H, 2 * max_distance + 1]`, in the type of `weights`.

    >>> import tf_fused
    >>> weights = [[0.0], [1.0], [2.0], [3.0]]  # each bucket holds its own number
    >>> tf_fused.t5_relative_bias(weights, max_distance=5, bidirectional=False).numpy()
    array([[3., 3., 2., 2., 1., 0., 0., 0., 0., 0., 0.]], dtype=float32)
    """
    with tf.name_scope(name or "t5_relative_bias"):
        (weights,) = convert.to_floats({"weights": weights})
        reach = _to_count("max_distance", max_distance, _MOST_DISTANCE)
        directions = 2 if convert.to_flag("bidirectional", bidirectional) else 1
        if weights.shape.rank != 2 or (weights.shape[0] or 0) < 2 * directions:
            raise ValueError(
                f"weights has shape {weights.shape}, but must be [buckets, H], with a known number "
                f"of buckets that is {2 * directions} or more"
            )
        count = weights.shape[0] // directions
        offsets = np.arange(-reach, reach + 1)
        if bidirectional:
            buckets = _bucket_of(np.abs(offsets), count, reach) + count * (offsets > 0)
        else:
            buckets = _bucket_of(np.maximum(-offsets, 0), count, reach)
        # The weights are cast to float32, since a bucket's gradient is a sum over many distances.
        table = tf.gather(tf.transpose(widened(weights)), buckets.astype(np.int32), axis=1)
        return tf.cast(table, weights.dtype)


def _bucket_of(distances: np.ndarray, count: int, reach: int) -> np.ndarray:
    exact = count // 2
    if reach <= exact:
        raise ValueError(
            f"max_distance is {reach}, but must be over {exact}, the number of distances that have "
            "a bucket each"
        )
    growth = np.log(np.maximum(distances, exact) / exact) / np.log(reach / exact)
    # The 1e-10 keeps rounding from putting a bucket's first distance, such as 16, in the one
    # before.
    far = exact + np.floor(growth * (count - exact) + 1e-10)
    return np.where(distances < exact, distances, np.minimum(far, count - 1))


@unconverted
def alibi_relative_bias(num_heads: int, max_distance: int, name: str | None = None) -> tf.Tensor:
    """Returns ALiBi's bias, `-slope[h] * |j - p|`, as a table for attention's `relative_bias`.

    Args:
      num_heads: For a power of two `n`, the slopes are `2 ** (-8 * i / n)` for `i` from 1 to `n`.
        Further heads take those that `2 * n` heads would have in between.
      max_distance: The table is exact up to this distance, and constant beyond it.
      name: A name for the op.

    Returns:
      A float32 tensor of shape `[num_heads, 2 * max_distance + 1]`.

    >>> import tf_fused
    >>> tf_fused.alibi_relative_bias(num_heads=8, max_distance=2)[0].numpy().tolist()
    [-1.0, -0.5, 0.0, -0.5, -1.0]
    """
    with tf.name_scope(name or "alibi_relative_bias"):
        heads = _to_count("num_heads", num_heads, _MOST_HEADS)
        reach = _to_count("max_distance", max_distance, _MOST_DISTANCE, least=0)
        regular = 1 << (heads.bit_length() - 1)
        steps = np.concatenate([np.arange(regular) + 1, np.arange(heads - regular) + 0.5])
        slopes = tf.constant(2 ** (-8 * steps[:, None] / regular), tf.float32)
        return slopes * tf.cast(-tf.abs(tf.range(-reach, reach + 1)), tf.float32)


def _to_count(name: str, value: int, most: int, least: int = 1) -> int:
    count = convert.to_int(name, value)
    if not least <= count <= most:
        raise ValueError(f"{name} is {count}, but must be from {least} to {most}")
    return count
