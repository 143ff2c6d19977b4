"""`fuse` for functions, methods and every other callable that is not a Keras layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused.dispatch import is_reference
from tf_fused.frontends import _libraries, _private
from tf_fused.frontends._tracing import Report, Warnings, fusing, rewrites_now, without_wrappers


class FusedFunction(_private.FunctionWithTwin):
    """A `tf.function` whose traces are rewritten, except under the reference backend."""

    # The object that `fuse` was given. Its public attributes can be read through this function.
    _original: Any = None
    # Whether `fuse` decorated a method named `call` that was not yet a `tf.function`.
    _is_a_plain_call = False
    # Whether this is such a `call`, bound to a Keras layer. It then runs as plain Python.
    _is_inlined = False

    def uses_twin(self) -> bool:
        return is_reference()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inlined:
            method = _private.python_function_of(self)
            if tf.inside_function():
                method = _private.converted_like_the_caller(method)
            return method(*args, **kwargs)
        if args and self._is_under_a_method_of(args[0]):
            return self.__get__(args[0], type(args[0]))(*args[1:], **kwargs)
        return super().__call__(*args, **kwargs)

    def _is_under_a_method_of(self, instance: object) -> bool:
        """Whether a method of `instance` is `@tf.function` applied to this fused function.

        That outer `tf.function` passes the instance as an argument, and does not bind this one.
        """
        methods = (vars(owner).get(self.__name__) for owner in type(instance).__mro__)
        return any(isinstance(x, _private.Function) and x.python_function is self for x in methods)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method = super().__get__(instance, owner)
        # A layer's `call` must stay plain Python, because Keras masks, `add_loss` and an inherited
        # `training` do not pass through a `tf.function`.
        if self._is_a_plain_call and _libraries.is_keras_layer(instance):
            method._is_inlined = True
        return method

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._original, name):
            raise AttributeError(f"the fused function {self.name} has no attribute {name!r}")
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies by fusing anew, since the closures and traces hold the old weights."""
        wrapper: Any = _private.python_function_of(self)
        if wrapper is not self.python_function:
            return getattr, (wrapper.__self__, self.__name__)
        original = None if isinstance(self._original, _private.Function) else self._original
        return _fused_copy, (without_wrappers(wrapper), _private.options_of(self), original)


def fuse_callable(target: Callable[..., Any]) -> FusedFunction:
    if isinstance(target, FusedFunction):
        return target
    return _fused(*unwrapped(target), target)


def is_traced(call: object) -> bool:
    """Whether calling `call` runs a graph of its own."""
    is_inlined = isinstance(call, FusedFunction) and call._is_inlined
    return isinstance(call, _private.Function) and not is_inlined


def unwrapped(target: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Returns the function inside `target` to trace, and the options of `tf.function` to use."""
    if type(target) in (_private.Function, FusedFunction):
        return _private.python_function_of(target), _private.options_of(target)
    if isinstance(target, _private.Function):
        # A subclass, such as that of loaded functions, may do more than trace its Python function.
        return target, _private.options_of(target)
    if isinstance(target, tf.types.experimental.ConcreteFunction):
        # A concrete function takes every shape that fits its signature, so ours should not trace
        # again for each shape either.
        return target, {"reduce_retracing": True}
    instance: Any = target
    if not inspect.isclass(instance) and isinstance(instance.__call__, _private.Function):
        return unwrapped(instance.__call__)
    return target, {}


def watched(
    function: Any, on_report: Callable[[Report], None], when: Callable[[], bool] = rewrites_now
) -> Callable[..., Any]:
    """Wraps `function` as `fusing` does, with special handling for Keras's own `train_step`.

    That step must be rewritten before it takes its gradient; see `_steps`.
    """
    if _libraries.is_keras3_layer(getattr(without_wrappers(function), "__self__", None)):
        # Imported late, because it needs Keras.
        from tf_fused.frontends import _steps

        if (model := _steps.model_of_train_step(function)) is not None:
            return _steps.fused_train_step(model, on_report, when)
    return fusing(function, on_report, when=when)


def as_function(wrapper: Callable[..., Any], options: dict[str, Any]) -> FusedFunction:
    """Makes a `FusedFunction` of a wrapper that `fusing` returned."""
    return _private.decorate(wrapper, FusedFunction(wrapper, wrapper.__name__, **options))


def _fused_copy(function: Any, options: dict[str, Any], original: Any) -> FusedFunction:
    """Rebuilds a pickled `FusedFunction`.

    Pickle restores a method by its name, which may give a `tf.function`, so that is unwrapped.
    """
    return _fused(unwrapped(function)[0], options, original)


def _fused(function: Callable[..., Any], options: dict[str, Any], original: Any) -> FusedFunction:
    named = function if original is None else original
    warnings = Warnings(getattr(named, "__qualname__", type(named).__name__))
    fused = as_function(watched(function, warnings.on_whole), options)
    fused._original = original
    fused._is_a_plain_call = inspect.isfunction(original) and original.__name__ == "call"
    for attribute in ("__module__", "__qualname__"):
        if hasattr(function, attribute):
            setattr(fused, attribute, getattr(function, attribute))
    return fused
