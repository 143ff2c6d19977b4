"""Attention: a product, a softmax and a second product, with masks and the like between them.

`chain` finds the ops, `steps` reads them into a `Reading`, `planning` turns that into a call of our
attention op, and `emit` adds the call. In this package, "the op" is that op.
"""

from __future__ import annotations

import tensorflow as tf

from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import PRODUCTS, FasterInStock, Unfusable
from tf_fused.fusion.pattern import Pattern, Plan, Refusal
from tf_fused.fusion.patterns.attention.chain import chains_ending_in
from tf_fused.fusion.patterns.attention.emit import emit
from tf_fused.fusion.patterns.attention.planning import plan_of
from tf_fused.fusion.patterns.attention.steps import OneKey, read


def find(product: tf.Operation) -> tf.Operation | None:
    """The softmax of a site that ends in `product`, or None."""
    return next((chain.softmax for chain in chains_ending_in(product)), None)


def match(product: tf.Operation, facts: Facts) -> Plan | Refusal:
    """Plans the first chain into `product` that can be fused, or says why none can."""
    chains = [x for x in chains_ending_in(product) if not x.starts_with_a_dense_layer()]
    refusals = []
    for chain in chains:
        try:
            reading = read(chain, facts)
            skipped = [*chain.tensors, *reading.side_tensors]
            return Plan(skipped, reading.noise, plan_of(reading, skipped))
        except Unfusable as error:
            has_one_key = isinstance(error, OneKey) or chain.softmax.outputs[0].shape[-1:] == [1]
            is_look_alike = has_one_key or chain.looks_like_a_router()
            refusals.append(Refusal(str(error), is_look_alike, isinstance(error, FasterInStock)))
    refusals.sort(key=lambda x: x.is_look_alike)
    return refusals[0] if refusals else Refusal("it is a dense layer", is_look_alike=True)


PATTERN = Pattern(
    kind="attention",
    skipped_tensors="the scores or weights",
    fused_op="TfFusedAttention",
    anchors=PRODUCTS,
    core="Softmax",
    find=find,
    match=match,
    emit=emit,
)
