"""A dense mixture of experts: every expert runs on every token, and a weighted sum drops most.

A site ends in the sum over the experts. `routing` shows that its terms are 0 outside the experts
that an index chose, and `steps` that each term comes from one token and one expert. The fused
program then computes only the chosen terms: a token's *slots* take the place of the experts.

The routing weights are still made by the stock ops. They are small, and are read at the slots.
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
