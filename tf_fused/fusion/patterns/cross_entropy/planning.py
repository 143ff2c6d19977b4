"""Turns a chain into one call of the op, or says why the op cannot serve."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_fused.base._own_gradients import taped
from tf_fused.dispatch import Caller, choose
from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import FasterInStock, labels_of, require
from tf_fused.fusion.analysis.uses import has_stock_gradient
from tf_fused.fusion.pattern import Plan
from tf_fused.fusion.patterns.cross_entropy.logits import Logits, read
from tf_fused.fusion.patterns.cross_entropy.losses import Reduction
from tf_fused.fusion.patterns.cross_entropy.predictions import predictions_of


@dataclasses.dataclass(frozen=True)
class HeadPlan:
    """All that `emit` needs to replace one site."""

    logits: Logits
    core: tf.Operation
    reduction: Reduction | None
    # The `ArgMax` ops whose results the op gives too.
    predictions: Sequence[tf.Operation]
    # Whether the kernel runs. If not, the reference makes the logits chunk by chunk in stock ops.
    is_on_the_kernel: bool


def plan_of(
    chain: Sequence[tf.Tensor], core: tf.Operation, reduction: Reduction | None, facts: Facts
) -> Plan:
    """Plans the call of the op, or raises `Unfusable`."""
    # `choose` is asked before the steps are read. A head that is faster in stock ops then gets that
    # reason, which gives no warning, whatever its steps are.
    has_early_gradients = reduction and any(taped(chain[-1:]))
    recomputes = not has_early_gradients and facts.uses.may_be_differentiated(core.outputs[0])
    choice = choose(
        "linear_cross_entropy",
        [tf.TensorSpec([None, _known_channels(chain[0].op)], chain[0].dtype)],
        caller=Caller.FUSE,
        logits=_shape_of_logits(chain),
        options=["recomputation"] * recomputes,
    )
    if choice.is_stock and choice.is_for_speed:
        raise FasterInStock(choice.reason)
    require(not choice.is_stock, choice.reason)
    logits = read(chain, facts)
    require(has_stock_gradient(core), f"{core.name} has a gradient of its own")
    predictions, beside = predictions_of(logits, chain)
    # The core's second result is its gradient.
    skipped = [*chain, *beside, core.outputs[1], *(reduction.tensors if reduction else ())]
    plan = HeadPlan(logits, core, reduction, predictions, choice.is_kernel)
    _require_known_inputs(plan, [*chain, *(x.inputs[0] for x in predictions)], skipped)
    return Plan(skipped, None, plan, [x.outputs[0] for x in predictions])


def _known_channels(product: tf.Operation) -> int:
    """The length of the product's sum, or 0 if that is unknown."""
    if any(x.shape.rank is None for x in (*product.inputs, *product.outputs)):
        return 0
    *terms, result = labels_of(product)
    labels, sizes = itertools.chain(*terms), itertools.chain(*(x.shape for x in product.inputs))
    return max((n or 0 for x, n in zip(labels, sizes, strict=True) if x not in result), default=0)


def _shape_of_logits(chain: Sequence[tf.Tensor]) -> list[int | None]:
    """The logits' shape as `choose` takes it: a batch, a length and the classes.

    Tokens that lie along one axis count as a batch of length 1.
    """
    shapes = [x.shape.as_list() for x in chain if x.shape.rank]
    *tokens, _ = max(reversed(shapes), key=len)
    classes = next((x[-1] for x in reversed(shapes) if x[-1] is not None), None)
    return [*tokens, *[1] * (len(tokens) < 2), classes]


def _require_known_inputs(
    plan: HeadPlan, shaped: Sequence[tf.Tensor], skipped: Sequence[tf.Tensor]
) -> None:
    """Raises `Unfusable` if our inputs need the skipped ops, or a size depends on values."""
    facts, lost = plan.logits.facts, set(map(id, skipped))
    require(id(plan.logits.bias) not in lost, "its bias is made of the logits")
    sizes = [size for tensor in shaped for size in facts.sizes.of(tensor)]
    require(
        not any(id(tensor) in lost for size in sizes for _, tensor in size.sources()),
        "one of its sizes is known only from the stock ops",
    )
    losses = plan.reduction.tensors if plan.reduction else ()
    require(
        facts.origins.are_from_shapes([*sizes, *(x for y in losses for x in facts.sizes.of(y))]),
        "one of its sizes depends on values, for which XLA knows only a bound",
    )
