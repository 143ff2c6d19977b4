"""Layers under XLA, on sizes that depend on values. Keras's own, run eagerly, are the yardstick."""

import bounded
import keras
import layer_checks
import numpy as np
import pytest
import tensorflow as tf
from layer_checks import assert_close, random

import tf_fused

B, T, S, C = 3, 5, 6, 8
QUERY, VALUE = random(B, T, C), random(B, S, C, seed=1)


def multi_head(**options):
    return lambda: keras.layers.MultiHeadAttention(2, 4, **options)


def grouped():
    return keras.layers.GroupQueryAttention(4, 4, 2)


def mask_of(x):
    return x[..., 0] > -0.7


def masked(layer, query, value):
    pairs = query[:, :, None, 1] + value[:, None, :, 1] > -0.5
    masks = {"query_mask": mask_of(query), "value_mask": mask_of(value), "attention_mask": pairs}
    return layer(query, value, **masks)


def on_a_grid(layer, query, value):
    mask = mask_of(value)[:, None, None, :, None] | tf.constant([True, False])
    return layer(*(tf.stack([x, x * x], 2) for x in (query, value)), attention_mask=mask)


CASES = {
    "causal": (multi_head(), lambda layer, query, _: layer(query, query, use_causal_mask=True)),
    "masks": (multi_head(), masked),
    "shared_query": (multi_head(dropout=0.1), lambda layer, _, value: layer(QUERY[:1], value)),
    "grid": (multi_head(), on_a_grid),
    "grouped": (
        grouped,
        lambda layer, query, value: layer(
            query, value, value_mask=mask_of(value), use_causal_mask=True
        ),
    ),
    "additive": (
        keras.layers.AdditiveAttention,
        lambda layer, *x: layer(list(x), mask=list(map(mask_of, x)), use_causal_mask=True),
    ),
    "additive_shared_query": (
        keras.layers.AdditiveAttention,
        lambda layer, _, value: layer([QUERY[:1], value]),
    ),
}


def lengths(step, zero, *inputs):
    return step(*(bounded.along([1], x, zero) for x in inputs))


def batch(step, zero, *inputs):
    return step(*(bounded.along([0], x, zero) for x in inputs))


def by_boolean_mask(step, _, *inputs):
    return step(*(tf.boolean_mask(x, x[0, :, 2] > -0.3, axis=1) for x in inputs))


def into_a_function(step, zero, *inputs):
    return lengths(tf.function(step, autograph=False), zero, *inputs)


def into_an_earlier_trace(step, zero, *inputs):
    with tf.init_scope():
        specs = [tf.TensorSpec([None, None, C])] * 2
        traced = tf.function(step, autograph=False).get_concrete_function(*specs)
    return lengths(traced, zero, *inputs)


def summed(step, *inputs):
    return tf.stack([tf.reduce_sum(tf.sin(x)) for x in step(*inputs)[:3]])


def by_a_loop_index(step, _, query, value):
    def body(i, total):
        return i + 1, total + summed(step, query[:, :i], value[:, : i + 1])

    return tf.while_loop(lambda i, _: i < 4, body, [tf.constant(1), tf.zeros([3])])[1]


def as_a_loop_variable(step, zero, *inputs):
    def body(i, query, value, total):
        return i + 1, query * 0.5, value * 0.5, total + summed(step, query, value)

    def loop(*inputs):
        return tf.while_loop(lambda i, *_: i < 2, body, [tf.constant(0), *inputs, tf.zeros([3])])[3]

    return lengths(loop, zero, *inputs)


def into_a_branch(step, zero, *inputs):
    def branch(*inputs):
        return tf.cond(tf.equal(zero, 0), lambda: summed(step, *inputs), lambda: tf.zeros([3]))

    return lengths(branch, zero, *inputs)


def assert_matches_keras(name, way):
    make, call = CASES[name]
    layer = make()
    call(layer, QUERY, VALUE)
    layer_checks.randomize(layer)

    def step(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            result = call(layer, *inputs)
        sources = [*inputs, *(weight.value for weight in layer.trainable_weights)]
        gradients = tape.gradient(result, sources, result)
        return [result, *(tf.convert_to_tensor(x) for x in gradients if x is not None)]

    def program(zero, *inputs):
        return way(step, zero, *inputs)

    expected = program(0, QUERY, VALUE)
    tf_fused.fuse(layer)
    assert_close(bounded.compiled(program)(QUERY, VALUE), expected)
    return layer_checks.fused_ops(program, tf.constant(0), QUERY, VALUE)


def rows(*table):
    return pytest.mark.parametrize(
        ("name", "way"),
        [
            pytest.param(
                name, way, id=f"{name}-{way.__name__}", marks=pytest.mark.slow if i else ()
            )
            for i, (name, way) in enumerate(table)
        ],
    )


@rows(
    ("causal", by_a_loop_index),
    ("causal", into_a_branch),
    ("shared_query", batch),
    ("grid", lengths),
    ("grouped", by_boolean_mask),
    ("causal", as_a_loop_variable),
    ("masks", into_an_earlier_trace),
    ("additive", into_an_earlier_trace),
    ("additive", into_a_function),
    ("additive_shared_query", batch),
)
def test_a_switched_layer_runs_the_kernels_and_matches_keras(name, way):
    assert assert_matches_keras(name, way)


@pytest.mark.slow
def test_under_the_reference_backend_it_runs_the_code_of_keras():
    with tf_fused.backend("reference"):
        assert not assert_matches_keras("additive", into_an_earlier_trace)


@pytest.mark.slow
def test_a_gradient_penalty():
    layer = multi_head()()

    def step(zero, x):
        x = bounded.along([1], x, zero)
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(tf.square(layer(x, x)))
            penalty = tf.reduce_sum(tf.square(inner.gradient(loss, x)))
        return outer.gradient(penalty, x)

    expected = step(0, QUERY)
    tf_fused.fuse(layer)
    assert_close(bounded.compiled(step)(QUERY), expected)


def test_an_unknown_batch_of_one_is_repeated_but_a_bounded_one_is_refused():
    layer = keras.layers.AdditiveAttention(use_scale=False)
    expected = layer([QUERY[:1], VALUE])
    tf_fused.fuse(layer)
    specs = [tf.TensorSpec([None, None, C])] * 2
    traced = tf.function(lambda *x: layer(list(x))).get_concrete_function(*specs)
    assert_close(traced(QUERY[:1], VALUE), expected)
    program = bounded.compiled(lambda zero, q, v: traced(q[: zero + 1], v[: zero + B]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="leading dimensions"):
        program(QUERY, VALUE).numpy()


def test_the_mask_that_evoformer_attention_hands_on_has_the_true_size():
    layer = tf_fused.layers.EvoformerAttention(2, 4)

    def count(zero, x):
        mask = layer.compute_mask(bounded.along([0], x, zero), tf.ones([1, T], tf.bool))
        return tf.reduce_sum(tf.cast(mask, tf.int32))

    np.testing.assert_equal(bounded.compiled(count)(QUERY).numpy(), B * T)
