"""AlphaFold's triangle multiplication."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.layers._protein import NormedProjections
from tf_fused.ops._protein import triangle_multiplication


@keras.saving.register_keras_serializable("tf_fused")
class TriangleMultiplication(NormedProjections):
    """Updates each pair from the triangles that it lies in: AlphaFold 2's algorithms 11 and 12.

    The output projection starts at zero, and so a new layer returns zeros.

    Args:
      hidden_dim: The channels of the left and right projections. Defaults to `C`.
      direction: "outgoing" updates the pair `(i, j)` from all `(i, k)` and `(j, k)`, and "incoming"
        from all `(k, i)` and `(k, j)`.

    Call arguments:
      pair: `[..., N, N, C]`, with channels for each pair of `N` residues.
      mask: `[..., N, N]`, zero or False where a pair is left out of the sums. Defaults to the Keras
        mask on `pair`.

    Returns:
      The update, shaped like `pair`.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> pair = tf.random.normal([5, 5, 8])
    >>> update = tf_fused.layers.TriangleMultiplication(direction="incoming")(pair)
    >>> update.shape, float(tf.norm(update))
    (TensorShape([5, 5, 8]), 0.0)
    """

    def __init__(
        self, hidden_dim: int | None = None, direction: str = "outgoing", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if direction not in ("outgoing", "incoming"):
            raise ValueError(f"direction is {direction!r}, but must be 'outgoing' or 'incoming'")
        self.hidden_dim = (
            None if hidden_dim is None else convert.to_positive_int("hidden_dim", hidden_dim)
        )
        self.direction = direction
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        channels = self._channels_of("pair", input_shape, "[..., N, N, C]")
        if len(set(input_shape[-3:-1]) - {None}) > 1:
            raise ValueError(f"pair has shape {tuple(input_shape)}, but must be [..., N, N, C]")
        hidden = self.hidden_dim or channels
        self.input_norm = self._add_norm("input_norm", channels)
        self.left = self._add_linear("left", (channels, hidden), "linear")
        self.left_gate = self._add_linear("left_gate", (channels, hidden), "gate")
        self.right = self._add_linear("right", (channels, hidden), "linear")
        self.right_gate = self._add_linear("right_gate", (channels, hidden), "gate")
        self.product_norm = self._add_norm("product_norm", hidden)
        self.output_projection = self._add_linear("output", (hidden, channels), "final")
        self.output_gate = self._add_linear("output_gate", (channels, channels), "gate")

    def call(self, pair: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        linears = self.left, self.left_gate, self.right, self.right_gate, self.output_gate
        return triangle_multiplication(
            pair=tf.cast(pair, self.compute_dtype),
            mask=self._mask_of(pair, mask, "pair"),
            projections=self._affine_map(linears, self.input_norm),
            output_map=self._affine_map([self.output_projection], self.product_norm),
            incoming=self.direction == "incoming",
        )

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "hidden_dim": self.hidden_dim, "direction": self.direction}
