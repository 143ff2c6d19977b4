"""Rewrites what a call adds to the graph that is being traced, when that call ends.

By then a tape around it has recorded the stock ops, and later ops' gradients hold their inputs. So
each candidate's result passes through an identity, its *junction*, which everything later reads.
The rewrite points the junction at the fused op, and tells the tape so.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tf_fused.fusion import _ops, _private
from tf_fused.fusion._bodies import Body
from tf_fused.fusion._chain import Chain, chains_ending_in
from tf_fused.fusion._ops import Unfusable
from tf_fused.fusion._report import Entry, Report
from tf_fused.fusion._rewrite import Returned, rewrite
from tf_fused.fusion._sizes import Sizes

_Result = TypeVar("_Result")
_FUSED_OP = "TfFusedAttention"


@dataclasses.dataclass
class _Candidate:
    chains: list[Chain]
    # Only if a tape has recorded it.
    junction: tf.Tensor | None = None


class _Trace:
    """What the regions that are open on one thread share."""

    def __init__(self) -> None:
        self.candidates: dict[tf.Operation, _Candidate] = {}
        self.entries: dict[tf.Operation, Entry] = {}
        self.settled: set[tf.Operation] = set()
        self.sizes = Sizes()
        self.open_graphs: list[tf.Graph] = []
        # For each graph, the first op of the call that is being rewritten.
        self.starts: dict[tf.Graph, int] = {}

    def on_new_op(self, op_type: str, inputs: Any, _: Any, outputs: Any, **more: Any) -> Any:
        if op_type not in _ops.PRODUCTS or more.get("graph") not in self.open_graphs:
            return None
        if not (chains := chains_ending_in(outputs[0].op)):
            return None
        junction = tf.identity(outputs[0], "junction")
        recorded = junction if _private.is_on_a_tape(inputs) else None
        self.candidates[outputs[0].op] = _Candidate(chains, recorded)
        return [junction]

    def _is_exposed(self, tensor: tf.Tensor) -> bool:
        """Whether it is a float that the call was given or has captured."""
        graph = tensor.graph
        is_older = _private.position_of(tensor.op) < self.starts.get(graph, 0)
        captured = getattr(graph, "internal_captures", ())
        return tensor.dtype.is_floating and (is_older or any(x is tensor for x in captured))

    def rewrite_ops(self, ops: Sequence[tf.Operation], returned: Sequence[tf.Tensor]) -> bool:
        """Returns whether anything changed."""
        changed = False
        for op in ops:
            if op in self.settled:
                continue
            if op in self.candidates:
                changed |= self._rewrite_site(op, returned)
            elif op.type == _FUSED_OP:
                self.entries[op] = Entry(op.name, True)
            else:
                for body in Body.all_with(op, ("Softmax", _FUSED_OP)):
                    self.settled.add(op)
                    changed |= self._rewrite_body(op, body)
        return changed

    def _rewrite_site(self, product: tf.Operation, returned: Sequence[tf.Tensor]) -> bool:
        candidate, graph = self.candidates[product], product.graph
        softmax, start = candidate.chains[0].softmax, graph.num_operations()
        self.settled.add(product)
        try:
            fused = rewrite(candidate.chains, self.sizes, returned, self._is_exposed)
        except Unfusable as error:
            self.entries.setdefault(softmax, Entry(softmax.name, False, str(error)))
            if isinstance(error, Returned):
                self.settled.remove(product)
            return False
        if candidate.junction is not None:
            _private.record_again([candidate.junction], [fused], lambda upstream: [upstream])
        self.entries[softmax] = Entry(softmax.name, True)
        self.settled.update(graph.get_operations()[start:])
        return True

    def _rewrite_body(self, op: tf.Operation, body: Body) -> bool:
        ops = body.graph.get_operations()
        # Sites that were seen while a copy's original was traced are about to be seen again.
        for known in [x for x in self.entries if x.graph is body.original]:
            del self.entries[known]
        for product in ops:
            is_new = product.type in _ops.PRODUCTS and product not in self.settled
            if is_new and product.outputs[0].consumers() and (chains := chains_ending_in(product)):
                self.candidates[product] = _Candidate(chains)
        with body.editing():
            changed = self.rewrite_ops(ops, body.graph.outputs)
        if changed:
            body.commit()
        return changed


_threads = threading.local()


class Region:
    """A context around a call. The outermost one hands its report to `on_report`."""

    def __init__(self, on_report: Callable[[Report], None]) -> None:
        self._on_report, self._exits = on_report, contextlib.ExitStack()

    def __enter__(self) -> Region:
        self._is_outermost = not hasattr(_threads, "trace")
        if self._is_outermost:
            _threads.trace = _Trace()
            self._exits.callback(delattr, _threads, "trace")
            self._exits.enter_context(_private.watching_new_ops(_threads.trace.on_new_op))
        self._trace: _Trace = _threads.trace
        self._graph = tf.compat.v1.get_default_graph()
        self._start = self._graph.num_operations()
        self._trace.open_graphs.append(self._graph)
        self._exits.callback(self._trace.open_graphs.pop)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @tf.autograph.experimental.do_not_convert
    def finish(self, result: _Result) -> _Result:
        returned = [x for x in tf.nest.flatten(result) if isinstance(x, tf.Tensor)]
        ops = self._graph.get_operations()[self._start :]
        self._trace.starts[self._graph] = _private.position_of(ops[0]) if ops else 0
        self._trace.rewrite_ops(ops, returned)
        del self._trace.starts[self._graph]
        if self._is_outermost:
            self._on_report(Report(self._trace.entries.values()))
        return result
