"""Lets a layer's `**kwargs` hold tensors beside other values.

Keras takes `**kwargs` for one nested argument, and refuses a nested argument that mixes tensors
with other values, as `attention_mask=mask, use_causal_mask=True` does. It finds the arguments by
binding them to a private attribute of the layer, which this module replaces.
"""

from __future__ import annotations

from inspect import BoundArguments, Parameter, Signature
from typing import Any

import keras


class _SeparateKeywords(Signature):
    """A signature that binds each entry of its `**kwargs` as an argument of its own."""

    def bind(self, /, *args: Any, **kwargs: Any) -> BoundArguments:
        named = {n: x for n, x in self.parameters.items() if x.kind is not Parameter.VAR_KEYWORD}
        others = [Parameter(name, Parameter.KEYWORD_ONLY) for name in kwargs if name not in named]
        return Signature([*named.values(), *others]).bind(*args, **kwargs)


def separate_keywords(layer: keras.layers.Layer) -> None:
    """Makes Keras treat each of the `**kwargs` of `layer.call` like a named argument."""
    parameters = list(layer._call_signature.parameters.values())
    if parameters[-1].kind is Parameter.VAR_KEYWORD:
        layer._call_signature = _SeparateKeywords(parameters)
