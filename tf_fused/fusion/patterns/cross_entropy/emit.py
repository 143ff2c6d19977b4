"""Adds the ops that compute a planned site."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._conversion import accumulator_of
from tf_fused.fusion.analysis.size import Size, values
from tf_fused.fusion.patterns.cross_entropy.chain import RESHAPES
from tf_fused.fusion.patterns.cross_entropy.logits import Logits
from tf_fused.fusion.patterns.cross_entropy.losses import Reduction
from tf_fused.fusion.patterns.cross_entropy.planning import HeadPlan
from tf_fused.ops.linear_cross_entropy import linear_cross_entropy_on_the_kernel
from tf_fused.reference._linear_cross_entropy import in_chunks


def emit(plan: HeadPlan, seed: tf.Tensor | None) -> list[tf.Tensor]:
    """Adds the op with the stock ops around it. Returns the loss, and then any predictions."""
    logits, reduction = plan.logits, plan.reduction
    labels, weights = _labels_and_weights(plan)
    if reduction:
        weights, count = _folded(reduction, weights)
    if logits.blanking:
        is_kept, zero = _kept_tokens(logits), tf.zeros([], weights.dtype)
        blank_losses = tf.where(is_kept, zero, weights) * math.log(logits.classes)
        weights = tf.where(is_kept, weights, zero)
    loss, *predictions = _call(plan, labels, weights)
    if logits.blanking:
        loss += tf.reduce_sum(blank_losses) if reduction else blank_losses
    if reduction:
        loss = loss / tf.cast(count, loss.dtype) if reduction.op.type == "Mean" else loss
        loss = tf.reshape(loss, reduction.op.outputs[0].shape)
    loss = tf.cast(loss, (reduction.op if reduction else plan.core).outputs[0].dtype)
    return [loss, *(_prediction(logits, predictions[0], op) for op in plan.predictions)]


def _call(plan: HeadPlan, labels: tf.Tensor, weights: tf.Tensor) -> Sequence[tf.Tensor]:
    """Calls the kernel, or the reference that works in chunks, as the plan says."""
    logits = plan.logits
    arguments = _arguments.linear_cross_entropy(
        _hidden(logits),
        logits.kernel,
        labels,
        _bias(logits),
        weights,
        transpose_kernel=logits.is_transposed,
        soft_cap=logits.cap,
        label_smoothing=0.0,
        ignore_label=None,
        reduction="sum" if plan.reduction else "none",
        return_predictions=bool(plan.predictions),
    )
    if plan.is_on_the_kernel:
        return linear_cross_entropy_on_the_kernel(arguments, None)
    # The reference makes no assertions here. A trace runs them in the order in which they were
    # made, so ours would wait for the program's own, which may wait for the loss.
    return tf.nest.flatten(in_chunks(arguments, None, asserts=False))


def _tokens_of(tensor: tf.Tensor, logits: Logits) -> list[Size]:
    """The sizes of all axes of `tensor` but the last, which holds the classes."""
    return logits.facts.sizes.of(tensor)[:-1]


def _hidden(logits: Logits) -> tf.Tensor:
    """The hidden states as `[tokens, channels]`, sliced and moved as the logits' tokens were."""
    hidden, order = logits.hidden, list(logits.order)
    channels = logits.facts.sizes.of(hidden)[order[-1]]

    def shape_like(tensor: tf.Tensor) -> tf.Tensor:
        return values([*_tokens_of(tensor, logits), channels])

    if order != sorted(order):
        hidden = tf.transpose(hidden, order)
    for op in logits.moves:
        hidden = _moved(op, tf.reshape(hidden, shape_like(op.inputs[0])))
    if op := logits.blanking:
        before, after = op.inputs[logits.kept_side], op.outputs[0]
        if _tokens_of(before, logits) != _tokens_of(after, logits):
            hidden = tf.broadcast_to(tf.reshape(hidden, shape_like(before)), shape_like(after))
    return tf.reshape(hidden, shape_like(logits.tensor))


