"""`tf_fused.fuse` on whole models."""

import json
import pickle
import zipfile

import keras
import layer_checks
import numpy as np
import pytest
import tensorflow as tf
from layer_checks import assert_close, fused_ops, random, random_mask

import tf_fused

TOKENS = np.random.default_rng(0).integers(1, 20, (16, 6))
TOKENS[::2, 4:] = 0
LABELS = (TOKENS[:, :1] % 2).astype(np.float32)


@keras.saving.register_keras_serializable("tests")
class CachedAttention(keras.layers.MultiHeadAttention):
    """Like KerasHub's: a `call` of its own, around the attention that it inherits."""

    def call(self, query, value, key=None, attention_mask=None, training=None):
        heads, _ = self._compute_attention(
            query=self._query_dense(query),
            key=self._key_dense(value),
            value=self._value_dense(value),
            attention_mask=attention_mask,
            training=training,
        )
        return self._output_dense(heads) + query


def embedding():
    return keras.layers.Embedding(20, 8, keras.initializers.RandomNormal(0, 1), mask_zero=True)


def classifier():
    """Every kind of stand-in, one of them in a nested model, behind a padding mask."""
    keras.utils.set_random_seed(0)
    inner = keras.Input((6, 8))
    attended = keras.layers.MultiHeadAttention(2, 4)(inner, inner, use_causal_mask=True)
    tokens = keras.Input((6,), dtype="int32")
    x = embedding()(tokens)
    x = keras.layers.GroupQueryAttention(4, 4, 2)(x, x)
    x = keras.layers.AdditiveAttention()([x, x])
    x = keras.Model(inner, attended)(x)
    return keras.Model(tokens, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x)))


def padded_classifier(library):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32")
    x = embedding()(tokens)
    x = library.layers.MultiHeadAttention(2, 4)(x, x)
    return keras.Model(tokens, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x)))


def loss_curve(model, steps, jit_compile=False):
    """The running mean of the loss, over one `fit` that sees the same batch again and again."""
    model.compile(keras.optimizers.Adam(0.02), "mse", jit_compile=jit_compile)
    losses, batches = [], tf.data.Dataset.from_tensors((TOKENS, LABELS)).repeat(steps)
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(float(logs["loss"]))
    )
    model.fit(batches, callbacks=[record], shuffle=False, verbose=0)
    return losses


def test_it_reaches_every_layer_and_changes_no_weight_or_result():
    model = layer_checks.randomize(classifier())
    weights, expected = list(map(id, model.weights)), model(TOKENS)
    assert tf_fused.fuse(tf_fused.fuse(model)) is model
    assert list(map(id, model.weights)) == weights
    assert_close(model(TOKENS), expected)
    assert fused_ops(model, TOKENS) == [
        "AdditiveScores",
        *["Attention"] * 2,
        *["QkvProjection"] * 2,
    ]


@pytest.fixture(scope="module")
def stock_curve():
    return loss_curve(classifier(), 40)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_a_fused_model_follows_the_loss_curve_of_the_stock_one(jit_compile, stock_curve):
    assert stock_curve[-1] < stock_curve[0] / 4
    fused = loss_curve(tf_fused.fuse(classifier()), 40, jit_compile)
    np.testing.assert_allclose(fused, stock_curve, rtol=1e-3)


@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [("float32", 1e-4), pytest.param("mixed_float16", 1e-2, marks=pytest.mark.slow)],
)
def test_a_mask_from_an_embedding_is_heeded_in_fit(policy, tolerance):
    with layer_checks.global_policy(policy):
        stock, fused = (padded_classifier(x) for x in (keras, tf_fused))
        np.testing.assert_allclose(loss_curve(fused, 5), loss_curve(stock, 5), rtol=tolerance)
    np.testing.assert_allclose(fused(TOKENS[:1]), fused(TOKENS[:1, :4]), rtol=tolerance)


def test_fit_evaluate_and_predict_use_the_kernels_although_they_ran_before(monkeypatch):
    model = padded_classifier(keras)
    model.compile("sgd", "mse", jit_compile=False)
    runs = [
        lambda: model.fit(TOKENS, LABELS, verbose=0),
        lambda: model.evaluate(TOKENS, LABELS, verbose=0),
        lambda: model.predict(TOKENS, verbose=0),
    ]
    for run in runs:
        run()
    tf_fused.fuse(model)
    raw_ops, calls = tf_fused.base._library.raw_ops, []
    kernel = raw_ops.tf_fused_attention
    monkeypatch.setattr(raw_ops, "tf_fused_attention", lambda **x: calls.append(1) or kernel(**x))
    for run in runs:
        calls.clear()
        run()
        assert calls


