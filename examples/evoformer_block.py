"""Trains one block of AlphaFold's Evoformer, on stock TensorFlow and on the fused ops.

The block has row and column attention, the outer product mean, and triangle multiplication and
attention in both directions. The two versions share all code but `STOCK` and `FUSED`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import step_comparison
import tensorflow as tf
from absl import flags

import tf_fused

_MSA_CHANNELS, _PAIR_CHANNELS, _OUTER_CHANNELS, _HEAD_SIZE = 256, 128, 32, 32

_Function = Callable[..., tf.Tensor]


class StockAttention(tf_fused.layers.EvoformerAttention):
    """The same weights, in stock ops."""

    def call(self, x: tf.Tensor, biases: Any = (), mask: tf.Tensor | None = None) -> tf.Tensor:
        def cast(tensor: Any) -> tf.Tensor:
            return tf.cast(tensor, self.compute_dtype)

        if self.axis == -3:
            x, mask = tf.transpose(x, [1, 0, 2]), tf.transpose(mask)
        kernels = self.query_kernel, self.key_kernel, self.value_kernel, self.gate_kernel
        query, key, value, gate = (tf.einsum("slc,chd->slhd", x, cast(w)) for w in kernels)
        logits = sum(biases, tf.einsum("sqhd,skhd->shqk", query * self.head_dim**-0.5, key))
        logits += cast(tf.where(mask, 0.0, -1e4))[:, None, None, :]
        heads = tf.einsum("shqk,skhd->sqhd", tf.nn.softmax(logits), value)
        heads *= tf.sigmoid(gate + cast(self.gate_bias))
        x = tf.einsum("slhd,hdc->slc", heads, cast(self.output_kernel)) + cast(self.output_bias)
        return tf.transpose(x, [1, 0, 2]) if self.axis == -3 else x


@functools.cache
def _as_one_kernel(function: _Function) -> _Function:
    """Has XLA fuse a chain of elementwise ops, of which only the inputs wait for the gradient."""
    compiled = functools.partial(tf.function, jit_compile=True, autograph=False)
    forward = compiled(function)

    @compiled
    def backward(inputs: tuple[tf.Tensor, ...], upstream: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs)
        return tape.gradient(output, inputs, upstream)

    @tf.custom_gradient
    def kernel(*inputs: tf.Tensor) -> Any:
        return forward(*inputs), lambda upstream: backward(inputs, upstream)

    return kernel


@dataclasses.dataclass(frozen=True)
class Ops:
    attention: type[keras.layers.Layer]
    einsum: _Function
    elementwise: Callable[[_Function], _Function]
    # For a function that ends in a product. No gradient needs that product's result, so under
    # `tf.recompute_grad` only what leads up to it runs again.
    recomputed: Callable[[_Function], _Function]


STOCK = Ops(StockAttention, tf.einsum, lambda function: function, lambda function: function)
FUSED = Ops(tf_fused.layers.EvoformerAttention, tf_fused.einsum, _as_one_kernel, tf.recompute_grad)


@functools.cache
def _layer_norm(axis: int) -> _Function:
    def normalize(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return keras.ops.layer_normalization(x, scale, offset, axis, epsilon=1e-5)

    return normalize


def _read(weights: Sequence[Any]) -> list[tf.Tensor]:
    """A function with a gradient of its own needs its weights as tensors."""
    return [tf.convert_to_tensor(weight) for weight in weights]


def _gated(x: tf.Tensor, bias: tf.Tensor, gate: tf.Tensor, gate_bias: tf.Tensor) -> tf.Tensor:
    return (x + bias) * tf.sigmoid(gate + gate_bias)


def _gated_and_masked(mask: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
    return mask * _gated(*inputs)


class Part(keras.layers.Layer):
    """One residual update of the block."""

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops

    def add_norm(self, channels: int) -> list[keras.Variable]:
        return [self.add_weight((channels,), start, autocast=False) for start in ("ones", "zeros")]

    def add_linear(self, inputs: int, outputs: int) -> list[keras.Variable]:
        return [self.add_weight((inputs, outputs)), self.add_weight((outputs,), "zeros")]

    def normalized(self, x: tf.Tensor, norm: Sequence[Any], axis: int = -1) -> tf.Tensor:
        return self.ops.elementwise(_layer_norm(axis))(x, *_read(norm))

    def projected(self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(self.ops.einsum("ijc,cd->ijd", x, kernel), bias)


class Attention(Part):
    def __init__(self, ops: Ops, channels: int, axis: int) -> None:
        super().__init__(ops)
        self.norm = self.add_norm(channels)
        self.attention = ops.attention(channels // _HEAD_SIZE, _HEAD_SIZE, axis=axis)
        self.attention.build((None, None, channels))


class RowAttention(Attention):
    def __init__(self, ops: Ops) -> None:
        super().__init__(ops, _MSA_CHANNELS, axis=-2)
        self.pair_norm = self.add_norm(_PAIR_CHANNELS)
        self.bias_kernel = self.add_weight((_PAIR_CHANNELS, self.attention.num_heads))

    def call(self, msa: tf.Tensor, visible: tf.Tensor, pair: tf.Tensor) -> tf.Tensor:
        @self.ops.recomputed
        def pair_bias(pair: tf.Tensor, kernel: tf.Tensor, *norm: tf.Tensor) -> tf.Tensor:
            return self.ops.einsum("qkc,ch->hqk", self.normalized(pair, norm), kernel)

        bias = pair_bias(pair, *_read([self.bias_kernel, *self.pair_norm]))
        return self.attention(self.normalized(msa, self.norm), biases=[bias], mask=visible)


class ColumnAttention(Attention):
    def __init__(self, ops: Ops) -> None:
        super().__init__(ops, _MSA_CHANNELS, axis=-3)

    def call(self, msa: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
        return self.attention(self.normalized(msa, self.norm), mask=visible)


class TriangleAttention(Attention):
    def __init__(self, ops: Ops, starting: bool) -> None:
        super().__init__(ops, _PAIR_CHANNELS, axis=-2 if starting else -3)
        self.equation = "qkc,ch->hqk" if starting else "kqc,ch->hqk"
        self.bias_kernel = self.add_weight((_PAIR_CHANNELS, self.attention.num_heads))

    def call(self, pair: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
        pair = self.normalized(pair, self.norm)
        bias = self.ops.einsum(self.equation, pair, *_read([self.bias_kernel]))
        return self.attention(pair, biases=[bias], mask=visible)


class OuterProductMean(Part):
    def __init__(self, ops: Ops) -> None:
        super().__init__(ops)
        self.norm = self.add_norm(_MSA_CHANNELS)
        self.left = self.add_linear(_MSA_CHANNELS, _OUTER_CHANNELS)
        self.right = self.add_linear(_MSA_CHANNELS, _OUTER_CHANNELS)
        self.out = self.add_linear(_OUTER_CHANNELS**2, _PAIR_CHANNELS)

    def call(self, msa: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
        # The outer products are eight times the size of the pair tensor.
        @self.ops.recomputed
        def sums(left: tf.Tensor, right: tf.Tensor, *linear: tf.Tensor) -> tf.Tensor:
            outer = self.ops.einsum("sic,sje->ijce", left, right)
            return self.projected(tf.reshape(outer, [*outer.shape[:2], -1]), *linear)

        msa, mask = self.normalized(msa, self.norm), tf.cast(visible, msa.dtype)[..., None]
        left, right = (mask * self.projected(msa, *_read(x)) for x in (self.left, self.right))
        counts = self.ops.einsum("sic,sjc->ijc", mask, mask)
        return sums(left, right, *_read(self.out)) / (counts + 1e-3)


class TriangleMultiplication(Part):
    def __init__(self, ops: Ops, outgoing: bool) -> None:
        super().__init__(ops)
        self.outgoing = outgoing
        self.norm, self.product_norm = (self.add_norm(_PAIR_CHANNELS) for _ in range(2))
        # A kernel and a bias each for a projection and for its gate.
        self.left, self.right, self.out = (
            [weight for _ in range(2) for weight in self.add_linear(_PAIR_CHANNELS, _PAIR_CHANNELS)]
            for _ in range(3)
        )

    def call(self, pair: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
        einsum, elementwise = self.ops.einsum, self.ops.elementwise
        pair, mask = self.normalized(pair, self.norm), tf.cast(visible, pair.dtype)

        # With the channels first, the triangle is a plain batch of matrix products.
        def channels_first(weight: tf.Tensor) -> tf.Tensor:
            if weight.shape.rank == 1:
                return weight[:, None, None]
            return einsum("ijc,cd->dij", pair, weight)

        @self.ops.recomputed
        def triangle(*terms: tf.Tensor) -> tf.Tensor:
            left, right = (elementwise(_gated_and_masked)(mask, *x) for x in (terms[:4], terms[4:]))
            return einsum("cik,cjk->cij" if self.outgoing else "ckj,cki->cij", left, right)

        @self.ops.recomputed
        def output(product: tf.Tensor, kernel: tf.Tensor, *norm: tf.Tensor) -> tf.Tensor:
            return einsum("cij,cd->ijd", self.normalized(product, norm, axis=0), kernel)

        kernel, bias, gate_kernel, gate_bias = _read(self.out)
        product = triangle(*map(channels_first, _read([*self.left, *self.right])))
        update = output(product, kernel, *_read(self.product_norm))
        return elementwise(_gated)(
            update, bias, einsum("ijc,cd->ijd", pair, gate_kernel), gate_bias
        )


class EvoformerBlock(keras.Model):
    """`[msa, pair, msa_mask, pair_mask]` to the new `[msa, pair]`, for one protein."""

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.rows = RowAttention(ops)
        self.columns = ColumnAttention(ops)
        self.outer_product_mean = OuterProductMean(ops)
        self.triangles = [
            TriangleMultiplication(ops, outgoing=True),
            TriangleMultiplication(ops, outgoing=False),
            TriangleAttention(ops, starting=True),
            TriangleAttention(ops, starting=False),
        ]

    def call(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        msa, pair, msa_mask, pair_mask = inputs
        msa += self.rows(msa, msa_mask, pair)
        msa += self.columns(msa, msa_mask)
        pair += self.outer_product_mean(msa, msa_mask)
        for triangle in self.triangles:
            pair += triangle(pair, pair_mask)
        return [msa, pair]


def make_problem(sequences: int, residues: int) -> step_comparison.Problem:
    keras.utils.set_random_seed(0)
    stock, fused = EvoformerBlock(STOCK), EvoformerBlock(FUSED)
    for ours, theirs in zip(fused.weights, stock.weights, strict=True):
        # Away from the initial zeros, under which attention would have no effect.
        ours.assign(theirs.assign_add(keras.random.normal(theirs.shape, stddev=0.02)))
    shapes = (sequences, residues, _MSA_CHANNELS), (residues, residues, _PAIR_CHANNELS)
    masks = [keras.random.uniform(shape[:2]) < 0.95 for shape in shapes]
    inputs, targets = ([keras.random.normal(shape) for shape in shapes] for _ in range(2))
    return step_comparison.Problem(stock, fused, inputs + masks, targets)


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
