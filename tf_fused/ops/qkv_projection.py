"""The query, key and value projections as one op."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fused import _arguments, reference
from tf_fused._backend import uses_native_kernels
from tf_fused._conversion import TensorLike, to_flag
from tf_fused._library import raw_ops
from tf_fused.ops._gradients import backpropagate


@tf.autograph.experimental.do_not_convert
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
    """Projects `x` to query, key and value heads.

    Args:
      x: `[..., L, C]`.
      kernels: Three kernels, each `[C, num_heads * D]` or `[C, H, D]`, or one packed kernel
        `[C, 3 * num_heads * D]`.
      biases: None, or for each kernel None or a tensor of its shape without the first dimension.
      num_heads: Needed unless the kernels are `[C, H, D]`.
      heads_first: Whether to return `[..., H, L, D]` instead of `[..., L, H, D]`.
      with_residual: Whether to return `x` as a fourth result. Use that for the skip connection,
        and the backward op adds its gradient to that of `x` on the way.
      name: A name for the op.

    Returns:
      `(query, key, value)`, and `x` after them if `with_residual`.
    """
    if not uses_native_kernels():
        return reference.qkv_projection(
            x,
            kernels,
            biases,
            num_heads=num_heads,
            heads_first=heads_first,
            with_residual=with_residual,
            name=name,
        )
    *heads, residual = raw_ops.tf_fused_qkv_projection(
        **_arguments.qkv_projection(x, kernels, biases, num_heads, heads_first),
        num_residual=int(to_flag("with_residual", with_residual)),
        name=name,
    )
    return (*heads, *residual)


@tf.RegisterGradient("TfFusedQkvProjection")
def _gradient(
    op: tf.Operation, dquery: tf.Tensor, dkey: tf.Tensor, dvalue: tf.Tensor, *dresidual: tf.Tensor
) -> list[tf.Tensor | None]:
    return backpropagate(
        op,
        raw_ops.tf_fused_qkv_projection_grad,
        ("bias_owners", "num_heads", "heads_first"),
        dquery=dquery,
        dkey=dkey,
        dvalue=dvalue,
        dresidual=list(dresidual),
    )