def test_a_fused_model_saves_as_the_stock_one(tmp_path):
    def saved_config():
        model.save(tmp_path / "model.keras")
        return json.loads(zipfile.ZipFile(tmp_path / "model.keras").read("config.json"))

    x = keras.Input((6,), dtype="int32")
    model = keras.Model(x, CachedAttention(1, 2)(*[classifier()(x)[..., None]] * 2))
    stock = saved_config()
    tf_fused.fuse(model)
    assert saved_config() == stock
    for copy in (
        keras.saving.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert fused_ops(copy, TOKENS) == []
        assert_close(copy(TOKENS), model(TOKENS))


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_subclass_with_its_own_call_is_fused(policy):
    layer, x = CachedAttention(2, 4, dtype=policy), random(2, 5, 8)
    mask = tf.cast(random_mask(2, 5, 5), tf.int32)
    expected = layer(x, x, attention_mask=mask)
    tf_fused.fuse(layer)
    assert isinstance(layer, CachedAttention)
    assert fused_ops(lambda: layer(x, x, attention_mask=mask)) == ["Attention"]
    rounding = 2**-7 if policy == "mixed_bfloat16" else 2**-23
    actual, expected = (np.float32(y) for y in (layer(x, x, attention_mask=mask), expected))
    np.testing.assert_allclose(actual, expected, atol=4 * rounding * np.abs(expected).max())


def test_a_grouped_subclass_with_its_own_call_is_fused():
    class Shifted(keras.layers.GroupQueryAttention):
        def call(self, query, value, key=None):
            heads = (self._query_dense(query), self._key_dense(value), self._value_dense(value))
            return self._compute_attention(*heads, use_causal_mask=True)[0] + 1

    layer, x = Shifted(4, 2, 2), random(2, 5, 8)
    expected = layer(x, x)
    assert fused_ops(tf_fused.fuse(layer), x, x) == ["Attention"]
    assert_close(layer(x, x), expected)


def test_a_fused_layer_takes_a_bias():
    layer, x = keras.layers.MultiHeadAttention(2, 4), random(2, 5, 8)
    mask = random_mask(5, 5)
    expected = layer(x, x, attention_mask=mask)
    assert_close(tf_fused.fuse(layer)(x, x, attention_bias=tf.where(mask, 0.0, -1e9)), expected)


def test_a_bias_that_could_not_be_loaded_again_is_refused():
    layer, x = tf_fused.fuse(keras.layers.MultiHeadAttention(2, 4)), keras.Input((5, 8))
    with pytest.raises(ValueError, match=r"use the layer from tf_fused\.layers"):
        layer(x, x, attention_bias=keras.Input((2, 5, 5)))


def test_a_lone_layer_pickles_as_the_stock_one():
    layer, x = keras.layers.MultiHeadAttention(2, 4), random(2, 5, 8)
    expected = layer(x, x)
    restored = pickle.loads(pickle.dumps(tf_fused.fuse(layer)))
    assert type(restored) is keras.layers.MultiHeadAttention
    assert_close(restored(x, x), expected)


@pytest.mark.parametrize("built_first", [False, True])
def test_a_subclass_keeps_its_own_softmax_layer(built_first):
    class Sigmoid(keras.layers.Layer):
        def call(self, logits, mask=None):
            return tf.sigmoid(logits)

    class Gating(keras.layers.MultiHeadAttention):
        def build(self, query_shape, value_shape, key_shape=None):
            super().build(query_shape, value_shape, key_shape)
            self._softmax = Sigmoid()

    stock, layer, x = Gating(2, 4, dropout=0.1), Gating(2, 4, dropout=0.1), random(2, 5, 8)
    expected = stock(x, x)
    if built_first:
        layer(x, x)
    tf_fused.fuse(layer)(x, x)
    layer.set_weights(stock.get_weights())
    assert_close(layer(x, x), expected)


def test_additive_attention_broadcasts_a_batch_of_unknown_size():
    layer, query, values = keras.layers.AdditiveAttention(), random(1, 5, 8), random(3, 7, 8)
    expected = layer([query, values])
    specs = [tf.TensorSpec([None, None, 8])] * 2
    traced = tf.function(lambda *xs: tf_fused.fuse(layer)(list(xs)), specs, autograph=False)
    assert_close(traced(query, values), expected)


def test_layers_without_a_stand_in_are_fused_in_the_graph():
    class Doubled(keras.layers.MultiHeadAttention):
        def _compute_attention(self, query, *arguments):
            return super()._compute_attention(2 * query, *arguments)

    class AttentionBlock(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.layers.MultiHeadAttention(2, 4)

        def call(self, x):
            return self.inner(x, x)

    x = keras.Input((5, 8))
    y = keras.layers.Attention(name="dot")([Doubled(2, 4, name="doubled")(x, x), x])
    model, x = keras.Model(x, AttentionBlock()(y)), random(2, 5, 8)
    expected = model(x)
    assert fused_ops(tf_fused.fuse(model), x) == [*["Attention"] * 3, "QkvProjection"]
    assert_close(tf.function(model)(x), expected)


class NeedsScores(keras.layers.MultiHeadAttention):
    def call(self, query, value, training=None):
        heads = self._query_dense(query), self._key_dense(value), self._value_dense(value)
        return self._compute_attention(*heads)[1]


class Registered(keras.layers.MultiHeadAttention):
    def __init_subclass__(cls, *, key):
        cls.key = key


class WithItsOwnNames(keras.layers.MultiHeadAttention):
    _gate_dense = None

    def _project(self):
        raise AssertionError


def changed(path, value, kind=keras.layers.MultiHeadAttention):
    def make():
        layer = kind(2, 4, dropout=0.5, seed=1)
        layer.build((2, 5, 8), (2, 5, 8))
        *owners, name = path.split(".")
        setattr(getattr(layer, owners[0]) if owners else layer, name, value)
        return layer_checks.randomize(layer)

    return make


@pytest.mark.parametrize(
    ("make", "training"),
    [
        (changed("_masked_softmax", lambda scores, mask: tf.sigmoid(scores)), False),
        (changed("_compute_attention", lambda q, k, v, *_: (q * v, None)), False),
        (changed("_softmax.axis", (2,)), False),
        (changed("_dropout_layer.noise_shape", (2, 1, 5, 5)), True),
        (changed("_dropout_layer.rate", 0), True),
        (changed("_dropout", 0.0), True),
        (changed("_dropout", 0.0), "tensor"),
        (changed("name", "scores", NeedsScores), False),
        (changed("name", "registered", Registered), False),
        (changed("name", "names", WithItsOwnNames), False),
    ],
)
def test_a_changed_layer_gives_what_it_gave(make, training):
    def run(layer):
        def call(x, flag):
            return layer(x, x, training=flag if training == "tensor" else training)

        return tf.function(call, autograph=False)(random(2, 5, 8), tf.constant(True))

    assert_close(run(tf_fused.fuse(make())), run(make()))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(
    "make",
    [
        lambda **x: keras.layers.MultiHeadAttention(2, 4, **x),
        lambda **x: keras.layers.GroupQueryAttention(4, 4, 2, **x),
    ],
    ids=["multi_head", "grouped"],
)
def test_padded_positions_keep_their_results(make, dropout):
    tokens = keras.Input((6,), dtype="int32")
    x = embedding()(tokens)
    model = keras.Model(tokens, make(dropout=dropout)(x, x, use_causal_mask=True))
    batch = np.concatenate([TOKENS, TOKENS[:, ::-1]])
    expected = layer_checks.randomize(model)(batch)
    assert_close(tf_fused.fuse(model)(batch), expected)


class MakesLayersLate(keras.layers.Layer):
    def __init__(self, depth):
        super().__init__()
        self.depth = depth

    def build(self, shape):
        if self.depth:
            self.inner = MakesLayersLate(self.depth - 1)
        else:
            self.inner = keras.layers.AdditiveAttention(use_scale=False)

    def call(self, x):
        return self.inner(x if self.depth else [x, x])


def test_layers_that_are_made_after_fuse_are_switched_too(caplog):
    model, x = tf_fused.fuse(MakesLayersLate(1)), random(2, 5, 8)
    assert fused_ops(model, x) == ["AdditiveScores"]
    sequence = tf_fused.fuse(keras.Sequential())
    sequence.add(MakesLayersLate(0))
    assert fused_ops(sequence, x) == ["AdditiveScores"]
    assert not caplog.records


def test_a_model_with_nothing_to_fuse_is_warned_of_once_when_all_of_it_is_traced(caplog):
    part, x = keras.Sequential([keras.Input((5, 8)), keras.layers.Dense(8)]), random(2, 5, 8)
    model = tf_fused.fuse(keras.Sequential([keras.Input((5, 8)), part], name="plain"))
    model(x)
    assert fused_ops(part, x) == []
    assert not caplog.records
    for batch in (x, x[:1]):
        fused_ops(model, batch)
    assert caplog.messages == ["fuse found nothing to fuse in plain, which runs as before"]


def test_an_export_on_the_reference_backend_has_stock_ops_only(tmp_path):
    model = tf_fused.fuse(classifier())
    with tf_fused.backend("reference"):
        model.export(tmp_path, verbose=False)
    assert b"TfFused" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(np.int32(TOKENS)), model(TOKENS))
