"""The layers that Keras does not have, against their formulas in stock TensorFlow."""

import every_layer
import keras
import layer_checks
import numpy as np
import pytest
import tensorflow as tf
from layer_checks import assert_close, random, random_mask, results_and_gradients, with_mask

import tf_fused
from tf_fused.layers import (
    BahdanauAttention,
    BlockSparseDense,
    EvoformerAttention,
    StochasticDepth,
)

LAYOUT = tf_fused.BlockLayout([[True, False, True], [False, False, True]], 4)


def built(layer, call, inputs):
    call(layer, *inputs)
    return layer_checks.randomize(layer)


def assert_follows(formula, call, layer, inputs):
    built(layer, call, inputs)
    assert_close(*(results_and_gradients(f, layer, inputs) for f in (call, formula)))


def softmax(logits, mask):
    return tf.nn.softmax(tf.where(mask, logits, -np.inf))


def weights_in(dtype, layer):
    return {weight.path.split("/", 1)[1]: tf.cast(weight, dtype) for weight in layer.weights}


def evoformer_formula(layer, x, biases, mask):
    w = weights_in(x.dtype, layer)
    x, mask = (tf.experimental.numpy.moveaxis(t, layer.axis % 4, 2) for t in (x, mask))
    q, k, v = (tf.tensordot(x, w[f"{name}_kernel"], 1) for name in ("query", "key", "value"))
    logits = tf.einsum("abqhd,abkhd->abhqk", q, k) * layer.head_dim**-0.5
    weights = softmax(sum((tf.cast(b, x.dtype) for b in biases), logits), mask[:, :, None, None])
    heads = tf.einsum("abhqk,abkhd->abqhd", weights, v)
    if layer.gated:
        heads *= tf.sigmoid(tf.tensordot(x, w["gate_kernel"], 1) + w["gate_bias"])
    output = tf.tensordot(heads, w["output_kernel"], 2) + w["output_bias"]
    return tf.experimental.numpy.moveaxis(output, 2, layer.axis % 4)


def bahdanau_formula(layer, query, values, mask):
    w = weights_in(query.dtype, layer)
    queries = tf.reshape(query @ w["query/kernel"], [len(values), -1, 1, layer.units])
    weight, inner = w["weight"], queries + (values @ w["key/kernel"])[:, None]
    if layer.normalize:
        weight, inner = w["gain"] * weight / tf.norm(weight), inner + w["bias"]
    weights = softmax(tf.reduce_sum(weight * tf.tanh(inner), -1), mask[:, None])
    return [tf.reshape(x, [*query.shape[:-1], -1]) for x in (weights @ values, weights)]


def block_sparse_formula(layer, x):
    w = weights_in(x.dtype, layer)
    with tf_fused.backend("reference"):
        return layer.activation(tf.tensordot(x, LAYOUT.unpack(w["kernel"]), 1) + w.get("bias", 0))


def stochastic_depth_formula(layer, x, factors):
    """`factors` is what each sample's branch is multiplied by."""
    scale = 1 if layer.scale is None else tf.cast(layer.scale, x.dtype)
    return x + tf.cast(factors, x.dtype)[:, None, None] * scale * layer.branch(x)


@pytest.mark.parametrize(("axis", "gated"), [(-2, True), (-3, True), (0, True), (2, False)])
def test_evoformer_attention(axis, gated):
    shape = (3, 4, 5, 6)
    length = shape[axis]
    mask = tf.experimental.numpy.moveaxis(
        random_mask(*np.delete(shape[:-1], axis % 4), length), 2, axis % 4
    )
    assert_follows(
        lambda layer, x, *biases: evoformer_formula(layer, x, biases, mask),
        lambda layer, x, *biases: layer(x, biases=[*biases, None], mask=tf.cast(mask, tf.float32)),
        EvoformerAttention(2, 4, gated, axis),
        [random(*shape), random(2, length, length, seed=1), random(length, seed=2)],
    )


def test_evoformer_attention_starts_as_alphafolds_does():
    layer = EvoformerAttention(8, 32)
    assert not np.any(layer(random(2, 3, 128)))
    assert not np.any(layer.gate_kernel) and np.all(layer.gate_bias.numpy() == 1)
    kernels = np.array([layer.query_kernel, layer.key_kernel, layer.value_kernel]).reshape(3, -1)
    np.testing.assert_allclose(np.cov(kernels) * (128 + 256) / 2, np.eye(3), atol=0.03)


