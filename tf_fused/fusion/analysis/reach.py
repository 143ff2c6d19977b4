"""Finds the tensors that a program can still reach from some Python objects."""

from __future__ import annotations

import functools
import gc
import logging
import site
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

# Packages whose instances may hold a user's tensors, but whose classes and globals do not.
_LIBRARIES = {"keras", "numpy", "tensorflow", "tf_fused", "tf_keras", *sys.stdlib_module_names}
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
# The search stops at these types, which lead to every tensor, or to everything in the process.
_NOT_FOLLOWED = (tf.Graph, types.ModuleType, types.FrameType, logging.Logger)
# The search stops at these classes too. They link each Keras layer to all the others, and hold no
# traced tensor.
_KERAS_LINKS = ("Node", "KerasTensor")


def reachable_tensors(roots: Iterable[object]) -> list[tf.Tensor]:
    """The tensors that Python code could get from `roots`.

    The search follows containers, attributes, closures, classes, and the globals that functions
    name.
    """
    found: list[tf.Tensor] = []
    pending, seen = list(roots), dict[int, object]()
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), tf.Tensor):
                found.append(value)
            # An object that the garbage collector does not track, such as a number, holds nothing.
            pending += filter(gc.is_tracked, _held_by(value))
    return found


def _held_by(value: Any) -> Iterable[object]:
    """The objects that the search goes on to from `value`."""
    # This avoids `isinstance`, which would run the code of a proxy object.
    kind = type(value)
    if kind is types.FunctionType:
        return _held_by_function(value)
    if issubclass(kind, type):
        return (
            ()
            if _package_of(value.__module__) in _LIBRARIES
            else (*vars(value).values(), *value.__bases__)
        )
    if issubclass(kind, tf.Operation):
        return value.outputs
    if issubclass(kind, tf.Tensor):
        return vars(value).values() if tf.is_symbolic_tensor(value) else ()
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    is_link = kind.__name__ in _KERAS_LINKS and _package_of(kind.__module__) in _LIBRARIES
    return () if is_link or issubclass(kind, _NOT_FOLLOWED) else gc.get_referents(value)


def _held_by_function(function: types.FunctionType) -> list[object]:
    """A function's closure, defaults and attributes, and the globals that its code names."""
    package = _package_of(function.__globals__.get("__name__"))
    # The closures of our wrappers lead to the whole model, and are not needed: each wrapper has
    # what it wraps in an attribute too.
    closed = [] if package == "tf_fused" else gc.get_referents(*function.__closure__ or ())
    held = [*closed, function.__defaults__, function.__kwdefaults__, vars(function)]
    if package in _LIBRARIES:
        return held
    names = _names_in(function.__code__)
    # From an installed package, only code of the same package is followed. Its imports lead to
    # dozens of other packages, and never to the user's code.
    is_installed = function.__code__.co_filename.startswith(_INSTALLED)
    named = [*closed, *_values(function.__globals__, names), *_values(sys.modules, names)]
    modules = set()
    for value in named:
        owner = _package_of_code(value)
        if owner is None or (owner == package if is_installed else owner not in _LIBRARIES):
            held.append(value)
            if issubclass(type(value), types.ModuleType) and value not in modules:
                modules.add(value)
                named += _values(vars(value), names)
        elif type(value) is types.FunctionType and value.__closure__:
            # A decorator's wrapper belongs to the decorator's package, but its closure may hold the
            # user's function.
            held.append(value)
    return held


def _values(namespace: dict[str, Any], names: frozenset[str]) -> list[object]:
    return [namespace[name] for name in names if name in namespace]


def _package_of_code(value: Any) -> str | None:
    """The package that defines a module, class or function, or None for any other value."""
    if issubclass(type(value), types.ModuleType):
        return _package_of(vars(value).get("__name__"))
    is_code = issubclass(type(value), type | types.FunctionType)
    return _package_of(value.__module__) if is_code else None


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """The global and attribute names that `code` and its inner functions use."""
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""
