"""What editing a traced graph needs of TensorFlow's private API."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.framework import op_callbacks, ops
from tensorflow.python.ops import gradients_util

# TensorFlow's activations that use `tf.custom_gradient`, by the names of their gradient functions.
# `tf.tanh` uses one only in float64.
_ACTIVATIONS = {
    "tensorflow.python.ops.nn_impl.swish.<locals>.swish_impl.<locals>.grad": tf.nn.silu,
    "tensorflow.python.ops.math_ops.tanh.<locals>._tanh_float64.<locals>.grad": tf.tanh,
}


def redirect(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that reads `old` read `new`."""
    old.replacement = new
    for consumer in old.consumers():
        for i, given in enumerate(consumer.inputs):
            if given is old:
                set_input(consumer, i, new)


def replacement_of(value: Any) -> Any:
    """The tensor that `value` was redirected to, or else `value`."""
    return getattr(value, "replacement", value) if isinstance(value, tf.Tensor) else value


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def position_of(op: tf.Operation) -> int:
    """A number that orders the ops of a graph by when they were made."""
    return op._id


def tape_level(tensors: Iterable[tf.Tensor]) -> int:
    """0 if no open tape records `tensors`, 1 if one does, 2 if several or a persistent one do."""
    return gradients_util.PossibleTapeGradientTypes(list(tensors))


def without_tapes() -> contextlib.AbstractContextManager[None]:
    return record.stop_recording()


def record_again(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> None:
    """Tells the open tapes that `outputs` come from `inputs`, with the gradient `backward`.

    This replaces what they recorded before, since a tape keeps only a tensor's latest producer.
    """
    record.record_operation_backprop_only("Fused", list(outputs), list(inputs), backward)


def tangents_of(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    """The tangents that the open `ForwardAccumulator`s hold for `tensors`."""
    return list(forwardprop_util.pack_tangents(list(tensors)).tangents)


@contextlib.contextmanager
def watching_new_ops(exchange: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[None]:
    """While open, hands the program `exchange(x)` for the first result `x` of each new op.

    Only the ops that this thread traces are affected.
    """
    thread = threading.current_thread()

    def callback(
        _type: str, _inputs: Any, _attributes: Any, results: Any, *_: Any, **__: Any
    ) -> Any:
        # `results` is what the previous callback returned, which may be None. A strategy's replica
        # threads share their callbacks, hence the test of the thread.
        if results is None:
            return None
        results = list(results)
        if results and threading.current_thread() is thread and tf.is_symbolic_tensor(results[0]):
            results[0] = exchange(results[0])
        return results

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def gradient_override_of(op: tf.Operation) -> str | None:
    """The registered name of the gradient that replaces that of the op's type, or None."""
    # This avoids `node_def`, which would copy a constant's values.
    try:
        return op.get_attr("_gradient_op_type").decode()
    except ValueError:
        return None


def has_own_gradient(op: tf.Operation) -> bool:
    return gradient_override_of(op) is not None or op._gradient_function is not None


def custom_gradients_of(candidates: Iterable[tf.Operation]) -> list[Callable[..., Any]]:
    """The Python functions of the `tf.custom_gradient`s among these ops."""
    names = (gradient_override_of(op) for op in candidates if op.type == "IdentityN")
    return [ops.gradient_registry.lookup(name) for name in names if is_registered(name)]


def activation_of(op: tf.Operation) -> Callable[..., tf.Tensor] | None:
    """The TensorFlow activation whose `tf.custom_gradient` ends in `op`, or None.

    The op's inputs are the activation's result, and then its arguments.
    """
    function: Any = next(iter(custom_gradients_of([op])), None)
    for name in ("tape_grad_fn", "grad_fn"):
        if not inspect.isfunction(function) or name not in function.__code__.co_freevars:
            return None
        cells: Any = function.__closure__
        function = cells[function.__code__.co_freevars.index(name)].cell_contents
    if not inspect.isfunction(function):
        return None
    return _ACTIVATIONS.get(f"{function.__module__}.{function.__qualname__}")


def is_registered(gradient: str | None) -> bool:
    return gradient in ops.gradient_registry.list()


@contextlib.contextmanager
def registered_gradients(graph: tf.Graph) -> Iterator[None]:
    """Gives the ops made in this block their usual gradients, despite a `gradient_override_map`."""
    saved = graph._gradient_override_map, graph._gradient_function_map
    graph._gradient_override_map, graph._gradient_function_map = {}, {}
    try:
        yield
    finally:
        graph._gradient_override_map, graph._gradient_function_map = saved
