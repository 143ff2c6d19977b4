"""Saving and loading the layers, and importing them."""

import checks
import every_layer
import keras
import numpy as np
import pytest
from layer_checks import assert_close, fused_ops, random

import tf_fused

LOAD = """
import sys, keras, numpy as np, tensorflow as tf, tf_fused
tokens = np.load("tokens.npy")
np.save("keras.npy", keras.saving.load_model("model.keras")(tokens))
loaded = tf.saved_model.load("saved_model")
np.save("saved_model.npy", loaded.serve(tokens))
"""

USE_ANOTHER_BACKEND = """
import keras
keras.config.backend = lambda: "jax"
import tf_fused
from tf_fused import *
print(float(einsum("i,i", [1.0, 2.0], [3.0, 4.0])))
fusing = "tf_fused.fuse(keras.layers.Identity())"
for statement in "tf_fused.layers", fusing, "from tf_fused.layers import StochasticDepth":
    try:
        exec(statement)
    except ImportError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_new_process_loads_the_layers_after_importing_tf_fused(tmp_path):
    model = every_layer.make()
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "saved_model", verbose=False)
    np.save(tmp_path / "tokens.npy", every_layer.TOKENS)
    checks.output_of("-c", LOAD, cwd=tmp_path)
    for name in "keras.npy", "saved_model.npy":
        np.testing.assert_allclose(np.load(tmp_path / name), model(every_layer.TOKENS), atol=1e-5)


def test_the_stored_file_still_loads():
    model = keras.saving.load_model(every_layer.STORED)
    expected = np.load(every_layer.STORED.with_suffix(".npy"))
    np.testing.assert_allclose(model(every_layer.TOKENS), expected, atol=1e-5)
    fresh = every_layer.make()
    assert fused_ops(model, every_layer.TOKENS) == fused_ops(fresh, every_layer.TOKENS)
    # One more would be `project_keys` with a kernel of its own.
    assert len(model.weights) == len(fresh.weights)


@pytest.mark.parametrize("libraries", [(keras, tf_fused), (tf_fused, keras)], ids=["in", "out"])
def test_weight_files_pass_between_keras_and_the_stand_ins(libraries, tmp_path):
    def model(library):
        x = keras.Input((5, 8))
        y = library.layers.MultiHeadAttention(2, 4)(x, x)
        y = library.layers.GroupQueryAttention(4, 4, 2)(y, x)
        return keras.Model(x, library.layers.AdditiveAttention()([y, x]))

    source, target = map(model, libraries)
    source.save_weights(tmp_path / "model.weights.h5")
    target.load_weights(tmp_path / "model.weights.h5")
    assert_close(target(random(2, 5, 8)), source(random(2, 5, 8)))


def test_bahdanau_attention_that_first_projected_keys_is_rebuilt_in_full():
    layer, values = tf_fused.layers.BahdanauAttention(4), random(2, 3, 5)
    layer(random(2, 6), values, keys=layer.project_keys(values))
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    assert [x.shape for x in copy.weights] == [x.shape for x in layer.weights]


@pytest.mark.slow
def test_under_another_keras_backend_the_ops_work_and_the_layers_say_why_not():
    result, *errors = checks.output_of("-c", USE_ANOTHER_BACKEND).splitlines()
    assert result == "11.0"
    assert len(errors) == 3
    assert all("need Keras's TensorFlow backend, but Keras runs on 'jax'" in x for x in errors)
