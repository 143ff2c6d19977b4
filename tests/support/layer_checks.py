"""Runs a Keras layer and a fused one on the same weights, and compares them."""

import contextlib

import checks
import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

every_policy_and_compiler = pytest.mark.parametrize(
    ("policy", "jit_compile"),
    [
        pytest.param(
            policy,
            jit_compile,
            id=f"{policy}-{'xla' if jit_compile else 'graph'}",
            marks=[pytest.mark.slow] if jit_compile and policy != "float32" else [],
        )
        for policy in ("float32", "mixed_float16", "mixed_bfloat16")
        for jit_compile in (False, True)
    ],
)


def random(*shape, seed=0):
    return checks.random_tensor(shape, tf.float32, seed)


def random_mask(*shape, seed=0):
    """Every row has its first key, since the layers may differ on a query that sees none."""
    mask = np.random.default_rng(seed).random(shape) < 0.6
    mask[..., 0] = True
    return tf.constant(mask)


def with_mask(tensor, mask):
    tensor = tf.identity(tensor)
    tensor._keras_mask = mask
    return tensor


def randomize(layer):
    """Zero biases and zero kernels would hide dropped terms."""
    for i, weight in enumerate(layer.trainable_weights):
        weight.assign(checks.random_tensor(weight.shape, tf.as_dtype(weight.dtype), 50 + i, 0.3))
    return layer


@contextlib.contextmanager
def global_policy(name):
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def results_and_gradients(call, layer, inputs, jit_compile=None):
    """Of `call(layer, *inputs)`. Eager, unless `jit_compile` is True or False."""

    def run(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = tf.nest.flatten(call(layer, *inputs))
        upstreams = [
            tf.cast(checks.random_tensor(x.shape, tf.bfloat16, 100 + i), x.dtype)
            for i, x in enumerate(results)
        ]
        sources = [*inputs, *(weight.value for weight in layer.trainable_weights)]
        gradients = tape.gradient(results, sources, upstreams, tf.UnconnectedGradients.ZERO)
        return results + list(map(tf.convert_to_tensor, gradients))

    if jit_compile is not None:
        run = tf.function(run, jit_compile=jit_compile, autograph=False)
    return run(*inputs)


def assert_close(actual, expected):
    """To 64 roundings of the largest value, so that a gradient that cancels to zero passes."""
    actual, expected = tf.nest.flatten(actual), tf.nest.flatten(expected)
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    size = max(np.abs(checks.as_float64(x)).max(initial=0) for x in expected)
    for i, (tensor, exact) in enumerate(zip(actual, expected, strict=True)):
        rounding = np.finfo(tf.as_dtype(tensor.dtype).as_numpy_dtype).eps
        assert checks.largest_error(tensor, checks.as_float64(exact)) <= 64 * rounding * size, i


def assert_as_accurate(actual, stock, exact, dtype):
    """At most twice the error of the stock layer in the half type, plus one rounding."""
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in stock]
    exact = list(map(checks.as_float64, exact))
    sizes = [np.abs(x).max() for x in exact]
    for i, (ours, theirs, truth) in enumerate(zip(actual, stock, exact, strict=True)):
        # The key bias's gradient is zero, up to the noise of terms as large as the other tensors.
        size = max(sizes) if sizes[i] < 1e-5 * max(sizes) else sizes[i]
        rounding = float(ml_dtypes.finfo(tf.as_dtype(dtype).as_numpy_dtype).eps) * size
        assert (
            checks.largest_error(ours, truth) <= 2 * checks.largest_error(theirs, truth) + rounding
        ), i


def operations(function, *inputs):
    """Those of the traced graph, with the bodies of the functions that it calls."""
    graph = tf.function(function, autograph=False).get_concrete_function(*inputs).graph
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return [node.op for body in bodies for node in body]


def fused_ops(function, *inputs):
    names = operations(function, *inputs)
    return sorted(name.removeprefix("TfFused") for name in names if name.startswith("TfFused"))
