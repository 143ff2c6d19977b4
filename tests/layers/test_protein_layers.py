"""`TriangleMultiplication` and `OuterProductMean`, against AlphaFold 2's algorithms in float64."""

import functools

import alphafold
import checks
import keras
import layer_checks
import numpy as np
import pretend
import pytest
import tensorflow as tf
from layer_checks import assert_close, random, random_mask, results_and_gradients, with_mask

from tf_fused import _core
from tf_fused.layers import OuterProductMean, TriangleMultiplication

STORED = checks.ROOT / "tests/data/protein_layers.keras"
MAKERS = {
    "outgoing": TriangleMultiplication,
    "incoming": functools.partial(TriangleMultiplication, 9, "incoming"),
    "outer": functools.partial(OuterProductMean, 3, 10),
}
every_layer = pytest.mark.parametrize("kind", MAKERS)


def built(kind, **options):
    layer = MAKERS[kind](**options)
    layer.build((None, None, 12))
    return layer_checks.randomize(layer)


def inputs_for(kind, leading=(2,)):
    shape = (*leading, 5 if kind == "outer" else 7, 7)
    return random(*shape, 12), random_mask(*shape)


def algorithm(kind, mask, dtype):
    def call(layer, x):
        x, *weights = (tf.cast(w, dtype) for w in (x, *layer.weights))
        if kind == "outer":
            return alphafold.outer_product_mean(x, mask, weights)
        return alphafold.triangle_multiplication(x, mask, weights, kind)

    return call


@every_layer
@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_it_follows_the_algorithm(kind, leading, backend):
    layer, (x, mask) = built(kind, dtype="float64"), inputs_for(kind, leading)
    calls = lambda f, x: f(x, mask=tf.cast(mask, x.dtype)), algorithm(kind, mask, tf.float64)
    assert_close(*(results_and_gradients(f, layer, [tf.cast(x, tf.float64)]) for f in calls))


# About 1600 tokens of 130 channels make three slabs of two chunks each, and the last is shorter.
@every_layer
def test_tokens_that_threads_share_follow_the_algorithm_too(kind):
    layer = MAKERS[kind](dtype="float64")
    layer.build((None, None, 130))
    layer = layer_checks.randomize(layer)
    shape = (40, 41) if kind == "outer" else (40, 40)
    x, mask = tf.cast(random(*shape, 130), tf.float64), random_mask(*shape)
    calls = lambda f, x: f(x, mask), algorithm(kind, mask, tf.float64)
    assert_close(*(results_and_gradients(f, layer, [x]) for f in calls))


def test_the_triangles_bits_do_not_depend_on_the_threads():
    shapes = {"pair": (40, 40, 130), "projections": (131, 166), "output_map": (10, 130)}
    inputs = {name: np.asarray(random(*shape)) for name, shape in shapes.items()}

    def both_passes(threads):
        results = _core.run("TriangleMultiplication", inputs, threads=threads)
        saved = dict(zip(("upstream", "left", "right", "product"), results, strict=True))
        return results + _core.run("TriangleMultiplicationGrad", inputs | saved, threads=threads)

    # Five threads take a slab each, and eight share the steps of one slab after another.
    for alone, *shared in zip(*map(both_passes, (1, 5, 8)), strict=True):
        np.testing.assert_array_equal(shared, [alone, alone])


@pytest.mark.sweep
@every_layer
@layer_checks.every_policy_and_compiler
def test_under_each_policy_and_compiler(kind, policy, jit_compile):
    layer, (x, mask) = built(kind, dtype=policy), inputs_for(kind)
    inputs = [tf.cast(x, layer.compute_dtype)]
    actual = results_and_gradients(lambda f, x: f(x, mask), layer, inputs, jit_compile)
    stock, exact = (
        results_and_gradients(algorithm(kind, mask, dtype), layer, inputs)
        for dtype in (layer.compute_dtype, tf.float64)
    )
    if policy == "float32":
        assert_close(actual, [tf.cast(x, tf.float32) for x in exact])
    else:
        layer_checks.assert_as_accurate(actual, stock, exact, layer.compute_dtype)


