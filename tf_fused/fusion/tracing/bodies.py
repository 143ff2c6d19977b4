"""Edits the functions that ops call: inner `tf.function`s, loop bodies and branches.

Like `private`, this module rests on TensorFlow's private API.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util_v2, handle_data_util

from tf_fused.fusion.tracing.private import (
    gradient_override_of,
    is_registered,
    record_again,
    replacement_of,
    tape_level,
)

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# For each kind of op, the attributes that name its functions, and where it caches their graphs.
_ATTRIBUTES = {
    **dict.fromkeys(_CALLS, (("f", ""),)),
    **dict.fromkeys(
        ("While", "StatelessWhile"), (("body", "_body_graph"), ("cond", "_cond_graph"))
    ),
    **dict.fromkeys(
        ("If", "StatelessIf"), (("then_branch", "_true_graph"), ("else_branch", "_false_graph"))
    ),
}
_known_op_types: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def _function(graph: tf.Graph, name: str) -> Any:
    while not (function := graph._get_function(name)):
        graph = graph.outer_graph
    return function


def _op_types_in(graph: tf.Graph, name: str) -> frozenset[str]:
    """The types of the ops in the function `name`, and in all the functions that it calls."""
    function = _function(graph, name)
    if function not in _known_op_types:
        types = set()
        for node in function.cached_definition.node_def:
            types.add(node.op)
            for attribute, _ in _ATTRIBUTES.get(node.op, ()):
                types |= _op_types_in(graph, node.attr[attribute].func.name)
        _known_op_types[function] = frozenset(types)
    return _known_op_types[function]


def called_op_types(op: tf.Operation) -> frozenset[str]:
    """The types of the ops in the functions that `op` calls, at any depth."""
    names = (op.get_attr(attribute).name for attribute, _ in _ATTRIBUTES.get(op.type, ()))
    return frozenset().union(*(_op_types_in(op.graph, name) for name in names))


def captured_by(tensor: tf.Tensor) -> tf.Tensor | None:
    """The outer tensor that `tensor` stands for, if it is the placeholder of a capture."""
    captures = getattr(tensor.graph, "captures", ()) if tensor.op.type == "Placeholder" else ()
    return next((outer for outer, inner in captures if inner is tensor), None)


def outer_tensor(placeholder: tf.Tensor) -> tf.Tensor | None:
    """The outer tensor that a function gets for `placeholder`, or None if that is unknown.

    While the function is still being traced, only its captures are known.
    """
    captured = captured_by(placeholder)
    return getattr(placeholder, "argument", None) if captured is None else captured


def changes_in_a_loop(placeholder: tf.Tensor) -> bool:
    """Whether `placeholder` is a loop variable, of which `outer_tensor` gives the first value."""
    return getattr(placeholder, "changes", False)


def _passes_on(result: tf.Tensor, placeholder: tf.Tensor) -> bool:
    """Whether a loop body's `result` is its `placeholder`, unchanged."""
    while result.op.type == "Identity":
        result = result.op.inputs[0]
    return result is placeholder


def _arguments_of(op: tf.Operation) -> Sequence[tf.Tensor]:
    """The inputs that `op` passes to its functions. An `If` does not pass its condition."""
    return op.inputs[op.type.endswith("If") :]


