"""Which ways of writing attention are fused, which are not, and that neither changes a result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusion_checks import assert_unchanged, live_ops, random, traced

import tf_fused

B, H, L, S, D = 2, 4, 5, 7, 3
Q, K, V = random(B, H, L, D), random(B, H, S, D), random(B, H, S, D + 1)
BIAS = random(H, L, S)
# The first query of each sequence sees nothing.
SEES = tf.constant((random(B, 1, L, S).numpy() > -0.5) & (np.arange(L) > 0)[:, None])
INPUTS = [Q, K, V, BIAS, SEES]


def attention(before=lambda x, b, m: x, after=lambda w, b, m: w, axis=-1):
    def function(q, k, v, bias, sees):
        logits = before(tf.matmul(q, k, transpose_b=True), bias, sees)
        return after(tf.nn.softmax(logits, axis), bias, sees) @ v

    return function


def hiding(sees):
    return (1 - tf.cast(sees, tf.float32)) * -1e9


def with_a_sink(x, bias, _):
    sink = tf.broadcast_to(bias[:, :1, :1], tf.concat([tf.shape(x)[:-1], [1]], 0))
    x = tf.concat([x, sink], -1)
    return x - tf.reduce_max(x, -1, keepdims=True)


def under_a_reshape(x, bias, _):
    shape = tf.shape(x)
    merged = tf.reshape(x, [-1, shape[2], shape[3]]) * 0.5
    return tf.reshape(tf.reshape(merged, [-1, 2, 2, shape[2], shape[3]]) + bias[:2], shape)


FUSED = {
    "plain": attention(),
    "scale": attention(lambda x, b, m: -2 * x / tf.sqrt(3.0)),
    "scale from a shape": attention(lambda x, b, m: x / tf.cast(tf.shape(x)[0], x.dtype)),
    "scale of each head": attention(lambda x, b, m: (x - b) * b[:, :1, :1]),
    "bias before the scale": attention(lambda x, b, m: (b + x) * 0.3),
    "cap": attention(lambda x, b, m: -2 * tf.tanh(x / 3) + b),
    "added mask": attention(lambda x, b, m: x + hiding(m)),
    "added mask and bias": attention(lambda x, b, m: x + (b + hiding(m))),
    "where": attention(lambda x, b, m: tf.where(m, x + b, -1e9)),
    "where, then a bias": attention(lambda x, b, m: tf.where(m, x, -1e9) + b),
    "where not": attention(lambda x, b, m: tf.where(~m, -1e4 * tf.ones_like(x), x)),
    "where, before and after": attention(
        lambda x, b, m: tf.where(m, x, -1e9), lambda w, b, m: tf.where(m, w, 0.0)
    ),
    "where and an added mask": attention(lambda x, b, m: tf.where(m, x, -1e9) + hiding(b > 0)),
    "zeroed keys": attention(after=lambda w, b, m: tf.where(m[:, :, 1][:, :, None], w, 0.0)),
    "zeroed rows": attention(after=lambda w, b, m: tf.where(m[..., :1], w, 0.0)),
    "keys alone shared": lambda q, k, v, b, m: attention()(q, k[:, :1], v, b, m),
    "values alone shared": lambda q, k, v, b, m: attention()(q, k, v[:1], b, m),
    "factor of each key": attention(lambda x, b, m: (x + b) * b[:, 0][:, None]),
    "bias_add and add_n": attention(
        lambda x, b, m: tf.add_n([b + tf.zeros(tf.shape(x)), tf.nn.bias_add(x, b[0, 0])])
    ),
    "maximum": attention(lambda x, b, m: x - tf.stop_gradient(tf.reduce_max(x, -1, True))),
    "sink": attention(with_a_sink, lambda w, b, m: w[..., :-1]),
    "mask of heads": attention(after=lambda w, b, m: w * b[:, :1, :1]),
    "reshapes": lambda q, k, *rest: attention(under_a_reshape)(
        *(tf.ensure_shape(x, [None, H, None, D]) for x in (q, k)), *rest
    ),
    "bias from a product": lambda q, k, v, b, m: (
        tf.nn.softmax(tf.abs(q @ tf.ones([D, S])) + tf.einsum("...qd,...kd->...qk", q, k)) @ v
    ),
    "keys first": lambda q, k, v, b, m: tf.einsum(
        "bhkq,bhkd->qbhd", tf.nn.softmax(tf.einsum("bhkd,bhqd->bhkq", k, q), 2), v
    ),
    "shared keys": lambda q, k, v, b, m: attention()(q, k[:1, :1], v[:1, :1], b, m),
    "shared queries": lambda q, k, v, b, m: attention()(q[:1], k, v, b, m),
    "one query": lambda q, k, v, b, m: attention()(q[:, :, :1], k, v, b, m),
    "one matrix": lambda q, k, v, b, m: attention()(q[0, 0], k[0, 0], v[0, 0], b, m),
}


@pytest.mark.sweep
@pytest.mark.parametrize("known", [True, False], ids=["known sizes", "unknown sizes"])
@pytest.mark.parametrize("function", FUSED.values(), ids=FUSED)
def test_a_site_is_fused_and_unchanged(function, known):
    assert_unchanged(function, INPUTS, known=known)


def test_under_xla():
    assert_unchanged(FUSED["where"], INPUTS, known=False, jit_compile=True)


def test_sizes_that_turn_out_to_broadcast():
    inputs = [Q[:1], K, V[:, :1], BIAS[:1, :1], SEES[:1]]
    assert_unchanged(FUSED["where"], inputs, known=False)


def test_a_query_that_sees_only_infinities_keeps_its_nan():
    function = attention(lambda x, b, m: tf.where(m, x, -np.inf))
    np.testing.assert_allclose(tf_fused.fuse(function)(*INPUTS), function(*INPUTS), atol=1e-5)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=["float16", "bfloat16"])
def test_a_softmax_in_float32(dtype):
    function = attention(
        lambda x, b, m: tf.cast(x, tf.float32) + b, lambda w, b, m: tf.cast(w, dtype)
    )
    inputs = [*(tf.cast(x, dtype) for x in (Q, K, V)), BIAS, SEES]
    assert_unchanged(function, inputs, tolerance=3e-2 if dtype == tf.bfloat16 else 4e-3)


def returning_weights(q, k, v, *_):
    weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True))
    return weights @ v, weights


def penalising_weights(*inputs):
    output, weights = returning_weights(*inputs)
    return output + tf.reduce_sum(weights**2)


STOCK = {
    "are returned": returning_weights,
    "also used by": penalising_weights,
    "another axis": attention(axis=-2),
    "Relu": attention(lambda x, b, m: tf.nn.relu(x)),
    "StopGradient": attention(after=lambda w, b, m: tf.stop_gradient(w)),
    "wrong way round": attention(lambda x, b, m: b - x),
    "twice": attention(lambda x, b, m: x * x),
    "key to key": attention(after=lambda w, b, m: w * b),
    "other weights": attention(after=lambda w, b, m: tf.where(m, w, 0.0)),
    "cap comes after": attention(lambda x, b, m: tf.tanh(x + b)),
    "from row to row": attention(lambda x, b, m: x * b),
    "scales capped or masked": attention(lambda x, b, m: tf.where(m, x, -1e9) * b[..., :1]),
    "a logit is +inf": attention(
        lambda x, b, m: tf.where(m, x, -np.inf) / -0.7, lambda w, b, m: tf.where(m, w, 0.0)
    ),
    "not that of each row": attention(lambda x, b, m: x - tf.reduce_max(x, -2, True)),
}


@pytest.mark.sweep(at_most=6)
@pytest.mark.parametrize(("reason", "function"), STOCK.items(), ids=STOCK)
def test_a_site_stays_stock_and_says_why(reason, function):
    assert_unchanged(function, INPUTS, fused=False)
    (entry,) = tf_fused.fusion_report(function, *INPUTS)
    assert not entry.fused
    assert reason in entry.reason


def heads_of(x, count):
    shape = tf.shape(x)
    return tf.transpose(tf.reshape(x, [shape[0], shape[1], count, 2]), [0, 2, 1, 3])


def self_attention(hide, repeat=lambda x: tf.repeat(x, 2, 1)):
    def function(x):
        q, k, v = heads_of(x, 4), repeat(heads_of(x[..., :4], 2)), repeat(heads_of(x[..., 4:], 2))
        return tf.nn.softmax(hide(tf.matmul(q, k, transpose_b=True), tf.shape(x)[1])) @ v

    return function


def fused_op_in(ops):
    (op,) = [x for x in ops if "Fused" in x.type]
    return op


def distances(length):
    return tf.range(length)[:, None] - tf.range(length)


def triangle(length):
    return tf.linalg.band_part(tf.ones([length, length]), -1, 0)


def cut_band(length, row):
    size = length * (1 + row)
    band = tf.linalg.band_part(tf.ones([size, size], tf.bool), tf.minimum(size, 2), 0)
    return tf.slice(band, [row, 0], [length, length])


BANDS = {
    "ranges": (lambda x, n: tf.where(distances(n) >= 0, x, -1e9), []),
    "window": (lambda x, n: tf.where((distances(n) < 0) | (distances(n) > 2), -1e9, x), [2, 0]),
    "floats": (lambda x, n: tf.where(distances(tf.cast(n, tf.float32)) >= 0, x, -1e9), []),
    "magnitude": (lambda x, n: tf.where(tf.abs(distances(n)) < 3, x, -1e9), [4, 0]),
    "band_part": (lambda x, n: x + (1 - triangle(n)) * -1e9, []),
    "subtracted": (lambda x, n: x - 1e4 * (1 - triangle(n)), []),
    "clipped and cut": (lambda x, n: tf.where(cut_band(n, 0), x, -1e9), [2, 0]),
    "cut lower down": (lambda x, n: tf.where(cut_band(n, 1), x, -1e9), [2, 0]),
    "like the logits": (
        lambda x, n: x - 1e9 * (1 - tf.linalg.band_part(tf.ones_like(x[0, 0]), -1, 0)),
        [],
    ),
    "equal to 0": (lambda x, n: tf.where(tf.equal(triangle(n), 0), -np.inf, x), []),
}


@pytest.mark.sweep(at_most=4)
@pytest.mark.parametrize("known", [True, False], ids=["known sizes", "unknown sizes"])
@pytest.mark.parametrize(("hide", "window"), BANDS.values(), ids=BANDS)
def test_a_mask_of_positions_needs_no_tensor(hide, window, known):
    function, inputs = self_attention(hide), [random(2, 9, 8)]
    op = fused_op_in(assert_unchanged(function, inputs, known=known))
    assert (op.get_attr("causal"), op.get_attr("window")) == (True, window)
    assert all(x.shape.rank != 4 for x in op.inputs[3:])


def test_a_corner_of_a_stored_triangle_needs_no_tensor():
    stored = tf.constant(np.tri(40, dtype=np.float32)[None, None])
    function = self_attention(lambda x, _: tf.where(stored[:, :, 2:11, :9] == 0, -np.inf, x))
    inputs = [random(2, 9, 8)]
    op = fused_op_in(assert_unchanged(function, inputs))
    assert op.get_attr("causal")
    assert all(x.shape.rank != 4 for x in op.inputs[3:])


@pytest.mark.parametrize(
    "repeat",
    [lambda x: tf.repeat(x, 2, 1), lambda x: tf.tile(x, [1, 2, 1, 1])],
    ids=["repeat", "tile"],
)
def test_repeated_keys_are_read_once(repeat):
    function, inputs = self_attention(lambda x, n: x, repeat), [random(2, 9, 8)]
    op = fused_op_in(assert_unchanged(function, inputs, known=False))
    assert op.inputs[1].shape[-2] == 2


@pytest.mark.parametrize("known", [True, False], ids=["known sizes", "unknown sizes"])
def test_heads_that_are_merged_into_the_batch(known):
    def function(x, sees):
        merged = tf.reshape(heads_of(x, 4), [-1, tf.shape(x)[1], 2])
        logits = tf.matmul(merged / 2, tf.sin(merged), transpose_b=True)
        return tf.nn.softmax(logits + hiding(tf.repeat(sees, 4, 0))) @ merged

    assert_unchanged(function, [random(2, 9, 8), random(2, 1, 9) > 0], known=known)


@pytest.mark.parametrize("known", [True, False], ids=["known sizes", "unknown sizes"])
def test_biases_of_rows_and_columns_are_not_expanded_to_all_pairs(known):
    def function(x, rows, columns):
        x = tf.ensure_shape(x, [None, 35, 4])
        grid = tf.reshape(x, [-1, 5, 7, 4])
        logits = tf.reshape(tf.matmul(x, tf.sin(x), transpose_b=True) / 3, [-1, 5, 7, 5, 7])
        logits += tf.einsum("bhwc,hkc->bhwk", grid, tf.reshape(rows, [5, 5, 4]))[..., None]
        logits -= tf.einsum("bhwc,wkc->bhwk", grid, tf.reshape(columns, [7, 7, 4]))[..., None, :]
        return tf.nn.softmax(tf.reshape(logits, [-1, 35, 35])) @ x

    inputs = [random(2, 35, 4), random(25, 4), random(49, 4)]
    op = fused_op_in(assert_unchanged(function, inputs, known=known))
    assert op.inputs[0].shape[-1] == 4 + 5 + 7
    assert not any(x.dtype.is_floating for x in op.inputs[3:])


DROPOUTS = {
    "stateful": lambda w: tf.nn.dropout(w, 0.25),
    "stateless": lambda w: tf.nn.experimental.stateless_dropout(w, 0.25, [1, 2]),
    "keras": lambda w: keras.random.dropout(w, 0.25, seed=3),
}


@pytest.mark.sweep
@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
@pytest.mark.parametrize("drop", DROPOUTS.values(), ids=DROPOUTS)
def test_dropout_keeps_its_rate_and_its_gradient(drop, xla):
    def function(q, v):
        return drop(tf.nn.softmax(tf.matmul(q, q, transpose_b=True))) @ v

    inputs = [tf.zeros([2, 100, 2]), tf.eye(100, batch_shape=[2])]
    fused = tf_fused.fuse(traced(function, inputs, known=False, jit_compile=xla))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        weights = fused(*inputs)
    np.testing.assert_allclose(np.unique(np.round(weights, 6)), [0, 0.01 / 0.75], atol=1e-6)
    assert np.mean(weights == 0) == pytest.approx(0.25, abs=0.02)
    dvalue = tape.gradient(weights, inputs[1])
    np.testing.assert_allclose(dvalue[..., 0], np.sum(weights, 1), rtol=1e-5)
    assert "Softmax" not in {op.type for op in live_ops(fused.get_concrete_function().graph)}


def test_dropout_that_shares_its_draws_stays_stock():
    function = attention(after=lambda w, b, m: tf.nn.dropout(w, 0.5, noise_shape=[B, 1, L, S]))
    assert "draws are shared" in tf_fused.fusion_report(function, *INPUTS)[0].reason


def test_zeros_outside_a_band_may_pass_a_test():
    def hide(x, length):
        above = tf.linalg.band_part(tf.fill([length, length], -1e9), 0, -1)
        return tf.where(above > -1, x, -1e9)

    assert_unchanged(self_attention(hide), [random(2, 9, 8)])


def test_a_size_that_is_computed_in_floats():
    def function(x):
        half = tf.cast(tf.cast(tf.shape(x)[1], tf.float32) * 0.5, tf.int32)
        return self_attention(lambda x, _: x)(tf.reshape(x, [2, half, 8]))

    assert_unchanged(function, [random(2, 6, 4)], known=False)


def test_a_second_product_with_a_wider_result():
    def function(x):
        weights = tf.nn.softmax(tf.matmul(x, x, transpose_b=True))
        return tf.matmul(weights, x, output_type=tf.float32) + 1

    x = random(2, 5, 4, dtype=tf.bfloat16)
    stock = tf.function(function, jit_compile=True)
    np.testing.assert_allclose(tf_fused.fuse(stock)(x), stock(x), atol=0.05)


def test_no_keys_give_zeros_whatever_would_hide_them():
    function = attention(lambda x, b, m: tf.where(m, x, -np.inf))
    inputs = [Q, K[:, :, :0], V[:, :, :0], BIAS[..., :0], SEES[..., :0]]
    np.testing.assert_array_equal(tf_fused.fuse(traced(function, inputs, known=False))(*inputs), 0)
