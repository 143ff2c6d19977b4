"""What every layer that stands in for one of Keras's has in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_fused.dispatch import Caller, choose
from tf_fused.fusion.analysis.origins import have_given_shapes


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

    @property
    def _was_switched(self) -> bool:
        """By `fuse`. Then it gives what Keras gave, even where a stand-in's result differs."""
        return self.__class__ is not type(self)

    def _runs_the_code_of_keras(
        self, op: str, inputs: Sequence[tf.Tensor], operands: Sequence[Any], **facts: Any
    ) -> bool:
        """Asks `choose`. Otherwise the layer calls `op`, with those operands."""
        return choose(
            op,
            operands,
            caller=Caller.FUSE if self._was_switched else Caller.STAND_IN,
            open_inputs=[
                x for x in inputs if tf.is_symbolic_tensor(x) and not x.shape.is_fully_defined()
            ],
            have_given_shapes=have_given_shapes,
            **facts,
        ).is_stock

    @classmethod
    def _customized_sublayers(cls, layer: keras.layers.Layer) -> list[str]:
        """Those that `layer` has swapped for something else."""
        return [
            name
            for name, kind in cls._REPLACED_SUBLAYERS
            if hasattr(layer, name)
            and (type(getattr(layer, name)) is not kind or "call" in vars(getattr(layer, name)))
        ]

    @classmethod
    def _customized_methods(cls, layer: keras.layers.Layer) -> list[str]:
        """The replaced methods that `layer` overrides: the kernels would skip its changes."""
        additions = [
            base
            for base in type(layer).__mro__
            if base not in cls._KERAS_CLASS.__mro__ and not base.__module__.startswith("tf_fused.")
        ]
        owners = [layer, *additions]
        return [name for name in cls._REPLACED_METHODS if any(name in vars(x) for x in owners)]
