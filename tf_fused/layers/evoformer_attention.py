"""AlphaFold's gated self-attention."""

from __future__ import annotations

import math
import numbers
import string
from typing import Any

import keras
import tensorflow as tf

from tf_fused.base import _broadcasting
from tf_fused.base import _conversion as convert
from tf_fused.layers._masks import get_keras_mask
from tf_fused.layers._protein import checked_mask
from tf_fused.layers._tensors import to_biases
from tf_fused.ops.attention import attention
from tf_fused.ops.einsum import einsum
from tf_fused.ops.qkv_projection import qkv_projection


@keras.saving.register_keras_serializable("tf_fused")
class EvoformerAttention(keras.layers.Layer):
    """Gated self-attention along one axis, as in AlphaFold's row, column and triangle attention.

    The weights have the shapes of AlphaFold's. The output projection starts at zero, and so a new
    layer returns zeros.

    Args:
      num_heads: The number of heads, `H`.
      head_dim: The size of each head.
      gated: Whether a sigmoid of the input scales each head's result.
      axis: The axis to attend along, of length `L`. All others but the channels are batch axes.

    Call arguments:
      x: `[..., C]`.
      biases: One tensor or a list. Each broadcasts to `[batch axes..., H, L, L]`, and is not
        rounded to a half type.
      mask: Shaped like `x` without channels, and zero or False where a position is hidden as a
        key. Defaults to the Keras mask on `x`.

    Returns:
      A tensor shaped like `x`.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> msa = tf.random.normal([1, 3, 5, 8])  # batch, sequences, residues, channels
    >>> pair_bias = tf.random.normal([1, 1, 2, 5, 5])  # shared by the sequences
    >>> update = tf_fused.layers.EvoformerAttention(num_heads=2, head_dim=4)(msa, biases=pair_bias)
    >>> update.shape, float(tf.norm(update))
    (TensorShape([1, 3, 5, 8]), 0.0)
    """

    def __init__(
        self, num_heads: int, head_dim: int, gated: bool = True, axis: int = -2, **kwargs: Any
    ) -> None:
        # Autocasting would turn a bias of -1e9 into -inf.
        super().__init__(**{**kwargs, "autocast": False})
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(f"axis is a {type(axis).__name__}, but must be a Python int")
        self.num_heads: int = convert.to_positive_int("num_heads", num_heads)
        self.head_dim: int = convert.to_positive_int("head_dim", head_dim)
        self.gated: bool = convert.to_flag("gated", gated)
        self.axis: int = int(axis)
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self._position_axis(len(input_shape))
        channels = input_shape[-1]
        if channels is None:
            raise ValueError(f"x has shape {input_shape}, but its last dimension must be known")
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: channels})
        heads = (self.num_heads, self.head_dim)
        # This is Glorot's rule for a matrix [C, H * D]. Keras's own initializer would take the
        # three axes for a convolution's kernel.
        limit = math.sqrt(6 / (channels + math.prod(heads)))

        def projection(name: str) -> keras.Variable:
            initializer = keras.initializers.RandomUniform(-limit, limit)
            return self.add_weight((channels, *heads), initializer, name=name)

        self.query_kernel = projection("query_kernel")
        self.key_kernel = projection("key_kernel")
        self.value_kernel = projection("value_kernel")
        if self.gated:
            self.gate_kernel = self.add_weight((channels, *heads), "zeros", name="gate_kernel")
            self.gate_bias = self.add_weight(heads, "ones", name="gate_bias")
        self.output_kernel = self.add_weight((*heads, channels), "zeros", name="output_kernel")
        self.output_bias = self.add_weight((channels,), "zeros", name="output_bias")

    def call(self, x: tf.Tensor, biases: Any = (), mask: tf.Tensor | None = None) -> tf.Tensor:
        def cast(tensor: Any) -> tf.Tensor:
            return tf.cast(tensor, self.compute_dtype)

        rank = len(x.shape)
        axis = self._position_axis(rank)
        order = [*(i for i in range(rank - 1) if i != axis), axis]
        mask = get_keras_mask(x) if mask is None else mask
        if mask is not None:
            mask = tf.transpose(checked_mask(mask, x, "x"), order)[..., None, None, :]
        x = cast(x) if axis == rank - 2 else tf.transpose(cast(x), [*order, rank - 1])

        kernels = [cast(self.query_kernel), cast(self.key_kernel), cast(self.value_kernel)]
        # The gate reads the returned `x`, so the projection's backward op adds in its gradient.
        query, key, value, x = qkv_projection(x, kernels, with_residual=True)
        biases = to_biases("biases", biases, self.compute_dtype)
        heads = attention(query, key, value, biases, mask=mask)
        if self.gated:
            gate = einsum("...c,chd->...hd", x, cast(self.gate_kernel))
            heads *= tf.sigmoid(_broadcasting.add(gate, cast(self.gate_bias)))

        # The product writes the axes in the input's order, which saves transposing them back.
        labels = string.ascii_uppercase[: rank - 1]
        moved = "".join(labels[i] for i in order)
        output = einsum(f"{moved}hd,hdc->{labels}c", heads, cast(self.output_kernel))
        add = _broadcasting.add if _broadcasting.is_half(output) else tf.nn.bias_add
        return add(output, cast(self.output_bias))

    def compute_mask(self, x: tf.Tensor, previous_mask: Any) -> Any:
        """Returns the mask broadcast to its full shape, since later layers count its entries."""
        if previous_mask is None:
            return None
        # Not ones_like: where XLA knows only an upper bound for a size, that op uses the bound.
        return keras.ops.logical_or(previous_mask, keras.ops.zeros_like(x[..., 0], "bool"))

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_heads": self.num_heads,
            "head_dim": self.head_dim,
            "gated": self.gated,
            "axis": self.axis,
        }

    def _position_axis(self, rank: int) -> int:
        axis = self.axis + rank if self.axis < 0 else self.axis
        if not 0 <= axis < rank - 1:
            raise ValueError(
                f"axis is {self.axis}, but must be an axis of x before its channels; x has rank "
                f"{rank}"
            )
        return axis
