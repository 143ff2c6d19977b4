"""What the ops need of TensorFlow's private API."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry
from tensorflow.python.util import _pywrap_util_port


def eager_device_type() -> str | None:
    return context.context().device_spec.device_type


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """It works in a program that has turned eager execution off, too."""
    return context.eager_mode()


def uses_onednn() -> bool:
    return _pywrap_util_port.IsMklEnabled()


def is_tracing_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def unconverted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps AutoGraph out, even as an argument of a `tf.function`, which unwraps what it can."""
    wrapper = tf.autograph.experimental.do_not_convert(function)
    wrapper.__signature__ = inspect.signature(function)
    del wrapper.__wrapped__
    return wrapper


def definition_of(op_type: str) -> Any:
    return op_def_registry.get(op_type)
