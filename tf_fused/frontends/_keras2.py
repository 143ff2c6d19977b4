"""`fuse` for Keras 2, the package `tf_keras`.

Our layers are Keras 3's, so no layer changes its class here. Only traced graphs are rewritten.
"""

from __future__ import annotations

from typing import Any

from tf_fused.frontends import _layers, _transformers
from tf_fused.frontends._tracing import Warnings, is_wrapper, standing_for

# The methods that `fuse` may replace on a layer.
_REPLACED = ("call", "generate", "__getstate__")


def fuse_layers(model: Any) -> None:
    """Wraps the `call` of `model`, and of each layer in it that may hold attention."""
    warnings = Warnings(model.name)
    layers = list(model._flatten_layers())
    for layer in layers:
        has_sublayers = bool(list(layer._flatten_layers(recursive=False, include_self=False)))
        if layer is model or _layers.may_attend(layer, "tf_keras", has_sublayers):
            _copy_as_stock(layer)
            _layers.watch_call(layer, warnings.on_whole if layer is model else warnings.on_part)
            _layers.forget_traces(layer)
    for layer in layers:
        _transformers.trace_steps_of_generate(layer)


def _copy_as_stock(layer: Any) -> None:
    """Makes copies and pickles of `layer` leave out the methods that `fuse` replaced.

    Keras 2 copies a layer by its attributes, and a copied wrapper would call the original layer.
    """
    get_state = layer.__getstate__
    if is_wrapper(get_state):
        return
    own = {name: vars(layer)[name] for name in _REPLACED if name in vars(layer)}

    def stock_state() -> dict[str, Any]:
        state = get_state().items()
        return own | {name: x for name, x in state if not (name in _REPLACED and is_wrapper(x))}

    object.__setattr__(layer, "__getstate__", standing_for(get_state, stock_state))
