"""Reads from the call stack which recomputations, traces and tapes enclose the running code.

TensorFlow has no API for that. But each pass of `tf.recompute_grad`, and each trace, is a frame of
one of its private functions. All that this package knows of those frames is here.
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
    """One of the two runs of a function under `tf.recompute_grad`.

    Both runs of a call see the same `args` and `kwargs` objects, so those identify the call.
    """

    frame: FrameType

    @property
    def is_first(self) -> bool:
        return self.frame.f_code.co_name == "inner"

    def record(self, seed: tf.Tensor) -> None:
        """Keeps a seed of the first pass for the second."""
        state = self.frame.f_locals
        # An id may be reused, so this replaces the seeds of any earlier call that had it.
        seeds = self._seeds_by_call()[id(state["kwargs"])] = state.setdefault("recorded seeds", [])
        seeds.append(seed)

    def replay(self) -> tf.Tensor | None:
        """Returns the next seed that the first pass recorded, or None if there is no more."""
        state = self.frame.f_locals
        recorded = self._seeds_by_call().get(id(state["kwargs"]), ())
        return next(state.setdefault("seeds to replay", iter(recorded)), None)

    def _seeds_by_call(self) -> dict[int, list[tf.Tensor]]:
        """Returns the recorded seeds, by the id of each call's `kwargs`.

        They are stored on a tensor among the call's arguments, so that they are freed with it.
        """
        state = self.frame.f_locals
        tensors = (x for x in tf.nest.flatten(state["args"]) if isinstance(x, tf.Tensor))
        return vars(next(tensors, state["current_var_scope"])).setdefault("_tf_fused_seeds", {})


@dataclasses.dataclass(frozen=True)
class Function:
    """A `tf.function` that is being traced. Its graph may later be called from anywhere."""

    graph: tf.Graph


@dataclasses.dataclass(frozen=True)
class Body:
    """A branch or a loop's body that is being traced. A loop's `counter` counts its iterations."""

    graph: tf.Graph
    counter: tf.Tensor | None

    def outside(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which new ops go to the graph around the branch or the loop."""
        return self.graph.outer_graph.as_default()


@dataclasses.dataclass(frozen=True)
class VectorizedBody:
    """The function of a `tf.vectorized_map`, while it is traced for entry `counter` of the batch.

    TensorFlow will rewrite each op of `graph` for the whole batch, except for `earlier_ops`.
    """

    graph: tf.Graph
    counter: tf.Tensor
    earlier_ops: set[tf.Operation]

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """Makes the ops that are added in this context run once, not once for each entry."""
        count = len(self.graph.get_operations())
        yield
        self.earlier_ops.update(self.graph.get_operations()[count:])


Scope = Pass | Function | Body | VectorizedBody


def scopes() -> list[Scope]:
    """Returns the passes and the traces that enclose the running code, innermost first."""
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
    """Whether the code that is being traced has a gradient tape of its own.

    This looks for a tape in a local variable, where code must keep one to ask for gradients.
    """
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
