"""A dense mixture of experts: every expert runs on every token, and a weighted sum drops most.

A site ends in the sum over the experts. `routing` shows that its terms are 0 outside the experts
that an index chose, and `steps` that each term comes from one token and one expert. The fused
program then computes only the chosen terms. A *slot* is one of a token's choices, so the axis of
the slots takes the place of that of the experts.

The routing weights are small, so the stock ops still make them, and they are gathered for the
slots. In this package, "the op" is `expert_matmul`, and *kernels* are the experts' matrices.
"""

from __future__ import annotations

import tensorflow as tf

from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import FasterInStock
from tf_fused.fusion.pattern import Pattern, Plan, Refusal
from tf_fused.fusion.patterns.experts.emit import emit
from tf_fused.fusion.patterns.experts.finding import ANCHORS, CHOOSERS, find
from tf_fused.fusion.patterns.experts.planning import plan_of


def match(anchor: tf.Operation, facts: Facts) -> Plan | Refusal:
    """Plans the mixture that ends in `anchor`, or says why it stays stock."""
    try:
        plan = plan_of(anchor, facts)
    except FasterInStock as error:
        return Refusal(str(error), is_for_speed=True)
    return plan or Refusal("it is no sum over chosen experts", is_look_alike=True)


PATTERN = Pattern(
    kind="experts",
    skipped_tensors="the results of all experts",
    fused_op="TfFusedExpertMatmul",
    anchors=ANCHORS,
    core=CHOOSERS,
    find=find,
    match=match,
    emit=emit,
)
