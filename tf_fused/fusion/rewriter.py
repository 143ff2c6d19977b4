"""Applies patterns to the ops of a call, and to the functions that those ops call."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_fused.base._recomputation import is_recomputing
from tf_fused.dispatch import NoKernelError
from tf_fused.fusion import replacing
from tf_fused.fusion.analysis.constants import Constants
from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import Unfusable, require
from tf_fused.fusion.analysis.origins import Origins
from tf_fused.fusion.analysis.sizes import Sizes
from tf_fused.fusion.analysis.uses import Uses
from tf_fused.fusion.pattern import Pattern, Plan, Refusal
from tf_fused.fusion.report import Entry, Report
from tf_fused.fusion.tracing import draws, private
from tf_fused.fusion.tracing.bodies import Body, called_op_types
from tf_fused.fusion.tracing.junctions import Junction, results_of

_LOGGER = logging.getLogger("tf_fused")


@dataclasses.dataclass(frozen=True)
class Call:
    """The ops to rewrite: those of a call that has ended, or the body of a function."""

    uses: Uses
    junctions: Mapping[tf.Operation, Junction] = dataclasses.field(default_factory=dict)
    # The call's results. If one is replaced, the caller returns the replacement instead.
    results: Sequence[tf.Tensor] = ()
    # Whether other threads, such as a strategy's replicas, may have added some of its ops.
    is_shared: bool = False
    # Whether a custom gradient may trace the call again, and would then get the stock ops.
    may_be_recomputed: bool = False


class Rewriter:
    """Rewrites one outermost fused call and all the calls inside it, each as it ends.

    A site that an inner call leaves stock is tried again when the call around it ends.
    """

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self.anchors = {op_type for pattern in patterns for op_type in pattern.anchors}
        self._constants = Constants()
        self._sizes = Sizes(self._constants)
        self._origins = Origins(self._sizes)
        # For each site's core: the op that gives the site's result, and its entry in the report.
        self._entries: dict[tf.Operation, tuple[tf.Operation, Entry]] = {}
        # The ops that need no second look: they end no site, or have been rewritten.
        self._settled: set[tf.Operation] = set()
        self._saw_candidates = False

    def patterns_at(self, op: tf.Operation) -> list[tuple[Pattern, tf.Operation]]:
        """The patterns that have a site ending in `op`, each with that site's core."""
        found = []
        for pattern in (x for x in self._patterns if op.type in x.anchors):
            try:
                found += [(pattern, core)] if (core := pattern.find(op)) else []
            except Exception as error:
                self._enter(op, op, pattern, _fault(error))
        return found

    def is_stock_site(self, op: tf.Operation, kind: str) -> bool:
        return op not in self._settled and any(x.kind == kind for x, _ in self.patterns_at(op))

    def report(self, uses: Uses) -> Report:
        """The entries of all sites, except the outermost call's whose results nothing uses."""
        graph = uses.ops[0].graph if uses.ops else None
        report = Report(
            entry
            for op, entry in self._entries.values()
            if op.graph is not graph or uses.is_live(op)
        )
        report.saw_candidates = self._saw_candidates or bool(self._entries)
        return report

    def rewrite(self, call: Call) -> bool:
        """Fuses the sites in `call` and in the functions that it calls. Returns whether any was."""
        changed = False
        for op in call.uses.ops:
            if op in self._settled:
                continue
            sites = self.patterns_at(op)
            called = [x for x in self._patterns if x.markers & called_op_types(op)]
            if not (sites or called):
                self._settled.add(op)
                for pattern in (x for x in self._patterns if x.fused_op == op.type):
                    self._enter(op, op, pattern)
            elif call.uses.is_live(op):
                changed |= any(self._rewrite_site(*site, op, call) for site in sites)
                changed |= bool(called) and self._rewrite_bodies(op, called, call)
        return changed

    def _enter(
        self,
        core: tf.Operation,
        result: tf.Operation,
        pattern: Pattern,
        reason: str = "",
        is_for_speed: bool = False,
    ) -> None:
        """Records a site's entry in the report. Without a `reason`, the site counts as fused."""
        entry = Entry(core.name, not reason, reason, kind=pattern.kind, is_for_speed=is_for_speed)
        self._entries[core] = result, entry

    def _rewrite_site(
        self, pattern: Pattern, core: tf.Operation, anchor: tf.Operation, call: Call
    ) -> bool:
        """Tries to fuse one site, records the outcome, and returns whether it was fused."""
        graph, self._saw_candidates = anchor.graph, True
        start = graph.num_operations()
        # If no tape records the site's result, tapes are paused. The check that each of the site's
        # ops is recorded then passes, as it does not matter.
        is_taped = private.tape_level(results_of(anchor))
        tapes = contextlib.nullcontext() if is_taped else private.without_tapes()
        try:
            # This is not `tf.device`, which would take an unplaced op's empty device for the CPU.
            with tapes, graph.device(anchor.device):
                outcome = self._replaced(pattern, anchor, call)
        except Unfusable as error:
            outcome = Refusal(str(error))
        except NoKernelError:
            raise
        except Exception as error:
            outcome = Refusal(_fault(error))
        if isinstance(outcome, Refusal):
            # A gradient's ops may form a second site around the same core. Its refusal must not
            # overwrite the entry of the first.
            is_first = self._entries.get(core, [anchor])[0] is anchor
            if is_first and not outcome.is_look_alike:
                self._enter(core, anchor, pattern, outcome.reason, outcome.is_for_speed)
            return False
        self._settled.update([anchor, *graph.get_operations()[start:]])
        self._enter(core, outcome.op, pattern)
        return True

    def _replaced(self, pattern: Pattern, anchor: tf.Operation, call: Call) -> tf.Tensor | Refusal:
        """Matches, checks and replaces one site. Returns the fused result, or a refusal."""
        facts = Facts(self._constants, self._sizes, self._origins, call.uses)
        plan = pattern.match(anchor, facts)
        if isinstance(plan, Refusal):
            return plan
        replacing.require_unused(pattern, plan, anchor, facts)
        replacing.require_own_draws(plan, anchor, facts)
        replacing.require_no_cycle(plan, anchor)
        _require_replaceable(plan, anchor, call)
        readers = replacing.shape_readers(plan, anchor, facts)
        fused = replacing.replace(pattern, plan, anchor, readers)
        if anchor in call.junctions:
            call.junctions[anchor].record(fused)
        return fused

    def _rewrite_bodies(self, op: tf.Operation, patterns: Sequence[Pattern], outer: Call) -> bool:
        """Rewrites the functions that `op` calls. Returns whether any of them changed."""
        self._settled.add(op)
        markers = {op_type for x in patterns for op_type in x.markers}
        may_be_recomputed = (
            outer.may_be_recomputed
            or is_recomputing()
            or draws.lies_in_a_custom_gradient(op, op, outer.uses.ops)
        )
        entries = dict(self._entries)
        try:
            bodies = Body.all_with(op, markers)
            changes = [self._rewrite_body(body, may_be_recomputed) for body in bodies]
        except NoKernelError:
            raise
        except Exception as error:
            self._entries = entries
            self._enter(op, op, patterns[0], _fault(error))
            return False
        return any(changes)

    def _rewrite_body(self, body: Body, may_be_recomputed: bool) -> bool:
        # If the body is a copy, it will report its original's sites again, so those entries go.
        for known in [x for x in self._entries if x.graph is body.original]:
            del self._entries[known]
        uses = Uses(body.graph.get_operations(), body.graph.outputs)
        with body.editing():
            changed = self.rewrite(Call(uses, may_be_recomputed=may_be_recomputed))
        if changed:
            body.commit()
        return changed


