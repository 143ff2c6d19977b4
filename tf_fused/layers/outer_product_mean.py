"""AlphaFold's outer product mean."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.layers._protein import NormedProjections
from tf_fused.ops._protein import outer_product_mean


@keras.saving.register_keras_serializable("tf_fused")
class OuterProductMean(NormedProjections):
    """Turns an alignment into an update of the pairs: AlphaFold 2's algorithm 10.

    The result, bias included, is divided by 0.001 plus the number of sequences that have both
    residues. The output projection starts at zero, and so a new layer returns zeros.

    Args:
      hidden_dim: The channels of the left and right projections.
      output_dim: The channels of the result.

    Call arguments:
      msa: The alignment, `[..., S, N, C]`, with `S` sequences of `N` residues.
      mask: `[..., S, N]`, zero or False where a residue is absent. Defaults to the Keras mask on
        `msa`.

    Returns:
      The update of the pairs, `[..., N, N, output_dim]`, which has no Keras mask.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> msa = tf.random.normal([3, 5, 8])
    >>> update = tf_fused.layers.OuterProductMean(hidden_dim=2, output_dim=6)(msa)
    >>> update.shape, float(tf.norm(update))
    (TensorShape([5, 5, 6]), 0.0)
    """

    def __init__(self, hidden_dim: int, output_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hidden_dim: int = convert.to_positive_int("hidden_dim", hidden_dim)
        self.output_dim: int = convert.to_positive_int("output_dim", output_dim)
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        channels, hidden = self._channels_of("msa", input_shape, "[..., S, N, C]"), self.hidden_dim
        self.input_norm = self._add_norm("input_norm", channels)
        self.left = self._add_linear("left", (channels, hidden), "linear")
        self.right = self._add_linear("right", (channels, hidden), "linear")
        self.output_projection = self._add_linear(
            "output", (hidden, hidden, self.output_dim), "final"
        )

    def call(self, msa: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return outer_product_mean(
            msa=tf.cast(msa, self.compute_dtype),
            mask=self._mask_of(msa, mask, "msa"),
            projections=self._affine_map([self.left, self.right], self.input_norm),
            output_map=self._affine_map([self.output_projection]),
        )

    def compute_mask(self, msa: tf.Tensor, previous_mask: Any) -> None:
        return None

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        *leading, _, residues, _ = input_shape
        return (*leading, residues, residues, self.output_dim)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "hidden_dim": self.hidden_dim,
            "output_dim": self.output_dim,
        }
