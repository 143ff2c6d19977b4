"""Finds the passes of `tf.recompute_grad`, the traces around them, and tapes, on the call stack.

TensorFlow has no hook for these. A pass or a trace is a frame of a private function, and all that
this package knows of those frames is here.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import control_flow_v2_func_graphs as bodies


@dataclasses.dataclass(frozen=True)
class Pass:
    """One of a recomputed function's two runs, which share the `args` and `kwargs` of a call."""

    frame: FrameType

    @property
    def is_first(self) -> bool:
        return self.frame.f_code.co_name == "inner"

    def record(self, seed: tf.Tensor) -> None:
        state = self.frame.f_locals
        # This replaces the seeds of an earlier call that had the same address.
        seeds = self._seeds_by_call()[id(state["kwargs"])] = state.setdefault("recorded seeds", [])
        seeds.append(seed)

    def replay(self) -> tf.Tensor | None:
        state = self.frame.f_locals
        recorded = self._seeds_by_call().get(id(state["kwargs"]), ())
        return next(state.setdefault("seeds to replay", iter(recorded)), None)

    def _seeds_by_call(self) -> dict[int, list[tf.Tensor]]:
        """They are kept on an argument, and so go when that does."""
        state = self.frame.f_locals
        tensors = (x for x in tf.nest.flatten(state["args"]) if isinstance(x, tf.Tensor))
        return vars(next(tensors, state["current_var_scope"])).setdefault("_tf_fused_seeds", {})


@dataclasses.dataclass(frozen=True)
class Function:
    """The trace of a `tf.function`, which may be called later from anywhere."""

    graph: tf.Graph


@dataclasses.dataclass(frozen=True)
class Body:
    """The trace of a branch, or of a loop's body, which has a `counter`."""

    graph: tf.Graph
    counter: tf.Tensor | None

    def outside(self) -> contextlib.AbstractContextManager[Any]:
        return self.graph.outer_graph.as_default()


@dataclasses.dataclass(frozen=True)
class VectorizedBody:
    """The ops that `graph` gains beyond `earlier_ops` are made again for the whole batch."""

    graph: tf.Graph
    counter: tf.Tensor
    earlier_ops: set[tf.Operation]

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        count = len(self.graph.get_operations())
        yield
        self.earlier_ops.update(self.graph.get_operations()[count:])


Scope = Pass | Function | Body | VectorizedBody


def scopes() -> list[Scope]:
    """Innermost first."""
    found: list[Scope] = []
    for frame in _frames():
        match frame.f_globals.get("__name__"), frame.f_code.co_name:
            case "tensorflow.python.ops.custom_gradient", "inner" | "inner_recompute_grad":
                found.append(Pass(frame))
            case "tensorflow.python.framework.func_graph", "func_graph_from_py_func":
                found.append(_trace(frame.f_locals))
            case "tensorflow.python.ops.parallel_for.control_flow_ops", "_pfor_impl":
                counter, earlier_ops = (frame.f_locals[x] for x in ("loop_var", "existing_ops"))
                found.append(VectorizedBody(counter.graph, counter, earlier_ops))
    return found


def trace_opened_a_tape() -> bool:
    """Whether the code being traced holds a tape in a variable, as it must to ask for gradients."""
    for frame in _frames():
        if frame.f_code.co_name == "func_graph_from_py_func":
            break
        if any(issubclass(type(x), tf.GradientTape) for x in frame.f_locals.values()):
            return True
    return False


def _trace(state: dict[str, Any]) -> Function | Body:
    graph = state["func_graph"]
    if isinstance(graph, bodies.WhileBodyFuncGraph | bodies.WhileCondFuncGraph):
        return Body(graph, state["func_args"][0])
    return Body(graph, None) if isinstance(graph, bodies.ControlFlowFuncGraph) else Function(graph)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
