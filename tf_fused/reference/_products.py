"""A matrix product that is safe to follow with a bias, even if it sums over nothing."""

from __future__ import annotations

import tensorflow as tf


def matmul(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """`tf.matmul`, kept apart from a following bias if the summed axis may be empty.

    Grappler would join the two into a oneDNN op, which aborts the process on an empty sum.
    """
    product = tf.matmul(a, b, transpose_b=transpose_b)
    return product if a.shape[-1] else tf.ensure_shape(product, product.shape)