def _moved(op: tf.Operation, tensor: tf.Tensor) -> tf.Tensor:
    """Applies the transpose or the slice `op` to `tensor`."""
    if op.type == "Transpose":
        return tf.transpose(tensor, op.inputs[1])
    masks = (f"{x}_mask" for x in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"))
    return tf.strided_slice(tensor, *op.inputs[1:], **{x: op.get_attr(x) for x in masks})


def _bias(logits: Logits) -> tf.Tensor | None:
    if logits.bias is None:
        return None
    bias = tf.cast(tf.reshape(logits.bias, [-1]), logits.hidden.dtype)
    # The op would ban a word whose bias is -inf, where the program's cap makes its logit finite.
    return tf.maximum(bias, tf.constant(bias.dtype.min, bias.dtype)) if logits.cap else bias


def _kept_tokens(logits: Logits) -> tf.Tensor:
    """For each token, whether the blanking `where` leaves its logits as they are."""
    assert logits.blanking is not None
    condition, result = logits.blanking.inputs[0], logits.blanking.outputs[0]
    shape = values([*_tokens_of(result, logits), Size(1)])
    is_true = tf.reshape(tf.broadcast_to(condition, shape), [-1])
    return is_true if logits.kept_side == 1 else ~is_true


def _labels_and_weights(plan: HeadPlan) -> tuple[tf.Tensor, tf.Tensor]:
    """The labels and weights for the op, which treat a bad label as the stock op does.

    For a label that is no class, the stock op raises on a CPU, and gives NaN on a GPU or under XLA.
    `tf.gather` raises in the same places, and elsewhere returns some other class. The weight of
    such a token is NaN, and that of all others 1.
    """
    logits = plan.logits
    given = tf.reshape(plan.core.inputs[1], values(_tokens_of(logits.tensor, logits)))
    given = tf.cast(given, tf.int64)
    labels = tf.gather(tf.range(logits.classes, dtype=tf.int64), given, name="class_of_each_label")
    ones = tf.cast(tf.equal(labels, given), accumulator_of(logits.hidden.dtype))
    # This makes the NaN as 0 / 0, since a constant NaN would trip `enable_check_numerics`.
    return labels, ones / ones


def _folded(reduction: Reduction, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each token's weight in the reduction's sum, and the number of terms in that sum."""
    shape = tf.shape(weights)
    for losses, result in itertools.pairwise(reduction.tensors):
        op = result.op
        if op.type == "Mul":
            weights *= tf.cast(tf.stop_gradient(op.inputs[op.inputs[0] is losses]), weights.dtype)
        elif op.type == "SelectV2":
            # The program's own zeros are used, since their shape may broadcast the losses.
            sides = [weights if x is losses else tf.cast(x, weights.dtype) for x in op.inputs[1:]]
            weights = tf.where(op.inputs[0], *sides)
        elif op.type in RESHAPES:
            weights = _reshaped(op, weights)
            shape = tf.shape(weights)
    count = tf.size(weights)
    if reduction.may_repeat:
        repeated, _ = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(weights))
        weights = tf.reduce_sum(weights, repeated)
    return tf.reshape(weights, [-1]), count


def _reshaped(op: tf.Operation, tensor: tf.Tensor) -> tf.Tensor:
    if op.type == "Squeeze":
        return tf.squeeze(tensor, op.get_attr("squeeze_dims"))
    return (tf.reshape if op.type == "Reshape" else tf.expand_dims)(tensor, op.inputs[1])


def _prediction(logits: Logits, predictions: tf.Tensor, argmax: tf.Operation) -> tf.Tensor:
    """The op's predictions, in the shape and the type of the stock `argmax`."""
    if op := logits.blanking:
        before, after = (
            _tokens_of(x, logits) for x in (op.inputs[logits.kept_side], op.outputs[0])
        )
        if before != after:
            # The blanking `where` may have repeated tokens by broadcasting, and the repeats are
            # cut.
            predictions = tf.reshape(predictions, values(after))
            predictions = tf.slice(predictions, [0] * len(before), values(before))
    predictions = tf.reshape(predictions, values(_tokens_of(argmax.inputs[0], logits)))
    return tf.cast(predictions, argmax.outputs[0].dtype)
