"""`fuse` and `fusion_report` on functions, control flow, SavedModels and hand-written layers."""

import functools

import checks
import keras
import numpy as np
import pytest
import routes
import tensorflow as tf
from fusion_checks import assert_same, live_ops, random, results_and_gradients

import tf_fused

X = random(2, 20, 4)


def attend(x):
    return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 2) @ tf.sin(x)


def kernels_in(call):
    """Whether the forward and the backward kernel ran."""
    with routes.recorded() as taken:
        result = call()
    return result, [any(x.startswith(f"attention{d}:") for x in taken) for d in ("", " backward")]


def assert_runs_the_kernels(fused, stock):
    expected = results_and_gradients(stock, [X])
    for function in (fused, tf.function(fused, autograph=False)):
        for run in (results_and_gradients, tf.function(results_and_gradients, autograph=False)):
            actual, ran = kernels_in(lambda f=function, run=run: run(f, [X]))
            assert ran == [True, True]
            assert_same(actual, expected)


def in_a_loop(x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, attend(y)), (0, x))[1]


def in_a_branch(x):
    return tf.cond(tf.size(x[x > 0]) > 0, lambda: tf.nn.silu(attend(x)), lambda: x)


NESTED = tf.function(attend)


def with_python_control_flow(x):
    for _ in tf.range(2):
        x = attend(x)
    return x


@pytest.mark.sweep(at_most=3)
@pytest.mark.parametrize(
    "function",
    [attend, in_a_loop, in_a_branch, with_python_control_flow, lambda x: 2 * NESTED(x)],
    ids=["plain", "loop", "branch", "autograph", "nested"],
)
def test_a_function_runs_the_kernels(function):
    assert [entry.fused for entry in tf_fused.fusion_report(function, X)] == [True]
    assert_runs_the_kernels(tf_fused.fuse(function), function)
    assert kernels_in(lambda: tf.function(function)(X))[1] == [False, False]


class Module(tf.Module):
    def __init__(self, activation):
        self.weight, self.activation = tf.Variable(random(4, 4)), activation

    @tf.function(input_signature=[tf.TensorSpec([None, None, 4])])
    def __call__(self, x):
        return self.activation(in_a_loop(x @ self.weight))


def test_a_loaded_model_and_its_signature(tmp_path):
    module = Module(tf.tanh)
    tf.saved_model.save(module, tmp_path, signatures=module.__call__)
    loaded = tf.saved_model.load(tmp_path)
    fused = tf_fused.fuse(loaded)
    assert_runs_the_kernels(fused, module)
    with tf.GradientTape(persistent=True) as tape:
        results = fused(X), module(X)
    assert_same(
        *([tape.gradient(y, m.weight)] for y, m in zip(results, (loaded, module), strict=True))
    )
    served, ran = kernels_in(lambda: tf_fused.fuse(loaded.signatures["serving_default"])(x=X))
    assert ran[0]
    assert_same(served.values(), [module(X)])


@tf.custom_gradient
def with_a_false_gradient(x):
    inside = tf.cos(x)
    return 2 * x, lambda upstream: upstream * inside * x


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize("activation", [tf.nn.silu, with_a_false_gradient], ids=["silu", "own"])
@pytest.mark.parametrize("loaded", [False, True], ids=["nested", "loaded"])
def test_a_called_function_keeps_its_custom_gradients(activation, loaded, tmp_path):
    module = tf.Module()
    inner = tf.function(lambda x: activation(attend(activation(x))))
    module.f = tf.function(lambda x: activation(inner(x)), [tf.TensorSpec([None, None, 4])])
    tf.saved_model.save(module, tmp_path)
    target = tf.saved_model.load(tmp_path) if loaded else module
    assert_runs_the_kernels(tf_fused.fuse(lambda x: target.f(x)), module.f)


def closing_over(outer, x):
    return tf.custom_gradient(lambda y: (2 * y, lambda upstream: upstream * outer))(x)


def either(x, chosen):
    return tf.cond(x[0, 0, 0] < 9, chosen, lambda: x)


CALLED = {
    "after a variable": lambda x, w: attend(x @ w),
    "after a call": lambda x, w: attend(NESTED(x @ w)),
    "a variable in a loop": lambda x, w: tf.map_fn(lambda y: y @ w, attend(x)),
    "a variable in a branch": lambda x, w: either(x, lambda: x @ w) + attend(x),
    "in a branch": lambda x, w: either(x, lambda: attend(x @ w)),
    "silu in a loop": lambda x, w: tf.map_fn(lambda y: tf.nn.silu(attend(y @ w)), x),
    "silu in a branch": lambda x, w: either(x, lambda: tf.nn.silu(attend(x @ w))),
    "a closure in a loop": lambda x, w: (
        lambda outer: tf.map_fn(lambda y: closing_over(outer, attend(y @ w)), x)
    )(tf.cos(x[0])),
}


