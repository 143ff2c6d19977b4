"""What every layer that stands in for one of Keras's has in common."""

from __future__ import annotations

from typing import ClassVar

import keras


class StandIn(keras.layers.Layer):
    """Goes before the Keras layer among a stand-in's bases.

    A stand-in has that layer's class name, which weight files use as a key, and no state of its
    own, so that `fuse` can turn a live Keras layer into one.
    """

    _KERAS_CLASS: ClassVar[type]
    # Its methods whose work the kernels take over.
    _REPLACED_METHODS: ClassVar[tuple[str, ...]]
    # Likewise its sublayers: each one's attribute and class.
    _REPLACED_SUBLAYERS: ClassVar[tuple[tuple[str, type], ...]] = ()

    @classmethod
    def _customized_sublayers(cls, layer: keras.layers.Layer) -> list[str]:
        """Those that `layer` has swapped for something else."""
        return [
            name
            for name, kind in cls._REPLACED_SUBLAYERS
            if hasattr(layer, name) and type(getattr(layer, name)) is not kind
        ]

    @classmethod
    def _customized_methods(cls, subclass: type) -> list[str]:
        """The replaced methods that `subclass` overrides: the kernels would skip its changes."""
        additions = [
            base
            for base in subclass.__mro__
            if base not in cls._KERAS_CLASS.__mro__ and not base.__module__.startswith("tf_fused.")
        ]
        return [name for name in cls._REPLACED_METHODS if any(name in vars(c) for c in additions)]