class Body:
    """A function that an op calls, as a graph that may be edited."""

    def __init__(self, op: tf.Operation, attribute: str, cache: str) -> None:
        self._op, self._attribute, self._cache = op, attribute, cache
        # A graph that the op does not cache may be shared with other callers, so it is copied.
        self.graph: Any = getattr(op, cache, None) or _copy(op, attribute)
        self.original = getattr(self.graph, "original", None)
        # `outer_tensor` and `changes_in_a_loop` read these notes.
        for i, (own, given) in enumerate(zip(self.graph.inputs, _arguments_of(op), strict=False)):
            own.argument = given
            own.changes = attribute == "cond" or (
                attribute == "body" and not _passes_on(self.graph.outputs[i], own)
            )

    @staticmethod
    def all_with(op: tf.Operation, op_types: Collection[str]) -> list[Body]:
        """The bodies of the functions of `op` that hold an op of one of `op_types`."""
        return [
            Body(op, attribute, cache)
            for attribute, cache in _ATTRIBUTES.get(op.type, ())
            if not _op_types_in(op.graph, op.get_attr(attribute).name).isdisjoint(op_types)
        ]

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """A context in which new ops go into this body, and no tape records them."""
        with record.stop_recording(), self.graph.as_default():
            yield

    def commit(self) -> None:
        """Makes the op, and its gradient, use the graph as it now is."""
        op, graph = self._op, self.graph
        graph.name = f"{graph.name}_fused_{ops.uid()}"
        if op.type not in _CALLS:
            op._set_func_attr(self._attribute, control_flow_util_v2.create_new_tf_function(graph))
            setattr(op, self._cache, graph)
            return
        original = _function(op.graph, op.get_attr("f").name)
        attributes = {k: x for k, x in original.cached_definition.attr.items() if "Xla" in k}
        graph.structured_outputs = list(graph.outputs)
        function = concrete_function.ConcreteFunction.from_func_graph(graph, None, attributes)
        function.add_to_graph(op.graph)
        op._set_func_attr("f", function.name)
        op._gradient_function = gradient = function._get_gradient_function()
        outside = {inner.ref(): outer for outer, inner in getattr(op.graph, "captures", ())}
        # A tape that has recorded the call would use the original's gradient, so the call is
        # recorded again. The tape knows a captured input only as the tensor outside the graph.
        inputs = [x if tape_level([x]) else outside.get(x.ref(), x) for x in op.inputs]
        record_again(op.outputs, inputs, lambda *upstreams: gradient(op, *upstreams))


def _copy(op: tf.Operation, attribute: str) -> Any:
    """Makes an editable copy of the function that `attribute` of `op` names.

    The copy is built from the function's definition, which lacks shapes, data about resource
    handles, and custom gradients. These are taken from the original graph.
    """
    function = _function(op.graph, op.get_attr(attribute).name)
    inputs = _arguments_of(op)
    shapes = [x.shape for x in inputs]
    if op.type.endswith("While"):
        shapes = list(map(tf.TensorShape, op.get_attr("output_shapes")))
    copy = control_flow_util_v2.get_func_graph(op, shapes, function.name)
    copy.original = original = function._cached_graph
    for child in function.children:
        copy._add_function_recursive(child)
    for given, own in zip(inputs, copy.inputs, strict=True):
        handle_data_util.copy_handle_data(given, own)
    namesakes = {x.name: x for x in original.get_operations()} if original else {}
    for own in copy.get_operations():
        namesake = namesakes.get(own.name)
        if namesake and namesake.type == own.type and own.type != "Placeholder":
            # Taking a gradient may have added results to the original op.
            for known, result in zip(namesake.outputs, own.outputs, strict=False):
                result.set_shape(known.shape)
                handle_data_util.copy_handle_data(known, result)
            _adopt_custom_gradient(own, namesake)
        if own.type not in _CALLS:
            # Inner loops and branches get new names. Taking a gradient derives functions from them,
            # whose names would otherwise clash with those derived from the original's.
            for names in _ATTRIBUTES.get(own.type, ()):
                Body(own, *names).commit()
    return copy


def _adopt_custom_gradient(op: tf.Operation, original: tf.Operation) -> None:
    """Gives a copied op a custom gradient that reads the copy's tensors, not the original's."""
    name = gradient_override_of(op) or ""
    if not (name.startswith("CustomGradient") and is_registered(name)):
        return

    def gradient(_: tf.Operation, *upstreams: Any) -> Any:
        own = ops.get_gradient_function(original)
        traced = tf.function(lambda: own(op, *upstreams), autograph=False).get_concrete_function()
        return traced._call_flat([], [_in_copies(x, op.graph) for x in traced.captured_inputs])

    op._gradient_function = gradient


def _in_copies(tensor: tf.Tensor, copy: Any) -> tf.Tensor:
    """The counterpart of an original's `tensor` in `copy`, or in a copied graph around it."""
    while tf.is_symbolic_tensor(tensor) and hasattr(copy, "original"):
        if tensor.graph is copy.original:
            inputs = zip(tensor.graph.inputs, copy.inputs, strict=False)
            copied = [own for given, own in inputs if given is tensor]
            copied = copied or [copy.get_tensor_by_name(tensor.name)]
            return replacement_of(copied[0])
        copy = copy.outer_graph
    return tensor
