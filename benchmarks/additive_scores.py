"""Benchmarks tf_fused.additive_scores.

--shape=B,Tq,Tk,N scores Tq queries against Tk keys of N channels.
"""

from __future__ import annotations

import tensorflow as tf

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import program
from benchmarks.workloads import workload_list
from benchmarks.workloads.jobs import AdditiveScores
from benchmarks.workloads.workload import Workload


def _hidden(query: tf.Tensor, keys: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.tanh((query + bias)[:, :, None] + keys[:, None])


def _by_product(query: tf.Tensor, keys: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.tensordot(_hidden(query, keys, bias), weight, 1)


def _by_sum(query: tf.Tensor, keys: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(weight * _hidden(query, keys, bias), -1)


def _workload(job: AdditiveScores) -> Workload:
    return Workload(
        job,
        tf_fused.additive_scores,
        _by_product,
        other_stock=[_by_sum],
        has_products=False,
        stock_temporary=job.scores * job.channels,
    )


def workloads() -> list[Workload]:
    if shape := program.custom_shape("B,Tq,Tk,N"):
        return [_workload(AdditiveScores("custom", *shape))]
    return list(map(_workload, workload_list.of_kind(AdditiveScores)))


if __name__ == "__main__":
    program.main(workloads)
