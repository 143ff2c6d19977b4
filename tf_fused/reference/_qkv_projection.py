"""`qkv_projection` in stock ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_fused.base import _arguments, _broadcasting
from tf_fused.base._arguments import Arguments
from tf_fused.base._conversion import TensorLike, accumulator_of, to_flag
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import as_shape, check, sizes_of, with_sizes
from tf_fused.reference._products import matmul


@unconverted
def qkv_projection(
    x: TensorLike,
    kernels: TensorLike | Sequence[TensorLike],
    biases: TensorLike | Sequence[TensorLike | None] | None = None,
    *,
    num_heads: int | None = None,
    heads_first: bool = False,
    with_residual: bool = False,
    name: str | None = None,
) -> tuple[tf.Tensor, ...]:
    """`tf_fused.qkv_projection` in stock ops.

    Args:
      The same as for `tf_fused.qkv_projection`.

    Returns:
      `(query, key, value)`, and `x` after them if `with_residual`.

    >>> import tf_fused
    >>> x, kernel = [[10.0]], [[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]]
    >>> query, key, value = tf_fused.reference.qkv_projection(x, kernel, num_heads=2)
    >>> key.numpy().tolist()  # one token, and two heads of size 1
    [[[30.0], [40.0]]]
    """
    with tf.name_scope(name or "qkv_projection"):
        arguments = _arguments.qkv_projection(x, kernels, biases, num_heads, heads_first)
        dtype = accumulator_of(arguments["x"].dtype)
        return project(arguments, to_flag("with_residual", with_residual), dtype)


def project(arguments: Arguments, with_residual: bool, dtype: tf.DType) -> tuple[tf.Tensor, ...]:
    """Computes the op from converted arguments, with products in `dtype`."""
    check("QkvProjection", arguments)
    x = arguments["x"]
    *tokens, channels = sizes_of(x)
    matrix = tf.reshape(tf.cast(x, dtype), as_shape([math.prod(tokens), channels]))
    bias_of = dict(zip(arguments["bias_owners"], arguments["biases"], strict=True))
    parts = 3 if len(arguments["kernels"]) == 1 else 1
    results = []
    for i, kernel in enumerate(arguments["kernels"]):
        features = sizes_of(kernel)[1:]
        count = arguments["num_heads"]
        if i == 0 and count and len(features) == 2:
            features[0] = count
        if len(features) == 1:
            features[0] -= features[0] % (parts * count)
        kernel = with_sizes(f"kernels[{i}]", kernel, [channels, *features])
        kernel = tf.reshape(tf.cast(kernel, dtype), as_shape([channels, math.prod(features)]))
        y = matmul(matrix, kernel)
        if i in bias_of:
            bias = with_sizes(f"biases[{i}]", bias_of[i], features)
            y = _broadcasting.add(y, tf.reshape(tf.cast(bias, dtype), [-1]))
        heads = features if len(features) == 2 else [count, features[0] // (parts * count)]
        y = tf.reshape(tf.cast(y, x.dtype), as_shape([*tokens, parts, *heads]))
        results += tf.unstack(y, parts, axis=-3)
    if arguments["heads_first"]:
        last = len(tokens)
        results = [tf.transpose(y, [*range(last - 1), last, last - 1, last + 1]) for y in results]
    return (*results, x) if with_residual else tuple(results)
