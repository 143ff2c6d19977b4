"""Reads the steps from the tokens' losses to their sum or mean.

Each step is linear, and treats each loss alone. So sum(steps(losses)) = sum(steps(ones) * losses),
and the op can take steps(ones) as its weights.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_fused.base._conversion import FLOAT_TYPES
from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import SHAPE_READERS
from tf_fused.fusion.analysis.uses import has_stock_gradient
from tf_fused.fusion.patterns.cross_entropy.chain import ON_LOSSES, REDUCTIONS, RESHAPES, core_of
from tf_fused.fusion.patterns.cross_entropy.logits import narrows_sums
from tf_fused.fusion.tracing.junctions import results_of


@dataclasses.dataclass(frozen=True)
class Reduction:
    """The sum or mean of the tokens' losses, and the steps that lead to it."""

    op: tf.Operation
    # The tensors from the core's result to the input of `op`. Each is an input of the next one's
    # op.
    tensors: Sequence[tf.Tensor]
    # Whether a step may repeat losses, by broadcasting. No reshape comes after such a step.
    may_repeat: bool


def reduction_after(core: tf.Operation, dtype: tf.DType, facts: Facts) -> Reduction | None:
    """The reduction of the core's losses, or None if the op cannot take it over.

    It can if nothing else uses the losses, and every step on the way is linear.
    """
    tensors, may_repeat = [core.outputs[0]], False
    while op := _only_reader(losses := tensors[-1], facts):
        result = op.outputs[0]
        if result is not results_of(core)[0] and not has_stock_gradient(op):
            return None
        if op.type in REDUCTIONS:
            return Reduction(op, tensors, may_repeat) if core_of(op) is core else None
        if not _is_linear(op, losses, dtype, facts) or (may_repeat and op.type in RESHAPES):
            return None
        if op.type in ("Mul", "SelectV2"):
            may_repeat |= facts.sizes.of(result) != facts.sizes.of(losses)
        tensors.append(result)
    return None


def _only_reader(losses: tf.Tensor, facts: Facts) -> tf.Operation | None:
    """The one live op that reads the values of `losses`, or None if they have any other use."""
    readers = {x for x in losses.consumers() if x.type not in SHAPE_READERS}
    live = list(filter(facts.uses.is_live, readers))
    if len(live) != 1 or facts.uses.is_held(losses) or losses.shape.rank is None:
        return None
    return live[0] if sum(x is losses for x in live[0].inputs) == 1 else None


def _is_linear(op: tf.Operation, losses: tf.Tensor, dtype: tf.DType, facts: Facts) -> bool:
    """Whether `op` only weighs, masks, casts or reshapes the losses, as the op's weights can."""
    if op.type not in ON_LOSSES or op.outputs[0].shape.rank is None:
        return False
    if op.type == "Cast":
        return op.outputs[0].dtype in FLOAT_TYPES and not narrows_sums(op, dtype)
    if op.type == "Mul":
        # The op gives its weights no gradient.
        return facts.uses.needs_no_gradient(op.inputs[op.inputs[0] is losses])
    if op.type == "SelectV2":
        return facts.fixed_number(op.inputs[2 if op.inputs[1] is losses else 1]) == 0
    return True
