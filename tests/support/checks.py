"""Runs a case of the op table, and compares it with its oracle."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

ROOT = Path(__file__).resolve().parents[2]
FLOAT_TYPES = (tf.float64, tf.float32, tf.float16, tf.bfloat16)

every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=lambda dtype: dtype.name)


def every_case(table):
    return pytest.mark.parametrize("case", table.values(), ids=table.keys())


def as_float64(tensor):
    return np.asarray(tf.convert_to_tensor(tensor).numpy()).astype(np.float64)


def random_tensor(shape, dtype, seed, scale=1.0):
    values = scale * np.random.default_rng(seed).standard_normal(shape)
    return tf.constant(np.asarray(values).astype(dtype.as_numpy_dtype))


def inputs_of(case, dtype):
    return [
        random_tensor(
            shape,
            tf.float32 if i in case.float32_inputs else dtype,
            seed=i,
            scale=case.scales[i] if case.scales else 1,
        )
        for i, shape in enumerate(case.shapes)
    ]


def upstreams_for(results, dtype):
    return [random_tensor(result.shape, dtype, seed=100 + i) for i, result in enumerate(results)]


def run(function, inputs, upstreams, sources=None):
    """The results and then the gradients."""
    sources = inputs if sources is None else sources
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = tf.nest.flatten(function(*inputs))
    return results + [tf.convert_to_tensor(x) for x in tape.gradient(results, sources, upstreams)]


def prepare(case, dtype, inputs=None):
    """Inputs and upstream gradients, and the exact results and gradients for them."""
    inputs = inputs_of(case, dtype) if inputs is None else inputs
    results, backward = case.oracle(*map(as_float64, inputs))
    upstreams = upstreams_for(results, dtype)
    return inputs, upstreams, results + backward(*map(as_float64, upstreams))


def largest_error(tensor, exact):
    return np.abs(as_float64(tensor) - exact).max(initial=0)


def assert_matches_oracle(case, dtype, inputs=None, runner=run):
    """Each tensor may err twice as much as stock TensorFlow does in `dtype`, plus one rounding.

    In float32 and float64, stock TensorFlow's own error is a few roundings and too erratic to be
    the only yardstick. There 32 roundings of the tensor's largest value pass as well.
    """
    inputs, upstreams, exact = prepare(case, dtype, inputs)
    actual = runner(case.fused, inputs, upstreams)
    assert [tuple(x.shape) for x in actual] == [x.shape for x in exact]
    assert [x.dtype for x in actual] == [x.dtype for x in upstreams + inputs]
    rounding = float(ml_dtypes.finfo(dtype.as_numpy_dtype).eps)
    sizes = [np.abs(x).max(initial=0) for x in exact]
    stock = functools.cache(lambda: run(case.stock, inputs, upstreams))
    for i, (tensor, expected) in enumerate(zip(actual, exact, strict=True)):
        if tensor.dtype.size < dtype.size:
            expected = expected.astype(tensor.dtype.as_numpy_dtype)
        # A sum that cancels keeps the noise of its terms, which are as large as the other tensors.
        # That is so for a tensor that is zero throughout, and may be for a lone gradient.
        cancels = sizes[i] <= 1e-12 * max(sizes) or (expected.size == 1 and i >= len(upstreams))
        step = rounding * (max(sizes) if cancels else sizes[i])
        error = largest_error(tensor, expected)
        if not error <= (1 if dtype.size == 2 else 32) * step:
            bound = 2 * largest_error(stock()[i], expected) + step
            assert error <= bound < np.inf, f"tensor {i} of the results and gradients"


def assert_exact(case, dtype):
    """On small integers every sum is exact, so a result is the true one rounded once."""

    def integers(like, seed):
        values = np.random.default_rng(seed).integers(-3, 4, like.shape)
        return np.asarray(values, np.float64)

    def rounded(x):
        return np.asarray(x).astype(dtype.as_numpy_dtype)

    inputs = [integers(np.empty(shape), i) for i, shape in enumerate(case.shapes)]
    results, backward = case.oracle(*inputs)
    upstreams = [integers(result, 100 + i) for i, result in enumerate(results)]
    tensors = [[tf.constant(rounded(x)) for x in group] for group in (inputs, upstreams)]
    exact = results + backward(*upstreams)
    for actual, expected in zip(run(case.fused, *tensors), exact, strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_array_equal(as_float64(actual), rounded(expected).astype(float))


def same_bits(first, second):
    def array(x):
        return np.asarray(x.numpy() if hasattr(x, "numpy") else x)

    pairs = zip(map(array, first), map(array, second), strict=True)
    return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)


def run_python(*arguments, cwd=ROOT, python=sys.executable, timeout=None, **environment):
    return subprocess.run(
        [python, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def output_of(*arguments, **options):
    done = run_python(*arguments, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout
