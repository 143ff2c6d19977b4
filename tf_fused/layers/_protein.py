"""What the layers for protein models share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_fused.base._conversion import accumulator_of
from tf_fused.base._shapes import expand, sizes_of
from tf_fused.layers._masks import get_keras_mask


def checked_mask(mask: tf.Tensor, x: tf.Tensor, name: str) -> tf.Tensor:
    """Returns `mask` as bool, after checking that it broadcasts to `x` without its channels."""
    mask, positions = tf.cast(mask, tf.bool), x.shape[:-1]
    if mask.shape.rank != positions.rank or any(
        own not in (None, 1, full) and full is not None
        for own, full in zip(mask.shape, positions, strict=True)
    ):
        raise ValueError(
            f"mask has shape {mask.shape}, but must have that of {name} without channels, "
            f"{positions}"
        )
    return mask


class NormedProjections(keras.layers.Layer):
    """The base of the layers that normalize and project their input inside one op.

    The op takes each projection as an affine map: a matrix whose last row is the bias.
    """

    def _channels_of(self, name: str, shape: Sequence[int | None], layout: str) -> int:
        if len(shape) < 3 or shape[-1] is None:
            raise ValueError(f"{name} has shape {tuple(shape)}, but must be {layout} with C known")
        self.input_spec = keras.InputSpec(min_ndim=3, axes={-1: shape[-1]})
        return shape[-1]

    def _add_norm(self, name: str, channels: int) -> list[keras.Variable]:
        starts = {"scale": "ones", "offset": "zeros"}
        return [self._add(f"{name}_{x}", (channels,), start) for x, start in starts.items()]

    def _add_linear(self, name: str, shape: tuple[int, ...], role: str) -> list[keras.Variable]:
        """Adds a kernel and a bias, initialized as in AlphaFold for "linear", "gate" or "final"."""
        kernel = "lecun_normal" if role == "linear" else "zeros"
        bias = "ones" if role == "gate" else "zeros"
        return [
            self._add(f"{name}_kernel", shape, kernel),
            self._add(f"{name}_bias", shape[-1:], bias),
        ]

    def _add(self, name: str, shape: tuple[int, ...], initializer: str) -> keras.Variable:
        # The weights are not cast to a half type, since the ops compute in float32 anyway.
        return self.add_weight(shape, initializer, autocast=False, name=name)

    def _affine_map(self, linears: Sequence[Sequence[Any]], norm: Sequence[Any] = ()) -> tf.Tensor:
        """Returns one affine map for the `(kernel, bias)` pairs in `linears`, side by side.

        If `norm` gives a layer norm's scale and offset, the map applies those first.
        """

        def read(weight: Any) -> tf.Tensor:
            return tf.cast(weight, accumulator_of(tf.as_dtype(self.compute_dtype)))

        kernel, bias = (tf.concat(list(map(read, x)), -1) for x in zip(*linears, strict=True))
        kernel = tf.reshape(kernel, [-1, kernel.shape[-1]])
        if norm:
            scale, offset = (read(x)[:, None] for x in norm)
            kernel, bias = scale * kernel, bias + tf.reduce_sum(offset * kernel, 0)
        return tf.concat([kernel, bias[None]], 0)

    @staticmethod
    def _mask_of(x: tf.Tensor, mask: tf.Tensor | None, name: str) -> list[tf.Tensor]:
        mask = get_keras_mask(x) if mask is None else mask
        if mask is None:
            return []
        return [expand("mask", checked_mask(mask, x, name), sizes_of(x)[:-1])]
