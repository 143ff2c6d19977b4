"""Trains a vision transformer's block with stochastic depth, on stock Keras and on tf_fused.

Stock stochastic depth runs a branch on every sample and zeroes the dropped ones. The fused layer
runs it on the kept samples only.
"""

from __future__ import annotations

from typing import Any

import keras
import step_comparison
import tensorflow as tf
from absl import flags

import tf_fused

# ViT-S/16 on images of 224 by 224.
_TOKENS, _CHANNELS, _HEADS = 197, 384, 6


class StockStochasticDepth(tf_fused.layers.StochasticDepth):
    """The same weights, in stock ops."""

    def call(
        self,
        x: tf.Tensor,
        mask: tf.Tensor | None = None,
        training: bool | None = None,
        **kwargs: Any,
    ) -> tf.Tensor:
        update = self.branch(x, training=training, **kwargs) * self.scale
        if training:
            update = keras.random.dropout(update, self.drop_rate, (None, 1, 1), self.seed_generator)
        return x + update


def make_block(attention: Any, stochastic_depth: Any, drop_rate: float) -> keras.Model:
    tokens = keras.Input((_TOKENS, _CHANNELS))
    normalized = keras.layers.LayerNormalization()(tokens)
    attended = attention(_HEADS, _CHANNELS // _HEADS)(normalized, normalized)
    feed_forward = keras.Sequential(
        [
            keras.layers.LayerNormalization(),
            keras.layers.Dense(4 * _CHANNELS, "gelu"),
            keras.layers.Dense(_CHANNELS),
        ]
    )
    branches = keras.Model(tokens, attended), feed_forward
    residuals = [stochastic_depth(branch, drop_rate, layer_scale=0.1) for branch in branches]
    return keras.Sequential([keras.Input((_TOKENS, _CHANNELS)), *residuals])


def make_problem(batch: int, drop_rate: float) -> step_comparison.Problem:
    keras.utils.set_random_seed(0)
    stock = make_block(keras.layers.MultiHeadAttention, StockStochasticDepth, drop_rate)
    fused = make_block(
        tf_fused.layers.MultiHeadAttention, tf_fused.layers.StochasticDepth, drop_rate
    )
    fused.set_weights(stock.get_weights())
    inputs, targets = (keras.random.normal((batch, _TOKENS, _CHANNELS)) for _ in range(2))
    return step_comparison.Problem(stock, fused, inputs, targets)


def main(_: list[str]) -> int:
    problem = make_problem(flags.FLAGS.batch, flags.FLAGS.drop_rate)
    matches = problem.print_agreement()
    problem.print_times_and_memory()
    return 0 if matches else 1


if __name__ == "__main__":
    flags.DEFINE_integer("batch", 32, "Images in a batch.", lower_bound=1)
    flags.DEFINE_float("drop_rate", 0.4, "The share of them that skips a branch.", 0, 1)
    step_comparison.run(main)
