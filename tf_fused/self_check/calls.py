"""What the check and the timing share: random inputs, gradients, and whether kernels run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tf_fused
from tf_fused.self_check.table import Row, Shapes


def random_tensors(shapes: Shapes, dtype: tf.DType, seed: int) -> list[tf.Tensor]:
    """Returns standard normal tensors. NumPy draws them, so every device gets the same values."""
    random = np.random.default_rng(seed)
    arrays = (random.standard_normal(shape, np.float32) for shape in shapes)
    return [tf.identity(array.astype(dtype.as_numpy_dtype)) for array in arrays]


def results_and_gradients(
    function: Callable[..., Any], inputs: Sequence[tf.Tensor], upstreams: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        results = tf.nest.flatten(function(*inputs))
    return results + [tf.convert_to_tensor(x) for x in tape.gradient(results, inputs, upstreams)]


def _trace(row: Row, inputs: Sequence[tf.Tensor], backend: str) -> tf.Graph:
    function = tf.function(lambda *inputs: row.call(tf_fused, *inputs), autograph=False)
    with tf_fused.backend(backend):
        return function.get_concrete_function(*inputs).graph


def runs_kernels(row: Row, inputs: Sequence[tf.Tensor], backend: str) -> bool:
    """Whether this backend gives the call to our kernels, on the current device."""
    try:
        graph = _trace(row, inputs, backend)
    except ValueError:
        # "native" raises this where there is no kernel. Any other cause is raised again by "auto".
        if backend == "native":
            return False
        raise
    return any(op.type.startswith("TfFused") for op in graph.get_operations())


def upstreams_for(function: Callable[..., Any], inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns a random upstream gradient for each result of `function`."""
    traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
    results = traced.get_concrete_function(*inputs).outputs
    return [random_tensors([x.shape], x.dtype, seed)[0] for seed, x in enumerate(results, 1)]
