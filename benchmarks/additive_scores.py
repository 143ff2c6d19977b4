"""Benchmarks tf_fused.additive_scores.

--shape=B,Tq,Tk,N scores Tq queries against Tk keys of N channels.
"""

from __future__ import annotations

import harness
import tensorflow as tf
from workload import Cost, Input, Workload

import tf_fused


def _hidden(query: tf.Tensor, keys: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.tanh((query + bias)[:, :, None] + keys[:, None])


def _by_product(query: tf.Tensor, keys: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.tensordot(_hidden(query, keys, bias), weight, 1)


def _by_sum(query: tf.Tensor, keys: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(weight * _hidden(query, keys, bias), -1)


def _workload(name: str, batch: int, queries: int, keys: int, channels: int) -> Workload:
    operands = batch * (queries + keys) * channels
    scores = batch * queries * keys
    hidden = scores * channels
    return Workload(
        name,
        [
            Input((batch, queries, channels), batched=True),
            Input((batch, keys, channels), batched=True),
            Input((channels,), scale=channels**-0.5),
            Input((channels,)),
        ],
        tf_fused.additive_scores,
        _by_product,
        other_stock=[_by_sum],
        # The cheapest route takes five multiply-add slots for each tanh, and eight going back.
        forward=Cost(2 * 5 * hidden, operands + scores),
        backward=Cost(2 * 8 * hidden, 2 * operands + scores),
        has_products=False,
        stock_temporary=hidden,
        # Unfused, the sum, the tanh and the product each write the hidden tensor and the next op
        # reads it. Going back, three ops write one and eight reads follow.
        unfused=(
            Cost(elements_moved=operands + 6 * hidden + scores),
            Cost(elements_moved=operands + 11 * hidden + scores),
        ),
    )


def workloads() -> list[Workload]:
    if shape := harness.custom_shape("B,Tq,Tk,N"):
        return [_workload("custom", *shape)]
    return [
        _workload("bahdanau_mlperf", 1280, 1, 66, 1024),
        _workload("bahdanau_nvidia", 128, 10, 128, 1024),
    ]


if __name__ == "__main__":
    harness.main(workloads)
