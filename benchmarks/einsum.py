"""Benchmarks tf_fused.einsum.

--shape gives the size of each label of --equation, in the order of their first appearance.
"""

from __future__ import annotations

import functools
import math
import re

import harness
import tensorflow as tf
from absl import flags
from workload import Cost, Input, Workload

import tf_fused

_EQUATION = flags.DEFINE_string("equation", "btc,ck->btk", "The equation to run with --shape.")
flags.register_validator(
    _EQUATION,
    lambda text: re.fullmatch("[a-zA-Z]*,[a-zA-Z]*->[a-zA-Z]*", text),
    "must have two operands, an output, and no ellipsis",
)


def _labels(equation: str) -> list[str]:
    return list(dict.fromkeys(filter(str.isalpha, equation)))


def _workload(name: str, equation: str, *label_sizes: int) -> Workload:
    sizes = dict(zip(_labels(equation), label_sizes, strict=True))
    a, b, result = (tuple(sizes[c] for c in term) for term in re.split(",|->", equation))
    forward = Cost(2 * math.prod(label_sizes), sum(map(math.prod, (a, b, result))))
    # Keeps long sums within float16's range.
    scale = (math.prod(label_sizes) / math.prod(result)) ** -0.25
    return Workload(
        name,
        [Input(a, scale=scale), Input(b, scale=scale)],
        functools.partial(tf_fused.einsum, equation),
        functools.partial(tf.einsum, equation),
        forward,
        backward=forward + forward,
        separate_gradients=("a", "b"),
    )


def workloads() -> list[Workload]:
    if shape := harness.custom_shape(",".join(_labels(_EQUATION.value))):
        return [_workload("custom", _EQUATION.value, *shape)]
    return [
        _workload("einsum_dense", "btc,ck->btk", 4, 1024, 1024, 1024),
        _workload("einsum_product_key", "bchak,hank->bchan", 4, 256, 8, 2, 64, 512),
        _workload("einsum_small", "btc,ck->btk", 4, 8, 8, 8),
    ]


if __name__ == "__main__":
    harness.main(workloads)
