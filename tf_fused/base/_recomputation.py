"""Gives the second pass of `tf.recompute_grad` the random seeds of the first.

The first pass records its seeds, and the second replays them. A seed for an op in a nested trace is
drawn by the pass too, and handed down. A `tf.function` gets it through a slot (see `_seed_slots`),
and a loop's body mixes it with the loop's counter.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import tensorflow as tf

from tf_fused.base import _call_stack
from tf_fused.base._call_stack import Function, Pass, Scope, VectorizedBody
from tf_fused.base._private import unconverted
from tf_fused.base._seed_slots import EMPTY, Draw, add_slot, fill_slots_with

# The name of the graph that Keras traces to infer shapes. An unbuilt layer makes that trace in the
# first pass only, so its seeds must not be recorded.
_SCRATCH_GRAPH = "scratch_graph"
# The name of the op that marks a seed as the same in both passes. A SavedModel keeps an op's name,
# but would drop a Python attribute.
_SETTLED = "settled_seed"
_ODD_FACTOR = 0x9E3779B1

_REMEDY = (
    "tf.recompute_grad (or Keras's RematScope) would drop other weights in its second pass than in "
    "its first, because seed= is drawn in a tf.function or in control flow inside the recomputed "
    "function. Leave seed=None, or draw a seed outside"
)


def is_recomputing() -> bool:
    """Whether either pass of a `tf.recompute_grad` is on the call stack."""
    return any(isinstance(scope, Pass) for scope in _call_stack.scopes())


@unconverted
def seed_for_both_passes(draw: Draw) -> tf.Tensor:
    """Returns a seed from `draw`. Under `tf.recompute_grad`, both passes get the same one."""
    return _seed(_scopes(), draw)


def given_seed_for_both_passes(seed: tf.Tensor) -> tf.Tensor:
    """Returns the user's own seed, or in a second pass the one that the first pass was given.

    A seed that is drawn inside a nested trace cannot be replayed, and must not be replaced by one
    of ours. It makes the second pass raise.
    """
    if tf.is_symbolic_tensor(seed) and _is_settled(seed.op):
        return seed

    def within(scopes: Sequence[Scope]) -> tf.Tensor:
        if not scopes:
            return seed
        scope, *outer = scopes
        if isinstance(scope, Pass):
            return settled(_replayed(scope, lambda: within(outer)))
        earlier_ops = scope.earlier_ops if isinstance(scope, VectorizedBody) else ()
        if _is_drawn_in_its_graph(seed, earlier_ops):
            _handed_down(scopes, None)
        return settled(seed)

    return within(_scopes())


def checked(seed: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """Returns `upstream`, or a tensor that fails if a second pass has drawn `seed` anew.

    That happens in a loaded graph that draws its seed and has no slot for one. The failure comes at
    run time, because a mere forward call may trace the gradient. Under XLA the result is NaN.
    """
    if _is_drawn_in_its_graph(seed) and any(
        isinstance(scope, Pass) and not scope.is_first for scope in _call_stack.scopes()
    ):
        return tf.debugging.check_numerics(tf.multiply(upstream, float("nan")), _REMEDY)
    return upstream


def _scopes() -> list[Scope]:
    is_scratch = getattr(tf.compat.v1.get_default_graph(), "name", "").startswith(_SCRATCH_GRAPH)
    return [] if is_scratch else _call_stack.scopes()


def _seed(scopes: Sequence[Scope], draw: Draw) -> tf.Tensor:
    """Returns the seed that `scopes` hand down, or a new one if they hand down none."""
    handed = _handed_down(scopes, draw)
    if handed is None:
        return tf.cast(draw(), tf.int64)
    if _ends_in_a_slot(scopes):
        handed = tf.where(tf.equal(handed, EMPTY), tf.cast(draw(), tf.int64), handed)
    return settled(handed)


def _ends_in_a_slot(scopes: Sequence[Scope]) -> bool:
    """Whether the seed comes from a function's slot, and so may turn out to be `EMPTY`."""
    return isinstance(next(x for x in scopes if isinstance(x, Pass | Function)), Function)


def _handed_down(scopes: Sequence[Scope], draw: Draw | None) -> tf.Tensor | None:
    """Returns the seed for an op inside `scopes`, which is the same in both passes.

    Outside recomputation it is None, or a tensor that holds `EMPTY` at run time. If `draw` is None
    there is no seed to hand down, and this makes any second pass raise, now or in a later call.
    """
    if not scopes:
        return None
    scope, *outer = scopes
    if isinstance(scope, Pass):
        if draw:
            return _replayed(scope, lambda: _seed(outer, draw))
        if scope.is_first:
            return _handed_down(outer, None)
        raise ValueError(_REMEDY)
    if tf.executing_eagerly() or scope.graph is not tf.compat.v1.get_default_graph():
        # The op is being made outside that trace, as happens under tf.init_scope.
        return None
    if isinstance(scope, Function):
        slot = add_slot(scope.graph, draw)
        return slot if draw else None
    with scope.outside():
        seed = _handed_down(outer, draw)
    if seed is None or scope.counter is None:
        return seed
    mixed = seed * _ODD_FACTOR + tf.cast(scope.counter, tf.int64) + 1
    return tf.where(tf.equal(seed, EMPTY), seed, mixed)


def _replayed(scope: Pass, draw: Draw) -> tf.Tensor:
    """Draws and records a seed in the first pass, and returns the same one in the second."""
    seed = None if scope.is_first else scope.replay()
    if seed is None:
        seed = draw()
    if scope.is_first:
        scope.record(seed)
    return seed


def settled(seed: tf.Tensor) -> tf.Tensor:
    """Marks a seed as the same in both passes, so that it is neither replayed nor refused."""
    return tf.identity(seed, _SETTLED) if tf.is_symbolic_tensor(seed) else seed


def _is_settled(op: tf.Operation) -> bool:
    return op.name.rpartition("/")[2].startswith(_SETTLED)


def _is_drawn_in_its_graph(seed: tf.Tensor, earlier_ops: Collection[tf.Operation] = ()) -> bool:
    """Whether `seed` comes from a random op of its own graph, other than `earlier_ops`."""
    if not tf.is_symbolic_tensor(seed):
        return False
    pending, seen = [seed.op], {seed.op}
    while pending:
        op = pending.pop()
        if op in earlier_ops or _is_settled(op):
            continue
        if op.type.startswith("Random") or op.type == "RngReadAndSkip":
            return True
        # Keras's seed generator is no random op: it reads a variable, and then updates it.
        if op.type == "ReadVariableOp" and any(
            other.type.startswith("Assign") for other in op.inputs[0].consumers()
        ):
            return True
        sources = {x.op for x in op.inputs} - seen
        seen |= sources
        pending += sources
    return False


fill_slots_with(lambda draw: _handed_down(_scopes(), draw))
