"""Runs a case of the op table, and compares it with its oracle."""

import os
import subprocess
import sys
from pathlib import Path

import comparison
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


def as_tensor(values, dtype):
    return tf.constant(np.asarray(values).astype(tf.as_dtype(dtype).as_numpy_dtype))


def random_tensor(shape, dtype, seed, scale=1.0):
    return as_tensor(scale * comparison.normal(shape, seed), dtype)


def inputs_of(case, dtype):
    types = comparison.input_types(case, dtype.name)
    return list(map(as_tensor, comparison.random_inputs(case), types))


def upstreams_for(results, dtype):
    return [as_tensor(x, dtype) for x in comparison.random_upstreams(results)]


def operands(case, dtype):
    """The inputs and upstream gradients of `prepare`, without the cost of the oracle."""
    inputs = inputs_of(case, dtype)
    return inputs, upstreams_for(tf.nest.flatten(case.fused(*inputs)), dtype)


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
    return comparison.largest_error(as_float64(tensor), exact)


def assert_matches_oracle(case, dtype, inputs=None, runner=run):
    """By the rule of `comparison`, with stock TensorFlow as the yardstick."""
    inputs, upstreams, exact = prepare(case, dtype, inputs)
    actual = runner(case.fused, inputs, upstreams)
    assert [x.dtype for x in actual] == [x.dtype for x in upstreams + inputs]
    # The gradient of a float32 input is float32 in a float64 call too.
    exact = [
        comparison.rounded(expected, x.dtype.name) if x.dtype.size < dtype.size else expected
        for x, expected in zip(actual, exact, strict=True)
    ]
    comparison.assert_within_tolerance(
        list(map(as_float64, actual)),
        exact,
        len(upstreams),
        dtype.name,
        yardstick=lambda: list(map(as_float64, run(case.stock, inputs, upstreams))),
    )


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


def assert_matches_finite_differences(function, inputs, tolerance, delta=None):
    """The inputs are joined, since TensorFlow would run every backward pass again for each."""

    def flatten(tensors):
        return tf.concat([tf.reshape(x, [-1]) for x in tf.nest.flatten(tensors)], 0)

    def of_joined(joined):
        parts = tf.split(joined, [x.shape.num_elements() for x in inputs])
        return flatten(function(*map(tf.reshape, parts, [x.shape for x in inputs])))

    [registered], [numerical] = tf.test.compute_gradient(of_joined, [flatten(inputs)], delta)
    np.testing.assert_allclose(registered, numerical, atol=tolerance)


def same_bits(first, second):
    def array(x):
        return np.asarray(x.numpy() if hasattr(x, "numpy") else x)

    pairs = zip(map(array, first), map(array, second), strict=True)
    return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)


def same_kernel_bits(case, first, second):
    """A result that stock ops finish need only be within a few of its own roundings."""
    first, second = list(first), list(second)
    for i in reversed(case.stock_results):
        a, b = first.pop(i), second.pop(i)
        step = float(ml_dtypes.finfo(a.dtype.as_numpy_dtype).eps) * np.abs(as_float64(b)).max(
            initial=0
        )
        if not largest_error(a, as_float64(b)) <= 4 * step:
            return False
    return same_bits(first, second)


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
