"""Benchmarks tf_fused.additive_scores.

--shape=B,Tq,Tk,N scores Tq queries against Tk keys of N channels.
"""

from __future__ import annotations

import harness
import tensorflow as tf
import workload_list
from jobs import AdditiveScores, Cost
from workload import Workload

import tf_fused


def _hidden(query: tf.Tensor, keys: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.tanh((query + bias)[:, :, None] + keys[:, None])


def _by_product(query: tf.Tensor, keys: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.tensordot(_hidden(query, keys, bias), weight, 1)


def _by_sum(query: tf.Tensor, keys: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(weight * _hidden(query, keys, bias), -1)


def _workload(job: AdditiveScores) -> Workload:
    operands, scores, hidden = job.operand_elements, job.scores, job.scores * job.channels
    return Workload(
        job,
        tf_fused.additive_scores,
        _by_product,
        other_stock=[_by_sum],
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
        return [_workload(AdditiveScores("custom", *shape))]
    return list(map(_workload, workload_list.of_kind(AdditiveScores)))


if __name__ == "__main__":
    harness.main(workloads)
