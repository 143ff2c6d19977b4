"""Benchmarks tf_fused.attention.

--shape=B,N,L,H,D runs Evoformer attention on [B, N, L, H, D], with a mask bias and a trained
pair bias.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import tensorflow as tf
from absl import flags

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import program
from benchmarks.workloads import workload_list
from benchmarks.workloads.jobs import VERY_NEGATIVE, Attention
from benchmarks.workloads.workload import Workload

_BATCHES = flags.DEFINE_list(
    "batches",
    list(map(str, workload_list.EVOFORMER_BATCHES)),
    "The batch sizes of the evoformer sweep.",
)
flags.register_validator(
    _BATCHES, lambda sizes: all(s.isdigit() and int(s) for s in sizes), "must be positive integers"
)


def _workload(job: Attention) -> Workload:
    *leading, keys, key_heads, size = job.key_shape
    queries = job.shape[-3]

    def call(ops: Any, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
        biases, mask = job.split(terms)
        options = {"causal": job.causal, "dropout_rate": job.dropout_rate}
        return ops.attention(q, k, v, biases, mask=mask, seed=list(job.seed), **options)

    def weights_of(logits: tf.Tensor, terms: tuple[tf.Tensor, ...]) -> tf.Tensor:
        biases, mask = job.split(terms)
        for bias in biases:
            logits += bias
        if job.causal:
            logits += _hiding(tf.range(queries)[:, None] >= tf.range(keys), logits.dtype)
        if mask is not None:
            logits += _hiding(mask, logits.dtype)
        weights = tf.nn.softmax(logits)
        return tf.nn.dropout(weights, job.dropout_rate) if job.dropout_rate else weights

    def stock(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
        logits = tf.einsum("...qhd,...khd->...hqk", q * size**-0.5, k)
        return tf.einsum("...hqk,...khd->...qhd", weights_of(logits, terms), v)

    def grouped(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
        """The heads of a group are folded into the rows of both products, so no key is repeated."""
        batch = [-1, *leading[1:]]
        q = tf.reshape(q * size**-0.5, [*batch, queries, key_heads, job.group, size])
        logits = tf.einsum("...qhgd,...khd->...hgqk", q, k)
        weights = weights_of(tf.reshape(logits, [-1, *job.logits_shape[1:]]), terms)
        output = tf.einsum("...hgqk,...khd->...qhgd", tf.reshape(weights, logits.shape), v)
        return tf.reshape(output, [-1, *job.shape[1:]])

    def elementwise(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
        """For one query. XLA fuses each product with its sum, and so transposes no cache."""
        q = tf.reshape(q * size**-0.5, [-1, 1, key_heads, job.group, size])
        logits = tf.reshape(tf.reduce_sum(q * k[:, :, :, None], -1), [-1, keys, job.shape[-2], 1])
        weights = tf.transpose(weights_of(tf.transpose(logits, [0, 2, 3, 1]), terms), [0, 3, 1, 2])
        weights = tf.reshape(weights, [-1, keys, key_heads, job.group, 1])
        return tf.reshape(tf.reduce_sum(weights * v[:, :, :, None], 1), [-1, *job.shape[1:]])

    return Workload(
        job,
        functools.partial(call, tf_fused),
        grouped if job.group > 1 else stock,
        other_stock=[elementwise] * (queries == 1),
        only_reads=queries == 1,
        stock_temporary=math.prod(job.logits_shape),
        exact=functools.partial(call, tf_fused.reference) if job.dropout_rate else None,
    )


def _hiding(visible: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(~visible, dtype) * VERY_NEGATIVE


def workloads() -> list[Workload]:
    if shape := program.custom_shape("B,N,L,H,D"):
        return [_workload(workload_list.evoformer("custom", *shape))]
    sweep = workload_list.evoformer_sweep(list(map(int, _BATCHES.value)))
    others = [j for j in workload_list.of_kind(Attention) if not j.name.startswith("evoformer")]
    return list(map(_workload, sweep + others))


if __name__ == "__main__":
    program.main(workloads)
