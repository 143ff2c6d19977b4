"""The head of a language model: a product whose logits go into a sparse softmax cross-entropy.

In this package, "the op" is `linear_cross_entropy`, and the core is the stock cross-entropy. A site
ends in the sum or the mean of the tokens' losses if the op can take over every step up to there,
since its forward pass can then make the gradients too. Otherwise it ends in the core.
"""

from __future__ import annotations

import tensorflow as tf

from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import FasterInStock
from tf_fused.fusion.pattern import Pattern, Plan, Refusal
from tf_fused.fusion.patterns.cross_entropy.chain import CORE, REDUCTIONS, core_of, logits_of
from tf_fused.fusion.patterns.cross_entropy.emit import emit
from tf_fused.fusion.patterns.cross_entropy.losses import reduction_after
from tf_fused.fusion.patterns.cross_entropy.planning import plan_of


def match(anchor: tf.Operation, facts: Facts) -> Plan | Refusal:
    """Plans the head that ends in `anchor`, or says why it stays stock."""
    core = core_of(anchor)
    assert core is not None
    chain = logits_of(core)
    if all((x.shape.rank or 0) > 2 for x in chain[0].op.inputs):
        return Refusal("each sample has classes of its own", is_look_alike=True)
    reduction = reduction_after(core, chain[0].dtype, facts)
    if anchor is not (reduction.op if reduction else core):
        return Refusal("the site ends in another op", is_look_alike=True)
    try:
        return plan_of(chain, core, reduction, facts)
    except FasterInStock as error:
        return Refusal(str(error), is_for_speed=True)


PATTERN = Pattern(
    kind="cross_entropy",
    skipped_tensors="the logits",
    fused_op="TfFusedLinearCrossEntropy",
    anchors=(CORE, *REDUCTIONS),
    core=CORE,
    find=core_of,
    match=match,
    emit=emit,
)
