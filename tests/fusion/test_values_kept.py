"""Programs on which a rule that holds only for ordinary models would give a wrong value."""

import sys

import numpy as np
import pytest
import tensorflow as tf
from fusion_checks import (
    assert_same,
    assert_unchanged,
    fused_graph,
    live_ops,
    random,
    results_and_gradients,
    traced,
)

import tf_fused

Q, K, V = (random(2, 3, 20, 8, seed=seed) for seed in range(3))
CAUSAL = np.tri(20, dtype=bool)
PADDING = tf.constant(np.where(np.arange(20) < 5, -1e9, 0), tf.float32)


def attention(before, after=lambda w, *_: w):
    def function(q, k, v, *more):
        logits = before(tf.matmul(q, k, transpose_b=True), *more)
        return after(tf.nn.softmax(logits), *more) @ v

    return function


def whole(x):
    """Whole numbers, whose products and sums do not round."""
    return tf.round(x)


def triangle():
    return tf.linalg.band_part(tf.ones([20, 20]), -1, 0)


FINITE = {
    "where": attention(lambda s: tf.where(CAUSAL, s, -1e4)),
    "where, and zeroed": attention(
        lambda s: tf.where(CAUSAL, s, -1e4), lambda w: tf.where(CAUSAL, w, 0.0)
    ),
    "added": attention(lambda s: s - 1e4 * (1 - triangle())),
    "added, and zeroed": attention(lambda s: s - 1e4 * (1 - triangle()), lambda w: w * triangle()),
    "added, no band": attention(lambda s: s + np.where(np.arange(20) % 3, 0, -1e4)),
    "GPT-2's": attention(lambda s: s * triangle() - 1e4 * (1 - triangle())),
    "GPT-2's, stored": attention(lambda s: s * np.tri(20) - 1e4 * (1 - np.tri(20))),
    "two numbers": attention(lambda s: tf.where(CAUSAL[::-1], tf.where(CAUSAL, s, -1e4), -2e4)),
    "scaled": attention(lambda s: tf.where(CAUSAL, s, -1e4) * -0.5),
    "a small number": attention(lambda s: tf.where(CAUSAL, s, -3.0)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("size", [0.25, 90], ids=["ordinary logits", "large logits"])
@pytest.mark.parametrize("name", FINITE)
def test_a_finite_number_hides_a_key_only_as_far_as_it_does_in_stock_ops(name, size):
    q, k = (whole(x * size) if size > 1 else x for x in (Q, K))
    inputs = [q, k, V]
    function = FINITE[name]
    assert_same([tf_fused.fuse(function)(*inputs)], [function(*inputs)])
    # With such logits every weight is 0 or 1, and the query's gradient is rounding error alone.
    if size > 1:
        function, inputs = (lambda v: FINITE[name](q, k, v)), [V]
    assert_unchanged(function, inputs)


def test_a_large_bias_that_is_no_mask_hides_nothing():
    points = np.random.default_rng(0).integers(0, 200, (50, 2)).astype(np.float32)

    def nearest(queries, values):
        logits = tf.matmul(queries, points, transpose_b=True) - (points**2).sum(1) / 2
        return tf.nn.softmax(logits) @ values

    assert_unchanged(lambda values: nearest(points, values), [random(50, 4)])


@pytest.mark.parametrize(
    "before",
    [lambda s, m: tf.where(CAUSAL, s, -1e9) + m, lambda s, m: tf.where(CAUSAL, s + m, -1e9)],
    ids=["where first", "where last"],
)
def test_two_ways_of_hiding_tie_as_in_stock_ops(before):
    assert_unchanged(attention(before), [Q, K, V, PADDING])


def test_a_tensor_that_is_filled_in_keeps_its_gradient():
    function = attention(lambda s, b: tf.where(CAUSAL, s, b) + b[0])
    assert_unchanged(function, [Q, K, V, random(20, 20)])


@pytest.mark.parametrize(
    ("dtype", "query", "key", "divisor", "tolerance"),
    [
        (tf.float16, 800, 1e-5, 0.01, 1e-2),
        (tf.float32, 1e33, 1e-33, 1e-7, 1e-4),
        (tf.float32, 1e-25, 1e37, 1e20, 1e-4),
    ],
    ids=["float16", "overflow", "underflow"],
)
def test_a_factor_is_not_moved_to_where_it_leaves_the_range(dtype, query, key, divisor, tolerance):
    function = attention(lambda s, t: s / t * (divisor / (query * key)) ** (dtype == tf.float32))
    inputs = [tf.cast(x, dtype) for x in (Q * query, K * key, V, divisor)]
    assert_same([tf_fused.fuse(function)(*inputs)], [function(*inputs)], tolerance)
    assert tf_fused.fusion_report(function, *inputs)[0].fused


def test_a_factor_of_the_weights_is_not_applied_after_a_rounding_to_zero():
    function = attention(lambda s: s / 8, lambda w: w * 3e4)
    inputs = [tf.cast(x, tf.float16) for x in (Q, K, V * 1e-7)]
    expected = function(*inputs)
    np.testing.assert_allclose(tf_fused.fuse(function)(*inputs), expected, atol=2e-5)


def test_no_type_is_narrowed():
    function = attention(lambda s, b: tf.cast(s, tf.float64) + b, lambda w, _: tf.cast(w, V.dtype))
    inputs = [Q, K, V, 1e9 + random(20, 20, dtype=tf.float64)]
    assert_unchanged(function, inputs, fused=False)
    assert "float64" in tf_fused.fusion_report(function, *inputs)[0].reason


def distances(dtype, queries=20, keys=8):
    positions = (tf.cast(tf.range(x), dtype) for x in (keys, queries))
    return next(positions)[None, :] - next(positions)[:, None]


POSITIONS = {
    "2^62": lambda: (distances(tf.int64) >= -13) & (distances(tf.int64) <= 2**62),
    "maxsize": lambda: tf.abs(distances(tf.int64)) < sys.maxsize,
    "unsigned": lambda: distances(tf.uint32) <= 3,
    "wrapping": lambda: distances(tf.int32) + (2**31 - 4) > 0,
    "rounding": lambda: distances(tf.float32) + 2.0**25 <= 2.0**25,
    "narrow": lambda: tf.cast(distances(tf.int32) + 125, tf.int8) >= 120,
    "empty": lambda: (distances(tf.int32) > 3) & (distances(tf.int32) < -3),
    "out of reach": lambda: distances(tf.int64) > 2**62,
}


@pytest.mark.parametrize("mask", POSITIONS.values(), ids=POSITIONS)
def test_a_comparison_of_positions_is_neither_rounded_nor_unwrapped(mask):
    function = attention(lambda s: tf.where(mask(), s, -1e9))
    assert_unchanged(function, [Q, K[:, :, :8], V[:, :, :8]])


def test_a_mask_of_one_position_broadcasts():
    def function(q, k, v, bias):
        sees = tf.range(tf.shape(q)[2])[:, None] + 3 >= tf.range(tf.shape(k)[2])
        return attention(lambda s: tf.where(sees, s + bias, -1e9))(q, k, v)

    assert_unchanged(function, [Q[:, :, :1], K, V, random(20, 20)], known=False)


def test_a_merged_axis_of_size_one_broadcasts():
    def function(q, bias):
        logits = tf.matmul(q, q, transpose_b=True)
        merged = tf.reshape(logits, [-1, tf.shape(q)[2], tf.shape(q)[2]]) + bias
        return tf.nn.softmax(merged) @ tf.reshape(q, [-1, tf.shape(q)[2], 8])

    inputs = [Q[:1, :1], random(5, 20, 20)]
    fused = tf_fused.fuse(traced(function, inputs, known=False))
    assert_same(results_and_gradients(fused, inputs), results_and_gradients(function, inputs))


@pytest.mark.parametrize(
    "before",
    [
        lambda s, t, b: s + (t[None, :] + -t[:, None]),
        lambda s, t, b: (s + (t[None, :] + -t[:, None])) * 0.3,
        lambda s, t, b: s + b + (t[None, :] + -t[:, None]),
        lambda s, t, b: s + b + b[0] - (t[None, :] + -t[:, None]),
        lambda s, t, b: s + (b + (t[None, :] + -t[:, None])),
    ],
    ids=["alone", "scaled", "second", "third", "nested"],
)
def test_a_sum_is_not_regrouped(before):
    inputs = [Q, K, V, 2.0**23 + tf.range(20.0), random(3, 20, 20)]
    assert_unchanged(attention(before), inputs)


def test_a_bias_is_not_added_before_a_maximum_that_is_subtracted():
    def before(s, b):
        return (s - 1e9) - tf.reduce_max(s - 1e9, -1, keepdims=True) + b

    def shifted(s, b):
        low = s - 1e9
        return low - tf.reduce_max(low, -1, keepdims=True) + b

    for steps in (before, shifted):
        assert_unchanged(attention(steps), [Q, K, V, random(20, 20)], fused=False)


@pytest.mark.parametrize("sees_it", [True, False], ids=["in the trace", "as an argument"])
def test_a_size_that_xla_only_bounds(sees_it):
    plain = attention(lambda s: s)
    specs = [tf.TensorSpec([2, 3, None, 8])] * 3
    site = plain if sees_it else tf_fused.fuse(tf.function(plain, specs)).get_concrete_function()

    def function(q, k, v, site=site):
        total = tf.zeros_like(q)
        for i in tf.range(1, 6):
            total += tf.ensure_shape(site(q, k[:, :, :i], v[:, :, :i]), q.shape)
        return total

    fused = tf_fused.fuse(tf.function(function, jit_compile=True))
    assert_same([fused(Q, K, V)], [function(Q, K, V, plain)])
    assert [x.fused for x in tf_fused.fusion_report(function, Q, K, V)] == [not sees_it]


def test_a_mask_that_repeats_itself_adds_no_ops():
    def function(q, k, v, keep):
        for _ in range(10):
            keep = keep & tf.identity(keep)
        return attention(lambda s: tf.where(keep, s, -1e9))(q, k, v)

    inputs = [Q, K, V, random(20, 20) > 0]
    assert_unchanged(function, inputs)
    assert len(fused_graph(function, inputs).get_operations()) < 100


DEEP = {
    "mask": lambda s, keep, deepen: tf.where(deepen(tf.logical_not, keep), s, -1e9),
    "number": lambda s, keep, deepen: s * deepen(tf.negative, tf.constant(0.5)),
    "size": lambda s, keep, deepen: s + deepen(tf.abs, tf.cast(keep, tf.float32)),
}


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize("before", DEEP.values(), ids=DEEP)
def test_the_analysis_has_no_limit_of_depth(before):
    def deepen(step, x):
        for _ in range(1200):
            x = step(x)
        return x

    function = attention(lambda s, keep: before(s, keep, deepen))
    inputs = [Q, K, V, random(20, 20) > 0]
    fused = tf_fused.fuse(traced(function, inputs, known=False))
    assert "Softmax" not in {op.type for op in live_ops(fused.get_concrete_function().graph)}
    assert_same([fused(*inputs)], [function(*inputs)])


def test_a_huge_constant_is_not_read(monkeypatch):
    stored = tf.linalg.band_part(tf.ones([1, 1, 5000, 5000], tf.int8), -1, 0)
    read, get_static_value = [], tf.get_static_value
    monkeypatch.setattr(tf, "get_static_value", lambda x: read.append(x) or get_static_value(x))
    function = attention(lambda s: tf.where(stored[:, :, :20, :20] > 0, s, -1e9))
    assert_unchanged(function, [Q, K, V])
    assert read and max(x.shape.num_elements() for x in read) < 1000


SKIPPING = {
    "where": lambda s, m: tf.where(m > 0, s, -1e4),
    "an input": lambda s, m: s + m,
    "made from integers": lambda s, m: (
        s + (1 - tf.cast(tf.cast(m > 0, tf.int32) + 0, s.dtype)) * -1e4
    ),
    "beside where": lambda s, m: tf.where(np.tri(256, dtype=bool), s, -1e9) + m,
    "multiplied": lambda s, m: s * tf.cast(m > 0, s.dtype) - 1e4 * (1 - tf.cast(m > 0, s.dtype)),
}


@pytest.mark.parametrize("before", SKIPPING.values(), ids=SKIPPING)
def test_padded_keys_are_not_read(before):
    """A value of NaN would spread, even with a weight of 0."""
    is_real = np.arange(256) < 128
    q, k, v = (random(2, 2, 256, 8, seed=seed) for seed in range(3))
    mask = tf.constant(np.where(is_real, 1, -1e9)[None, None, None], tf.float32)
    poisoned = tf.where(is_real[:, None], v, np.nan)
    function = attention(before)
    assert_same([tf_fused.fuse(function)(q, k, poisoned, mask)], [function(q, k, v, mask)])