def _fault(error: Exception) -> str:
    """Logs an unexpected error of ours, and words it as the reason why a site stays stock."""
    _LOGGER.debug("fuse failed", exc_info=error)
    return f"a fault in tf_fused: {type(error).__name__}: {error}".partition("\n")[0]


def _require_replaceable(plan: Plan, anchor: tf.Operation, call: Call) -> None:
    """Raises `Unfusable` if the program or a tape would go on using the stock site."""
    ops, result = call.uses.ops, anchor.outputs[0]
    for tensor in filter(call.uses.is_held, plan.by_products):
        require(any(x is tensor for x in call.results), f"the program keeps {tensor.op.name}")
    require(
        not call.uses.is_held(result) or any(x is result for x in call.results),
        "the program keeps its result itself, which was not traced by this call",
    )
    require(
        anchor not in call.junctions or not call.junctions[anchor].is_on_a_closed_tape(),
        "a tape that recorded it has closed; open the tape outside",
    )
    # Only a junction lets a tape learn of the replacement, be that tape this thread's or another
    # replica's.
    require(
        anchor in call.junctions or not (call.is_shared or private.tape_level([result])),
        "a tape may have recorded it unseen, behind another op callback or on another replica",
    )
    require(not call.uses.has_frames, "the call has TensorFlow 1's control flow")
    if plan.noise is not None:
        require(
            not call.may_be_recomputed
            and not draws.lies_in_a_custom_gradient(plan.skipped[0].op, anchor, ops),
            "a custom gradient may compute its dropout again, with other draws",
        )
