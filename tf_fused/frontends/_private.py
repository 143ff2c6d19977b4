"""What wrapping a `tf.function` needs of TensorFlow's private API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.util import tf_decorator

Function: Any = polymorphic_function.Function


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