def test_evoformer_attention_heeds_a_riding_mask_and_keeps_biases_wide():
    x, mask, bias = random(2, 5, 6), random_mask(2, 5), tf.fill([5, 5], -1e9)
    layer = built(EvoformerAttention(2, 4, dtype="mixed_float16"), lambda f, x: f(x), [x])
    result = layer(with_mask(x, mask), biases=bias)
    np.testing.assert_array_equal(result._keras_mask, mask)
    # A finite bias this large swallows the logits, which leaves equal weights. -inf leaves none.
    layer.query_kernel.assign(0 * layer.query_kernel)
    np.testing.assert_array_equal(result, layer(x, mask=mask))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("query_shape", [(2, 6), (2, 3, 6)])
@pytest.mark.parametrize("style", ["mask", "keys", "riding_mask"])
def test_bahdanau_attention(normalize, query_shape, style):
    mask = random_mask(2, 7)

    def call(layer, query, values):
        if style == "riding_mask":
            return layer(query, with_mask(values, mask))
        keys = layer.project_keys(values) if style == "keys" else None
        return layer(query, values, keys=keys, mask=mask)

    assert_follows(
        lambda *arguments: bahdanau_formula(*arguments, mask),
        call,
        BahdanauAttention(8, normalize),
        [random(*query_shape), random(2, 7, 5, seed=1)],
    )


def test_bahdanau_attention_with_nothing_to_see_gives_zeros():
    def call(layer, *inputs):
        return layer(*inputs, mask=tf.zeros([2, 7], tf.bool))

    inputs = [random(2, 6), random(2, 7, 5)]
    layer = built(BahdanauAttention(8, normalize=True), call, inputs)
    assert not any(np.any(x) for x in results_and_gradients(call, layer, inputs))


def test_bahdanau_attention_passes_on_the_mask_of_the_queries():
    query, values = random(2, 3, 6), with_mask(random(2, 7, 5), random_mask(2, 7))
    layer, mask = BahdanauAttention(8), random_mask(2, 3, seed=1)
    assert getattr(layer(query, values, mask=values._keras_mask)[0], "_keras_mask", None) is None
    np.testing.assert_array_equal(layer(with_mask(query, mask), values)[0]._keras_mask, mask)


@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 3, 8)])
@pytest.mark.parametrize("options", [{"activation": "tanh"}, {"use_bias": False}], ids=str)
def test_block_sparse_dense(shape, options):
    layer = BlockSparseDense(LAYOUT, **options)
    assert_follows(block_sparse_formula, lambda layer, x: layer(x), layer, [random(*shape)])
    assert layer.kernel.shape == (3, 4, 4)


@pytest.mark.parametrize(("initializer", "gain"), [("lecun_normal", 1), ("glorot_uniform", 2 / 3)])
def test_block_sparse_dense_starts_with_the_output_scale_of_a_dense_layer(initializer, gain):
    layout = tf_fused.BlockLayout(np.random.default_rng(0).random((16, 32)) < 0.2, 16)
    y = BlockSparseDense(layout, kernel_initializer=initializer)(random(256, 256))
    assert np.var(y) == pytest.approx(gain, rel=0.05)


def test_block_sparse_dense_takes_the_options_of_dense():
    layer = BlockSparseDense(
        tf_fused.BlockLayout(np.eye(2, dtype=bool), 4),
        kernel_initializer="identity",
        bias_initializer="ones",
        kernel_regularizer=keras.regularizers.L1(1.0),
        bias_regularizer=keras.regularizers.L1(2.0),
        kernel_constraint="non_neg",
        bias_constraint="unit_norm",
    )
    layer, x = BlockSparseDense.from_config(layer.get_config()), random(3, 8)
    assert_close(layer(x), x + 1)
    assert sorted(map(float, layer.losses)) == [8, 16]
    assert isinstance(layer.kernel.constraint, keras.constraints.NonNeg)
    assert isinstance(layer.bias.constraint, keras.constraints.UnitNorm)


def changed_samples(x, y):
    return np.any(np.asarray(x) != np.asarray(y), axis=(1, 2))


@pytest.mark.parametrize("layer_scale", [None, 0.1])
@pytest.mark.parametrize("training", [False, True])
def test_stochastic_depth(layer_scale, training):
    def call(layer, x):
        layer.seed_generator.state.assign([3, 0])
        return layer(x, training=training)

    x = random(10, 3, 4)
    layer = built(StochasticDepth(keras.layers.Dense(4), 0.35, layer_scale), call, [x])
    kept = changed_samples(x, call(layer, x))
    assert kept.sum() == (6 if training else 10)
    factors = kept * 10 / kept.sum()
    assert_follows(
        lambda *arguments: stochastic_depth_formula(*arguments, factors), call, layer, [x]
    )


