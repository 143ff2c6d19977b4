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
    """

    @unconverted
    def pack(self, dense: TensorLike, *, name: str | None = None) -> tf.Tensor:
        """`[..., R * bs, C * bs]` to `[..., num_blocks, bs, bs]`."""
        return _implementation(dense).pack(self, dense, name)

    @unconverted
    def unpack(self, blocks: TensorLike, *, name: str | None = None) -> tf.Tensor:
        """The inverse of `pack`, with zeros outside the kept blocks."""
        return _implementation(blocks).unpack(self, blocks, name)

    @unconverted
    def softmax(self, blocks: TensorLike, *, name: str | None = None) -> tf.Tensor:
        """Softmax along each row, over the kept blocks. A row of only `-inf` gives zeros."""
        return _implementation(blocks).softmax(self, blocks, name)


def _implementation(operand: TensorLike) -> Any:
    return native if choose("BlockLayout", [operand]).is_kernel else reference
