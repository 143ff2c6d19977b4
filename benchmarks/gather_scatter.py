"""Benchmarks tf_fused.scaled_index_add and tf_fused.index_select_cat.

--shape=n,B,M,D runs both on n of the B rows of [B, M, D].
"""

from __future__ import annotations

import functools

import harness
import numpy as np
import tensorflow as tf
from absl import app
from workload import Cost, Input, Workload, given

import tf_fused

_ALPHA = 0.73


def _shuffled(kept: int, rows: int) -> Input:
    return given(np.random.default_rng(rows).permutation(rows)[:kept])


def _scatter(name: str, kept: int, rows: int, m: int, d: int, scaled: bool = True) -> Workload:
    def stock(x: tf.Tensor, index: tf.Tensor, source: tf.Tensor, *scaling: tf.Tensor) -> tf.Tensor:
        factor = _ALPHA * scaling[0] if scaling else _ALPHA
        return tf.tensor_scatter_nd_add(x, index[:, None], factor * source)

    inputs = [Input((rows, m, d)), _shuffled(kept, rows), Input((kept, m, d))]
    return Workload(
        name,
        inputs + [Input((d,))] * scaled,
        functools.partial(tf_fused.scaled_index_add, alpha=_ALPHA),
        stock,
        forward=Cost(elements_moved=(2 * rows + kept) * m * d),
        backward=Cost(elements_moved=(2 + scaled) * kept * m * d),
        has_products=False,
    )


def _gather(name: str, *sources: tuple[int, int, int]) -> Workload:
    """Each source is (kept rows, all rows, row size)."""
    count = len(sources)

    def stock(*tensors: tf.Tensor) -> tf.Tensor:
        pairs = zip(tensors[:count], tensors[count:], strict=True)
        return tf.concat([tf.reshape(tf.gather(source, index), [-1]) for source, index in pairs], 0)

    selected = sum(kept * size for kept, _, size in sources)
    return Workload(
        name,
        [Input(source[1:]) for source in sources] + [_shuffled(*source[:2]) for source in sources],
        lambda *tensors: tf_fused.index_select_cat(tensors[:count], tensors[count:]),
        stock,
        forward=Cost(elements_moved=2 * selected),
        backward=Cost(elements_moved=selected + sum(rows * size for _, rows, size in sources)),
        has_products=False,
    )


def workloads() -> list[Workload]:
    if shape := harness.custom_shape("n,B,M,D"):
        kept, rows, m, d = shape
        if kept > rows:
            raise app.UsageError("--shape must have n <= B")
        return [
            _scatter("custom_scatter", kept, rows, m, d),
            _gather("custom_gather", (kept, rows, m * d)),
        ]
    return [
        _scatter("scaled_index_add", 28, 48, 257, 1536),
        _gather("index_select_cat", (28, 48, 257 * 1536), (30, 50, 192 * 1536)),
        _scatter("scatter_unscaled", 28, 48, 257, 1536, scaled=False),
        _scatter("scatter_wide", 28, 48, 1, 394752),
        _scatter("scatter_wide_unscaled", 28, 48, 1, 394752, scaled=False),
        _scatter("scatter_115_of_192", 115, 192, 50, 1536),
        _scatter("scatter_7401_of_12336", 7401, 12336, 1, 1536),
        _scatter("scatter_5760_of_9600", 5760, 9600, 1, 1536),
        _scatter("scatter_2467_of_12336", 2467, 12336, 1, 1536),
    ]


if __name__ == "__main__":
    harness.main(workloads)
