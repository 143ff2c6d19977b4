"""A matrix product to which a bias may be added."""

from __future__ import annotations

import tensorflow as tf


def matmul(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """Grappler would join it with the bias into a oneDNN op, which aborts on an empty sum."""
    product = tf.matmul(a, b, transpose_b=transpose_b)
    return product if a.shape[-1] else tf.ensure_shape(product, product.shape)