@every_layer
def test_it_is_one_op_that_takes_unknown_sizes(kind):
    layer, (x, mask) = built(kind), inputs_for(kind)
    specs = tf.TensorSpec([None, None, None, 12]), tf.TensorSpec([None] * 3, tf.bool)
    assert layer_checks.fused_ops(layer, *specs) == [type(layer).__name__]
    assert_close(tf.function(layer, specs, autograph=False)(x, mask), layer(x, mask))


@every_layer
def test_on_a_gpu_it_is_made_of_einsums(kind, monkeypatch):
    layer, (x, mask) = built(kind), inputs_for(kind)
    expected = layer(x, mask)
    pretend.gpu(monkeypatch)
    assert set(layer_checks.fused_ops(layer, x, mask)) == {"Einsum"}
    assert_close(layer(x, mask), expected)


@every_layer
def test_masks_that_are_absent_riding_or_broadcast(kind):
    layer, (x, mask) = built(kind), inputs_for(kind)
    assert_close(layer(x), layer(x, tf.ones_like(mask)))
    assert_close(layer(with_mask(x, mask)), layer(x, mask))
    assert_close(layer(x, mask[:1]), layer(x, tf.tile(mask[:1], [2, 1, 1])))


def test_a_pair_that_no_sequence_has_gets_a_thousand_times_the_bias():
    layer, (x, mask) = built("outer"), inputs_for("outer")
    result = layer(x, mask & (np.arange(7) != 2))
    assert_close(result[0, 2, 4], 1000 * tf.convert_to_tensor(layer.weights[-1]))


def test_they_start_as_alphafolds_do():
    triangle, outer = TriangleMultiplication(64), OuterProductMean(32, 16)
    assert not np.any(triangle(random(3, 3, 256))) and not np.any(outer(random(2, 3, 256)))
    norm, linear, gate = [(1, 0), (0, 0)], [(0, 1 / 16), (0, 0)], [(0, 0), (1, 0)]
    final = [(0, 0), (0, 0)]
    for layer, parts in (
        (triangle, norm + 2 * (linear + gate) + norm + final + gate),
        (outer, norm + 2 * linear + final),
    ):
        moments = [(np.mean(x), np.std(x)) for x in layer.get_weights()]
        np.testing.assert_allclose(moments, parts, atol=3e-3)
    assert outer.weights[-2].shape == (32, 32, 16)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="direction is 'up'"):
        TriangleMultiplication(direction="up")
    with pytest.raises(ValueError, match="hidden_dim"):
        OuterProductMean(0, 4)
    with pytest.raises(ValueError, match=r"must be \[..., S, N, C\]"):
        OuterProductMean(2, 4)(random(3, 4))
    with pytest.raises(ValueError, match=r"must be \[..., N, N, C\]"):
        TriangleMultiplication().build((None, 4, 5, 3))
    with pytest.raises(ValueError, match="that of pair without channels"):
        built("outgoing")(random(3, 3, 12), random_mask(3))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"must be \[..., N, N, C\]"):
        built("outgoing")(random(3, 4, 12))


def model_of_both():
    msa, mask = keras.Input((None, None, 12)), keras.Input((None, None), dtype="bool")
    pair = MAKERS["incoming"]()(MAKERS["outer"]()(msa, mask))
    return layer_checks.randomize(keras.Model([msa, mask], pair))


def test_a_model_trains_saves_and_exports(tmp_path):
    model, inputs = model_of_both(), list(inputs_for("outer"))
    model.compile("adam", "mse")
    losses = model.fit(inputs, tf.zeros([2, 7, 7, 10]), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    for copy in keras.saving.load_model(tmp_path / "model.keras"), exported.serve:
        assert_close(copy(inputs), model(inputs))


def test_the_stored_file_still_loads():
    inputs = list(inputs_for("outer"))
    assert_close(keras.saving.load_model(STORED)(inputs), model_of_both()(inputs))
