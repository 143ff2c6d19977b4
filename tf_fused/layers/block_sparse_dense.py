"""A dense layer with a block-sparse kernel."""

from __future__ import annotations

import math
from typing import Any

import keras
import tensorflow as tf

from tf_fused.base import _broadcasting
from tf_fused.base import _conversion as convert
from tf_fused.ops._block_layout import BlockLayout
from tf_fused.ops.block_einsum import block_einsum


@keras.saving.register_keras_serializable("tf_fused")
class BlockSparseDense(keras.layers.Layer):
    """`activation(x @ layout.unpack(kernel) + bias)`, in time and memory for the kept blocks only.

    Args:
      layout: Which blocks of the matrix `[inputs, units]` exist. `kernel` holds them packed, as
        `[num_blocks, block_size, block_size]`.
      activation: The function to apply to the result, or None.
      use_bias: Whether to add a bias `[units]`.
      kernel_initializer: One that scales by fan-in or fan-out counts only the kept blocks, so that
        a sparse layer's outputs start out as large as a dense layer's.
      bias_initializer, kernel_regularizer, bias_regularizer, kernel_constraint, bias_constraint: As
        for `keras.layers.Dense`.

    Call arguments:
      x: `[..., inputs]`.

    Returns:
      `[..., units]`.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> diagonal = tf_fused.BlockLayout([[True, False], [False, True]], block_size=2)
    >>> layer = tf_fused.layers.BlockSparseDense(diagonal, kernel_initializer="ones")
    >>> layer(tf.constant([[1.0, 2.0, 3.0, 4.0]])).numpy()
    array([[3., 3., 7., 7.]], dtype=float32)
    """

    def __init__(
        self,
        layout: BlockLayout,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(layout, BlockLayout):
            raise TypeError(f"layout is a {type(layout).__name__}, but must be a BlockLayout")
        if 0 in layout.shape:
            raise ValueError(f"layout has shape {layout.shape}, but must have rows and columns")
        self.layout = layout
        self.units = layout.shape[1]
        self.activation = keras.activations.get(activation)
        self.use_bias = convert.to_flag("use_bias", use_bias)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.input_spec = keras.InputSpec(min_ndim=1, axes={-1: layout.shape[0]})
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        size = self.layout.block_size
        self.kernel = self.add_weight(
            (self.layout.num_blocks, size, size),
            self._initial_kernel,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
            name="kernel",
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                (self.units,),
                self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
                name="bias",
            )

    def _initial_kernel(self, shape: tuple[int, ...], dtype: str | None = None) -> tf.Tensor:
        initializer, kinds = self.kernel_initializer, keras.initializers
        if isinstance(initializer, (kinds.Identity, kinds.Orthogonal)):
            return self.layout.pack(initializer(self.layout.shape, dtype=dtype))
        if not isinstance(initializer, kinds.VarianceScaling):
            return initializer(shape, dtype=dtype)
        count, (inputs, units) = math.prod(shape), self.layout.shape
        fans = {"fan_in": count / units, "fan_out": count / inputs}
        fans["fan_avg"] = sum(fans.values()) / 2
        variance = initializer.scale / max(1, fans[initializer.mode])
        # A single row has a fan-in of 1, so its scale is its variance.
        row = kinds.VarianceScaling(variance, "fan_in", initializer.distribution, initializer.seed)
        return tf.reshape(row((1, count), dtype=dtype), shape)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, self.compute_dtype)
        y = block_einsum("...c,ck->...k", x, self.kernel, b_layout=self.layout)
        return self.activation(y if self.bias is None else _broadcasting.add(y, self.bias))

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        rows = ["".join("1" if kept else "0" for kept in row) for row in self.layout.block_mask]
        return {
            **super().get_config(),
            "layout": {"block_mask": rows, "block_size": self.layout.block_size},
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": keras.regularizers.serialize(self.bias_regularizer),
            "kernel_constraint": keras.constraints.serialize(self.kernel_constraint),
            "bias_constraint": keras.constraints.serialize(self.bias_constraint),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BlockSparseDense:
        stored = config["layout"]
        block_mask = [[digit == "1" for digit in row] for row in stored["block_mask"]]
        return cls(**{**config, "layout": BlockLayout(block_mask, stored["block_size"])})
