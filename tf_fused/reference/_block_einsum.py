"""`block_einsum` in stock ops."""

from __future__ import annotations

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._block_pattern import BlockPattern
from tf_fused.base._conversion import TensorLike
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import check
from tf_fused.reference._block_layout import pack, unpack
from tf_fused.reference._einsum import einsum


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
    """`tf_fused.block_einsum` in stock ops, on the unpacked tensors.

    Args:
      The same as for `tf_fused.block_einsum`.

    Returns:
      The result of the einsum, which is packed if `out_layout` is given.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> diagonal = tf_fused.BlockLayout([[True, False], [False, True]], block_size=2)
    >>> x, blocks = tf.constant([[1.0, 2.0, 3.0, 4.0]]), tf.ones([2, 2, 2])
    >>> tf_fused.reference.block_einsum("tc,ck->tk", x, blocks, b_layout=diagonal).numpy()
    array([[3., 3., 7., 7.]], dtype=float32)
    """
    with tf.name_scope(name or "block_einsum"):
        _, arguments = _arguments.block_einsum(equation, a, b, (a_layout, b_layout, out_layout))
        check("BlockEinsum", arguments)
        a = unpack(a_layout, arguments["a"]) if a_layout else arguments["a"]
        b = unpack(b_layout, arguments["b"]) if b_layout else arguments["b"]
        result = einsum(equation, a, b)
        return pack(out_layout, result) if out_layout else result
