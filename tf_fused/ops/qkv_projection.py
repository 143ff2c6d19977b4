"""The query, key and value projections as one op."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._conversion import TensorLike, accumulator_of, to_flag
from tf_fused.base._library import raw_ops
from tf_fused.base._private import unconverted
from tf_fused.dispatch import choose
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import (
    Gradients,
    attributes_of,
    backpropagate,
    gradient_of,
    in_input_order,
    named_inputs,
)
from tf_fused.reference._qkv_projection import project

_ATTRIBUTES = ("bias_owners", "num_heads", "heads_first")


@unconverted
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
        and the backward op adds its gradient to that of `x`, which saves a separate addition.
      name: A name for the op.

    Returns:
      `(query, key, value)`, and `x` after them if `with_residual`.

    >>> import tf_fused
    >>> x, kernel = [[10.0]], [[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]]
    >>> query, key, value = tf_fused.qkv_projection(x, kernel, num_heads=2)
    >>> key.numpy().tolist()  # one token, and two heads of size 1
    [[[30.0], [40.0]]]
    """
    arguments = _arguments.qkv_projection(x, kernels, biases, num_heads, heads_first)
    x, kernel = arguments["x"], arguments["kernels"][0]
    with_residual = to_flag("with_residual", with_residual)
    choice = choose("qkv_projection", [x, kernel])
    if not choice.is_kernel:
        with tf.name_scope(name or "qkv_projection"):
            dtype = x.dtype if choice.is_stock else accumulator_of(x.dtype)
            return project(arguments, with_residual, dtype)
    *heads, residual = raw_ops.tf_fused_qkv_projection(
        **arguments, num_residual=int(with_residual), name=name
    )
    return (*heads, *residual)


@gradient_of("TfFusedQkvProjection")
def _gradient(
    op: tf.Operation, dquery: tf.Tensor, dkey: tf.Tensor, dvalue: tf.Tensor, *dresidual: tf.Tensor
) -> Gradients:
    return backpropagate(
        op,
        raw_ops.tf_fused_qkv_projection_grad,
        _ATTRIBUTES,
        dquery=dquery,
        dkey=dkey,
        dvalue=dvalue,
        dresidual=list(dresidual),
    )


@gradient_of("TfFusedQkvProjectionGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    inputs, along = named_inputs(op), higher.named_directions(op, directions)
    biased = attributes_of(op, _ATTRIBUTES)
    unbiased = {**biased, "biases": [], "bias_owners": []}
    upstreams = {name: inputs[name] for name in ("dquery", "dkey", "dvalue")}
    dx, dkernels, _ = raw_ops.tf_fused_qkv_projection_grad(
        x=along["x"], kernels=along["kernels"], **upstreams, dresidual=[], **unbiased
    )
    forward = raw_ops.tf_fused_qkv_projection
    first = forward(x=along["x"], kernels=inputs["kernels"], biases=along["biases"], **biased)
    second = forward(x=inputs["x"], kernels=along["kernels"], **unbiased)
    return in_input_order(
        op,
        x=dx,
        kernels=dkernels,
        **{name: first[i] + second[i] for i, name in enumerate(upstreams)},
        dresidual=[along["x"]] * len(inputs["dresidual"]),
    )
