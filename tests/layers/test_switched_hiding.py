"""Layers that `fuse` switched hide keys with the finite numbers that Keras does."""

import checks
import keras
import layer_checks
import numpy as np
import pytest
import routes
import tensorflow as tf
from layer_checks import assert_close, random, results_and_gradients, with_mask

import tf_fused

# With dropout Keras uses its Softmax layer, and without it `dot_product_attention`.
both_paths = pytest.mark.parametrize("dropout", [0.0, 0.1])
both_layers = pytest.mark.parametrize(
    "make",
    [
        lambda size, **options: keras.layers.MultiHeadAttention(2, size, **options),
        lambda size, **options: keras.layers.GroupQueryAttention(size, 2, 1, **options),
    ],
    ids=["multi_head", "grouped"],
)
LEFT_PADDED = tf.constant(np.arange(9) >= np.array([[0], [4]]))


def padded_keys(layer, x):
    return layer(x, x, attention_mask=LEFT_PADDED[:, None], use_causal_mask=True)


def padded_tokens(layer, x):
    x = with_mask(x, LEFT_PADDED)
    return layer(x, x, use_causal_mask=True)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@both_paths
@both_layers
@pytest.mark.parametrize("call", [padded_keys, padded_tokens])
def test_queries_that_see_no_key_get_what_keras_gives_and_stay_finite(call, make, dropout):
    layer, x = make(4, dropout=dropout), random(2, 9, 6)
    call(layer, x)
    stock = results_and_gradients(call, layer_checks.randomize(layer), [x])
    tf_fused.fuse(layer)
    tf.debugging.enable_check_numerics()
    try:
        with routes.recorded() as taken:
            actual = results_and_gradients(call, layer, [x])
    finally:
        tf.debugging.disable_check_numerics()
    assert_close(actual, stock)
    assert "attention: partial tiles" in taken
    # Only an average that no query mask announces needs the hidden keys.
    is_exact = "attention: rows that weigh hidden or faint keys" in taken
    assert is_exact == (call is padded_keys and not dropout)


@both_layers
@pytest.mark.parametrize(
    ("dropout", "dtype", "logits"),
    [
        (0.1, "float32", [-9e8, -1e9, -1.1e9]),
        (0.1, "bfloat16", [-9e8, -1e9, -1.1e9]),
        (0.1, "float16", [-2.9e4, -3e4, -3.1e4]),
        (0.0, "float32", [-2e9, -2.3e38, -2.4e38]),
        (0.0, "float16", [-2.9e4, -4e4, -6e4]),
    ],
)
def test_visible_logits_on_either_side_of_the_fill(dropout, dtype, logits, make):
    """Each query's visible keys all have one of these logits."""
    layer = make(1, dropout=dropout, dtype=dtype, use_bias=False)
    query, key = checks.as_tensor(np.reshape(logits, (1, 3, 1)), dtype), tf.ones([1, 4, 1], dtype)
    value, mask = tf.constant([[[1], [3], [8], [16]]], dtype), tf.constant([[[1, 1, 0, 0]]]) > 0
    layer(query, value, key)
    layer.set_weights([np.ones_like(weight) for weight in layer.get_weights()])
    stock = checks.as_float64(layer(query, value, key, attention_mask=mask))
    with routes.recorded() as taken:
        actual = checks.as_float64(tf_fused.fuse(layer)(query, value, key, attention_mask=mask))
    assert "attention: decoding" in taken
    np.testing.assert_array_equal(actual, stock)


@pytest.mark.parametrize("causal", [False, True], ids=["alone", "with another"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_mask_of_floats_is_read_as_keras_reads_it(dropout, causal):
    layer = keras.layers.GroupQueryAttention(4, 2, 1, dropout=dropout)
    random = np.random.default_rng(0)
    x = tf.constant(random.normal(size=(2, 6, 8)), tf.float32)
    mask = tf.constant(random.choice([-1, 0, 0.3, 1], (2, 6, 6)), tf.float32)
    options = {"attention_mask": mask, "use_causal_mask": causal}
    expected = layer(x, x, **options)
    np.testing.assert_allclose(tf_fused.fuse(layer)(x, x, **options), expected, atol=1e-5)


def test_padded_queries_without_any_key_are_finite():
    layer = keras.layers.GroupQueryAttention(4, 2, 1)
    x, options = tf.ones([2, 3, 8]), {"query_mask": tf.sequence_mask([3, 1])}
    expected = layer(x, x[:, :0], **options)
    np.testing.assert_array_equal(tf_fused.fuse(layer)(x, x[:, :0], **options), expected)
