"""The broadcasts that sum in float32 serve wherever the stock ones do."""

import checks
import numpy as np
import pytest
import tensorflow as tf

import tf_fused
from tf_fused.base import _broadcasting
from tf_fused.base._shapes import sizes_of

ROWS = 1024
FUNCTIONS = {
    "add": _broadcasting.add,
    "multiply": _broadcasting.multiply,
    "where": lambda x, shared: _broadcasting.where(x < 0, x, shared),
    "broadcast": lambda x, shared: _broadcasting.broadcast("shared", shared, sizes_of(x)),
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def derivatives(function, x, shared):
    """The gradient, the second derivative and the tangent."""
    with tf.GradientTape() as outer:
        outer.watch(shared)
        with tf.GradientTape() as inner:
            inner.watch(shared)
            y = function(x, shared)
            square = y * y
        first = inner.gradient(square, shared)
    with tf.autodiff.ForwardAccumulator([x, shared], [x, 2 * shared]) as forward:
        y = function(x, shared)
    return first, outer.gradient(first, shared), forward.jvp(y)


def inputs(dtype):
    return tf.ones([ROWS, 2], dtype), tf.constant([1, 2], dtype)


def assert_as_in_float32(actual, expected):
    for half, wide in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(checks.as_float64(half), checks.as_float64(wide))


@every_function
def test_every_derivative(function):
    expected = derivatives(function, *inputs(tf.float32))
    assert_as_in_float32(derivatives(function, *inputs(tf.bfloat16)), expected)


@pytest.mark.slow
@every_function
def test_every_derivative_in_a_graph(function):
    traced = tf.function(lambda *inputs: derivatives(function, *inputs), autograph=False)
    assert_as_in_float32(traced(*inputs(tf.bfloat16)), derivatives(function, *inputs(tf.float32)))


@pytest.mark.slow
@every_function
def test_a_saved_model_keeps_the_gradient(function, tmp_path):
    module = tf.Module()
    specs = [tf.TensorSpec([None, 2], tf.bfloat16), tf.TensorSpec([None], tf.bfloat16)]
    module.function = tf.function(lambda x, shared: function(x, shared), specs, autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))

    def gradient(function, dtype):
        x, shared = inputs(dtype)
        return checks.run(function, [x, shared], [tf.ones_like(x)], [shared])

    assert_as_in_float32(gradient(loaded.function, tf.bfloat16), gradient(function, tf.float32))


@every_function
def test_float32_is_left_to_the_stock_op(function):
    graph = tf.function(function).get_concrete_function(*inputs(tf.float32)).graph
    assert not {"IdentityN", "StopGradient", "Cast"} & {op.type for op in graph.get_operations()}


@pytest.mark.slow
def test_a_vectorized_op_keeps_the_tangent_of_a_shared_input():
    x, shared = inputs(tf.bfloat16)

    @tf.function(autograph=False)
    def tangent():
        with tf.autodiff.ForwardAccumulator(shared, shared) as forward:
            y = tf.vectorized_map(lambda row: tf_fused.einsum("c,c->c", row, shared), x[:3])
        return forward.jvp(y)

    np.testing.assert_array_equal(checks.as_float64(tangent()), [[1, 2]] * 3)
