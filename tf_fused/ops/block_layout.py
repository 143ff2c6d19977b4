"""The methods of `BlockLayout` on the native ops, and their gradients."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._block_pattern import BlockPattern
from tf_fused.base._conversion import TensorLike
from tf_fused.base._library import raw_ops
from tf_fused.base._shapes import widened
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import (
    Gradients,
    attributes_of,
    backpropagate,
    gradient_of,
    in_input_order,
    named_inputs,
)

LAYOUT_ATTRIBUTES = ("block_size", "num_blocks")


def pack(layout: BlockPattern, dense: TensorLike, name: str | None) -> tf.Tensor:
    return raw_ops.tf_fused_block_pack(**_arguments.block_layout(layout, dense=dense), name=name)


def unpack(layout: BlockPattern, blocks: TensorLike, name: str | None) -> tf.Tensor:
    arguments = _arguments.block_layout(layout, blocks=blocks)
    return raw_ops.tf_fused_block_unpack(**arguments, name=name)


def softmax(layout: BlockPattern, blocks: TensorLike, name: str | None) -> tf.Tensor:
    arguments = _arguments.block_layout(layout, blocks=blocks)
    return raw_ops.tf_fused_block_softmax(**arguments, name=name)


def _undo(
    op: tf.Operation, inverse: Callable[..., tf.Tensor], name: str, upstream: tf.Tensor
) -> Gradients:
    """Returns the gradient of packing, which is to unpack, or of unpacking, which is to pack."""
    tensors = {name: tf.convert_to_tensor(upstream), "block_mask": op.inputs[1]}
    return [inverse(**tensors, **attributes_of(op, LAYOUT_ATTRIBUTES)), None]


@gradient_of("TfFusedBlockPack")
def _pack_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return _undo(op, raw_ops.tf_fused_block_unpack, "blocks", upstream)


@gradient_of("TfFusedBlockUnpack")
def _unpack_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return _undo(op, raw_ops.tf_fused_block_pack, "dense", upstream)


@gradient_of("TfFusedBlockSoftmax")
def _softmax_gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    gradient_op = raw_ops.tf_fused_block_softmax_grad
    return backpropagate(
        op, gradient_op, LAYOUT_ATTRIBUTES, output=op.outputs[0], upstream=upstream
    )


@gradient_of("TfFusedBlockSoftmaxGrad")
def _softmax_second_derivative(op: tf.Operation, direction: tf.Tensor) -> Gradients:
    """Differentiates `y * (u - row_sums(y * u))`, the softmax's gradient for the upstream `u`."""
    inputs = named_inputs(op)
    [v] = higher.filled_in(op, [direction], lambda _: tf.zeros_like(inputs["output"]))
    y, u, v = map(widened, (inputs["output"], inputs["upstream"], v))
    layout = {"block_mask": inputs["block_mask"], **attributes_of(op, LAYOUT_ATTRIBUTES)}

    def again(y: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        return raw_ops.tf_fused_block_softmax_grad(output=y, upstream=u, **layout)

    def row_sums(x: tf.Tensor) -> tf.Tensor:
        # Not tf.ones_like: where XLA knows only an upper bound for a size, that op uses the bound.
        return x - again(tf.zeros_like(x) + 1, x)

    dy = v * (u - row_sums(y * u)) - u * row_sums(y * v)
    dtype = inputs["output"].dtype
    return in_input_order(op, output=tf.cast(dy, dtype), upstream=tf.cast(again(y, v), dtype))
