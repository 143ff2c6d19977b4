"""Dropout without a seed, when the forward pass runs twice."""

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fused
from tf_fused._recomputation import is_recomputing

X, VALUE = (checks.random_tensor((4, 12, 2, 8), tf.float32, seed) for seed in range(2))
MODES = {
    "eager": lambda step: step,
    "graph": tf.function,
    "xla": lambda step: tf.function(step, jit_compile=True),
}


def attend(value):
    return tf_fused.attention(X, X, value, dropout_rate=0.5)


def sum_and_its_gradient(linear, x=VALUE):
    """For a linear function, sum(x * gradient) is the sum, if both passes drop the same."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(linear(x) * X)
    return total, tf.reduce_sum(x * tf.convert_to_tensor(tape.gradient(total, x)))


def assert_both_passes_agree(linear, mode):
    step = MODES[mode](lambda x: sum_and_its_gradient(linear, x))
    totals = np.array([step(VALUE) for _ in range(4)])
    np.testing.assert_allclose(totals[:, 0], totals[:, 1], rtol=1e-4, atol=1e-4)
    assert len(set(totals[:, 0])) > 1, "every step dropped the same"


def assert_refused(inner, mode):
    with pytest.raises(tf.errors.InvalidArgumentError, match="draw a seed outside"):
        MODES[mode](lambda x: sum_and_its_gradient(tf.recompute_grad(inner), x))(VALUE)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_both_passes_show_on_the_call_stack(mode):
    """This fails if TensorFlow renames the private functions that run them."""
    seen = []

    def note(x):
        seen.append(is_recomputing())
        return 2 * x

    MODES[mode](lambda x: sum_and_its_gradient(lambda x: note(tf.recompute_grad(note)(x)), x))(X)
    assert seen == [True, False, True]


def called_twice(x):
    recomputed = tf.recompute_grad(attend)
    return recomputed(x) + recomputed(recomputed(x))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "linear",
    [
        tf.recompute_grad(attend),
        tf.recompute_grad(lambda x: attend(attend(x))),
        tf.recompute_grad(lambda x: attend(tf.recompute_grad(attend)(attend(x)))),
        called_twice,
    ],
    ids=["once", "two_sites", "nested", "called_twice"],
)
def test_the_second_pass_drops_what_the_first_did(linear, mode, backend):
    assert_both_passes_agree(linear, mode)


def stand_in():
    layer = tf_fused.layers.MultiHeadAttention(2, 4, dropout=0.5, use_bias=False)
    return lambda x: layer(X, x, X, training=True)


def switched():
    layer = tf_fused.fuse(keras.layers.MultiHeadAttention(2, 4, dropout=0.5, use_bias=False))
    return lambda x: layer(X, x, X, training=True)


def stochastic_depth():
    layer = tf_fused.layers.StochasticDepth(keras.layers.Dense(8, use_bias=False), 0.5, seed=0)
    return lambda x: layer(x, training=True)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("make", [stand_in, switched, stochastic_depth])
def test_a_layer_under_recompute_grad(make, mode):
    linear = make()
    linear(X)
    assert_both_passes_agree(tf.recompute_grad(linear), mode)


def test_a_model_that_is_built_in_the_first_pass():
    model = keras.Sequential([keras.layers.Identity(), keras.layers.Lambda(attend)])
    assert_both_passes_agree(tf.recompute_grad(lambda x: model(x)), "eager")


@pytest.mark.parametrize("mode", MODES)
def test_a_layer_under_a_remat_scope(mode):
    calls = []

    class Attend(keras.layers.Layer):
        def call(self, x):
            calls.append(x)
            return attend(x)

    with keras.RematScope("full"):
        layer = Attend()
    layer(X)
    calls.clear()
    sum_and_its_gradient(layer)
    assert len(calls) == 2
    assert_both_passes_agree(layer, mode)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_seed_that_cannot_be_replayed_fails_the_gradient_alone(mode, backend):
    linear = tf.recompute_grad(tf.function(attend))
    assert np.isfinite(MODES[mode](linear)(X)).all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="draw a seed outside"):
        MODES[mode](lambda x: sum_and_its_gradient(linear, x))(VALUE)


def test_under_xla_such_a_gradient_is_nan(backend):
    linear = tf.recompute_grad(tf.function(attend))
    total, from_gradient = MODES["xla"](lambda x: sum_and_its_gradient(linear, x))(VALUE)
    assert np.isfinite(total) and np.isnan(from_gradient)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_kernels_also_refuse_it_in_a_function_that_was_traced_earlier(mode):
    inner = tf.function(attend, input_signature=[tf.TensorSpec(X.shape)])
    with tf_fused.backend("native"):
        inner(X)
    assert_refused(inner, mode)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_so_does_stochastic_depth(mode):
    inner = tf.function(stochastic_depth(), input_signature=[tf.TensorSpec(X.shape)])
    inner(X)
    assert_refused(inner, mode)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_seed_that_is_drawn_in_a_vectorized_map_is_refused(mode):
    assert_refused(lambda x: tf.vectorized_map(attend, x[None])[0], mode)


def saved_and_loaded(function, folder, variables=()):
    module = tf.Module()
    module.kept = [x.value for x in variables]
    module.function = tf.function(function, input_signature=[tf.TensorSpec(X.shape)])
    tf.saved_model.save(module, str(folder))
    loaded = tf.saved_model.load(str(folder))
    return lambda x: loaded.function(x)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_seed_that_is_drawn_in_a_loaded_function_is_refused(mode, tmp_path):
    assert_refused(saved_and_loaded(attend, tmp_path / "op"), mode)
    layer = tf_fused.layers.MultiHeadAttention(2, 4, dropout=0.5)
    layer(X, X)
    inner = saved_and_loaded(lambda x: layer(X, x, training=True), tmp_path, layer.variables)
    assert_refused(inner, mode)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_seed_that_is_drawn_outside_is_the_remedy(mode):
    @tf.function
    def inner(x, seed):
        return tf_fused.attention(X, X, x, dropout_rate=0.5, seed=seed + 1)

    def linear(x):
        seed = tf.random.uniform([2], maxval=2**40, dtype=tf.int64)
        return tf.recompute_grad(lambda x: inner(x, seed))(x)

    assert_both_passes_agree(linear, mode)


def test_a_function_with_dropout_keeps_its_gradient_outside_recomputation():
    assert_both_passes_agree(tf.function(attend), "eager")
