"""Benchmarks tf_fused.scaled_index_add and tf_fused.index_select_cat.

--shape=n,B,M,D runs both on n of the B rows of [B, M, D].
"""

from __future__ import annotations

import functools

import tensorflow as tf
from absl import app

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import program
from benchmarks.workloads import workload_list
from benchmarks.workloads.jobs import Gather, Scatter
from benchmarks.workloads.workload import Workload


def _scatter(job: Scatter) -> Workload:
    def stock(x: tf.Tensor, index: tf.Tensor, source: tf.Tensor, *scaling: tf.Tensor) -> tf.Tensor:
        factor = job.alpha * scaling[0] if scaling else job.alpha
        return tf.tensor_scatter_nd_add(x, index[:, None], factor * source)

    fused = functools.partial(tf_fused.scaled_index_add, alpha=job.alpha)
    return Workload(job, fused, stock, has_products=False)


def _gather(job: Gather) -> Workload:
    count = len(job.sources)

    def fused(*tensors: tf.Tensor) -> tf.Tensor:
        return tf_fused.index_select_cat(tensors[:count], tensors[count:])

    def stock(*tensors: tf.Tensor) -> tf.Tensor:
        pairs = zip(tensors[:count], tensors[count:], strict=True)
        return tf.concat([tf.reshape(tf.gather(source, index), [-1]) for source, index in pairs], 0)

    return Workload(job, fused, stock, has_products=False)


def workloads() -> list[Workload]:
    if shape := program.custom_shape("n,B,M,D"):
        kept, rows, m, d = shape
        if kept > rows:
            raise app.UsageError("--shape must have n <= B")
        return [
            _scatter(Scatter("custom_scatter", kept, rows, m, d)),
            _gather(Gather("custom_gather", ((kept, rows, m * d),))),
        ]
    return [
        _scatter(job) if isinstance(job, Scatter) else _gather(job)
        for job in workload_list.ALL
        if isinstance(job, Scatter | Gather)
    ]


if __name__ == "__main__":
    program.main(workloads)
