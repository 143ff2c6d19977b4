"""`fuse` for Keras 3: switches attention layers to their stand-ins, and wraps other layers' calls.

A *stand-in* is our subclass of a Keras attention layer. To *switch* a layer is to change its class
to that subclass, in place.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import keras

from tf_fused import layers
from tf_fused.frontends import _layers, _steps
from tf_fused.frontends._tracing import Report, Warnings
from tf_fused.layers._stand_in import StandIn

_STAND_INS = (layers.MultiHeadAttention, layers.GroupQueryAttention, layers.AdditiveAttention)


def fuse_layers(model: keras.layers.Layer) -> None:
    """Switches or wraps `model` and all its layers, including those that it builds later."""
    warnings = Warnings(model.name)
    treated: weakref.WeakValueDictionary[int, keras.layers.Layer] = weakref.WeakValueDictionary()

    def on_model(report: Report) -> None:
        # Until the loss has been traced too, it is too early to say that there is nothing to fuse.
        is_early = _steps.may_have_a_site_in_its_loss(model)
        (warnings.on_part if is_early else warnings.on_whole)(report)

    def treat(layer: keras.layers.Layer) -> None:
        treated[id(layer)] = layer
        stand_in = _stand_in_for(layer)
        if stand_in and _can_switch(layer, stand_in):
            _switch(layer, _fused_class(type(layer), stand_in))
        if isinstance(layer, StandIn):
            warnings.saw_a_candidate()
        if layer is model or _layers.may_attend(layer, "keras", bool(layer._layers)):
            on_report = on_model if layer is model else warnings.on_part
            # Each call first treats any new sublayers, such as those that `build` has made.
            _layers.watch_call(layer, on_report, functools.partial(treat_sublayers, layer))
        if isinstance(layer, keras.Model):
            _layers.forget_traces(layer)
        treat_sublayers(layer)

    def treat_sublayers(layer: keras.layers.Layer) -> None:
        for sublayer in layer._layers:
            if id(sublayer) not in treated:
                treat(sublayer)

    treat(model)
    if isinstance(model, keras.Model):
        _watch_steps(model, warnings.on_whole)


def _watch_steps(model: keras.Model, on_report: Callable[[Report], None]) -> None:
    """Wraps the steps of `fit` and `evaluate`, in which the loss and the metrics are traced."""
    if _steps.model_of_train_step(model.train_step) is model and "train_step" not in vars(model):
        object.__setattr__(model, "train_step", _steps.fused_train_step(model, on_report))
    for name in ("train_step", "test_step"):
        _layers.watch_call(model, on_report, name=name)


def _stand_in_for(layer: keras.layers.Layer) -> type[StandIn] | None:
    if isinstance(layer, StandIn):
        return None
    return next((x for x in _STAND_INS if isinstance(layer, x._KERAS_CLASS)), None)


def _can_switch(layer: keras.layers.Layer, stand_in: type[StandIn]) -> bool:
    """Whether `layer` can become `stand_in` and compute the same.

    It cannot if it overrides code that the kernels replace, or if its own names or its metaclass
    clash with the stand-in's.
    """
    stock = stand_in._KERAS_CLASS
    additions = [base for base in type(layer).__mro__ if base not in stock.__mro__]
    own = {name for x in (layer, *additions) for name in vars(x)}
    ours = {name for name in dir(stand_in) if not (hasattr(stock, name) or name.startswith("__"))}
    ours.discard("autocast")  # Every Keras layer has it, and the stand-ins make it a property.
    clashes = own & {*ours, "__init_subclass__"} or type(type(layer)) is not type(stock)
    return not (
        clashes
        or "call" in vars(layer)
        or stand_in._customized_methods(layer)
        or stand_in._customized_sublayers(layer)
    )


def _fused_class(original: Any, stand_in: type[StandIn]) -> type:
    """Makes the class of a switched layer, which Keras still saves as `original`.

    The stand-in comes just before the Keras class among the bases, so the methods of a user's
    subclass still take precedence.
    """
    bases = (stand_in,) if original is stand_in._KERAS_CLASS else (original, stand_in)
    namespace = {
        "__module__": original.__module__,
        # Keras saves and clones by `__class__`, whereas Python finds methods by `type`.
        "__class__": property(lambda _: original),
        # Otherwise pickle would look up the class that is made here by its name, and fail.
        "__reduce__": lambda self: (original._unpickle_model, original.__reduce__(self)[1]),
    }
    return type(original.__name__, bases, namespace)


def _switch(layer: keras.layers.Layer, fused_class: type) -> None:
    object.__setattr__(layer, "__class__", fused_class)
    # Keras binds arguments by the signature that it stored at construction, and the stand-in's
    # `call` takes more.
    layer._call_signature = inspect.signature(layer.call)
    layer.call_signature_parameters = list(layer._call_signature.parameters)