@pytest.mark.sweep(at_most=3)
@pytest.mark.parametrize("name", CALLED)
@pytest.mark.parametrize("loaded", [False, True], ids=["nested", "loaded"])
def test_a_called_function_trains_as_its_original_still_does(name, loaded, tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(random(4, 4) / 2)
    body = functools.partial(CALLED[name], w=module.weight)
    module.f = tf.function(lambda x: body(x), [tf.TensorSpec([None, None, 4])], autograph=False)
    if loaded:
        if "silu" in name or "closure" in name:
            pytest.skip("TensorFlow cannot differentiate these once they are loaded")
        tf.saved_model.save(module, tmp_path)
        module = tf.saved_model.load(tmp_path)

    def gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(X)
            result = function(X) ** 2
        return tape.gradient(result, [X, module.weight])

    assert all(entry.fused for entry in tf_fused.fusion_report(lambda x: module.f(x), X))
    actual, ran = kernels_in(lambda: gradients(tf_fused.fuse(lambda x: module.f(x))))
    assert ran == [True, True]
    assert_same(actual, gradients(tf.function(lambda x: module.f(x))), 1e-4)


def test_an_exported_keras_model_is_fused_and_can_be_saved_again(tmp_path):
    x = keras.Input((20, 4))
    y = keras.layers.GRU(4, return_sequences=True)(x)
    model = keras.Model(x, keras.layers.MultiHeadAttention(2, 4)(y, y))
    model.export(tmp_path / "stock", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "stock")
    loaded.fused = tf_fused.fuse(lambda x: loaded.serve(x))
    loaded.fused(X)
    tf.saved_model.save(loaded, tmp_path / "fused")
    again = tf.saved_model.load(tmp_path / "fused")
    actual, ran = kernels_in(lambda: again.fused(X))
    assert ran[0]
    assert_same([actual], [model(X)])


def test_a_custom_gradient_after_dropout_sees_the_fused_draws():
    @tf.custom_gradient
    def echo(x):
        return tf.identity(x), lambda _: x

    @tf.function
    def function(x, values):
        weights = tf.nn.dropout(tf.nn.softmax(tf.matmul(x, x, transpose_b=True)), 0.5)
        return echo(weights @ values)

    inputs = [X, tf.eye(20, batch_shape=[2])]
    weights, _, dvalues = results_and_gradients(tf_fused.fuse(lambda *x: function(*x)), inputs)
    assert_same([dvalues], [tf.matmul(weights, weights, transpose_a=True)])


def test_options_are_kept_and_twice_is_once():
    specs = (tf.TensorSpec([None, 20, 4]),)
    fused = tf_fused.fuse(tf.function(attend, specs, jit_compile=True))
    assert tf_fused.fuse(fused) is fused
    assert fused.input_signature == specs
    assert fused.experimental_get_compiler_ir(X)()


def test_an_export_on_the_reference_backend_ignores_earlier_traces(tmp_path):
    module = tf.Module()
    module.f = tf_fused.fuse(tf.function(attend, [tf.TensorSpec(X.shape)]))
    module.g = tf.function(lambda x: module.f(x) + 1, [tf.TensorSpec(X.shape)])
    module.f(X)
    with tf_fused.backend("reference"):
        tf.saved_model.save(module, tmp_path)
    assert b"TfFused" not in (tmp_path / "saved_model.pb").read_bytes()
    assert_same([tf.saved_model.load(tmp_path).f(X)], [attend(X)])


def test_a_gradient_inside_the_function_keeps_the_site_stock(caplog):
    def step(x):
        return results_and_gradients(attend, [x])

    fused = tf_fused.fuse(step)
    assert_same(fused(X), step(X))
    fused(X[:1])
    assert caplog.text.count("take the gradient outside") == 1


def test_the_report_prints_as_a_table_and_skips_routers():
    weight = tf.Variable(random(4, 20))

    def function(x):
        routed = tf.nn.softmax(x @ weight) @ x
        return attend(routed), tf.nn.softmax(tf.abs(tf.matmul(x, x, transpose_b=True))) @ x

    lines = str(tf_fused.fusion_report(function, x=X)).splitlines()
    assert [line.split()[1] for line in lines] == ["Fused", "yes", "no"]


class HandWritten(keras.layers.Layer):
    supports_masking = True

    def __init__(self, penalty=False, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.penalty, self.dense = penalty, keras.layers.Dense(4, activation="silu")

    def call(self, x, mask=None):
        x = self.dense(x)
        logits = keras.ops.einsum("bqd,bkd->bqk", x, x)
        weights = keras.ops.softmax(keras.ops.where(mask[:, None], logits, -1e9))
        self.add_loss(0.1 * tf.reduce_mean((weights if self.penalty else x) ** 2))
        return weights @ x, weights


def classifier(penalty=False):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(9, 4, "glorot_normal", mask_zero=True)(tokens)
    x = keras.layers.GlobalAveragePooling1D()(HandWritten(penalty)(x)[0])
    return keras.Model(tokens, keras.layers.Dense(3, "softmax")(x))


TOKENS = np.random.default_rng(0).integers(1, 9, (8, 20)) * (np.arange(20) < 15)


@pytest.mark.parametrize(
    ("penalty", "xla"),
    [
        (False, False),
        pytest.param(False, True, marks=pytest.mark.slow),
        pytest.param(True, False, marks=pytest.mark.slow),
    ],
)
def test_a_hand_written_layer_trains_as_before(penalty, xla):
    def losses(model):
        model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy", jit_compile=xla)
        return model.fit(TOKENS, TOKENS[:, 0] % 3, epochs=5, verbose=0).history["loss"]

    model = tf_fused.fuse(tf_fused.fuse(classifier(penalty)))
    assert [x.fused for x in tf_fused.fusion_report(model, TOKENS)] == [not penalty]
    actual, ran = kernels_in(lambda: losses(model))
    assert ran == [not penalty] * 2
    np.testing.assert_allclose(actual, losses(classifier(penalty)), rtol=1e-5)


def test_no_stock_op_is_left_beside_a_tape_in_the_same_trace():
    model = tf_fused.fuse(classifier())

    @tf.function
    def step(tokens):
        with tf.GradientTape() as tape:
            loss = model(tokens)[:, 0]
        return tape.gradient(loss, model.trainable_variables)

    graph = step.get_concrete_function(tf.TensorSpec([None, None], tf.int32)).graph
    assert [op.outputs[0].shape.rank for op in live_ops(graph) if op.type == "Softmax"] == [2]


def test_a_layer_that_calls_a_tf_function():
    class Calling(keras.layers.Layer):
        def call(self, x):
            return NESTED(x)

    layer = tf_fused.fuse(Calling())
    assert_runs_the_kernels(tf.function(layer), attend)
    actual, ran = kernels_in(tf.function(lambda: results_and_gradients(layer, [X])))
    assert ran == [True, True]
    assert_same(actual, results_and_gradients(attend, [X]))


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize("persistent", [False, True], ids=["once", "persistent"])
def test_a_layer_that_calls_a_function_with_variables(persistent):
    module = Module(tf.nn.silu)

    class Calling(keras.layers.Layer):
        def call(self, x):
            return module(tf.sin(x))

    def gradients(layer):
        with tf.GradientTape(persistent) as tape:
            tape.watch(X)
            loss = layer(X) ** 2
        return tape.gradient(loss, [X, module.weight])

    actual, ran = kernels_in(lambda: tf.function(gradients)(tf_fused.fuse(Calling())))
    assert persistent or ran == [True, True]
    assert_same(actual, gradients(Calling()), 1e-4)


class Projecting(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(12)

    def call(self, x):
        q, k, v = keras.ops.split(self.dense(x), 3, -1)
        logits = keras.ops.cast(keras.ops.einsum("bqd,bkd->bqk", q, k), "float32")
        return keras.ops.cast(keras.ops.softmax(logits / 2), v.dtype) @ v


def with_lora(layer):
    layer.dense.enable_lora(2)
    layer.dense.lora_kernel_b.assign(random(2, 12))


@pytest.mark.sweep(at_most=2)
@pytest.mark.parametrize(
    ("policy", "change", "tolerance"),
    [
        ("float32", with_lora, 2e-5),
        ("float32", lambda layer: layer.dense.quantize("int8"), 2e-5),
        ("mixed_bfloat16", lambda _: None, 3e-2),
        ("mixed_float16", lambda _: None, 4e-3),
    ],
    ids=["lora", "int8", "bfloat16", "float16"],
)
def test_a_hand_written_layer_keeps_its_other_features(policy, change, tolerance, request):
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    keras.config.set_dtype_policy(policy)
    layer = Projecting()
    layer(X)
    change(layer)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x) ** 2
        return [y, *tape.gradient(y, [x, *layer.trainable_variables])]

    expected = tf.function(step)(X)
    tf_fused.fuse(layer)
    actual, ran = kernels_in(lambda: tf.function(step)(X))
    assert ran == [True, True]
    assert_same(actual, expected, tolerance)


ON_TWO_REPLICAS = """
import sys
sys.path += ["tests/fusion", "tests/support"]
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from test_targets import *

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

def losses(change):
    with strategy.scope():
        model = change(classifier())
        model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    return model.fit(TOKENS, TOKENS[:, 0] % 3, epochs=5, verbose=0).history["loss"]

actual, ran = kernels_in(lambda: losses(tf_fused.fuse))
assert ran == [True, True]
np.testing.assert_allclose(actual, losses(lambda model: model), rtol=1e-5)

# The replicas take turns in the middle of this model's call.
def classifier():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((20,), dtype="int32")
    x = keras.layers.Embedding(9, 4, "glorot_normal")(tokens)
    for _ in range(2):
        x = keras.layers.Attention()([x, x])
        x = keras.layers.BatchNormalization(synchronized=True)(x)
    return keras.Model(tokens, keras.layers.Dense(3, "softmax")(x[:, 0]))

actual, ran = kernels_in(lambda: losses(tf_fused.fuse))
assert ran == [True, True]
np.testing.assert_allclose(actual, losses(lambda model: model), rtol=1e-4)
"""


@pytest.mark.slow
def test_a_hand_written_layer_trains_as_before_on_two_replicas():
    checks.output_of("-c", ON_TWO_REPLICAS, TF_FUSED_BACKEND="native")


def test_a_size_that_depends_on_values_works_under_xla():
    layer = keras.layers.MultiHeadAttention(2, 4)

    def function(x):
        kept = kept_rows(x)
        return tf.reduce_sum(attend(kept) + layer(kept, kept), 1)

    expected = function(X)
    tf_fused.fuse(layer)
    assert_same([tf_fused.fuse(tf.function(function, jit_compile=True))(X)], [expected])


def kept_rows(x):
    return tf.boolean_mask(x, x[0, :, 0] > 0, axis=1)


def branched(function, x):
    return tf.cond(tf.size(x) > 1, lambda: function(x), lambda: x)


def looped(function, x):
    return tf.while_loop(lambda _: True, lambda x: [function(x)], [x], maximum_iterations=2)[0]


ACROSS_GRAPHS = {
    "into_a_branch": lambda site, x: branched(site, kept_rows(x)),
    "out_of_a_branch": lambda site, x: site(branched(kept_rows, x)),
    "out_of_a_function": lambda site, x: site(tf.function(kept_rows)(x)),
    "into_a_function": lambda site, x: tf.function(site)(kept_rows(x)),
    "into_a_loop": lambda site, x: looped(site, kept_rows(x)),
}


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize("way", ACROSS_GRAPHS)
def test_such_a_size_is_followed_across_graphs(way):
    layer = keras.layers.MultiHeadAttention(2, 4)
    # A layer is traced before its function is given any argument.
    sees_it = way not in ("into_a_function", "into_a_loop")

    def function(x):
        y = ACROSS_GRAPHS[way](lambda x: attend(x) + (layer(x, x) if sees_it else 0), x)
        return tf.reduce_sum(y, 1)

    layer(X, X)
    expected = function(X)
    tf_fused.fuse(layer)
    assert_same([tf_fused.fuse(tf.function(function, jit_compile=True))(X)], [expected])


def test_what_is_not_callable_is_refused():
    with pytest.raises(TypeError, match="methods or signatures"):
        tf_fused.fuse(tf.Module())


def test_an_argument_that_is_a_view_or_a_constant_keeps_its_gradient():
    class Weighted(keras.layers.Layer):
        def call(self, x, importance):
            return (tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) * importance) @ x

    def gradients(layer):
        def run(x):
            return results_and_gradients(layer, [x[None], tf.ones([1, 1, 1])])

        return tf.function(run, autograph=False)(X[0])

    actual, ran = kernels_in(lambda: gradients(tf_fused.fuse(Weighted())))
    assert ran == [True, True]
    assert_same(actual, gradients(Weighted()))


def test_a_captured_constant_keeps_its_gradient():
    scale = tf.constant(0.7)

    def function(x):
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) * scale) @ x

    runs = (lambda _, f=f: f(X) for f in (tf_fused.fuse(function), function))
    assert_same(*(results_and_gradients(run, [scale]) for run in runs))