class CountsSamples(keras.layers.Layer):
    def call(self, x):
        return tf.fill(tf.shape(x), tf.cast(tf.shape(x)[0], x.dtype))


@pytest.mark.parametrize("drop_rate", [0, 0.1, 0.3, 0.9, 1])
def test_stochastic_depth_runs_the_branch_on_the_kept_samples_only(drop_rate):
    layer = StochasticDepth(CountsSamples(), drop_rate)

    def call(x):
        return layer(x, training=True)

    traced = tf.function(call, input_signature=[tf.TensorSpec([None, 1])])
    for batch in (0, 1, 7, 10, 30):
        count = min(batch, max(1, int(batch * (1 - drop_rate))))
        for function in (call, traced):
            result = np.sort(function(tf.zeros([batch, 1]))[:, 0])
            np.testing.assert_allclose(result, [0] * (batch - count) + [batch] * count, rtol=1e-6)


def test_stochastic_depth_draws_evenly_and_repeatably():
    def draws():
        layer, x = StochasticDepth(CountsSamples(), 0.5, seed=1), tf.zeros([4, 1, 1])
        step = tf.function(lambda: layer(x, training=True))
        return np.array([changed_samples(x, step()) for _ in range(200)])

    first = draws()
    np.testing.assert_allclose(first.mean(0), 0.5, atol=0.12)
    np.testing.assert_array_equal(first, draws())


@pytest.mark.parametrize("training", [False, True])
def test_stochastic_depth_hands_each_sample_its_own_mask(training):
    class ReturnsMask(keras.layers.Layer):
        def compute_mask(self, x, mask):
            return mask

        def call(self, x, mask=None):
            return x if mask is None else tf.cast(mask, x.dtype)[..., None]

    mask, x = random_mask(8, 9), tf.zeros([8, 9, 1])
    result = StochasticDepth(ReturnsMask(), 0.5)(with_mask(x, mask), training=training)
    kept = changed_samples(x, result)
    assert kept.sum() == (4 if training else 8)
    np.testing.assert_array_equal(result[kept][..., 0] > 0, mask[kept])
    np.testing.assert_array_equal(result._keras_mask, mask)


