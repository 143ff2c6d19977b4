"""Multiplies each token by the kernels of the experts that it is routed to."""

from __future__ import annotations

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._arguments import Arguments
from tf_fused.base._conversion import TensorLike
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
from tf_fused.reference._expert_matmul import in_blocks

_ATTRIBUTES = ("transpose_kernels",)


@unconverted
def expert_matmul(
    x: TensorLike,
    kernels: TensorLike,
    index: TensorLike,
    biases: TensorLike | None = None,
    *,
    transpose_kernels: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """Computes `y[..., j, :] = x[..., j, :] @ kernels[index[..., j]] + biases[index[..., j]]`.

    No shape depends on `index`, and no token is dropped however uneven the routing is.

    Args:
      x: `[..., K, C]`, or `[..., 1, C]` for one row that all of a token's experts read.
      kernels: `[E, C, M]`, or `[E, M, C]` with `transpose_kernels`.
      index: int32 or int64 `[..., K]`: the experts that each token goes to. Repeats are allowed.
      biases: `[E, M]`, or None.
      transpose_kernels: Whether the kernels are `[E, M, C]`.
      name: A name for the op.

    Returns:
      The products `y`, `[..., K, M]`.

    One token goes to the last and the first of three experts:

    >>> import tf_fused
    >>> kernels = [[[10.0]], [[20.0]], [[30.0]]]
    >>> tf_fused.expert_matmul([[2.0]], kernels, index=[2, 0]).numpy()
    array([[60.],
           [20.]], dtype=float32)
    """
    arguments = _arguments.expert_matmul(x, kernels, index, biases, transpose_kernels)
    if not choose("expert_matmul", [arguments[key] for key in ("x", "kernels", "index")]).is_kernel:
        return in_blocks(arguments, name)
    return expert_matmul_on_the_kernel(arguments, name)


def expert_matmul_on_the_kernel(arguments: Arguments, name: str | None) -> tf.Tensor:
    """Runs the native op on converted arguments, for a caller that has already asked `choose`."""
    return raw_ops.tf_fused_expert_matmul(**arguments, name=name)


@gradient_of("TfFusedExpertMatmul")
def _gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return backpropagate(op, raw_ops.tf_fused_expert_matmul_grad, _ATTRIBUTES, upstream=upstream)


@gradient_of("TfFusedExpertMatmulGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    inputs, along = named_inputs(op), higher.named_directions(op, directions)
    fixed = {"index": inputs["index"], **attributes_of(op, _ATTRIBUTES)}
    dx, dkernels, _ = raw_ops.tf_fused_expert_matmul_grad(
        x=along["x"], kernels=along["kernels"], biases=[], upstream=inputs["upstream"], **fixed
    )
    forward = raw_ops.tf_fused_expert_matmul
    first = forward(x=along["x"], kernels=inputs["kernels"], biases=along["biases"], **fixed)
    second = forward(x=inputs["x"], kernels=along["kernels"], biases=[], **fixed)
    return in_input_order(op, x=dx, kernels=dkernels, upstream=first + second)
