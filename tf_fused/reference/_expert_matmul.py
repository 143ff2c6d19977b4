"""`expert_matmul` as one batched product, whose shapes do not depend on the routing.

A slot is one entry of `index`. The slots are sorted by expert, and each expert's are padded to
whole blocks of `ceil(slots / E)` rows. That makes under `2 * E` blocks, each with one kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._arguments import Arguments
from tf_fused.base._broadcasting import is_half
from tf_fused.base._conversion import TensorLike
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import Size, as_shape, check, one_or, sizes_of, widened, with_sizes
from tf_fused.reference._gather_scatter import checked_index


@unconverted
def expert_matmul(
    x: TensorLike,
    kernels: TensorLike,
    index: TensorLike,
    biases: TensorLike | None = None,
    *,
    transpose_kernels: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """`tf_fused.expert_matmul` in stock ops.

    Args:
      The same as for `tf_fused.expert_matmul`.

    Returns:
      The products, `[..., K, M]`.

    One token goes to the last and the first of three experts:

    >>> import tf_fused
    >>> kernels = [[[10.0]], [[20.0]], [[30.0]]]
    >>> tf_fused.reference.expert_matmul([[2.0]], kernels, index=[2, 0]).numpy()
    array([[60.],
           [20.]], dtype=float32)
    """
    return in_blocks(_arguments.expert_matmul(x, kernels, index, biases, transpose_kernels), name)


def in_blocks(arguments: Arguments, name: str | None) -> tf.Tensor:
    """Computes the op from converted arguments.

    The product keeps the inputs' type, so that tensor cores or AMX can run it.
    """
    with tf.name_scope(name or "expert_matmul"):
        check("ExpertMatmul", arguments)
        x, kernels, biases = _with_agreeing_sizes(arguments)
        *tokens, choices = sizes_of(arguments["index"])
        *_, own_rows, channels = sizes_of(x)
        experts, slots = sizes_of(kernels)[0], math.prod(tokens) * choices

        # XLA drops the check of the index. A slot that is out of range then sends zeros to expert
        # 0.
        index = checked_index("index", tf.reshape(arguments["index"], [-1]), experts)
        is_valid, zero = index < experts, tf.constant(0, tf.int64)
        index = tf.where(is_valid, index, zero)

        height = _at_least_one(_ceil_div(slots, _at_least_one(experts)))
        # The most blocks that any routing needs: each expert is padded by less than one block.
        blocks = (slots + experts * (height - 1)) // height
        places = _places(index, experts, height)
        owners = _scatter(index, places, blocks * height)
        # A block's expert is that of its first row, since the padding comes last.
        owners = tf.reshape(owners, as_shape([blocks, height]))[:, 0]

        # The padding reads an extra row 0 of zeros. That row's gradient, which may be NaN, is
        # dropped.
        rows = tf.reshape(x, as_shape([math.prod(tokens) * own_rows, channels]))
        rows = tf.pad(rows, [[1, 0], [0, 0]])
        sources = 1 + tf.range(slots, dtype=tf.int64) // (choices - own_rows + 1)
        sources = _scatter(tf.where(is_valid, sources, zero), places, blocks * height)

        rows = tf.reshape(_gather(rows, sources), as_shape([blocks, height, channels]))
        y = tf.matmul(rows, _gather(kernels, owners), transpose_b=arguments["transpose_kernels"])
        outputs = sizes_of(y)[-1]
        y = _gather(tf.reshape(y, as_shape([blocks * height, outputs])), places)
        for table in biases:
            y += _gather(table, index)
        y = tf.where(is_valid[:, None], y, tf.zeros([], y.dtype))
        return tf.reshape(y, as_shape([*tokens, choices, outputs]))


def _with_agreeing_sizes(arguments: Arguments) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
    """Returns `x`, the kernels and the biases, after a check at run time of any unknown sizes."""
    x, kernels = arguments["x"], arguments["kernels"]
    *tokens, choices = sizes_of(arguments["index"])
    experts, *matrix = sizes_of(kernels)
    channels, outputs = reversed(matrix) if arguments["transpose_kernels"] else matrix
    x = with_sizes("x", x, [*tokens, one_or(sizes_of(x)[-2], choices), channels])
    return x, kernels, [with_sizes("biases", b, [experts, outputs]) for b in arguments["biases"]]


def _places(index: tf.Tensor, experts: Size, height: Size) -> tf.Tensor:
    """Returns each slot's row, once the slots are sorted by expert and padded to whole blocks."""
    (slots,) = sizes_of(index)
    counts = _scatter(tf.ones([slots], tf.int64), index, experts)
    padding_before = tf.cumsum(-counts % height, exclusive=True)
    order = tf.math.top_k(-index, tf.cast(slots, tf.int32)).indices
    ranks = _scatter(tf.range(slots, dtype=tf.int64), tf.cast(order, tf.int64), slots)
    return ranks + tf.gather(padding_before, index)


def _scatter(values: tf.Tensor, positions: tf.Tensor, size: Size) -> tf.Tensor:
    """Adds `values` at `positions` to a vector of `size` zeros.

    A segment sum would do the same, but in int64 it would move from a GPU to the CPU.
    """
    return tf.scatter_nd(positions[:, None], values, as_shape([size]))


def _ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def _at_least_one(size: Size) -> Size:
    return max(size, 1) if isinstance(size, int) else tf.maximum(size, 1)


def _gather(table: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """`tf.gather`, with a dense gradient that is summed in float32."""
    if is_half(table):
        return _gather_halves(table, index)
    # The reshape changes nothing, but turns the gather's sparse gradient into a dense one.
    return tf.gather(tf.reshape(table, as_shape(sizes_of(table))), index)


# Casting the table to float32 would give the same sums, but would copy every expert's kernel.
@tf.custom_gradient
def _gather_halves(table: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, None]:
        terms = widened(tf.convert_to_tensor(upstream))
        sums = tf.math.unsorted_segment_sum(terms, index, sizes_of(table)[0])
        return tf.cast(sums, table.dtype), None

    return tf.gather(table, index), gradient
