"""The data of a `BlockLayout` without its ops, so that the ops can import it."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.base._conversion import TensorLike


class BlockPattern:
    """Which blocks of a matrix are kept. Users make one as a `BlockLayout`."""

    def __init__(self, block_mask: TensorLike, block_size: int) -> None:
        self._block_size = convert.to_positive_int("block_size", block_size)
        if tf.is_symbolic_tensor(block_mask):
            block_mask = tf.get_static_value(block_mask)
            if block_mask is None:
                raise ValueError("block_mask is known only at run time, but must be a constant")
        mask = np.array(block_mask)
        if mask.dtype != bool and mask.size:
            raise TypeError(f"block_mask has type {mask.dtype}, but must be bool")
        if mask.ndim != 2:
            raise ValueError(f"block_mask has shape {list(mask.shape)}, but must be [R, C]")
        self._mask = mask.astype(bool)
        self._mask.flags.writeable = False
        self._num_blocks = int(self._mask.sum())

    @property
    def block_mask(self) -> np.ndarray:
        """A read-only bool array `[R, C]`, which is True for each kept block."""
        return self._mask

    @property
    def block_size(self) -> int:
        """The length of a block's side."""
        return self._block_size

    @property
    def num_blocks(self) -> int:
        """How many blocks are kept."""
        return self._num_blocks

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the unpacked matrix."""
        return self._mask.shape[0] * self._block_size, self._mask.shape[1] * self._block_size

    def _key(self) -> tuple[Any, ...]:
        return self._block_size, self._mask.shape, self._mask.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlockPattern) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        rows, columns = self._mask.shape
        return f"BlockLayout({self._num_blocks} of {rows}x{columns} blocks of {self._block_size})"
