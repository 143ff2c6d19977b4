"""The context around a fused call, at whose end the call's ops are rewritten."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tf_fused.fusion.analysis.uses import Uses
from tf_fused.fusion.pattern import Pattern
from tf_fused.fusion.report import Report
from tf_fused.fusion.rewriter import Call, Rewriter
from tf_fused.fusion.tracing import junctions, private

_Result = TypeVar("_Result")
_threads = threading.local()


class _Trace:
    """What the regions that are open on one thread share."""

    def __init__(self, patterns: Sequence[Pattern], exits: contextlib.ExitStack) -> None:
        self.rewriter = Rewriter(patterns)
        self.junctions = exits.enter_context(
            junctions.inserting(self.rewriter.anchors, self.rewriter.patterns_at)
        )


class Region:
    """A context around one call, which `finish` rewrites.

    Regions nest, and only the outermost one calls its `on_report`.
    """

    def __init__(self, patterns: Sequence[Pattern], on_report: Callable[[Report], None]) -> None:
        self._patterns, self._on_report = patterns, on_report
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Region:
        self._is_outermost = not hasattr(_threads, "trace")
        if self._is_outermost:
            _threads.trace = _Trace(self._patterns, self._exits)
            self._exits.callback(delattr, _threads, "trace")
        self._trace: _Trace = _threads.trace
        self._graph = tf.compat.v1.get_default_graph()
        self._start = self._graph.num_operations()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def has_a_stock_site(self, kind: str) -> bool:
        """Whether the call has traced a site of this kind that no inner call has fused."""
        return any(self._trace.rewriter.is_stock_site(op, kind) for op in self._ops())

    @tf.autograph.experimental.do_not_convert
    def finish(self, result: _Result, *holders: object, only_tapes: bool = False) -> _Result:
        """Rewrites the call's ops, and returns `result` with any replaced tensors exchanged.

        `holders` are the objects in which the call may have kept tensors, such as the function and
        its arguments. `only_tapes` promises that only the tapes open now will take gradients.
        """
        rewriter, results = self._trace.rewriter, _tensors_in(result)
        uses = Uses(self._ops(), [result, *holders], only_tapes)
        is_shared = tf.distribute.get_strategy().num_replicas_in_sync > 1
        changed = rewriter.rewrite(Call(uses, self._trace.junctions, results, is_shared))
        if self._is_outermost:
            self._on_report(rewriter.report(uses.after_rewriting(self._ops()) if changed else uses))
        # A traced result is redirected through its junction (see `junctions`). One from an imported
        # graph has none, so the caller must get the new tensor itself.
        if any(private.replacement_of(x) is not x for x in results):
            return tf.nest.map_structure(private.replacement_of, result)
        return result

    def _ops(self) -> list[tf.Operation]:
        return self._graph.get_operations()[self._start :]


def _tensors_in(result: Any) -> list[tf.Tensor]:
    return [x for x in tf.nest.flatten(result) if isinstance(x, tf.Tensor)]
