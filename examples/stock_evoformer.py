"""The layers for protein models in stock ops, with the same weights: the baseline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

import tf_fused


@functools.cache
def _compiled_norm(axis: int) -> Callable[..., tf.Tensor]:
    """XLA fuses it, and only its inputs wait for the gradient."""
    compiled = functools.partial(tf.function, jit_compile=True, autograph=False)

    @compiled
    def forward(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return keras.ops.layer_normalization(x, scale, offset, axis, epsilon=1e-5)

    @compiled
    def backward(inputs: tuple[tf.Tensor, ...], upstream: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = forward.python_function(*inputs)
        return tape.gradient(output, inputs, upstream)

    @tf.custom_gradient
    def norm(*inputs: tf.Tensor) -> Any:
        return forward(*inputs), lambda upstream: backward(inputs, upstream)

    return norm


def layer_norm(x: tf.Tensor, weights: Sequence[Any], axis: int = -1) -> tf.Tensor:
    return _compiled_norm(axis)(x, *map(tf.convert_to_tensor, weights))


def _linear(equation: str, x: tf.Tensor, weights: Sequence[Any]) -> tf.Tensor:
    kernel, bias = (tf.cast(weight, x.dtype) for weight in weights)
    return tf.einsum(equation, x, kernel) + (bias[:, None, None] if "->d" in equation else bias)


class EvoformerAttention(tf_fused.layers.EvoformerAttention):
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


class TriangleMultiplication(tf_fused.layers.TriangleMultiplication):
    def call(self, pair: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        x = layer_norm(pair, self.input_norm)
        # With the channels first, the triangle is a plain batch of matrix products.
        left, right = (
            tf.cast(mask, x.dtype)
            * _linear("ijc,cd->dij", x, side)
            * tf.sigmoid(_linear("ijc,cd->dij", x, gate))
            for side, gate in ((self.left, self.left_gate), (self.right, self.right_gate))
        )
        equation = "cik,cjk->cij" if self.direction == "outgoing" else "cki,ckj->cij"
        product = layer_norm(tf.einsum(equation, left, right), self.product_norm, axis=0)
        gate = tf.sigmoid(_linear("ijc,cd->ijd", x, self.output_gate))
        return _linear("cij,cd->ijd", product, self.output_projection) * gate


class OuterProductMean(tf_fused.layers.OuterProductMean):
    def call(self, msa: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        x, present = layer_norm(msa, self.input_norm), tf.cast(mask, msa.dtype)[..., None]
        left, right = (present * _linear("sic,cd->sid", x, w) for w in (self.left, self.right))
        outer = tf.einsum("sic,sje->ijce", left, right)
        counts = tf.einsum("sic,sjc->ijc", present, present)
        return _linear("ijce,ced->ijd", outer, self.output_projection) / (counts + 1e-3)
