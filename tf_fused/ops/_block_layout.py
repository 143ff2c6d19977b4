"""`BlockLayout`: which blocks of a matrix are kept, with methods that work on those alone."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_fused.base._block_pattern import BlockPattern
from tf_fused.base._conversion import TensorLike
from tf_fused.base._private import unconverted
from tf_fused.dispatch import choose
from tf_fused.ops import block_layout as native
from tf_fused.reference import _block_layout as reference


class BlockLayout(BlockPattern):
    """A matrix of `[R, C]` square blocks, of which only some are stored.

    A *packed* tensor `[..., num_blocks, block_size, block_size]` holds the kept blocks in row-major
    order. Layouts never change, and equal ones compare and hash alike.

    Args:
      block_mask: Bool `[R, C]`, True for a kept block. It must be known now, not only at run time.
      block_size: Any positive int. 16, 32 and 64 are the fastest.

    >>> import tf_fused
    >>> layout = tf_fused.BlockLayout([[True, False], [True, True]], block_size=16)
    >>> layout.shape, layout.num_blocks
    ((32, 32), 3)
    """

    @unconverted
    def pack(self, dense: TensorLike, *, name: str | None = None) -> tf.Tensor:
        """Takes the kept blocks out of a dense matrix.

        Args:
          dense: `[..., R * block_size, C * block_size]`.
          name: A name for the op.

        Returns:
          The packed tensor, `[..., num_blocks, block_size, block_size]`.

        >>> import tf_fused
        >>> layout = tf_fused.BlockLayout([[False, True]], block_size=2)
        >>> layout.pack([[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0]]).numpy().tolist()
        [[[3.0, 4.0], [7.0, 8.0]]]
        """
        return _implementation(dense).pack(self, dense, name)

    @unconverted
    def unpack(self, blocks: TensorLike, *, name: str | None = None) -> tf.Tensor:
        """Puts packed blocks in their places in a dense matrix.

        Args:
          blocks: `[..., num_blocks, block_size, block_size]`.
          name: A name for the op.

        Returns:
          `[..., R * block_size, C * block_size]`, with zeros outside the kept blocks.

        >>> import tf_fused
        >>> layout = tf_fused.BlockLayout([[False, True]], block_size=2)
        >>> layout.unpack([[[3.0, 4.0], [7.0, 8.0]]]).numpy().tolist()
        [[0.0, 0.0, 3.0, 4.0], [0.0, 0.0, 7.0, 8.0]]
        """
        return _implementation(blocks).unpack(self, blocks, name)

    @unconverted
    def softmax(self, blocks: TensorLike, *, name: str | None = None) -> tf.Tensor:
        """Computes the softmax along each row of the matrix, over the kept blocks alone.

        Args:
          blocks: The packed logits, `[..., num_blocks, block_size, block_size]`.
          name: A name for the op.

        Returns:
          The packed weights. A row of only `-inf` gives zeros.

        >>> import tensorflow as tf
        >>> import tf_fused
        >>> layout = tf_fused.BlockLayout([[True, False], [True, True]], block_size=1)
        >>> layout.unpack(layout.softmax(tf.zeros([3, 1, 1]))).numpy().tolist()
        [[1.0, 0.0], [0.5, 0.5]]
        """
        return _implementation(blocks).softmax(self, blocks, name)


def _implementation(operand: TensorLike) -> Any:
    return native if choose("BlockLayout", [operand]).is_kernel else reference
