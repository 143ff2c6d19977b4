"""Finds out which tensors of a call the program can still use, once that call has ended.

A tensor is *held* if Python code can still reach it. An op is *live* if a held tensor or a stateful
op depends on its result, and is *dead* otherwise.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Collection, Sequence

import tensorflow as tf

from tf_fused.fusion.analysis.memo import Memo, remembered
from tf_fused.fusion.analysis.operations import SHAPE_READERS
from tf_fused.fusion.analysis.reach import reachable_tensors
from tf_fused.fusion.tracing import junctions, private


class Uses(Memo):
    """The uses of the tensors of one call.

    `ops` are what the call added to its graph. `holders` are the objects that the program still
    has, such as the results and the arguments. With `only_tapes`, only the tapes that are open now
    will take gradients.
    """

    def __init__(
        self, ops: Sequence[tf.Operation], holders: Sequence[object], only_tapes: bool = False
    ) -> None:
        super().__init__()
        self.ops, self._holders, self._only_tapes = ops, holders, only_tapes

    def after_rewriting(self, ops: Sequence[tf.Operation]) -> Uses:
        """The uses of the same call, which now has these ops."""
        return Uses(ops, list(map(private.replacement_of, self._held.values())))

    @functools.cached_property
    def has_frames(self) -> bool:
        """Whether the call has TensorFlow 1's loops or branches, which new ops could not join."""
        return any(op.type in ("Enter", "RefEnter", "Switch", "RefSwitch") for op in self.ops)

    def is_held(self, tensor: tf.Tensor) -> bool:
        """Whether the program can reach `tensor`, and so read it later or ask for its gradient."""
        return id(tensor) in self._held or self._is_older(tensor.op)

    def is_live(self, op: tf.Operation) -> bool:
        """Whether a stateful op, or the value of a held tensor, depends on the result of `op`."""
        return op in self._live

    def is_exposed(self, tensor: tf.Tensor) -> bool:
        """Whether the program may ask for a gradient with respect to `tensor`."""
        return tensor.dtype.is_floating and self.is_held(tensor)

    def can_bypass(self, tensor: tf.Tensor) -> bool:
        """Whether we may read the inputs of the op of `tensor` instead, and change no gradient."""
        return not self.is_exposed(tensor) and has_stock_gradient(tensor.op)

    @remembered
    def is_fixed(self, tensor: tf.Tensor) -> bool:
        """Whether no gradient that the program may ask for passes through `tensor`."""
        op = tensor.op
        if not tensor.dtype.is_floating:
            return True
        if self.is_exposed(tensor) or op.op_def.is_stateful or op.type in ("Placeholder", "Merge"):
            return False
        stops = op.type in (*SHAPE_READERS, "StopGradient") and not private.has_own_gradient(op)
        return stops or all(map(self.is_fixed, op.inputs))

    def needs_no_gradient(self, tensor: tf.Tensor) -> bool:
        """Whether `tensor` is fixed, or no tape that will take a gradient records it."""
        return (self._only_tapes and not private.tape_level([tensor])) or self.is_fixed(tensor)

    def may_be_differentiated(self, tensor: tf.Tensor) -> bool:
        """Whether the program may differentiate anything that is computed from `tensor`."""
        if self._only_tapes:
            return bool(private.tape_level(junctions.results_of(tensor.op)))
        found, seen = [tensor], set[tf.Operation]()
        for source in found:
            for reader in {*source.consumers()} - seen:
                seen.add(reader)
                found += [x for x in reader.outputs if x.dtype.is_floating]
        return any(map(self.is_exposed, found))

    def unused_descendants(
        self, tensors: Sequence[tf.Tensor], own: Collection[tf.Operation]
    ) -> list[tf.Tensor]:
        """Lists `tensors`, and then all that dead ops outside `own` compute from them."""
        found, seen = list(tensors), set(own)
        for tensor in found:
            for reader in tensor.consumers():
                if not (reader in seen or reader.type in SHAPE_READERS or self.is_live(reader)):
                    seen.add(reader)
                    found += reader.outputs
        return found

    def _is_older(self, op: tf.Operation) -> bool:
        """Whether `op` was made before the call began."""
        return private.position_of(op) < self._start

    @functools.cached_property
    def _start(self) -> int:
        return min(map(private.position_of, self.ops))

    @functools.cached_property
    def _held(self) -> dict[int, tf.Tensor]:
        graph = self.ops[0].graph
        roots = [
            *self._holders,
            contextvars.copy_context(),
            *getattr(graph, "internal_captures", ()),
            *map(graph.get_collection, graph.get_all_collection_keys()),
            # A custom gradient may read any tensor that it holds. That of a stock activation, such
            # as SiLU, is known to hold only its own inputs.
            *private.custom_gradients_of(x for x in self.ops if not private.activation_of(x)),
        ]
        tensors = filter(tf.is_symbolic_tensor, reachable_tensors(roots))
        held = [tensor for tensor in tensors if tensor.graph is graph]
        return {id(tensor): tensor for tensor in (*held, *private.tangents_of(held))}

    @functools.cached_property
    def _live(self) -> set[tf.Operation]:
        pending = [tensor.op for tensor in self._held.values()]
        pending += [op for op in self.ops if op.op_def.is_stateful]
        live = set()
        while pending:
            op = pending.pop()
            if op not in live and not self._is_older(op):
                live.add(op)
                pending += op.control_inputs
                pending += () if op.type in SHAPE_READERS else (x.op for x in op.inputs)
        return live


def has_stock_gradient(op: tf.Operation) -> bool:
    """Whether `op` has the gradient that is registered for its type, and no tape skipped it."""
    if private.has_own_gradient(op) or junctions.is_junction(op):
        return False
    return is_followed_by_tapes(op)


def is_followed_by_tapes(op: tf.Operation) -> bool:
    """Whether each open tape that records an input of `op` records its results too."""
    floats = [x for x in op.inputs if x.dtype.is_floating]
    return private.tape_level(junctions.results_of(op)) >= private.tape_level(floats)
