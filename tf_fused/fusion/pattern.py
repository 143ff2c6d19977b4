"""What the rewriter needs of a pattern."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused.fusion.analysis.facts import Facts


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to compute a site's result with our op, instead of the site's stock ops."""

    # The stock tensors that will no longer be computed, earliest first. Nothing else may use them.
    skipped: Sequence[tf.Tensor]
    # The stock op that draws the site's dropout, if any. Our op draws in its place.
    noise: tf.Operation | None
    # The pattern's own description of the site, which its `emit` gets.
    details: Any
    # Results of other stock ops that our op gives too, such as an `ArgMax` of the logits. They are
    # integers, so no tape needs to learn that they were replaced.
    by_products: Sequence[tf.Tensor] = ()


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a site stays stock."""

    reason: str
    # Whether the ops only resemble a site, as a router's softmax does. The report leaves these out.
    is_look_alike: bool = False
    # Whether the stock ops should be faster than ours.
    is_for_speed: bool = False


@dataclasses.dataclass(frozen=True)
class Pattern:
    """One kind of site, with the functions that find it, read it and replace it."""

    # The pattern's name in the report.
    kind: str
    # What the report calls the tensors that a plan skips.
    skipped_tensors: str
    # The type of our op. Where the program already runs it, the report lists it as fused.
    fused_op: str
    # The types of op that end a site.
    anchors: Sequence[str]
    # The type of op that every site holds, or a list of types of which every site holds one.
    core: str | Sequence[str]
    # Returns the core of the site that an anchor ends, or None. It runs on every new op of the
    # anchors' types, so it must be cheap.
    find: Callable[[tf.Operation], tf.Operation | None]
    # Reads the site that ends in an anchor. It changes nothing.
    match: Callable[[tf.Operation, Facts], Plan | Refusal]
    # Adds the ops for a plan's `details`, and decides nothing. It gets a seed if the plan has
    # `noise`. It returns the site's result, or a list of that and the by-products.
    emit: Callable[[Any, tf.Tensor | None], tf.Tensor | list[tf.Tensor]]

    @functools.cached_property
    def markers(self) -> frozenset[str]:
        """The types of op that may indicate a site. A function with none of them is skipped."""
        return frozenset(tf.nest.flatten([self.core, self.fused_op]))