GRID_MASK, KEY_MASK = np.ones((2, 4, 5), bool), np.arange(7) < np.array([[7], [4]])
# How to make the layer, its call, its formula, and the shapes of the inputs.
EVERY_LAYER = {
    "evoformer": (
        lambda: EvoformerAttention(2, 4, axis=-3),
        lambda layer, x, bias: layer(x, biases=[bias], mask=GRID_MASK),
        lambda layer, x, bias: evoformer_formula(layer, x, [bias], GRID_MASK),
        [(2, 4, 5, 6), (2, 4, 4)],
    ),
    "bahdanau": (
        lambda: BahdanauAttention(8, normalize=True),
        lambda layer, *inputs: layer(*inputs, mask=KEY_MASK),
        lambda *arguments: bahdanau_formula(*arguments, KEY_MASK),
        [(2, 3, 6), (2, 7, 5)],
    ),
    "block_sparse": (
        lambda: BlockSparseDense(LAYOUT),
        lambda layer, x: layer(x),
        block_sparse_formula,
        [(5, 8)],
    ),
    # With one sample, the draw is the same under XLA.
    "stochastic_depth": (
        lambda: StochasticDepth(keras.layers.Dense(4), 0.5, layer_scale=0.1),
        lambda layer, x: layer(x, training=True),
        lambda layer, x: stochastic_depth_formula(layer, x, tf.ones([1])),
        [(1, 9, 4)],
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", EVERY_LAYER)
@layer_checks.every_policy_and_compiler
def test_under_each_policy_and_compiler(name, policy, jit_compile):
    make, call, formula, shapes = EVERY_LAYER[name]
    inputs = [random(*shape, seed=i) for i, shape in enumerate(shapes)]
    exact = results_and_gradients(formula, built(make(), call, inputs), inputs)
    with layer_checks.global_policy(policy):
        layer = built(make(), call, inputs)
    actual = results_and_gradients(call, layer, inputs, jit_compile)
    if policy == "float32":
        assert_close(actual, exact)
        return

    def in_half(layer, *inputs):
        return formula(layer, *(tf.cast(x, layer.compute_dtype) for x in inputs))

    stock = results_and_gradients(in_half, layer, inputs)
    layer_checks.assert_as_accurate(actual, stock, exact, layer.compute_dtype)


@pytest.mark.slow
def test_every_layer_trains_in_fit_under_xla_with_a_short_last_batch():
    model, tokens = every_layer.make(), np.tile(every_layer.TOKENS, (3, 1))
    before = [weight.numpy() for weight in model.trainable_weights]
    model.compile("adam", "mse", jit_compile=True)
    history = model.fit(tokens, random(6, 5, 8).numpy(), batch_size=4, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    for old, weight in zip(before, model.trainable_weights, strict=True):
        # A key's bias shifts all of a query's logits alike, and so has no gradient.
        assert weight.path.endswith("key/bias") or np.any(old != weight.numpy()), weight.path


X = np.zeros((2, 5, 6), np.float32)
BAD_USES = {
    "num_heads is 0": lambda: EvoformerAttention(0, 4),
    "axis is a float": lambda: EvoformerAttention(2, 4, axis=1.0),
    "axis is -1, but must be an axis of x before": lambda: EvoformerAttention(2, 4, axis=-1)(X),
    "last dimension must be known": lambda: EvoformerAttention(2, 4)(keras.Input((5, None))),
    r"mask has shape \(5, 2\)": lambda: EvoformerAttention(2, 4)(X, mask=X[..., 0].T),
    "biases has type bool": lambda: EvoformerAttention(2, 4)(X, biases=X[0, :, 0] > 0),
    "units is a float": lambda: BahdanauAttention(8.0),
    r"values has shape \(5, 6\)": lambda: BahdanauAttention(8)(X[0], X[0]),
    r"query has shape \(1, 2, 5, 6\)": lambda: BahdanauAttention(8)(X[None], X),
    r"must be \[B, Tk\]": lambda: BahdanauAttention(8)(X, X, mask=X),
    "must be project_keys": lambda: BahdanauAttention(8)(X, X, keys=X),
    "layout is a list": lambda: BlockSparseDense([[True]]),
    "must have rows": lambda: BlockSparseDense(tf_fused.BlockLayout(np.ones((0, 2), bool), 4)),
    "to have value 8": lambda: BlockSparseDense(LAYOUT)(X),
    "branch is a function": lambda: StochasticDepth(lambda x: x, 0.1),
    "drop_rate is 1.5": lambda: StochasticDepth(CountsSamples(), 1.5),
    r"branch returned shape \(2, 5, 1\)": lambda: StochasticDepth(keras.layers.Dense(1), 0.1)(X),
}


@pytest.mark.parametrize("message", BAD_USES)
def test_bad_use_is_explained(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_USES[message]()


def test_a_functional_model_returns_the_weights_beside_projected_keys():
    layer, inputs = BahdanauAttention(4), [keras.Input((8,)), keras.Input((5, 8))]
    model = keras.Model(inputs, layer(*inputs, keys=layer.project_keys(inputs[1])))
    operands = [random(3, 8), random(3, 5, 8)]
    assert_close(model(operands)[1], layer(*operands)[1])


def test_bahdanau_attention_follows_a_later_change_of_policy():
    layer, operands = BahdanauAttention(4, normalize=True), [random(3, 8), random(3, 5, 8)]
    expected = layer(*operands)[0]
    layer.dtype_policy = "mixed_float16"
    context = layer(*operands)[0]
    assert context.dtype == tf.float16
    np.testing.assert_allclose(context, expected, atol=2e-2)


def test_a_mask_that_broadcasts_is_passed_on_in_full():
    y = EvoformerAttention(2, 4)(random(3, 5, 8), mask=tf.constant([[1.0], [0.0], [1.0]]))
    assert y._keras_mask.numpy().tolist() == [[True] * 5, [False] * 5, [True] * 5]


@pytest.mark.parametrize("query_shape", [(2, 5), (2, 3, 5)])
def test_bahdanau_knows_its_output_shapes(query_shape):
    layer = tf_fused.layers.BahdanauAttention(4)
    shapes = layer.compute_output_shape(query_shape, (2, 7, 6))
    assert shapes == tuple(tuple(x.shape) for x in layer(tf.ones(query_shape), tf.ones((2, 7, 6))))
