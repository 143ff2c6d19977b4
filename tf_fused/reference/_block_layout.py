"""The methods of `BlockLayout` in stock ops."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._block_pattern import BlockPattern
from tf_fused.base._conversion import TensorLike
from tf_fused.base._shapes import Size, as_shape, check, sizes_of, widened, with_sizes


def pack(layout: BlockPattern, dense: TensorLike, name: str | None = None) -> tf.Tensor:
    with tf.name_scope(name or "block_pack"):
        arguments = _arguments.block_layout(layout, dense=dense)
        check("BlockPack", arguments)
        leading = sizes_of(arguments["dense"])[:-2]
        dense = with_sizes("dense", arguments["dense"], [*leading, *layout.shape])
        (rows, columns), size = layout.block_mask.shape, layout.block_size
        batch = math.prod(leading)
        grid = tf.reshape(dense, as_shape([batch, rows, size, columns, size]))
        grid = tf.transpose(grid, [1, 3, 0, 2, 4])
        every = tf.reshape(grid, as_shape([rows * columns, batch, size, size]))
        return _restore(tf.gather(every, np.flatnonzero(layout.block_mask)), leading, layout)


def unpack(layout: BlockPattern, blocks: TensorLike, name: str | None = None) -> tf.Tensor:
    with tf.name_scope(name or "block_unpack"):
        blocks, leading = _blocks_first("BlockUnpack", layout, blocks)
        (rows, columns), size = layout.block_mask.shape, layout.block_size
        kept = np.flatnonzero(layout.block_mask)
        every = tf.math.unsorted_segment_sum(blocks, kept, rows * columns)
        grid = tf.reshape(every, as_shape([rows, columns, math.prod(leading), size, size]))
        return tf.reshape(tf.transpose(grid, [2, 0, 3, 1, 4]), as_shape([*leading, *layout.shape]))


def softmax(layout: BlockPattern, blocks: TensorLike, name: str | None = None) -> tf.Tensor:
    with tf.name_scope(name or "block_softmax"):
        blocks, leading = _blocks_first("BlockSoftmax", layout, blocks)
        logits = widened(blocks)
        rows, count = np.nonzero(layout.block_mask)[0], len(layout.block_mask)
        # The row's maximum is kept finite, so that a row of -inf gives zeros and not NaN.
        largest = tf.math.unsorted_segment_max(tf.reduce_max(logits, -1, True), rows, count)
        largest = tf.stop_gradient(tf.maximum(largest, logits.dtype.min))
        powers = tf.exp(logits - tf.gather(largest, rows))
        total = tf.math.unsorted_segment_sum(tf.reduce_sum(powers, -1, True), rows, count)
        weights = tf.math.divide_no_nan(powers, tf.gather(total, rows))
        return _restore(tf.cast(weights, blocks.dtype), leading, layout)


def _blocks_first(
    op: str, layout: BlockPattern, blocks: TensorLike
) -> tuple[tf.Tensor, list[Size]]:
    """Returns the blocks as `[num_blocks, batch, size, size]`, and the sizes that make `batch`."""
    arguments = _arguments.block_layout(layout, blocks=blocks)
    check(op, arguments)
    leading = sizes_of(arguments["blocks"])[:-3]
    tail = [layout.num_blocks, layout.block_size, layout.block_size]
    blocks = with_sizes("blocks", arguments["blocks"], leading + tail)
    blocks = tf.reshape(blocks, as_shape([math.prod(leading), *tail]))
    return tf.transpose(blocks, [1, 0, 2, 3]), leading


def _restore(blocks: tf.Tensor, leading: list[Size], layout: BlockPattern) -> tf.Tensor:
    shape = [*leading, layout.num_blocks, layout.block_size, layout.block_size]
    return tf.reshape(tf.transpose(blocks, [1, 0, 2, 3]), as_shape(shape))
