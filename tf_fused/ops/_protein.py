"""The ops behind the protein layers. Their headers in cc/core/ops describe the arguments."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_fused.base._library import raw_ops
from tf_fused.dispatch import choose
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import Gradients, backpropagate, gradient_of, named_inputs
from tf_fused.ops.einsum import einsum
from tf_fused.reference import _protein as composed


def triangle_multiplication(**arguments: Any) -> tf.Tensor:
    if choose("triangle_multiplication", [arguments["pair"]]).is_kernel:
        return raw_ops.tf_fused_triangle_multiplication(**arguments).output
    return composed.triangle_multiplication(**arguments, einsum=einsum)


def outer_product_mean(**arguments: Any) -> tf.Tensor:
    if choose("outer_product_mean", [arguments["msa"]]).is_kernel:
        return raw_ops.tf_fused_outer_product_mean(**arguments).output
    return composed.outer_product_mean(**arguments, einsum=einsum)


@gradient_of("TfFusedTriangleMultiplication")
def _triangle_gradient(op: tf.Operation, upstream: tf.Tensor, *_: tf.Tensor) -> Gradients:
    saved = dict(zip(("left", "right", "product"), op.outputs[1:], strict=True))
    gradient_op = raw_ops.tf_fused_triangle_multiplication_grad
    return backpropagate(op, gradient_op, ("incoming",), upstream=upstream, **saved)


@gradient_of("TfFusedTriangleMultiplicationGrad")
def _triangle_second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    fixed = {"mask": named_inputs(op)["mask"], "incoming": op.get_attr("incoming")}
    reference = functools.partial(composed.triangle_multiplication, **fixed)
    return higher.through_reference(op, directions, reference)


@gradient_of("TfFusedOuterProductMean")
def _outer_gradient(op: tf.Operation, upstream: tf.Tensor, _: tf.Tensor) -> Gradients:
    gradient_op = raw_ops.tf_fused_outer_product_mean_grad
    return backpropagate(op, gradient_op, upstream=upstream, sides=op.outputs[1])


@gradient_of("TfFusedOuterProductMeanGrad")
def _outer_second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    reference = functools.partial(composed.outer_product_mean, mask=named_inputs(op)["mask"])
    return higher.through_reference(op, directions, reference)
