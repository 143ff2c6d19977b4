"""Additive scores across vector edges, and on both sides of each limit of the factored route."""

import checks
import ml_dtypes
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused

pytestmark = pytest.mark.kernels


@checks.every_type
@pytest.mark.parametrize("channels", [1, 3, 4, 7, 8, 15, 16, 17, 33, 64, 65, 1025])
def test_sizes_across_vector_edges(channels, dtype):
    for queries, keys in ((1, 5), (2, 8), (3, 7), (33, 18)):
        checks.assert_matches_oracle(op_table.additive_scores((3,), queries, keys, channels), dtype)


@pytest.mark.parametrize("dtype", [tf.float64, tf.float32], ids=["float64", "float32"])
@pytest.mark.parametrize("queries", [1, 6])
@pytest.mark.parametrize("scale", [1e-20, 1e-4, 0.05, 0.14, 0.5, 3, 5, 12])
def test_relative_accuracy_at_every_magnitude(scale, queries, dtype):
    case = op_table.additive_scores((2,), queries, 21, 100, biased=False, scale=scale)
    checks.assert_matches_oracle(case, dtype)


@pytest.mark.parametrize("dtype", [tf.float64, tf.float32], ids=["float64", "float32"])
def test_tanh_itself_is_within_four_roundings(dtype):
    x = np.geomspace(1e-30, 30, 100_000).astype(dtype.as_numpy_dtype)
    x = np.concatenate([x, -x, np.linspace(-10, 10, 100_000, dtype=x.dtype)])
    actual = tf_fused.additive_scores([[0]], tf.constant(x[:, None]), [1])[0]
    np.testing.assert_allclose(actual, np.tanh(x.astype(float)), rtol=4 * np.finfo(x.dtype).eps)


@checks.every_type
@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize(
    ("query", "key", "tanh"), [(100, 0, 1), (0, -100, -1), (100, -100, 0), (np.inf, 1, 1)]
)
def test_large_arguments_do_not_overflow(query, key, tanh, queries, dtype, backend):
    weight = tf.constant([1, 2, 4], dtype)
    inputs = [tf.constant(query, dtype, [queries, 3]), tf.constant(key, dtype, [2, 3]), weight]
    scores, dquery, dkeys, _ = map(
        checks.as_float64, checks.run(tf_fused.additive_scores, inputs, None)
    )
    assert (scores == 7 * tanh).all()
    slope = (1 - tanh**2) * np.array([1, 2, 4])
    assert np.abs(dquery - 2 * slope).max() < 1e-80
    assert np.abs(dkeys - queries * slope).max() < 1e-80


@checks.every_type
def test_small_scores_stay_accurate_beside_large_ones(dtype):
    case = op_table.additive_scores((), 8, 8, 64, biased=False)
    query, keys, weight = map(checks.as_float64, checks.inputs_of(case, dtype))
    rounding = float(ml_dtypes.finfo(dtype.as_numpy_dtype).eps)

    def assert_first_row_is_accurate(*arrays):
        inputs = [tf.cast(x, dtype) for x in arrays]
        exact = case.oracle(*map(checks.as_float64, inputs))[0][0][0]
        error = checks.largest_error(case.fused(*inputs)[0], exact)
        assert error <= 4 * rounding * np.abs(exact).max()

    first_row = np.arange(8)[:, None] == 0
    assert_first_row_is_accurate(np.where(first_row, 1e-3, 1) * query, 1e-3 * keys, weight)
    weighted = np.arange(64) < 32
    small = np.where(weighted, 1e-3, 1)
    assert_first_row_is_accurate(small * query, small * keys, weighted * weight)


def test_nan_reaches_only_its_own_scores():
    query, keys = np.ones((5, 20), np.float32), np.ones((9, 20), np.float32)
    for operand, axis in ((keys, 0), (query, 1)):
        operand[2, 17] = np.nan
        scores = tf_fused.additive_scores(query, keys, np.ones(20)).numpy()
        assert np.isnan(scores).any(axis).nonzero()[0].tolist() == [2]
        operand[2, 17] = 1


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=lambda dtype: dtype.name)
def test_a_gradient_larger_than_the_cache(dtype):
    checks.assert_matches_oracle(op_table.additive_scores((200,), 1, 66, 1024), dtype)


@checks.every_type
@pytest.mark.parametrize("key", [-150, 150])
def test_a_large_key_among_ordinary_queries_saturates(key, dtype):
    """Such queries would take the factored route, whose exponential this key overflows."""
    case = op_table.additive_scores((), 6, 5, 20, transform=lambda q, k, *rest: (q, k + key, *rest))
    inputs = checks.inputs_of(case, dtype)
    exact = np.sign(key) * checks.as_float64(inputs[2]).sum()
    np.testing.assert_allclose(checks.as_float64(case.fused(*inputs)), exact, rtol=2**-7)
