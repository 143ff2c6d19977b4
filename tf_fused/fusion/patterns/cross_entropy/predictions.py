"""Finds the ops that take each token's largest logit, which the op can give too."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import tensorflow as tf

from tf_fused.base._conversion import FLOAT_TYPES
from tf_fused.fusion.analysis.operations import COPIES
from tf_fused.fusion.patterns.cross_entropy.chain import RESHAPES
from tf_fused.fusion.patterns.cross_entropy.logits import Logits, has_classes_last

# In exact arithmetic, none of these changes which of a token's logits is the largest.
_KEEP_THE_LARGEST = (*COPIES, *RESHAPES, "Cast", "Softmax")
_TINY = float(np.finfo(np.float32).tiny)


def predictions_of(
    logits: Logits, chain: Collection[tf.Tensor]
) -> tuple[list[tf.Operation], list[tf.Tensor]]:
    """Returns the `ArgMax` ops of the logits, and the tensors between the chain and them.

    Any other reader of the logits is left for the rewriter to find, which then refuses the site.
    """
    found: list[tf.Operation] = []
    beside: list[tf.Tensor] = []
    pending, seen = list(logits.final), {x.op for x in chain}
    for tensor in pending:
        for op in tensor.consumers():
            if op in seen or not logits.facts.uses.is_live(op):
                continue
            if op.type == "ArgMax" and op.inputs[0] is tensor:
                axis = logits.facts.constants.integers(op.inputs[1])
                holds_any_class = op.outputs[0].dtype in (tf.int32, tf.int64)
                if holds_any_class and axis in ([-1], [tensor.shape.rank - 1]):
                    seen.add(op)
                    found.append(op)
            elif steps := _same_order(op, tensor, logits):
                seen.add(op)
                beside += steps
                pending.append(op.outputs[0])
    return found, beside


def _same_order(op: tf.Operation, tensor: tf.Tensor, logits: Logits) -> list[tf.Tensor]:
    """The tensors that `op` makes, if it keeps each token's largest logit in place. Else none."""
    if op.type == "SelectV2":
        return _signed_zeros(op, tensor, logits)
    keeps = op.type in _KEEP_THE_LARGEST and op.outputs[0].dtype in FLOAT_TYPES
    return [op.outputs[0]] if keeps and has_classes_last(op.outputs[0], logits) else []


def _signed_zeros(select: tf.Operation, tensor: tf.Tensor, logits: Logits) -> list[tf.Tensor]:
    """The tensors of `where((z == 0) & signbit(z), -tiny, z)`, if `select` is that. Else none.

    Keras's `argmax` starts with this step, which changes a logit by no more than rounding.
    """
    condition, fill, kept = select.inputs
    number = logits.facts.constants.number
    if kept is not tensor or condition.op.type != "LogicalAnd" or fill.shape.rank != 0:
        return []
    is_zero, sign = condition.op.inputs
    if is_zero.op.type != "Equal" or is_zero.op.inputs[0] is not tensor:
        return []
    zero, tiny = is_zero.op.inputs[1], number(fill)
    if zero.shape.rank != 0 or number(zero) != 0 or tiny is None or not abs(tiny) <= _TINY:
        return []
    steps = [select.outputs[0], condition, is_zero]
    # The step only touches zeros whatever its second test is, so that need only keep the shape.
    while sign is not tensor:
        if sign.op.type not in ("Less", "BitwiseAnd", "Bitcast", "Cast"):
            return []
        source, *others = sign.op.inputs
        if source.shape.rank != sign.shape.rank or any(x.shape.rank != 0 for x in others):
            return []
        steps.append(sign)
        sign = source
    return steps
