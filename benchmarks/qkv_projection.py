"""Benchmarks tf_fused.qkv_projection, heads first, with all seven gradients.

--shape=B,L,C,H,D projects [B, L, C] to H heads of size D.
"""

from __future__ import annotations

import harness
import tensorflow as tf
from workload import Cost, Input, Workload

import tf_fused


def _workload(name: str, batch: int, length: int, channels: int, heads: int, size: int) -> Workload:
    width = heads * size

    def fused(x: tf.Tensor, *parameters: tf.Tensor) -> tuple[tf.Tensor, ...]:
        kernels, biases = parameters[:3], parameters[3:]
        return tf_fused.qkv_projection(x, kernels, biases, num_heads=heads, heads_first=True)

    def stock(x: tf.Tensor, *parameters: tf.Tensor) -> list[tf.Tensor]:
        tokens = tf.reshape(x, [-1, channels])
        projected = [
            tf.nn.bias_add(tokens @ kernel, bias)
            for kernel, bias in zip(parameters[:3], parameters[3:], strict=True)
        ]
        split = (tf.reshape(y, [batch, length, heads, size]) for y in projected)
        return [tf.transpose(y, [0, 2, 1, 3]) for y in split]

    kernel = Input((channels, width), scale=channels**-0.5)
    tokens = batch * length
    forward = Cost(6 * tokens * channels * width, tokens * (channels + 3 * width))
    inputs = [Input((batch, length, channels)), *[kernel] * 3, *[Input((width,))] * 3]
    return Workload(name, inputs, fused, stock, forward, backward=forward + forward)


def workloads() -> list[Workload]:
    if shape := harness.custom_shape("B,L,C,H,D"):
        return [_workload("custom", *shape)]
    return [_workload("qkv_bert_large", 24, 512, 1024, 16, 64)]


if __name__ == "__main__":
    harness.main(workloads)
