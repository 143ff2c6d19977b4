"""What the ops need of TensorFlow's private API."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import control_flow_util, gradients_util
from tensorflow.python.util import _pywrap_util_port


def eager_device() -> tf.DeviceSpec:
    return context.context().device_spec


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """Returns a context that runs ops eagerly, even if the program turned eager execution off."""
    return context.eager_mode()


def uses_onednn() -> bool:
    return _pywrap_util_port.IsMklEnabled()


def is_tracing_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_tracing_outermost_for_xla() -> bool:
    """Whether the graph being traced is the outermost one that XLA compiles.

    Only that graph's arguments are sure to have exact sizes, rather than upper bounds.
    """
    graph = tf.compat.v1.get_default_graph()
    if not graph.building_function:
        return False
    if control_flow_util.InXlaContext(graph):
        return True
    # When a compiled function is called, TensorFlow marks the caller's graph as XLA's instead. If
    # the caller's first op lacks that mark, the caller is not itself compiled.
    caller = graph.outer_graph
    if not control_flow_util.InXlaContext(caller):
        return False
    if not caller.building_function:
        return True
    first = next((op for op in caller.get_operations() if op.type != "Placeholder"), None)
    return first is not None and not control_flow_util.IsInXLAContext(first)


def may_be_differentiated_twice(tensors: list[tf.Tensor]) -> bool:
    """Whether several tapes, or a persistent one, watch these tensors."""
    kind = gradients_util.PossibleTapeGradientTypes(tensors)
    return kind == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER


def unconverted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that keeps AutoGraph from converting `function`.

    `do_not_convert` alone fails when the function is passed straight to `tf.function`, which
    follows `__wrapped__` to the original.
    """
    wrapper = tf.autograph.experimental.do_not_convert(function)
    wrapper.__signature__ = inspect.signature(function)
    del wrapper.__wrapped__
    return wrapper


def definition_of(op_type: str) -> Any:
    """Returns the `OpDef` of a registered op."""
    return op_def_registry.get(op_type)
