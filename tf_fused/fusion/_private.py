"""What editing a traced graph needs of TensorFlow's private API."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import op_callbacks
from tensorflow.python.util import tf_decorator

Function: Any = polymorphic_function.Function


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
