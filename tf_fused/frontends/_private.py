"""What wrapping a `tf.function` needs of TensorFlow's private API."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import polymorphic_function, tf_method_target
from tensorflow.python.util import tf_decorator

Function: Any = polymorphic_function.Function
_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def options_of(function: Any) -> dict[str, Any]:
    """The keyword arguments with which a `tf.function` was made.

    Its `experimental_implements` is among the `experimental_attributes`.
    """
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
        "experimental_autograph_options": function._experimental_autograph_options,
        "experimental_attributes": dict(function._attributes),
    }


def python_function_of(function: Any) -> Callable[..., Any]:
    """The Python function that a `tf.function` traces. For a method, it is a plain bound method."""
    method: Any = vars(function).get("__original_wrapped__")
    if isinstance(getattr(method, "__self__", None), tf_method_target.TfMethodTarget):
        return types.MethodType(method.__func__, method.__self__.target)
    return function.python_function


def decorate(function: Callable[..., Any], decorator: _Callable) -> _Callable:
    """Gives `decorator` the name and the signature of `function`, as `tf.function` does."""
    return tf_decorator.make_decorator(function, decorator, "tf.function")


def skipped_by_autograph(function: _Callable) -> _Callable:
    """Marks `function` to run as written. Unlike `do_not_convert`, this leaves AutoGraph on."""
    vars(function)["autograph_info__"] = None
    return function


def converted_like_the_caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """Applies AutoGraph to `function`, unless the trace in progress has turned it off."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx())


class FunctionWithTwin(Function):
    """A `tf.function` with a second set of traces, its *twin*, which runs while `uses_twin()`.

    Its constructor takes the arguments of `Function`'s, because TensorFlow calls it again for each
    instance of a class that has this function as a method.
    """

    # AutoGraph leaves the methods of this class alone, as it does those of `Function`.
    autograph_info__ = None

    def __init__(self, python_function: Callable[..., Any], name: str, **options: Any) -> None:
        super().__init__(python_function, name, **options)
        twin = Function(python_function, name, **options)
        # TensorFlow warns of frequent retracing, and counts by a function's code object, which
        # several of our wrappers may share. This makes it count by the wrapper.
        self._key_for_call_stats = twin._key_for_call_stats = python_function
        # A closure hides the twin from TensorFlow's tracking, or a SavedModel would hold both.
        self._chosen: Callable[[], Any] = lambda: (
            twin if self.uses_twin() else super(FunctionWithTwin, self)
        )

    def uses_twin(self) -> bool:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._chosen().__call__(*args, **kwargs)

    def _get_concrete_function_garbage_collected(self, *args: Any, **kwargs: Any) -> Any:
        return self._chosen()._get_concrete_function_garbage_collected(*args, **kwargs)

    def _list_all_concrete_functions(self) -> Any:
        return self._chosen()._list_all_concrete_functions()
