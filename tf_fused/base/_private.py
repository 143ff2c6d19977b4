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
    """It works in a program that has turned eager execution off, too."""
    return context.eager_mode()


def uses_onednn() -> bool:
    return _pywrap_util_port.IsMklEnabled()


def is_tracing_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_tracing_outermost_for_xla() -> bool:
    """Whether XLA's program starts with this very graph, so that its arguments have fixed sizes."""
    graph = tf.compat.v1.get_default_graph()
    if not graph.building_function:
        return False
    if control_flow_util.InXlaContext(graph):
        return True
    # A call marks the caller's graph instead, which then began without the mark.
    caller = graph.outer_graph
    if not control_flow_util.InXlaContext(caller):
        return False
    if not caller.building_function:
        return True
    first = next((op for op in caller.get_operations() if op.type != "Placeholder"), None)
    return first is not None and not control_flow_util.IsInXLAContext(first)


def may_be_differentiated_twice(tensors: list[tf.Tensor]) -> bool:
    """Whether several tapes watch them, or a persistent one."""
    kind = gradients_util.PossibleTapeGradientTypes(tensors)
    return kind == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER


def unconverted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps AutoGraph out, even as an argument of a `tf.function`, which unwraps what it can."""
    wrapper = tf.autograph.experimental.do_not_convert(function)
    wrapper.__signature__ = inspect.signature(function)
    del wrapper.__wrapped__
    return wrapper


def definition_of(op_type: str) -> Any:
    return op_def_registry.get(op_type)
