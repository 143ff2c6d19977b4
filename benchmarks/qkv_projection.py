"""Benchmarks tf_fused.qkv_projection, heads first, with all seven gradients.

--shape=B,L,C,H,D projects [B, L, C] to H heads of size D.
"""

from __future__ import annotations

import tensorflow as tf

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import program
from benchmarks.workloads import workload_list
from benchmarks.workloads.jobs import QkvProjection
from benchmarks.workloads.workload import Workload


def _workload(job: QkvProjection) -> Workload:
    def fused(x: tf.Tensor, *parameters: tf.Tensor) -> tuple[tf.Tensor, ...]:
        kernels, biases = parameters[:3], parameters[3:]
        return tf_fused.qkv_projection(x, kernels, biases, num_heads=job.heads, heads_first=True)

    def stock(x: tf.Tensor, *parameters: tf.Tensor) -> list[tf.Tensor]:
        tokens = tf.reshape(x, [-1, job.channels])
        projected = [
            tf.nn.bias_add(tokens @ kernel, bias)
            for kernel, bias in zip(parameters[:3], parameters[3:], strict=True)
        ]
        split = (tf.reshape(y, [job.batch, job.length, job.heads, job.size]) for y in projected)
        return [tf.transpose(y, [0, 2, 1, 3]) for y in split]

    return Workload(job, fused, stock)


def workloads() -> list[Workload]:
    if shape := program.custom_shape("B,L,C,H,D"):
        return [_workload(QkvProjection("custom", *shape))]
    return list(map(_workload, workload_list.of_kind(QkvProjection)))


if __name__ == "__main__":
    program.main(workloads)
