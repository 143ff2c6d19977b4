"""`MixtureOfExperts`, against a formula that runs every expert on every token."""

import contextlib

import bounded
import checks
import keras
import layer_checks
import numpy as np
import pytest
import tensorflow as tf
from layer_checks import assert_close, random, random_mask, results_and_gradients, with_mask

import tf_fused
from tf_fused.layers import MixtureOfExperts

STORED = checks.ROOT / "tests/data/mixture_of_experts.keras"
TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]], np.int32)


def built(**options):
    layer = MixtureOfExperts(5, 7, **{"balance_loss": 0.25} | options)
    layer.build((None, 6))
    return layer_checks.randomize(layer)


def in_training(mask=None):
    return lambda layer, x: (layer(x, mask=mask, training=True), *layer.losses)


def formula(dtype, mask=None):
    """The result and the balance loss, from the weights in their documented order."""
    wide = tf.float64 if dtype == tf.float64 else tf.float32

    def call(layer, x):
        router, *inward, down = layer.weights
        x = tf.cast(x, dtype)
        probabilities = tf.nn.softmax(tf.tensordot(tf.cast(x, wide), tf.cast(router, wide), 1))
        rivals = probabilities[..., None, :] > probabilities[..., None]
        chosen = tf.cast(tf.math.count_nonzero(rivals, -1) < layer.top_k, wide)
        shares = probabilities * chosen
        shares /= tf.reduce_sum(shares, -1, keepdims=True) if layer.normalize else 1
        first, *others = (tf.einsum("...c,ech->...eh", x, tf.cast(w, dtype)) for w in inward)
        hidden = layer.activation(first) * (others[0] if layer.gated else 1)
        every = tf.einsum("...eh,ehc->...ec", hidden, tf.cast(down, dtype))
        y = tf.reduce_sum(tf.cast(shares, dtype)[..., None] * every, -2)

        kept = np.ravel(np.ones(x.shape[:-1], bool) if mask is None else mask)
        f, p = (
            tf.reduce_mean(tf.reshape(t, [-1, layer.num_experts])[kept], 0)
            for t in (chosen / layer.top_k, probabilities)
        )
        return y, layer.balance_loss * layer.num_experts * tf.reduce_sum(f * p)

    return call


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 9, 6), {}),
        ((6,), {"top_k": 5}),
        ((9, 6), {"top_k": 1, "normalize": False}),
        ((2, 1, 3, 6), {"top_k": 3, "gated": False, "activation": "gelu"}),
    ],
    ids=str,
)
def test_it_follows_the_formula(shape, options, backend):
    layer, x = built(dtype="float64", **options), checks.random_tensor(shape, tf.float64, 0)
    mask = random_mask(*shape[:-1]) if len(shape) > 2 else None
    calls = in_training(mask), formula(tf.float64, mask)
    assert_close(*(results_and_gradients(call, layer, [x]) for call in calls))


@layer_checks.every_policy_and_compiler
def test_under_each_policy_and_compiler(policy, jit_compile):
    layer, mask = built(dtype=policy), random_mask(2, 9)
    inputs = [tf.cast(random(2, 9, 6), layer.compute_dtype)]
    actual = results_and_gradients(in_training(mask), layer, inputs, jit_compile)
    stock = results_and_gradients(formula(inputs[0].dtype, mask), layer, inputs)
    if policy == "float32":
        assert_close(actual, stock)
        return
    exact = results_and_gradients(formula(tf.float64, mask), layer, inputs)
    layer_checks.assert_as_accurate(actual, stock, exact, layer.compute_dtype)


def test_the_router_tells_apart_logits_that_a_half_type_would_not():
    layer = MixtureOfExperts(2, 1, top_k=1, normalize=False, dtype="mixed_bfloat16")
    layer(tf.ones([1]))
    layer.router_kernel.assign([[1, 1 + 2**-12]])
    layer.down_kernel.assign(layer.down_kernel * [[[0.0]], [[1.0]]])
    shares, index = layer.route(tf.ones([1]))
    assert (shares.dtype, index.numpy().tolist()) == (tf.float32, [1]) and shares > 0.5
    assert layer(tf.ones([1])) != 0


def test_it_adds_a_loss_only_in_training_and_if_asked():
    for layer, training in (built(), False), (built(), None), (built(balance_loss=0), True):
        layer(random(3, 6), training=training)
        assert not layer.losses


