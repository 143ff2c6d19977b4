"""What `fuse` wraps keeps its nature: decorators, methods, options, attributes and copies."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import keras
import pytest
import routes
import tensorflow as tf
from fusion_checks import assert_same, random

import tf_fused
from tf_fused import fuse

X, SPEC = random(2, 20, 4), tf.TensorSpec([None, 20, 4])


def attend(x, scale=0.5):
    """Attends."""
    return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) * scale) @ x


def on_the_kernel(function, *args, **kwargs):
    with routes.recorded() as taken:
        result = function(*args, **kwargs)
    assert any(route.startswith("attention:") for route in taken)
    return result


def assert_attends(function, factor=1.0):
    assert_same([on_the_kernel(function, X)], [attend(X * factor)])


class Scaled(tf.Module):
    def __init__(self, factor):
        self.factor = tf.Variable(factor)

    def __call__(self, x):
        return attend(x * self.factor)


class ScaledInAGraph(Scaled):
    @tf.function(input_signature=[SPEC])
    def __call__(self, x):
        return attend(x * self.factor)


class ScaledAndFused(Scaled):
    @fuse
    def __call__(self, x):
        return attend(x * self.factor)


DECORATORS = {
    "alone": fuse,
    "above": lambda method: fuse(tf.function(method)),
    "below": lambda method: tf.function(fuse(method)),
}


def test_a_function_keeps_its_name_and_signature():
    fused = fuse(attend)
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(fused, name) == getattr(attend, name)
    assert inspect.signature(fused) == inspect.signature(attend)


@pytest.mark.parametrize("order", DECORATORS)
def test_each_instance_has_its_own_traces_and_variables(order):
    class Lazy:
        def __init__(self, start):
            self.start, self.factor, self.traces = start, None, 0

        @DECORATORS[order]
        def method(self, x):
            self.traces += 1
            if self.factor is None:
                self.factor = tf.Variable(self.start)
            return attend(x * self.factor)

    first, second = Lazy(1.0), Lazy(2.0)
    assert_attends(first.method)
    assert_attends(second.method, 2.0)
    traces = first.traces
    first.factor.assign(0.5)
    assert_attends(first.method, 0.5)
    assert first.traces == traces
    reference = weakref.ref(second)
    del second
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("order", ["above", pytest.param("below", marks=pytest.mark.slow)])
def test_a_modules_method_is_exported_fused_or_stock(order, tmp_path):
    traced = functools.partial(tf.function, input_signature=[SPEC])

    class Exported(Scaled):
        def serve(self, x):
            return self(x)

        serve = fuse(traced(serve)) if order == "above" else traced(fuse(serve))

    for backend in ("native", "reference"):
        with tf_fused.backend(backend):
            tf.saved_model.save(Exported(2.0), tmp_path)
        assert (b"TfFused" in (tmp_path / "saved_model.pb").read_bytes()) == (backend == "native")
    loaded = tf.saved_model.load(tmp_path)
    fused = fuse(loaded.serve)
    assert fused.input_signature == (SPEC,)
    assert_attends(fused.get_concrete_function(), 2.0)


def test_every_option_is_kept():
    options = {
        "experimental_implements": "my.Attention",
        "experimental_attributes": {"_noinline": True},
        "experimental_autograph_options": tf.autograph.experimental.Feature.ASSERT_STATEMENTS,
        "reduce_retracing": True,
    }

    def checked(x):
        # Only the AutoGraph option above makes an op of this statement.
        assert tf.size(x) > 0
        return attend(x)

    fused = fuse(tf.function(checked, **options))
    fused(X[:1])
    assert_attends(fused)
    traced = fused.get_concrete_function(X)
    assert traced.inputs[0].shape[0] is None
    attributes = traced.function_def.attr
    assert attributes["_noinline"].b and attributes["_implements"].s == b"my.Attention"
    with pytest.raises(tf.errors.InvalidArgumentError, match="assertion failed"):
        fused(X[:0])


def test_other_callables_keep_their_arguments_and_attributes():
    assert_same([on_the_kernel(fuse(functools.partial(attend, scale=2.0)), X)], [attend(X, 2.0)])
    for module in (Scaled(2.0), ScaledInAGraph(2.0)):
        fused = fuse(module)
        assert_attends(fused, 2.0)
        assert fused.trainable_variables[0] is module.factor
    assert fused.input_signature == (SPEC,)
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        _ = fused.absent
    concrete = module.__call__.get_concrete_function()
    fused = fuse(concrete)
    assert fused.structured_input_signature == concrete.structured_input_signature
    for size in (1, 3, 4):
        fused(tf.zeros([size, 20, 4]))
    assert_attends(fused, 2.0)
    assert fused.experimental_get_tracing_count() == 2


def test_a_subclass_of_tf_function_still_runs_its_own_call():
    class Doubling(tf.__internal__.function.Function):
        def __call__(self, x):
            return super().__call__(2 * x)

    assert_attends(fuse(Doubling(attend, "doubling")), 2.0)


def test_a_function_may_make_variables_as_a_tf_function_may():
    dense, optimizer, made = keras.layers.Dense(4), keras.optimizers.Adam(), []

    @fuse
    def step(x):
        with tf.init_scope():
            made.append(tf.constant(2.0) * 3)
        with tf.GradientTape() as tape:
            y = dense(x)
        variables = dense.trainable_variables
        optimizer.apply(tape.gradient(y, variables), variables)
        return attend(x)

    for _ in range(2):
        assert_attends(step)
    assert optimizer.iterations == 2 and made[0] == 6


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_reads_its_own_weights(duplicate):
    holder = Scaled(1.0)
    modules = holder, ScaledInAGraph(1.0), ScaledAndFused(1.0)
    holder.calls = fuse(holder), fuse(modules[1].__call__), modules[2].__call__
    for call in holder.calls:
        call(X)
    copies = duplicate(modules)
    for module, call in zip(copies, copies[0].calls, strict=True):
        module.factor.assign(2.0)
        assert_attends(call, 2.0)


def test_autograph_converts_a_lambda_and_has_nothing_to_say(monkeypatch):
    def twice(x):
        for _ in tf.range(2):
            x = attend(x)
        return x

    # This turns each of AutoGraph's warnings into an error.
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    fused = fuse(lambda x: twice(x))
    assert_same([on_the_kernel(tf.function(lambda y: fused(y)), X)], [twice(X)])
    assert tf_fused.fusion_report(lambda z: twice(z), X)[0].fused
    for other in (Scaled(1.0), functools.partial(attend)):
        assert_attends(fuse(other))


def typed_into_the_repl(source):
    names = {"attend": attend}
    exec(compile(source, "<stdin>", "exec"), names)
    return names["function"]


@pytest.mark.parametrize(
    "use",
    [
        lambda function: fuse(function)(X),
        lambda function: fuse(lambda x: function(x))(X),
        lambda function: tf.function(fuse(functools.partial(function)))(X),
        lambda function: tf_fused.fusion_report(function, X),
        lambda function: tf_fused.backend("reference")(fuse(function))(X),
    ],
    ids=["directly", "as a callee", "in a tf.function", "report", "reference"],
)
def test_autograph_does_not_warn_of_a_function_without_source(use, caplog):
    use(typed_into_the_repl("def function(x): return attend(x)"))
    assert not caplog.records
    # Outside `fuse`, the warning is TensorFlow's to give.
    tf.function(typed_into_the_repl("def function(x): return x")).get_concrete_function(X)
    assert "AutoGraph could not transform" in caplog.text


def test_autograph_warns_if_the_unconverted_function_then_fails(caplog):
    branches = typed_into_the_repl("def function(x): return attend(x) if x[0, 0, 0] > 0 else x")
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        fuse(branches)(X)
    assert caplog.text.count("AutoGraph could not transform") == 1


def test_a_function_with_nothing_to_fuse_is_warned_of_once(caplog):
    fuse(attend)(X)
    fused = fuse(tf.nn.relu)
    with tf_fused.backend("reference"):
        fused(X)
    assert not caplog.records
    fused(X), fused(X[:1])
    assert caplog.messages == ["fuse found nothing to fuse in relu, which runs as before"]


def test_the_report_traces_with_the_functions_signature():
    def function(x):
        assert x.shape[0] is None
        return attend(x)

    assert tf_fused.fusion_report(tf.function(function, [SPEC]), X)[0].fused


class CallsInAGraph(keras.Model):
    @tf.function(input_signature=[SPEC], experimental_attributes={"_noinline": True})
    def call(self, x):
        return attend(x)


def test_a_keras_call_that_is_a_tf_function_remains_one():
    model = CallsInAGraph()
    model(X)
    fuse(fuse(model))
    assert_attends(model)
    traced = model.call.get_concrete_function()
    assert traced.function_def.attr["_noinline"].b
    assert_attends(traced)
    assert_same([CallsInAGraph()(X)], [attend(X)])


class Decorated(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.pool, self.drop = keras.layers.GlobalAveragePooling1D(), keras.layers.Dropout(0.999)

    @fuse
    def call(self, x):
        self.add_loss(tf.reduce_sum(x))
        return attend(x), self.pool(x), self.drop(x)


@pytest.mark.filterwarnings("ignore:.*mask")
def test_a_decorated_keras_call_keeps_masks_losses_and_training():
    layer, padded = Decorated(), X * (tf.range(20.0) < 9)[:, None].numpy()

    def run(x, training):
        attended, pooled, dropped = layer(keras.layers.Masking()(x), training=training)
        return attended, pooled, *layer.losses, tf.math.count_nonzero(dropped) < 9

    expected = attend(padded), tf.reduce_mean(X[:, :9], 1), tf.reduce_sum(padded)
    for training in (False, True):
        assert_same(run(padded, training), [*expected, training])
    traced = tf.function(run, autograph=False)
    assert_same(on_the_kernel(traced, padded, True), [*expected, True])
    fuse(layer)
    assert_same(run(padded, False), [*expected, False])


@pytest.mark.slow
@pytest.mark.parametrize("order", DECORATORS)
def test_a_model_with_a_decorated_call_trains_and_exports(order, tmp_path):
    def trained(decorator):
        class Model(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = keras.layers.Dense(4, kernel_initializer="identity")
                # Keras cannot train a layer that a `tf.function` builds during `fit`.
                self.dense.build(X.shape)

            @decorator
            def call(self, x, training=False):
                return attend(self.dense(x))

        model = Model()
        model.compile("sgd", "mse")
        return model, model.fit(X, -X, epochs=3, verbose=0).history["loss"]

    model, losses = on_the_kernel(trained, DECORATORS[order])
    assert_same(losses, trained(lambda call: call)[1])
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_same([on_the_kernel(loaded.serve, X)], [model(X)])


def test_retracing_is_counted_for_each_function_as_without_fuse(caplog):
    functions = [tf.abs, tf.exp, tf.sin, tf.cos, functools.partial(tf.add, 1.0), lambda x: x]
    for function in functions:
        tf.function(fuse(function), autograph=False)(X)
    assert "tf.function retracing" not in caplog.text
    fused = fuse(lambda x: -x)
    for _ in functions:
        tf.function(fused, autograph=False)(X)
    assert "tf.function retracing" in caplog.text
