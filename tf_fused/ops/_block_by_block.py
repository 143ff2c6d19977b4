"""The forms of block einsum that are not matrix products, such as an elementwise product."""

from __future__ import annotations

import string

import numpy as np
import tensorflow as tf

from tf_fused.base._arguments import Arguments
from tf_fused.base._block_pattern import BlockPattern
from tf_fused.base._library import raw_ops
from tf_fused.base._shapes import as_shape, sizes_of, widened, with_sizes

# The result's number, in `terms` and in the attribute `packed`. The operands are 0 and 1.
RESULT = 2


def block_by_block(terms: list[str], arguments: Arguments, layout: BlockPattern) -> tf.Tensor:
    """Computes a block einsum as a dense einsum with one more label, which numbers the kept blocks.

    The matching blocks of a dense operand are gathered first, and those of a dense result are
    scattered afterward. `terms` has the letters of `a`, of `b` and of the result.
    """
    packed, size = arguments["packed"], layout.block_size
    row, column = terms[packed][-2], terms[packed][-1]
    rows, columns = np.nonzero(layout.block_mask)
    blocked = {row: (rows, layout.shape[0]), column: (columns, layout.shape[1])}
    block = next(letter for letter in string.ascii_letters if letter not in "".join(terms))
    operands = [widened(arguments["a"]), widened(arguments["b"])]
    if row == column:
        # The equation reads the matrix's diagonal, which only the diagonal blocks hold.
        operands[packed] *= (rows == columns)[:, None, None]

    spelled = []
    for i, term in enumerate(terms):
        axes = [axis for axis, letter in enumerate(term) if letter in blocked]
        if i == packed:
            spelled.append(term[:-2] + block + term[-2:])
            continue
        if i != RESULT:
            axes = [
                axis for axis in axes if operands[i].shape[axis] in (None, blocked[term[axis]][1])
            ]
        order = axes + [axis for axis in range(len(term)) if axis not in axes]
        spelled.append(block * bool(axes) + "".join(term[axis] for axis in order))
        positions = [blocked[term[axis]] for axis in axes]
        if i != RESULT and axes:
            operands[i] = _gather_blocks("ab"[i], tf.transpose(operands[i], order), positions, size)

    equation = f"{spelled[0]},{spelled[1]}->{spelled[2]}"
    result = raw_ops.tf_fused_einsum(a=operands[0], b=operands[1], equation=equation)
    if packed != RESULT and axes:
        result = tf.transpose(_scatter_blocks(result, positions, size), np.argsort(order))
    return tf.cast(result, arguments["a"].dtype)


# For each axis that the layout cuts into blocks: every kept block's position along it, and the
# length of the axis.
_Positions = list[tuple[np.ndarray, int]]


def _block_elements(positions: _Positions, size: int) -> np.ndarray:
    """Returns `[num_blocks, size, ...]`: the flat index of each element of each kept block."""
    flat = np.zeros(len(positions[0][0]), np.int64)
    for starts, length in positions:
        within = starts.reshape(-1, *[1] * flat.ndim) * size + np.arange(size)
        flat = flat[..., None] * length + within
    return flat


def _gather_blocks(name: str, dense: tf.Tensor, positions: _Positions, size: int) -> tf.Tensor:
    lengths = [length for _, length in positions]
    rest = sizes_of(dense)[len(positions) :]
    dense = with_sizes(name, dense, lengths + rest)
    table = tf.reshape(dense, as_shape([int(np.prod(lengths)), *rest]))
    return tf.gather(table, _block_elements(positions, size))


def _scatter_blocks(blocks: tf.Tensor, positions: _Positions, size: int) -> tf.Tensor:
    lengths = [length for _, length in positions]
    elements = _block_elements(positions, size)
    sums = tf.math.unsorted_segment_sum(blocks, elements, np.prod(lengths))
    return tf.reshape(sums, as_shape(lengths + sizes_of(blocks)[elements.ndim :]))
