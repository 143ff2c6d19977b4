"""`fuse` and `fusion_report`."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fused._backend import is_reference
from tf_fused.frontends import _private
from tf_fused.fusion._region import Region
from tf_fused.fusion._report import Report

_LOGGER = logging.getLogger("tf_fused")


def fuse(model: Any) -> Any:
    """Runs the attention in `model` on the kernels, however it is written.

    Attention is found in the graph while it is traced. Results change by rounding at most, but for
    dropout's draws. The logger "tf_fused" warns once of the sites that stay stock.

    Args:
      model: A Keras model or layer, which is changed in place and still saves as stock. Or any
        other callable: a function, a `tf.function`, a `tf.Module`, or a SavedModel's signature.

    Returns:
      The Keras model or layer itself, and for anything else a new `tf.function`.
    """
    _require_callable("model", model)
    warn = _WarnOnce()
    if _is_a_keras_layer(model):
        from tf_fused.frontends._keras3 import fuse_layers

        return fuse_layers(model, lambda call: _fusing(call, warn))
    if isinstance(model, _private.FunctionWithTwin):
        return model
    function, options = _python_function(model)
    return _private.FunctionWithTwin(_fusing(function, warn), is_reference, **options)


def fusion_report(target: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Traces `target` on these arguments, and says what `fuse` does to it. It changes nothing.

    A `tf.TensorSpec` or a Keras input, such as `model.input`, may stand for a tensor.

    Returns:
      A list that prints as a table. For each softmax between two products, it has an entry with
      `name`, `fused` and, if the site stays stock, `reason`.
    """
    _require_callable("target", target)
    function, options = _python_function(target)
    reports: list[Report] = []

    def traced(*args: Any, **kwargs: Any) -> None:
        with Region(reports.append) as region:
            region.finish(function(*args, **kwargs))

    args, kwargs = tf.nest.map_structure(_spec_if_symbolic, (args, kwargs))
    # Keras does not convert a layer's call either.
    converts = options.get("autograph", not _is_a_keras_layer(target))
    tf.function(traced, autograph=converts).get_concrete_function(*args, **kwargs)
    return reports[-1]


def _require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which is not callable; pass one of its methods "
            "or signatures"
        )


def _is_a_keras_layer(value: Any) -> bool:
    return "keras" in sys.modules and isinstance(value, sys.modules["keras"].layers.Layer)


def _spec_if_symbolic(value: Any) -> Any:
    if "keras" in sys.modules and isinstance(value, sys.modules["keras"].KerasTensor):
        return tf.TensorSpec(value.shape, value.dtype)
    return value


def _python_function(function: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    if type(function) in (_private.Function, _private.FunctionWithTwin):
        return function.python_function, _private.options_of(function)
    return function, {}


def _fusing(
    function: Callable[..., Any], on_report: Callable[[Report], None]
) -> Callable[..., Any]:
    def fused(*args: Any, **kwargs: Any) -> Any:
        if not _rewrites():
            return function(*args, **kwargs)
        with Region(on_report) as region:
            return region.finish(function(*args, **kwargs))

    # Not the module or the attributes, by which AutoGraph and Keras would take it for the original.
    return functools.update_wrapper(fused, function, ("__name__", "__doc__"), ())


@tf.autograph.experimental.do_not_convert
def _rewrites() -> bool:
    return tf.inside_function() and not is_reference()


class _WarnOnce:
    def __init__(self) -> None:
        self._has_warned = False

    def __call__(self, report: Report) -> None:
        left = Report(entry for entry in report if not entry.fused)
        if left and not self._has_warned:
            self._has_warned = True
            _LOGGER.warning("fuse left these sites stock:\n%s", left)
