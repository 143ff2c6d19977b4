"""`fuse` on models of `tf_keras`. tests/integration/test_keras_programs.py installs it."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from fusion_checks import assert_same, random
from test_functions import SPEC, X, attend, on_the_kernel

import tf_fused

Y = random(2, 20, 4, seed=1)


@tf_keras.saving.register_keras_serializable("tests")
class HandWritten(tf_keras.layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight("factor", [], initializer="ones")

    def call(self, x, training=None, mask=None):
        return attend(x * self.factor) + (1.0 if training else 0.0)


def functional():
    tf_keras.utils.set_random_seed(0)
    x = tf_keras.Input((20, 4))
    y = tf_keras.layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    model = tf_keras.Model(x, HandWritten()(tf_keras.layers.Attention()([y, x])))
    model.compile(tf_keras.optimizers.SGD(0.5), "mse")
    return model


def test_fit_evaluate_and_predict_trace_again(caplog):
    def runs(model):
        yield lambda: model.fit(X, Y, epochs=2, shuffle=False, verbose=0).history["loss"]
        yield lambda: model.evaluate(X, Y, verbose=0)
        yield lambda: model.predict(X, verbose=0)

    model = functional()
    for run in runs(model):
        run()
    assert [x.fused for x in tf_fused.fusion_report(model, model.input)] == [True] * 3
    weights = model.get_weights()
    expected = [run() for run in runs(model)]
    model.set_weights(weights)
    assert tf_fused.fuse(tf_fused.fuse(model)) is model
    assert_same([on_the_kernel(run) for run in runs(model)], expected)
    assert not [x for x in caplog.records if x.name == "tf_fused" or "AutoGraph" in x.message]


def test_a_fused_layer_still_gets_training_in_a_new_sequence():
    model = tf_keras.Sequential([tf_fused.fuse(HandWritten())])
    assert_same([on_the_kernel(tf.function(model), X, training=True)], [attend(X) + 1])
    assert "training" in model._layer_call_argspecs[model.layers[0]].args


def test_autograph_still_converts_a_call():
    class Branching(tf_keras.layers.Layer):
        def call(self, x):
            return attend(x) if x[0, 0, 0] < 9 else x

    model = tf_keras.Sequential([tf_keras.Input((20, 4)), Branching()])
    assert tf_fused.fusion_report(model, X)[0].fused
    assert_same([on_the_kernel(tf_fused.fuse(model).predict, X, verbose=0)], [attend(X)])


def is_stock(model):
    graph = tf.function(model).get_concrete_function(X).graph
    return "TfFused" not in str(graph.as_graph_def())


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_it_saves_as_stock(name, tmp_path):
    model = functional()
    config = model.to_json()
    tf_fused.fuse(model).save(tmp_path / name)
    loaded = tf_keras.models.load_model(tmp_path / name)
    assert model.to_json() == config and is_stock(loaded) and not is_stock(model)
    assert_same([loaded(X)], [model(X)])


@pytest.mark.parametrize("exported_on", ["native", "reference"])
def test_a_saved_model_holds_the_ops_of_its_backend(exported_on, tmp_path):
    model = tf_fused.fuse(functional())
    with tf_fused.backend(exported_on):
        model.save(tmp_path)
    assert (b"TfFused" in (tmp_path / "saved_model.pb").read_bytes()) == (exported_on == "native")
    loaded = tf.saved_model.load(tmp_path)
    serve = loaded.signatures["serving_default"]
    served = on_the_kernel(serve if exported_on == "native" else tf_fused.fuse(serve), X)
    assert_same([*served.values(), on_the_kernel(model.predict, X, verbose=0)], [model(X)] * 2)
    assert_same([on_the_kernel(tf_fused.fuse(loaded), X)], [model(X)])


class Subclassed(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = HandWritten()

    def call(self, x):
        return self.inner(x)


@pytest.mark.parametrize(
    ("duplicate", "kind"),
    [
        (copy.copy, HandWritten),
        (copy.deepcopy, HandWritten),
        (copy.deepcopy, Subclassed),
        (lambda x: pickle.loads(pickle.dumps(x)), HandWritten),
    ],
)
def test_a_copy_is_stock_and_reads_its_own_weights(duplicate, kind):
    original = tf_fused.fuse(kind())
    other = duplicate(original)
    other(X)
    other.set_weights([np.array(2.0)])
    assert_same([other(X)], [attend(2 * X)])
    assert is_stock(other)


def test_a_call_that_is_a_tf_function_remains_one(tmp_path):
    class Model(Subclassed):
        @tf.function(input_signature=[SPEC])
        def call(self, x):
            return self.inner(x)

    model = tf_fused.fuse(Model())
    assert_same([on_the_kernel(model, X)], [attend(X)])
    assert_same([on_the_kernel(model.call.get_concrete_function(), X)], [attend(X)])
    tf.saved_model.save(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_same([on_the_kernel(loaded, X)], [attend(X)])


def test_a_decorated_call_is_converted_and_keeps_its_losses():
    class Decorated(tf_keras.layers.Layer):
        @tf_fused.fuse
        def call(self, x):
            self.add_loss(tf.reduce_mean(x))
            return attend(x) if x[0, 0, 0] < 9 else x

    model = tf_keras.Sequential([Decorated()])
    model.compile("sgd", "mse")
    assert_same([on_the_kernel(model.evaluate, X, attend(X), verbose=0)], [tf.reduce_mean(X)])


def test_a_model_with_nothing_to_fuse_is_warned_of(caplog):
    tf_fused.fuse(tf_keras.Sequential([tf_keras.layers.Dense(1)], "plain")).predict(X, verbose=0)
    assert caplog.messages.count("fuse found nothing to fuse in plain, which runs as before") == 1
