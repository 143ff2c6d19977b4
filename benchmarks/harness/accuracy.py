"""Checks contenders against float64 before they are timed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.harness.contenders import with_gradients
from benchmarks.workloads.workload import Workload

# In elements: the largest float64 temporary that one slice of the batch may need.
_SLICE_LIMIT = 1 << 26

# A fused result further than this from float64 is wrong, and its time would mean nothing.
LIMITS = {"float64": 1e-13, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def exact_results(
    workload: Workload, inputs: list[tf.Tensor], upstreams: list[tf.Tensor], trained: Sequence[int]
) -> list[np.ndarray]:
    """Results and gradients of the stock version in float64, a slice of the batch at a time."""
    both = with_gradients(workload.exact or workload.stock, trained)
    batched = [spec.batched for spec in workload.job.inputs()]
    slices = [slice(None)]
    if any(batched) and not workload.exact:
        batch = upstreams[0].shape[0]
        step = max(1, batch // math.ceil(max(1, workload.stock_temporary) / _SLICE_LIMIT))
        slices = [slice(start, start + step) for start in range(0, batch, step)]

    def widen(tensor: tf.Tensor, part: slice | None) -> tf.Tensor:
        tensor = tensor[part] if part and len(slices) > 1 else tensor
        return tf.cast(tensor, tf.float64) if tensor.dtype.is_floating else tensor

    pieces = []
    for part in slices:
        own = [widen(x, part if cut else None) for x, cut in zip(inputs, batched, strict=True)]
        pieces.append([x.numpy() for x in both(own, [widen(x, part) for x in upstreams])])
    joined = [True] * len(upstreams) + [batched[i] for i in trained]
    return [
        np.concatenate(parts) if join and len(parts) > 1 else sum(parts[1:], parts[0])
        for join, parts in zip(joined, zip(*pieces, strict=True), strict=True)
    ]


def relative_errors(actual: list[Any], exact: list[np.ndarray]) -> list[float]:
    """For each tensor, the norm of its error over the norm of its exact value."""
    errors = []
    for tensor, expected in zip(actual, exact, strict=True):
        difference = np.linalg.norm(np.asarray(tensor).astype(np.float64) - expected)
        errors.append(float(difference / (np.linalg.norm(expected) or 1)))
    return errors
