"""Einsum in which one of the three tensors is block-sparse."""

from __future__ import annotations

import string
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from tf_fused import _arguments, reference
from tf_fused._arguments import Arguments
from tf_fused._backend import uses_native_kernels
from tf_fused._conversion import TensorLike
from tf_fused._equations import spell_out
from tf_fused._library import raw_ops
from tf_fused._shapes import as_shape, check, expand, sizes_of, widened, with_sizes
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import Gradients, backpropagate, gradient_of
from tf_fused.ops.block_layout import LAYOUT_ATTRIBUTES

if TYPE_CHECKING:
    from tf_fused._block_layout import BlockLayout

_RESULT = 2
_ATTRIBUTES = (*LAYOUT_ATTRIBUTES, "equation", "packed")


@tf.autograph.experimental.do_not_convert
def block_einsum(
    equation: str,
    a: TensorLike,
    b: TensorLike,
    *,
    a_layout: BlockLayout | None = None,
    b_layout: BlockLayout | None = None,
    out_layout: BlockLayout | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Computes `einsum(equation, a, b)` with work and memory that follow the kept blocks.

    Exactly one layout is given. That tensor is passed or returned packed, and its last two labels
    in the equation are the layout's rows and columns. Its gradient is packed too.

    Args:
      equation: As for `einsum` on the unpacked tensors.
      a: The first operand.
      b: The second operand.
      a_layout: The layout of `a`.
      b_layout: The layout of `b`.
      out_layout: The layout of the result.
      name: A name for the op.
    """
    if not uses_native_kernels(a, b):
        return reference.block_einsum(
            equation, a, b, a_layout=a_layout, b_layout=b_layout, out_layout=out_layout, name=name
        )
    layout, arguments = _arguments.block_einsum(equation, a, b, (a_layout, b_layout, out_layout))
    check("BlockEinsum", arguments)
    packed = arguments["packed"]
    shapes = [arguments["a"].shape.as_list(), arguments["b"].shape.as_list()]
    if packed != _RESULT:
        shapes[packed][-3:] = layout.shape
    operands, output = spell_out(equation, shapes)
    terms = [*operands, output]
    if packed != _RESULT:
        lengths = dict(zip(terms[packed][-2:], layout.shape, strict=True))
        dense = "ab"[1 - packed]
        arguments[dense] = _at_full_size(dense, arguments[dense], terms[1 - packed], lengths)
    if _is_matrix_product(terms, shapes, packed, layout):
        return raw_ops.tf_fused_block_einsum(**arguments, name=name)
    with tf.name_scope(name or "block_einsum"):
        return _block_by_block(terms, arguments, layout)


def _at_full_size(name: str, dense: tf.Tensor, term: str, lengths: dict[str, int]) -> tf.Tensor:
    """A blocked dimension of unknown size may turn out to be 1. If it does not, this is free."""
    open_axes = [i for i, c in enumerate(term) if c in lengths and dense.shape[i] is None]
    if not open_axes:
        return dense
    sizes = sizes_of(dense)
    return expand(
        name, dense, [lengths[c] if i in open_axes else sizes[i] for i, c in enumerate(term)]
    )


def _is_matrix_product(
    terms: list[str], shapes: list[list[int | None]], packed: int, layout: BlockLayout
) -> bool:
    """Whether one dense tensor has the layout's rows, in full, and the other its columns."""
    partners = set()
    for letter, size in zip(terms[packed][-2:], layout.shape, strict=True):
        holders = [i for i, term in enumerate(terms) if i != packed and letter in term]
        if not holders or "".join(terms).count(letter) != 2:
            return False
        partner = holders[0]
        if partner != _RESULT and shapes[partner][terms[partner].index(letter)] not in (size, None):
            return False
        partners.add(partner)
    return len(partners) == 2


def _block_by_block(terms: list[str], arguments: Arguments, layout: BlockLayout) -> tf.Tensor:
    """Any other form, such as an elementwise product, as a dense einsum with one more label.

    That label counts the kept blocks. Dense operands are gathered along it, and a dense result is
    scattered from it.
    """
    packed, size = arguments["packed"], layout.block_size
    row, column = terms[packed][-2], terms[packed][-1]
    rows, columns = np.nonzero(layout.block_mask)
    blocked = {row: (rows, layout.shape[0]), column: (columns, layout.shape[1])}
    block = next(letter for letter in string.ascii_letters if letter not in "".join(terms))
    operands = [widened(arguments["a"]), widened(arguments["b"])]
    if row == column:
        # Only blocks on the diagonal hold any of it.
        operands[packed] *= (rows == columns)[:, None, None]

    spelled = []
    for i, term in enumerate(terms):
        axes = [axis for axis, letter in enumerate(term) if letter in blocked]
        if i == packed:
            spelled.append(term[:-2] + block + term[-2:])
            continue
        if i != _RESULT:
            axes = [
                axis for axis in axes if operands[i].shape[axis] in (None, blocked[term[axis]][1])
            ]
        order = axes + [axis for axis in range(len(term)) if axis not in axes]
        spelled.append(block * bool(axes) + "".join(term[axis] for axis in order))
        positions = [blocked[term[axis]] for axis in axes]
        if i != _RESULT and axes:
            operands[i] = _gather_blocks("ab"[i], tf.transpose(operands[i], order), positions, size)

    equation = f"{spelled[0]},{spelled[1]}->{spelled[2]}"
    result = raw_ops.tf_fused_einsum(a=operands[0], b=operands[1], equation=equation)
    if packed != _RESULT and axes:
        result = tf.transpose(_scatter_blocks(result, positions, size), np.argsort(order))
    return tf.cast(result, arguments["a"].dtype)


# For each blocked axis, every kept block's position along it, and its length.
_Positions = list[tuple[np.ndarray, int]]


def _block_elements(positions: _Positions, size: int) -> np.ndarray:
    """`[num_blocks, size, ...]`: each block's indices into the flattened blocked axes."""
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


@gradient_of("TfFusedBlockEinsum")
def _gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return backpropagate(op, raw_ops.tf_fused_block_einsum_grad, _ATTRIBUTES, upstream=upstream)


@gradient_of("TfFusedBlockEinsumGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    ops = raw_ops.tf_fused_block_einsum, raw_ops.tf_fused_block_einsum_grad
    return higher.of_product(op, directions, *ops, _ATTRIBUTES)
