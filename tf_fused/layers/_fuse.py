"""Turns the attention layers of a live model into their stand-ins."""

from __future__ import annotations

import collections
import inspect
import logging
from typing import Any, TypeVar

import keras

from tf_fused import layers
from tf_fused.layers._stand_in import StandIn

_Model = TypeVar("_Model", bound=keras.layers.Layer)

_LOGGER = logging.getLogger("tf_fused")
_STAND_INS = (layers.MultiHeadAttention, layers.GroupQueryAttention, layers.AdditiveAttention)
_FUSED = (StandIn, layers.EvoformerAttention, layers.BahdanauAttention)
# Where Keras, and KerasHub for the last, keep a model's traces.
_TRACES = ("train_function", "test_function", "predict_function", "generate_function")


def fuse(model: _Model) -> _Model:
    """Switches every attention layer in `model` that has a stand-in to the kernels, in place.

    That includes subclasses which inherit the attention itself. The weights stay the same
    variables, and the model still saves as a stock Keras model, so fuse it again after loading.
    Attention layers that stay as they are get a warning from the logger "tf_fused".

    Args:
      model: A Keras model or layer.

    Returns:
      `model`.
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"model is a {type(model).__name__}, but must be a Keras model or layer")
    everything = model._flatten_layers()
    for layer in everything:
        stand_in = _stand_in_for(layer)
        if stand_in and not _customizations(layer, stand_in):
            _switch(layer, _fused_class(type(layer), stand_in))
        if isinstance(layer, keras.Model):
            _forget_traces(layer)

    left = collections.defaultdict(list)
    for layer in everything:
        if reason := _reason_left(layer):
            left[type(layer).__name__, reason].append(layer.path or layer.name)
    for (kind, reason), names in left.items():
        _LOGGER.warning("fuse left %s as it is, because %s: %s", kind, reason, ", ".join(names))
    if not model.built and not isinstance(model, _FUSED):
        _LOGGER.warning("%s is not built, so fuse missed any layers it has yet to make", model.name)
    return model


def _stand_in_for(layer: keras.layers.Layer) -> type[StandIn] | None:
    if isinstance(layer, StandIn):
        return None
    return next((x for x in _STAND_INS if isinstance(layer, x._KERAS_CLASS)), None)


def _customizations(layer: keras.layers.Layer, stand_in: type[StandIn]) -> list[str]:
    return stand_in._customized_methods(type(layer)) + stand_in._customized_sublayers(layer)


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


def _reason_left(layer: keras.layers.Layer) -> str | None:
    if stand_in := _stand_in_for(layer):
        return f"it overrides {', '.join(_customizations(layer, stand_in))}"
    # Other libraries' attention layers share no base class, only the word.
    if not any("Attention" in base.__name__ for base in type(layer).__mro__):
        return None
    if any(isinstance(part, _FUSED) for part in layer._flatten_layers()):
        return None
    return "it has no stand-in"
