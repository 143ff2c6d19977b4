"""Einsum in which one of the three tensors is block-sparse."""

from __future__ import annotations

import tensorflow as tf

from tf_fused import reference
from tf_fused.base import _arguments
from tf_fused.base._block_pattern import BlockPattern
from tf_fused.base._broadcasting import broadcast
from tf_fused.base._conversion import TensorLike
from tf_fused.base._equations import spell_out
from tf_fused.base._library import raw_ops
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import check, sizes_of
from tf_fused.dispatch import choose
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._block_by_block import RESULT, block_by_block
from tf_fused.ops._gradients import Gradients, backpropagate, gradient_of
from tf_fused.ops.block_layout import LAYOUT_ATTRIBUTES

_ATTRIBUTES = (*LAYOUT_ATTRIBUTES, "equation", "packed")


@unconverted
def block_einsum(
    equation: str,
    a: TensorLike,
    b: TensorLike,
    *,
    a_layout: BlockPattern | None = None,
    b_layout: BlockPattern | None = None,
    out_layout: BlockPattern | None = None,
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

    Returns:
      The result of the einsum, which is packed if `out_layout` is given.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> diagonal = tf_fused.BlockLayout([[True, False], [False, True]], block_size=2)
    >>> x, blocks = tf.constant([[1.0, 2.0, 3.0, 4.0]]), tf.ones([2, 2, 2])
    >>> tf_fused.block_einsum("tc,ck->tk", x, blocks, b_layout=diagonal).numpy()
    array([[3., 3., 7., 7.]], dtype=float32)
    """
    if not choose("block_einsum", [a, b]).is_kernel:
        return reference.block_einsum(
            equation, a, b, a_layout=a_layout, b_layout=b_layout, out_layout=out_layout, name=name
        )
    layout, arguments = _arguments.block_einsum(equation, a, b, (a_layout, b_layout, out_layout))
    check("BlockEinsum", arguments)
    packed = arguments["packed"]
    shapes = [arguments["a"].shape.as_list(), arguments["b"].shape.as_list()]
    if packed != RESULT:
        shapes[packed][-3:] = layout.shape
    operands, output = spell_out(equation, shapes)
    terms = [*operands, output]
    if packed != RESULT:
        lengths = dict(zip(terms[packed][-2:], layout.shape, strict=True))
        dense = "ab"[1 - packed]
        arguments[dense] = _at_full_size(dense, arguments[dense], terms[1 - packed], lengths)
    if _is_matrix_product(terms, shapes, packed, layout):
        return raw_ops.tf_fused_block_einsum(**arguments, name=name)
    with tf.name_scope(name or "block_einsum"):
        return block_by_block(terms, arguments, layout)


def _at_full_size(name: str, dense: tf.Tensor, term: str, lengths: dict[str, int]) -> tf.Tensor:
    """Broadcasts each axis of unknown size to the length that the layout gives its letter, if any.

    Such a size may turn out to be 1, which the kernels do not broadcast. Otherwise this is free.
    """
    open_axes = [i for i, c in enumerate(term) if c in lengths and dense.shape[i] is None]
    if not open_axes:
        return dense
    sizes = sizes_of(dense)
    return broadcast(
        name, dense, [lengths[c] if i in open_axes else sizes[i] for i, c in enumerate(term)]
    )


def _is_matrix_product(
    terms: list[str], shapes: list[list[int | None]], packed: int, layout: BlockPattern
) -> bool:
    """Whether the block kernels can compute this einsum.

    One dense tensor must have the layout's row letter and the other its column letter, each at the
    layout's size.
    """
    partners = set()
    for letter, size in zip(terms[packed][-2:], layout.shape, strict=True):
        holders = [i for i, term in enumerate(terms) if i != packed and letter in term]
        if not holders or "".join(terms).count(letter) != 2:
            return False
        partner = holders[0]
        if partner != RESULT and shapes[partner][terms[partner].index(letter)] not in (size, None):
            return False
        partners.add(partner)
    return len(partners) == 2


@gradient_of("TfFusedBlockEinsum")
def _gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return backpropagate(op, raw_ops.tf_fused_block_einsum_grad, _ATTRIBUTES, upstream=upstream)


@gradient_of("TfFusedBlockEinsumGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    ops = raw_ops.tf_fused_block_einsum, raw_ops.tf_fused_block_einsum_grad
    return higher.of_product(op, directions, *ops, _ATTRIBUTES)
