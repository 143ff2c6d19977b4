"""Second derivatives, Jacobians and forward mode, against the reference backend."""

import functools

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused
from tf_fused.base._library import raw_ops

MODES = {
    "eager": lambda function: function,
    "graph": functools.partial(tf.function, autograph=False),
    "xla": functools.partial(tf.function, autograph=False, jit_compile=True),
}
ZERO = tf.UnconnectedGradients.ZERO


def directions_for(tensors):
    return [checks.random_tensor(x.shape, x.dtype, seed=200 + i) for i, x in enumerate(tensors)]


def assert_matches_reference(derivative, case, mode="eager", dtype=tf.float64, tolerance=1e-11):
    inputs = checks.inputs_of(case, dtype)
    actual = MODES[mode](functools.partial(derivative, case.fused))(inputs)
    with tf_fused.backend("reference"):
        expected = derivative(case.fused, [tf.cast(x, tf.float64) for x in inputs])
    largest = max(np.abs(checks.as_float64(x)).max(initial=0) for x in expected)
    assert largest > 0
    for result, exact in zip(actual, expected, strict=True):
        assert result.dtype == dtype
        np.testing.assert_allclose(
            checks.as_float64(result), checks.as_float64(exact), rtol=0, atol=tolerance * largest
        )


def phases(like, seed):
    """Another number for each element, exact in every type, whatever is known of the shape."""
    count = tf.range(tf.size(like))
    return tf.cast(tf.reshape((count * count + 5 * seed) % 23, tf.shape(like)), like.dtype) / 8


def gradient(function, inputs, sources):
    """Of a loss that is not linear, so that the upstream gradient depends on the inputs too."""
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = tf.nest.flatten(function(*inputs))
        loss = sum(tf.reduce_sum(tf.sin(y / 4 + phases(y, i))) for i, y in enumerate(results))
    return [tf.convert_to_tensor(x) for x in tape.gradient(loss, sources, None, ZERO)]


def gradient_penalty(function, inputs, penalised=list):
    return gradient(lambda *xs: gradient(function, xs, penalised(xs)), inputs, inputs)


def forward_mode(function, inputs):
    with tf.autodiff.ForwardAccumulator(inputs, directions_for(inputs)) as accumulator:
        results = tf.nest.flatten(function(*inputs))
    return accumulator.jvp(results)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@checks.every_case(op_table.SMALL)
def test_a_gradient_penalty(case, mode):
    assert_matches_reference(gradient_penalty, case, mode)


@checks.every_case(op_table.SMALL)
def test_a_penalty_on_one_gradient_reaches_every_input(case):
    def derivative(function, inputs):
        return gradient_penalty(function, inputs, lambda xs: [xs[len(xs) // 2]])

    assert_matches_reference(derivative, case)


@pytest.mark.sweep(at_most=8)
@checks.every_case(op_table.SMALL)
def test_a_gradient_penalty_in_float16(case):
    # Eight roundings of the largest value: the loss and its two derivatives round at every step.
    assert_matches_reference(gradient_penalty, case, dtype=tf.float16, tolerance=8 * 2**-10)


@pytest.mark.slow
@checks.every_case(op_table.ONE_OF_EACH)
def test_a_penalty_around_a_traced_function(case):
    def derivative(function, inputs):
        return gradient_penalty(tf.function(function, autograph=False), inputs)

    assert_matches_reference(derivative, case)


@pytest.mark.slow
@checks.every_case(op_table.ONE_OF_EACH)
def test_a_third_derivative(case):
    def derivative(function, inputs):
        return gradient(lambda *xs: gradient_penalty(function, list(xs)), inputs, inputs)

    assert_matches_reference(derivative, case)


def test_a_tensor_that_is_given_three_times():
    case = op_table.Case([(5, 2, 3)], lambda x: tf_fused.attention(x, x, x), None, None)
    assert_matches_reference(gradient_penalty, case)


def central_difference(function, inputs, step=1e-6):
    moves = [step * direction for direction in directions_for(inputs)]
    ahead, behind = (
        tf.nest.flatten(function(*(x + sign * move for x, move in zip(inputs, moves, strict=True))))
        for sign in (1, -1)
    )
    return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


def assert_is_the_slope(actual, function, inputs):
    for result, slope in zip(actual, central_difference(function, inputs), strict=True):
        np.testing.assert_allclose(result, slope, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "xla"])
@checks.every_case(op_table.SMALL)
def test_forward_mode(case, mode):
    inputs = checks.inputs_of(case, tf.float64)
    actual = MODES[mode](functools.partial(forward_mode, case.fused))(inputs)
    assert_is_the_slope(actual, case.fused, inputs)


def test_forward_mode_through_dropout_matches_the_reference():
    assert_matches_reference(forward_mode, op_table.SMALL["attention_every_option"])


@pytest.mark.slow
@checks.every_case(op_table.ONE_OF_EACH)
def test_forward_mode_over_a_gradient(case):
    def function(*xs):
        return gradient(case.fused, xs, list(xs))

    inputs = checks.inputs_of(case, tf.float64)
    assert_is_the_slope(forward_mode(function, inputs), function, inputs)


@pytest.mark.slow
def test_a_second_derivative_where_ranks_are_forgotten():
    """ForwardAccumulator generalises its traces that far, once it has seen enough shapes."""

    def attend(query, key, value, bias, table, sinks):
        mask, offset = tf.constant([True, True, False, True]), tf.constant([[0, 1], [2, 0]])
        options = {"causal": True, "dropout_rate": "0.25", "Taccumulator": tf.float64}
        options |= {"query_ids": [tf.constant([0, 1, 0])], "key_ids": [tf.constant([0, 1, 1, 0])]}
        options |= {"relative_bias": [table], "sinks": [sinks], "window": [2, 0]}
        seed = tf.constant([1, 2])
        return raw_ops.tf_fused_attention(
            query, key, value, [bias], [mask], [offset], [seed], **options
        ).output

    shapes = [(2, 2, 3, 2, 4), (2, 2, 4, 1, 4), (2, 2, 4, 1, 5), (2, 1, 3, 4), (2, 3), (2,)]
    inputs = [checks.random_tensor(shape, tf.float64, i) for i, shape in enumerate(shapes)]
    function = tf.function(lambda xs: gradient_penalty(attend, xs), autograph=False)
    unranked = function.get_concrete_function([tf.TensorSpec(None, tf.float64)] * len(shapes))
    for actual, expected in zip(unranked(inputs), gradient_penalty(attend, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.sweep(at_most=6)
@checks.every_case(op_table.ONE_OF_EACH)
def test_a_jacobian(case):
    inputs = checks.inputs_of(case, tf.float64)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        result = tf.nest.flatten(case.fused(*inputs))[0]
    results, backward = case.oracle(*map(checks.as_float64, inputs))
    upstreams = [np.zeros(x.shape) for x in results]
    upstreams[0] = checks.as_float64(directions_for([result])[0])
    for jacobian, exact in zip(tape.jacobian(result, inputs), backward(*upstreams), strict=True):
        actual = np.tensordot(upstreams[0], jacobian, result.shape.rank)
        np.testing.assert_allclose(actual, exact, atol=1e-12)
