"""A residual connection whose branch does no work for the samples that it drops."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_fused.base import _broadcasting
from tf_fused.base import _conversion as convert
from tf_fused.base._recomputation import seed_for_both_passes
from tf_fused.base._shapes import sizes_of
from tf_fused.layers._masks import set_keras_mask
from tf_fused.ops.index_select_cat import index_select_cat
from tf_fused.ops.scaled_index_add import scaled_index_add


@keras.saving.register_keras_serializable("tf_fused")
class StochasticDepth(keras.layers.Layer):
    """`x + branch(x)`, where training runs `branch` on a random part of the batch only.

    That part has `max(1, int(B * (1 - drop_rate)))` samples, and its results are scaled by `B`
    over that number. A Keras mask on `x` follows its samples into `branch`.

    Args:
      branch: A layer or model whose output is shaped like its input.
      drop_rate: The share of the samples that skip `branch`, in `[0, 1]`.
      layer_scale: If given, the initial value of a trained factor for each channel of `branch`.
      seed: Makes the choice of samples repeatable.
    """

    def __init__(
        self,
        branch: keras.layers.Layer,
        drop_rate: float,
        layer_scale: float | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(branch, keras.layers.Layer):
            raise TypeError(f"branch is a {type(branch).__name__}, but must be a Keras layer")
        self.branch = branch
        self.drop_rate = convert.to_real("drop_rate", drop_rate)
        if not 0 <= self.drop_rate <= 1:
            raise ValueError(f"drop_rate is {drop_rate}, but must be in [0, 1]")
        self.layer_scale = None
        if layer_scale is not None:
            self.layer_scale = convert.to_real("layer_scale", layer_scale)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if not self.branch.built:
            # Unlike `branch.build`, a symbolic call also builds a layer that has no such method.
            self.branch(keras.KerasTensor((None, *input_shape[1:]), self.compute_dtype))
        self.scale = None
        if self.layer_scale is not None:
            initializer = keras.initializers.Constant(self.layer_scale)
            self.scale = self.add_weight(input_shape[-1:], initializer, name="scale")

    def call(
        self, x: tf.Tensor, mask: tf.Tensor | None = None, training: bool | None = None
    ) -> tf.Tensor:
        if not (training and self.drop_rate):
            # A copy, so that its mask can be set without touching the caller's tensor.
            update = self._run_branch(tf.identity(x), mask, training)
            return x + (
                update if self.scale is None else _broadcasting.multiply(update, self.scale)
            )
        batch, *sample_shape = sizes_of(x)
        count = self._kept_count(batch)
        seed = seed_for_both_passes(self.seed_generator.next)
        # This draws as keras.random.shuffle does, which cannot be given a tensor as its seed.
        draws = tf.random.stateless_uniform([batch], tf.cast(seed % (tf.int32.max - 1), tf.int32))
        kept = tf.argsort(draws)[:count]
        samples = tf.reshape(index_select_cat([x], [kept]), [count, *sample_shape])
        update = self._run_branch(
            samples, None if mask is None else tf.gather(mask, kept), training
        )
        alpha = tf.cast(batch, tf.float64) / tf.cast(tf.maximum(count, 1), tf.float64)
        return scaled_index_add(x, kept, update, self.scale, alpha)

    def _kept_count(self, batch: int | tf.Tensor) -> int | tf.Tensor:
        share = 1 - self.drop_rate
        if isinstance(batch, int):
            return min(batch, max(1, int(batch * share)))
        # The product is in float64, so that it rounds as in the Python code above.
        count = tf.cast(tf.cast(batch, tf.float64) * tf.constant(share, tf.float64), batch.dtype)
        return tf.minimum(batch, tf.maximum(count, 1))

    def _run_branch(self, x: tf.Tensor, mask: tf.Tensor | None, training: bool | None) -> tf.Tensor:
        set_keras_mask(x, mask)
        update = self.branch(x, training=training)
        if not (tf.is_tensor(update) and update.shape.is_compatible_with(x.shape)):
            shapes = tf.nest.map_structure(lambda tensor: tensor.shape, update)
            raise ValueError(
                f"branch returned shape {shapes}, but must keep its input's, {x.shape}"
            )
        return tf.cast(update, x.dtype)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "branch": keras.saving.serialize_keras_object(self.branch),
            "drop_rate": self.drop_rate,
            "layer_scale": self.layer_scale,
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> StochasticDepth:
        return cls(**{**config, "branch": keras.saving.deserialize_keras_object(config["branch"])})
