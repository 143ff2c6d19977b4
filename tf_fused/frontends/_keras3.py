"""`fuse` for Keras: turns attention layers into their stand-ins, and watches all others' calls."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from typing import Any

import keras

from tf_fused import layers
from tf_fused.layers._stand_in import StandIn

_LOGGER = logging.getLogger("tf_fused")
_STAND_INS = (layers.MultiHeadAttention, layers.GroupQueryAttention, layers.AdditiveAttention)
# Where Keras, and KerasHub for the last, keep a model's traces.
_TRACES = ("train_function", "test_function", "predict_function", "generate_function")


def fuse_layers(model: keras.layers.Layer, fusing: Callable[[Any], Any]) -> keras.layers.Layer:
    """`fusing` wraps a call, so that the attention which it traces is rewritten."""
    for layer in model._flatten_layers():
        stand_in = _stand_in_for(layer)
        if stand_in and _can_switch(layer, stand_in):
            _switch(layer, _fused_class(type(layer), stand_in))
        # Not the model alone, since `generate` and the like call its layers directly.
        if (layer is model or _may_attend(layer)) and not hasattr(layer.call, "is_fusing"):
            call = fusing(layer.call)
            call.is_fusing = True
            object.__setattr__(layer, "call", call)
        if isinstance(layer, keras.Model):
            _forget_traces(layer)
    if not model.built and not isinstance(model, StandIn):
        _LOGGER.warning(
            "%s is not built, so layers that it has yet to make are fused only in graphs",
            model.name,
        )
    return model


def _may_attend(layer: keras.layers.Layer) -> bool:
    is_builtin = type(layer).__module__.startswith("keras.")
    return not is_builtin or bool(layer._layers) or isinstance(layer, keras.layers.Attention)


def _stand_in_for(layer: keras.layers.Layer) -> type[StandIn] | None:
    if isinstance(layer, StandIn):
        return None
    return next((x for x in _STAND_INS if isinstance(layer, x._KERAS_CLASS)), None)


def _can_switch(layer: keras.layers.Layer, stand_in: type[StandIn]) -> bool:
    """Not if it changes what the kernels replace, or would clash with the stand-in."""
    stock = stand_in._KERAS_CLASS
    additions = [base for base in type(layer).__mro__ if base not in stock.__mro__]
    own = {name for x in (layer, *additions) for name in vars(x)}
    ours = {name for name in dir(stand_in) if not (hasattr(stock, name) or name.startswith("__"))}
    ours.discard("autocast")  # Keras's attribute, which the stand-ins make a property.
    clashes = own & {*ours, "__init_subclass__"} or type(type(layer)) is not type(stock)
    return not (
        clashes
        or "call" in vars(layer)
        or stand_in._customized_methods(layer)
        or stand_in._customized_sublayers(layer)
    )


def _fused_class(original: Any, stand_in: type[StandIn]) -> type:
    """The stand-in goes directly above the Keras class, so a subclass's own methods still win."""
    bases = (stand_in,) if original is stand_in._KERAS_CLASS else (original, stand_in)
    namespace = {
        "__module__": original.__module__,
        # Keras saves and clones by `__class__`, whereas Python finds methods by `type`.
        "__class__": property(lambda _: original),
        # Pickle would look for the class made here, by its name.
        "__reduce__": lambda self: (original._unpickle_model, original.__reduce__(self)[1]),
    }
    return type(original.__name__, bases, namespace)


def _switch(layer: keras.layers.Layer, fused_class: type) -> None:
    object.__setattr__(layer, "__class__", fused_class)
    # Keras binds arguments by the signature that it saw at construction.
    layer._call_signature = inspect.signature(layer.call)
    layer.call_signature_parameters = list(layer._call_signature.parameters)


def _forget_traces(model: keras.Model) -> None:
    for name in _TRACES:
        if getattr(model, name, None) is not None:
            setattr(model, name, None)
