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
    """How to compute an anchor's result without the stock ops before it."""

    # The tensors that will no longer be computed, from the first on. Nothing else may use them.
    skipped: Sequence[tf.Tensor]
    # A stock op whose random draws the fused op makes instead.
    noise: tf.Operation | None
    # All else that `emit` needs.
    details: Any
    # Results of other ops that the fused op gives too. They take no gradient, so need no junction.
    by_products: Sequence[tf.Tensor] = ()


@dataclasses.dataclass(frozen=True)
class Refusal:
    reason: str
    # A look-alike is nothing that a user would want fused, and is left out of the report.
    is_look_alike: bool = False
    # Whether the stock ops should be faster than ours.
    is_for_speed: bool = False


@dataclasses.dataclass(frozen=True)
class Pattern:
    kind: str
    # What the report calls the tensors that a plan skips.
    skipped_tensors: str
    # The type of our op, which is reported wherever the program already runs it.
    fused_op: str
    # The types of op that end a site.
    anchors: Sequence[str]
    # A type of op that every site holds, or several of which it holds one.
    core: str | Sequence[str]
    # For an anchor, the op that names its site, or None. It runs on each new anchor, so is cheap.
    find: Callable[[tf.Operation], tf.Operation | None]
    # Reads the site that ends in an anchor. It changes nothing.
    match: Callable[[tf.Operation, Facts], Plan | Refusal]
    # Builds a plan's details, with a seed if the plan has noise. It decides nothing. Any
    # by-products follow the anchor's result in a list.
    emit: Callable[[Any, tf.Tensor | None], tf.Tensor | list[tf.Tensor]]

    @functools.cached_property
    def markers(self) -> frozenset[str]:
        """A function without any of these types of op has nothing to fuse or to report."""
        return frozenset(tf.nest.flatten([self.core, self.fused_op]))
