"""What editing a traced graph needs of TensorFlow's private API."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.framework import op_callbacks, ops
from tensorflow.python.ops import control_flow_util_v2
from tensorflow.python.util import tf_decorator

Function: Any = polymorphic_function.Function

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# For each kind of op, the attributes that name its functions, and where it caches their graphs.
_FUNCTIONS = {
    **dict.fromkeys(CALLS, (("f", ""),)),
    **dict.fromkeys(("While", "StatelessWhile"), (("body", "_body_graph"),)),
    **dict.fromkeys(
        ("If", "StatelessIf"), (("then_branch", "_true_graph"), ("else_branch", "_false_graph"))
    ),
}


def redirect(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that reads `old` read `new`."""
    old.replacement = new
    for consumer in old.consumers():
        for i, given in enumerate(consumer.inputs):
            if given is old:
                set_input(consumer, i, new)


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def position_of(op: tf.Operation) -> int:
    """Grows with each op that is made."""
    return op._id


def is_on_a_tape(tensors: Sequence[tf.Tensor]) -> bool:
    return record.should_record_backprop(list(tensors))


def record_again(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> None:
    """A tape keeps one producer for each tensor: the last that it was told of."""
    record.record_operation_backprop_only("Fused", list(outputs), list(inputs), backward)


@contextlib.contextmanager
def watching_new_ops(callback: Callable[..., Any]) -> Iterator[None]:
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def has_own_gradient(op: tf.Operation) -> bool:
    return "_gradient_op_type" in op.node_def.attr


def _adopt_custom_gradient(op: tf.Operation) -> None:
    """`op` is in a copied graph, while its gradient still holds tensors of the original."""
    name = op.get_attr("_gradient_op_type").decode()
    if not (name.startswith("CustomGradient") and name in ops.gradient_registry.list()):
        return
    registered, copy = ops.gradient_registry.lookup(name), op.graph

    def counterpart(tensor: tf.Tensor) -> tf.Tensor:
        original = tensor.graph if tf.is_symbolic_tensor(tensor) else None
        if original is None or op.name not in original._nodes_by_name:
            return tensor
        for given, copied in zip(original.inputs, copy.inputs, strict=True):
            if given is tensor:
                return copied
        copied = copy.get_tensor_by_name(tensor.name)
        return getattr(copied, "replacement", copied)

    def gradient(_: tf.Operation, *upstreams: Any) -> Any:
        function = tf.function(lambda: registered(op, *upstreams), autograph=False)
        traced = function.get_concrete_function()
        return traced._call_flat([], list(map(counterpart, traced.captured_inputs)))

    op._gradient_function = gradient


def _function(graph: tf.Graph, name: str) -> Any:
    while not (function := graph._get_function(name)):
        graph = graph.outer_graph
    return function


def _nodes_of(graph: tf.Graph, name: str) -> Iterator[Any]:
    """Those of a function, and of all that it calls."""
    for node in _function(graph, name).cached_definition.node_def:
        yield node
        for attribute, _ in _FUNCTIONS.get(node.op, ()):
            yield from _nodes_of(graph, node.attr[attribute].func.name)


class Body:
    """A function that an op calls, as a graph that may be edited."""

    def __init__(self, op: tf.Operation, attribute: str, cache: str) -> None:
        self._op, self._attribute = op, attribute
        self.graph: Any = getattr(op, cache, None) if cache else None
        self.original = None
        if self.graph is None:
            # Others may share the function, so this is a copy.
            name = op.get_attr(attribute).name
            self.original = _function(op.graph, name)._cached_graph
            shapes = [x.shape for x in op.inputs][op.type.endswith("If") :]
            if op.type.endswith("While"):
                shapes = list(map(tf.TensorShape, op.get_attr("output_shapes")))
            self.graph = control_flow_util_v2.get_func_graph(op, shapes, name)
            for inner in filter(has_own_gradient, self.graph.get_operations()):
                _adopt_custom_gradient(inner)

    @staticmethod
    def all_with(op: tf.Operation, op_types: Sequence[str]) -> list[Body]:
        """The functions of `op` that hold any such op."""
        return [
            Body(op, attribute, cache)
            for attribute, cache in _FUNCTIONS.get(op.type, ())
            if any(x.op in op_types for x in _nodes_of(op.graph, op.get_attr(attribute).name))
        ]

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        with record.stop_recording(), self.graph.as_default():
            yield

    def commit(self) -> None:
        """Makes the op, and its gradient, use the graph as it now is."""
        op, graph = self._op, self.graph
        graph.name = f"{graph.name}_fused_{ops.uid()}"
        if op.type not in CALLS:
            op._set_func_attr(self._attribute, control_flow_util_v2.create_new_tf_function(graph))
            if self._attribute == "body":
                # A gradient extends the condition too, under a name that the original's would take.
                Body(op, "cond", "_cond_graph").commit()
            return
        original = _function(op.graph, op.get_attr("f").name)
        attributes = {k: x for k, x in original.cached_definition.attr.items() if "Xla" in k}
        graph.structured_outputs = list(graph.outputs)
        function = concrete_function.ConcreteFunction.from_func_graph(graph, None, attributes)
        function.add_to_graph(op.graph)
        op._set_func_attr("f", function.name)
        op._gradient_function = gradient = function._get_gradient_function()
        # Or a tape that has recorded the call would put the original back.
        outside = {inner.ref(): outer for outer, inner in getattr(op.graph, "captures", ())}
        # A tape does not see what a call captures.
        inputs = [x if is_on_a_tape([x]) else outside.get(x.ref(), x) for x in op.inputs]
        record_again(op.outputs, inputs, lambda *upstreams: gradient(op, *upstreams))


def options_of(function: Any) -> dict[str, Any]:
    """The arguments that made a `tf.function`."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


class FunctionWithTwin(Function):
    """While `use_twin()`, a second function stands in, with traces of its own."""

    def __init__(self, function: Any, use_twin: Callable[[], bool], **options: Any) -> None:
        super().__init__(function, getattr(function, "__name__", "fused"), **options)
        # As tf.function does, which lets others read the signature.
        tf_decorator.make_decorator(function, self, "tf.function")
        twin = tf.function(function, **options)
        # In a closure, or a SavedModel would hold both.
        self._chosen: Callable[[], Any] = lambda: (
            twin if use_twin() else super(FunctionWithTwin, self)
        )

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._chosen().__call__(*args, **kwargs)

    def _get_concrete_function_garbage_collected(self, *args: Any, **kwargs: Any) -> Any:
        return self._chosen()._get_concrete_function_garbage_collected(*args, **kwargs)

    def _list_all_concrete_functions(self) -> Any:
        return self._chosen()._list_all_concrete_functions()
