"""The base of the stand-ins: subclasses of Keras's layers that run the kernels instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_fused.dispatch import Caller, choose
from tf_fused.fusion.analysis.origins import have_given_shapes


class StandIn(keras.layers.Layer):
    """The base of a stand-in, which must come before the Keras layer in its list of bases.

    A stand-in has that layer's class name, because weight files use the name as a key. It has no
    state of its own, so that `fuse` can switch a live Keras layer to it by changing its class.
    """

    _KERAS_CLASS: ClassVar[type]
    # The methods of the Keras class whose work the kernels take over.
    _REPLACED_METHODS: ClassVar[tuple[str, ...]]
    # The sublayers whose work the kernels take over: each one's attribute and class.
    _REPLACED_SUBLAYERS: ClassVar[tuple[tuple[str, type], ...]] = ()

    @property
    def _was_switched(self) -> bool:
        """Whether `fuse` made this layer a stand-in. If so, it keeps all of Keras's results.

        Such a layer still reports Keras's class as its `__class__`.
        """
        return self.__class__ is not type(self)

    def _runs_the_code_of_keras(
        self, op: str, inputs: Sequence[tf.Tensor], operands: Sequence[Any], **facts: Any
    ) -> bool:
        """Whether `choose` prefers Keras's code to a call of `op` on these `operands`."""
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
        """Returns the replaced sublayers that `layer` has changed: the kernels would skip them."""
        return [
            name
            for name, kind in cls._REPLACED_SUBLAYERS
            if hasattr(layer, name)
            and (type(getattr(layer, name)) is not kind or "call" in vars(getattr(layer, name)))
        ]

    @classmethod
    def _customized_methods(cls, layer: keras.layers.Layer) -> list[str]:
        """Returns the replaced methods that `layer` overrides: the kernels would skip them."""
        additions = [
            base
            for base in type(layer).__mro__
            if base not in cls._KERAS_CLASS.__mro__ and not base.__module__.startswith("tf_fused.")
        ]
        owners = [layer, *additions]
        return [name for name in cls._REPLACED_METHODS if any(name in vars(x) for x in owners)]