def test_a_riding_mask_counts_in_the_loss_and_is_passed_on():
    layer, x, mask = built(), random(2, 9, 6), random_mask(2, 9)
    y, loss = in_training()(layer, with_mask(x, mask))
    np.testing.assert_array_equal(y._keras_mask, mask)
    assert_close(loss, in_training()(layer, x[mask])[1])


@pytest.mark.parametrize("tokens", [0, 3])
def test_without_a_token_the_loss_and_its_gradients_are_zero(tokens, backend):
    def loss(layer, x):
        return in_training(tf.zeros([tokens], tf.bool))(layer, x)[1]

    assert not any(map(np.any, results_and_gradients(loss, built(), [random(tokens, 6)])))


def test_each_expert_starts_as_a_dense_layer_does():
    layer = MixtureOfExperts(8, 96)
    layer.build((32,))
    assert [tuple(x.shape) for x in layer.weights] == [(32, 8), *[(8, 32, 96)] * 2, (8, 96, 32)]
    kernels = np.array([np.ravel(x) for x in layer.get_weights()[1:]])
    np.testing.assert_allclose(np.cov(kernels) * (32 + 96) / 2, np.eye(3), atol=0.03)


@pytest.mark.slow
def test_a_number_of_tokens_that_xla_only_bounds(backend):
    layer, x = built(), random(9, 6)

    def step(zero, x):
        x = bounded.along([0], x, zero)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y, balance = in_training()(layer, x)
            loss = tf.reduce_sum(y * y) + balance
        return [y, balance, *tape.gradient(loss, [x, *(w.value for w in layer.weights)])]

    refusals = (tf.errors.InvalidArgumentError,) if backend == "reference" else ()
    with contextlib.suppress(*refusals):
        assert_close(bounded.compiled(step)(x), step(0, x))


BAD_USES = {
    "num_experts is 0": lambda: MixtureOfExperts(0, 4),
    "hidden_dim is a float": lambda: MixtureOfExperts(2, 4.0),
    "top_k is 2, but must be at most num_experts, 1": lambda: MixtureOfExperts(1, 4),
    "gated is a str": lambda: MixtureOfExperts(2, 4, gated="no"),
    "balance_loss is -1": lambda: MixtureOfExperts(2, 4, balance_loss=-1),
    "with a known C": lambda: MixtureOfExperts(2, 4)(keras.Input((5, None))),
    r"x has shape \(\)": lambda: MixtureOfExperts(2, 4)(tf.ones([])),
    "to have value 6": lambda: built()(random(2, 5)),
    r"mask has shape \(2,\)": lambda: in_training(random_mask(2))(built(), random(2, 2, 6)),
    "has no router yet": lambda: MixtureOfExperts(2, 4).route(random(2, 6)),
}


@pytest.mark.parametrize("message", BAD_USES)
def test_bad_use_is_explained(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_USES[message]()


def model_of_two():
    tokens = keras.Input((None,), dtype="int32")
    x = MixtureOfExperts(4, 5)(keras.layers.Embedding(10, 6, mask_zero=True)(tokens))
    options = {"activation": "tanh", "gated": False, "normalize": False, "balance_loss": 0.5}
    return layer_checks.randomize(keras.Model(tokens, MixtureOfExperts(3, 4, 1, **options)(x)))


def test_the_stored_file_still_loads():
    models = keras.saving.load_model(STORED), model_of_two()
    assert_close(*([model(TOKENS, training=True), *model.losses] for model in models))


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fit_trains_every_weight_and_counts_the_balance_loss(xla):
    model = model_of_two()
    before, targets = model.get_weights(), model(TOKENS, training=True)
    (balance,) = model.losses
    model.compile("adam", "mse", jit_compile=xla)
    losses = model.fit(TOKENS, targets, epochs=3, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(float(balance), rel=1e-5) and losses[-1] < losses[0]
    assert all(np.any(a != b) for a, b in zip(before, model.get_weights(), strict=True))


@pytest.mark.slow
def test_a_model_saves_and_exports(tmp_path, backend):
    model = model_of_two()
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    for copy in keras.saving.load_model(tmp_path / "model.keras"), exported.serve:
        assert_close(copy(TOKENS), model(TOKENS))


def test_its_three_products_run_on_the_op_and_leave_fuse_nothing_to_rewrite():
    layer, x = built(), random(3, 6)
    assert layer_checks.fused_ops(layer, x).count("ExpertMatmul") == 3
    sites = tf_fused.fusion_report(layer, x)
    assert [(site.kind, site.fused) for site in sites] == [("experts", True)] * 3
