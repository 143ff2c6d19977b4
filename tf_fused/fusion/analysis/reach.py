"""Finds the tensors that a program can still reach from some Python objects."""

from __future__ import annotations

import functools
import gc
import logging
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

# Their instances may hold a user's tensors, but their classes and globals do not.
_LIBRARIES = {"keras", "numpy", "tensorflow", "tf_fused", "tf_keras", *sys.stdlib_module_names}
# These lead to every tensor, or to everything in the process.
_NOT_FOLLOWED = (tf.Graph, types.ModuleType, types.FrameType, logging.Logger)
# Keras links each layer to all the others through these, which hold no traced tensor.
_KERAS_LINKS = ("Node", "KerasTensor")


def reachable_tensors(roots: Iterable[object]) -> list[tf.Tensor]:
    """Follows containers, attributes, closures, classes, and the globals that functions name."""
    found: list[tf.Tensor] = []
    pending, seen = list(roots), dict[int, object]()
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), tf.Tensor):
                found.append(value)
            # What the collector does not track is a number or the like, and holds nothing.
            pending += filter(gc.is_tracked, _held_by(value))
    return found


def _held_by(value: Any) -> Iterable[object]:
    # Not isinstance, which would run the code of a proxy.
    kind = type(value)
    if kind is types.FunctionType:
        return _held_by_function(value)
    if issubclass(kind, type):
        return () if _is_library(value.__module__) else (*vars(value).values(), *value.__bases__)
    if issubclass(kind, tf.Operation):
        return value.outputs
    if issubclass(kind, tf.Tensor):
        return vars(value).values() if tf.is_symbolic_tensor(value) else ()
    is_link = kind.__name__ in _KERAS_LINKS and _is_library(kind.__module__)
    return () if is_link or issubclass(kind, _NOT_FOLLOWED) else gc.get_referents(value)


def _held_by_function(function: types.FunctionType) -> Iterator[object]:
    closed = gc.get_referents(*function.__closure__ or ())
    yield from (*closed, function.__defaults__, function.__kwdefaults__, vars(function))
    if _is_library(function.__globals__.get("__name__")):
        return
    names = _names_in(function.__code__)
    pending = [*closed, *map(function.__globals__.get, names), *map(sys.modules.get, names)]
    modules = set()
    while pending:
        yield (value := pending.pop())
        if issubclass(type(value), types.ModuleType) and value not in modules:
            modules.add(value)
            if not _is_library(vars(value).get("__name__")):
                pending += map(vars(value).get, names)


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES
