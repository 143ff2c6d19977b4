"""Gives the second pass of `tf.recompute_grad` the random seeds of the first.

TensorFlow has no hook for that, so this reads the call stack. Each pass is a frame of a private
function, and the two share the `args` and `kwargs` of one call.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

import tensorflow as tf

_FIRST_PASS = ("tensorflow.python.ops.custom_gradient", "inner")
_SECOND_PASS = ("tensorflow.python.ops.custom_gradient", "inner_recompute_grad")
# Traces a tf.function, or a body of control flow.
_NEW_GRAPH = ("tensorflow.python.framework.func_graph", "func_graph_from_py_func")
# Traces its body in the graph around it, but then draws anew for the whole batch.
_VECTORIZED = ("tensorflow.python.ops.parallel_for.control_flow_ops", "_pfor_impl")
# Names Keras's trace for shapes, which a layer that is not yet built runs in the first pass alone.
_SCRATCH_GRAPH = "scratch_graph"

_REMEDY = (
    "tf.recompute_grad (or Keras's RematScope) would drop other weights in its second pass than in "
    "its first, because the seed is drawn in a tf.function or in control flow inside the "
    "recomputed function. Move the tf.function outside, or draw a seed outside and pass it as seed="
)


def is_recomputing() -> bool:
    """Whether either pass of a `tf.recompute_grad` is on the call stack."""
    return any(_kind(frame) != _NEW_GRAPH for frame in _frames())


def seed_for_both_passes(draw: Callable[[], tf.Tensor]) -> tf.Tensor:
    """`draw()`, or in a second pass what that gave in the first."""
    if getattr(tf.compat.v1.get_default_graph(), "name", "").startswith(_SCRATCH_GRAPH):
        return draw()
    frames = list(_frames())
    in_this_graph = next((i for i, x in enumerate(frames) if _kind(x) == _NEW_GRAPH), len(frames))
    is_cut_off = any(_kind(x) != _NEW_GRAPH for x in frames[in_this_graph:])

    def within(passes: Sequence[FrameType]) -> tf.Tensor:
        if not passes:
            seed = draw()
            if tf.is_symbolic_tensor(seed) and (is_cut_off or not in_this_graph):
                seed.is_drawn_in_each_pass, seed.is_recomputed = True, is_cut_off
            return seed
        state = passes[0].f_locals
        recorded = _seeds_by_call(passes[0])
        if _kind(passes[0]) == _SECOND_PASS:
            seeds = state.setdefault("seeds to replay", iter(recorded.get(id(state["kwargs"]), ())))
            seed = next(seeds, None)
            return within(passes[1:]) if seed is None else seed
        # This replaces the seeds of an earlier call that had the same address.
        seeds = recorded[id(state["kwargs"])] = state.setdefault("recorded seeds", [])
        seeds.append(within(passes[1:]))
        return seeds[-1]

    return within(frames[:in_this_graph])


def guarded(
    seed: tf.Tensor | None, tensors: list[tf.Tensor], in_any_trace: bool = False
) -> list[tf.Tensor]:
    """If a second pass will draw `seed` anew, these copies refuse to pass its gradient.

    `in_any_trace` also prepares a function that is traced now and may be recomputed later.
    """
    if not getattr(seed, "is_drawn_in_each_pass" if in_any_trace else "is_recomputed", False):
        return tensors

    @tf.custom_gradient
    def guard(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        return tf.identity_n(inputs), lambda *upstreams: [checked(seed, x) for x in upstreams]

    return guard(*tensors)


def checked(seed: tf.Tensor | None, upstream: tf.Tensor) -> tf.Tensor:
    """Fails when it runs, since a forward call may trace the gradient. Under XLA it gives NaN."""
    kinds = list(map(_kind, _frames()))
    if _SECOND_PASS not in kinds or not tf.is_symbolic_tensor(seed):
        return upstream
    # A function that was loaded has lost the mark, and a caller's own seed never had it.
    is_inner = _NEW_GRAPH in kinds[: kinds.index(_SECOND_PASS)]
    if getattr(seed, "is_drawn_in_each_pass", False) or (is_inner and _is_drawn_in_its_graph(seed)):
        return tf.debugging.check_numerics(tf.multiply(upstream, float("nan")), _REMEDY)
    return upstream


def _is_drawn_in_its_graph(seed: tf.Tensor) -> bool:
    pending, seen = [seed.op], {seed.op}
    while pending:
        op = pending.pop()
        if op.type.startswith("Random") or op.type == "RngReadAndSkip":
            return True
        # Keras's generator counts in a variable.
        if op.type == "ReadVariableOp" and any(
            other.type.startswith("Assign") for other in op.inputs[0].consumers()
        ):
            return True
        sources = {x.op for x in op.inputs} - seen
        seen |= sources
        pending += sources
    return False


def _kind(frame: FrameType) -> tuple[str | None, str]:
    kind = frame.f_globals.get("__name__"), frame.f_code.co_name
    return _NEW_GRAPH if kind == _VECTORIZED else kind


def _frames() -> Iterator[FrameType]:
    """Those of the kinds above, innermost first."""
    frame = inspect.currentframe()
    while frame:
        if _kind(frame) in (_FIRST_PASS, _SECOND_PASS, _NEW_GRAPH):
            yield frame
        frame = frame.f_back


def _seeds_by_call(frame: FrameType) -> dict[int, list[tf.Tensor]]:
    """They are kept on an argument, and so go when that does."""
    state = frame.f_locals
    tensors = (x for x in tf.nest.flatten(state["args"]) if isinstance(x, tf.Tensor))
    return vars(next(tensors, state["current_var_scope"])).setdefault("_tf_fused_seeds", {})
