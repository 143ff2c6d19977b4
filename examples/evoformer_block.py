"""Trains one block of AlphaFold's Evoformer, in stock ops and from the fused layers.

The block has row and column attention, the outer product mean, and triangle multiplication and
attention in both directions. The two versions differ only in the module that their layers are from.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import keras
import step_comparison
import stock_evoformer
import tensorflow as tf
from absl import flags
from stock_evoformer import layer_norm

import tf_fused

MSA_CHANNELS, PAIR_CHANNELS, OUTER_CHANNELS, HEAD_SIZE = 256, 128, 32, 32


class Attention(keras.layers.Layer):
    """A norm and gated attention along `axis`, with a bias from the pairs, given its equation."""

    def __init__(
        self, layers: ModuleType, channels: int, axis: int, bias_equation: str = ""
    ) -> None:
        super().__init__()
        self.bias_equation = bias_equation
        self.norm = self.add_norm(channels)
        self.attention = layers.EvoformerAttention(channels // HEAD_SIZE, HEAD_SIZE, axis=axis)
        if bias_equation:
            self.bias_kernel = self.add_weight((PAIR_CHANNELS, self.attention.num_heads))

    def add_norm(self, channels: int) -> list[keras.Variable]:
        return [self.add_weight((channels,), start, autocast=False) for start in ("ones", "zeros")]

    def call(self, x: tf.Tensor, visible: tf.Tensor, pair: tf.Tensor | None = None) -> tf.Tensor:
        x, biases = layer_norm(x, self.norm), []
        if self.bias_equation:
            source = x if pair is None else pair
            biases.append(tf.einsum(self.bias_equation, source, self.bias_kernel))
        return self.attention(x, biases=biases, mask=visible)


class EvoformerBlock(keras.Model):
    """`[msa, pair, msa_mask, pair_mask]` to the new `[msa, pair]`, for one protein."""

    def __init__(self, layers: ModuleType) -> None:
        super().__init__()
        self.rows = Attention(layers, MSA_CHANNELS, -2, "qkc,ch->hqk")
        self.pair_norm = self.rows.add_norm(PAIR_CHANNELS)
        self.columns = Attention(layers, MSA_CHANNELS, -3)
        self.outer_product_mean = layers.OuterProductMean(OUTER_CHANNELS, PAIR_CHANNELS)
        self.triangles = [
            layers.TriangleMultiplication(direction="outgoing"),
            layers.TriangleMultiplication(direction="incoming"),
            Attention(layers, PAIR_CHANNELS, -2, "qkc,ch->hqk"),
            Attention(layers, PAIR_CHANNELS, -3, "kqc,ch->hqk"),
        ]

    def call(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        msa, pair, msa_mask, pair_mask = inputs
        msa += self.rows(msa, msa_mask, layer_norm(pair, self.pair_norm))
        msa += self.columns(msa, msa_mask)
        pair += self.outer_product_mean(msa, msa_mask)
        for triangle in self.triangles:
            pair += triangle(pair, pair_mask)
        return [msa, pair]


def random_inputs(sequences: int, residues: int) -> list[tf.Tensor]:
    shapes = (sequences, residues, MSA_CHANNELS), (residues, residues, PAIR_CHANNELS)
    masks = [keras.random.uniform(shape[:2]) < 0.95 for shape in shapes]
    return [*map(keras.random.normal, shapes), *masks]


def stock_and_fused(make: Callable[[ModuleType], keras.Model]) -> list[keras.Model]:
    """With equal weights, away from the initial zeros, under which the layers have no effect."""
    keras.utils.set_random_seed(0)
    stock, fused = models = [make(stock_evoformer), make(tf_fused.layers)]
    for model in models:
        model(random_inputs(2, 3))
    for ours, theirs in zip(fused.weights, stock.weights, strict=True):
        ours.assign(theirs.assign_add(keras.random.normal(theirs.shape, stddev=0.02)))
    return models


def make_problem(sequences: int, residues: int) -> step_comparison.Problem:
    stock, fused = stock_and_fused(EvoformerBlock)
    inputs, targets = (random_inputs(sequences, residues) for _ in range(2))
    return step_comparison.Problem(stock, fused, inputs, targets[:2])


def main(_: list[str]) -> int:
    problem = make_problem(flags.FLAGS.sequences, flags.FLAGS.residues)
    print(f"{flags.FLAGS.sequences} sequences of {flags.FLAGS.residues} residues", flush=True)
    matches = problem.print_agreement()
    problem.print_times_and_memory()
    return 0 if matches else 1


if __name__ == "__main__":
    flags.DEFINE_integer("sequences", 128, "Rows of the alignment.", lower_bound=1)
    flags.DEFINE_integer("residues", 256, "The protein's length.", lower_bound=1)
    step_comparison.run(main)
