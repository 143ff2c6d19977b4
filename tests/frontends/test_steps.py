"""`fuse` on the loss and the metrics of Keras 3's `fit` and `evaluate`."""

import functools

import checks
import keras
import numpy as np
import pretend
import pytest
import tensorflow as tf
from fusion_checks import assert_same, live_ops

import tf_fused
from tf_fused.dispatch import Choice, Implementation
from tf_fused.fusion.patterns.cross_entropy import planning

WORDS = 13
_RANDOM = np.random.default_rng(0)
X, Y = _RANDOM.integers(WORDS, size=(2, 6, 5))
WEIGHTS = np.float32(_RANDOM.integers(3, size=(6, 5)))
Loss = functools.partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)


def language_model(kind=keras.Model, mask_zero=False, activation=None, dtype=None):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((5,), dtype="int32")
    x = keras.layers.Embedding(WORDS, 8, "normal", mask_zero=mask_zero, dtype=dtype)(tokens)
    head = keras.layers.Dense(WORDS, activation, bias_initializer="normal", dtype=dtype)
    return kind(tokens, head(x), name="model")


def compiled(model, loss=Loss, metrics=lambda _: ["accuracy"], optimizer=None, **options):
    optimizer = (optimizer or (lambda x: x))(keras.optimizers.SGD(0.5))
    model.compile(optimizer, loss(), weighted_metrics=metrics(model), **options)
    return model


def outcome(model, weights):
    # The last batch is smaller, so that the batch size is unknown in the trace.
    history = model.fit(X, Y, 4, sample_weight=weights, shuffle=False, verbose=0).history
    scores = model.evaluate(X, Y, 6, sample_weight=weights, verbose=0)
    return [*history.values(), scores, *model.get_weights()]


def train_ops(model, weights=WEIGHTS):
    data = [tf.TensorSpec([None, 5], x.dtype) for x in (X, Y, weights) if x is not None]
    step = tf.function(model.train_step, autograph=False)
    return live_ops(step.get_concrete_function(tuple(data)).graph)


def assert_trains_alike(make, fused=True, weights=WEIGHTS, tolerance=2e-5):
    model = tf_fused.fuse(make())
    assert_same(outcome(model, weights), outcome(make(), weights), tolerance)
    ops = train_ops(model, weights)
    heads = [op for op in ops if op.type == "TfFusedLinearCrossEntropy"]
    assert len(heads) == fused != any(op.type == "MatMul" for op in ops)
    return heads


def warnings_in(caplog):
    """Not TensorFlow's, which takes the many models of these tests for retracing."""
    return [x.getMessage() for x in caplog.records if x.name == "tf_fused"]


def argmax_accuracy(y, z):
    return tf.cast(tf.argmax(z, 2) == tf.cast(y, tf.int64), tf.float32)


class BuildsLate(keras.Metric):
    """It makes its variable in its first update, as Keras's F1 score does."""

    def update_state(self, y, z, sample_weight):
        if not self.variables:
            self.hits = self.add_variable((), "ones", name="hits")
        self.hits.assign_add(tf.reduce_sum(argmax_accuracy(y, z)))

    def result(self):
        return self.hits.value + 0


CASES = {
    "weights": ({}, {}),
    "xla": ({"mask_zero": True}, {"jit_compile": True, "loss": lambda: Loss(ignore_class=3)}),
    "ignore_class": ({}, {"loss": lambda: Loss(ignore_class=3, reduction="sum")}),
    "mask": ({"mask_zero": True}, {"loss": lambda: Loss(reduction="mean_with_sample_weight")}),
    "softmax": ({"activation": "softmax"}, {"loss": lambda: "sparse_categorical_crossentropy"}),
    "own metric": ({}, {"metrics": lambda _: [BuildsLate()], "steps_per_execution": 2}),
    "loss scaling": ({}, {"optimizer": keras.optimizers.LossScaleOptimizer}),
}


@pytest.mark.sweep(at_most=2)
@pytest.mark.parametrize("case", CASES)
def test_fit_runs_the_head_and_its_gradients_in_one_op(case, caplog):
    of_model, of_compile = CASES[case]
    (head,) = assert_trains_alike(lambda: compiled(language_model(**of_model), **of_compile))
    assert head.get_attr("with_dkernel") and head.get_attr("with_predictions")
    assert not warnings_in(caplog)


def test_fit_runs_the_stock_chunks_where_the_kernel_is_not_chosen(monkeypatch):
    chunks = Choice(Implementation.REFERENCE, "as on a GPU")
    monkeypatch.setattr(planning, "choose", lambda *_, **__: chunks)
    model = tf_fused.fuse(compiled(language_model(), jit_compile=True))
    assert_same(outcome(model, WEIGHTS), outcome(compiled(language_model()), WEIGHTS))
    types = {op.type for op in train_ops(model)}
    assert "StatelessWhile" in types and not {"MatMul", "TfFusedLinearCrossEntropy"} & types


def test_mixed_float16_keeps_its_type_and_scales_its_loss():
    def make():
        model = language_model(dtype="mixed_float16")
        return compiled(
            model, metrics=lambda _: None, optimizer=keras.optimizers.LossScaleOptimizer
        )

    (head,) = assert_trains_alike(make, tolerance=2**-10)
    assert head.inputs[0].dtype == tf.float16


def test_a_loss_without_a_reduction_is_fused():
    def make():
        return compiled(language_model(), lambda: Loss(reduction=None), lambda _: None)

    assert_trains_alike(make, weights=None)


def test_compile_may_come_after_fuse_and_predict_is_untouched(caplog):
    model, stock = compiled(tf_fused.fuse(language_model())), compiled(language_model())
    np.testing.assert_array_equal(model.predict(X, verbose=0), stock.predict(X, verbose=0))
    assert "TfFusedLinearCrossEntropy" in {op.type for op in train_ops(model)}
    assert not warnings_in(caplog)


@pytest.mark.parametrize("prepare", [tf_fused.fuse, lambda x: x], ids=["fused", "stock"])
@pytest.mark.parametrize("step", ["train_step", "test_step"])
def test_the_report_shows_the_head_of_a_step(prepare, step):
    data = tuple(map(tf.constant, (X, Y, WEIGHTS)))
    report = tf_fused.fusion_report(getattr(prepare(compiled(language_model())), step), data)
    assert [(x.kind, x.fused) for x in report] == [("cross_entropy", True)]


def test_a_train_step_that_is_fused_by_itself_runs_what_its_report_shows():
    model, stock = compiled(language_model()), compiled(language_model())
    step, data = tf_fused.fuse(model.train_step), tuple(map(tf.constant, (X, Y, WEIGHTS)))
    assert_same(step(data).values(), stock.train_step(data).values())
    assert_same(model.get_weights(), stock.get_weights())
    types = {op.type for op in live_ops(step.get_concrete_function(data).graph)}
    assert "TfFusedLinearCrossEntropy" in types


@pytest.mark.parametrize("reduction", ["sum", None])
def test_auto_trains_a_wide_head_on_the_op_if_that_takes_three_products(monkeypatch, reduction):
    pretend.no_gpu(monkeypatch)
    layers = [keras.Input((5,)), keras.layers.Embedding(WORDS, 129), keras.layers.Dense(1000)]
    model = compiled(keras.Sequential(layers), lambda: Loss(reduction=reduction), lambda _: None)
    data = tuple(map(tf.constant, (X, Y, WEIGHTS)))
    with tf_fused.backend("auto"):
        (train,) = tf_fused.fusion_report(model.train_step, data)
        (test,) = tf_fused.fusion_report(model.test_step, data)
    assert test.fused and (train.fused if reduction else train.is_for_speed)


def reads_the_trained_bias(model):
    return [lambda y, z: argmax_accuracy(y, z) + model.layers[-1].bias[0]]


class HoldsTheTrainedBias(keras.metrics.Sum):
    def __init__(self, model):
        super().__init__(name="bias")
        self.bias = model.layers[-1].bias

    def update_state(self, y, z, sample_weight):
        super().update_state(argmax_accuracy(y, z) + self.bias[0])


class ReadsLogitsLate(keras.Model):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return super().compute_metrics(x, y, y_pred) | {"largest": tf.reduce_max(y_pred)}


class OwnStep(keras.Model):
    def train_step(self, data):
        return super().train_step(data)


STAYING = {
    "top 5": (keras.Model, lambda _: ["sparse_top_k_categorical_accuracy"]),
    "a metric that must follow the optimizer": (keras.Model, reads_the_trained_bias),
    "one that holds a weight": (keras.Model, lambda model: [HoldsTheTrainedBias(model)]),
    "own compute_metrics": (ReadsLogitsLate, lambda _: None),
    "own train_step": (OwnStep, lambda _: ["accuracy"]),
}


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize("case", STAYING)
def test_a_step_that_may_read_the_logits_stays_stock_and_warns(case, caplog):
    kind, metrics = STAYING[case]
    weights = None if case == "top 5" else WEIGHTS
    assert_trains_alike(lambda: compiled(language_model(kind), metrics=metrics), False, weights)
    (warning,) = warnings_in(caplog)
    assert "cross_entropy  the logits are" in warning


class TrainsItsWeights(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight, training=True):
        weights = sample_weight * tf.exp(self.layers[-1].bias[:5])
        return super().compute_loss(x, y, y_pred, weights, training)


def test_sample_weights_that_are_trained_keep_their_gradient():
    assert_trains_alike(lambda: compiled(language_model(TrainsItsWeights)))


class AddsItsLoss(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = language_model()

    def call(self, tokens):
        logits = self.inner(tokens)
        self.add_loss(Loss()(tokens[:, ::-1], logits))
        return logits


def test_a_loss_that_the_model_adds_is_fused_though_it_returns_its_logits():
    assert_trains_alike(lambda: compiled(AddsItsLoss(), lambda: None))


class ComputesItsLoss(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight, training=True):
        return tf.reduce_sum(y_pred)


# Code that is run from a string belongs to no module.
WITHOUT_A_MODULE = eval("lambda y, z: z[..., 0]", {})


@pytest.mark.parametrize(
    ("kind", "loss"), [(keras.Model, WITHOUT_A_MODULE), (ComputesItsLoss, None)]
)
def test_that_there_is_nothing_to_fuse_is_said_after_the_loss(kind, loss, caplog):
    model = compiled(tf_fused.fuse(language_model(kind)), lambda: loss, lambda _: [])
    model.predict(X, verbose=0)
    assert not warnings_in(caplog)
    model.train_on_batch(X, Y)
    assert warnings_in(caplog) == ["fuse found nothing to fuse in model, which runs as before"]


_PEAKS = """
import os
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
import keras, numpy as np, tensorflow as tf, tf_fused

tokens = np.random.default_rng(0).integers(8192, size=(4, 1024))
for prepare, jit_compile in (lambda x: x, False), (tf_fused.fuse, False), (tf_fused.fuse, True):
    model = prepare(keras.Sequential([keras.layers.Embedding(8192, 8), keras.layers.Dense(8192)]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, weighted_metrics=["accuracy"], jit_compile=jit_compile)
    for step in model.train_on_batch, model.test_on_batch:
        tf.config.experimental.reset_memory_stats("CPU:0")
        step(tokens, tokens, np.ones(tokens.shape, "float32"))
        print(tf.config.experimental.get_memory_info("CPU:0")["peak"] / (tokens.size * 8192 * 4))
"""


@pytest.mark.slow
def test_the_logits_are_never_stored_even_with_an_accuracy():
    shares_of_the_logits = list(map(float, checks.output_of("-c", _PEAKS).split()))
    stock, fused = shares_of_the_logits[:2], shares_of_the_logits[2:]
    assert min(stock) > 1 and len(fused) == 4 and max(fused) < 0.25, shares_of_the_logits


_REPLICAS = """
import sys
sys.path += ["tests/frontends", "tests/support"]
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import routes, test_steps as steps, tf_fused

def outcome(prepare):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = prepare(steps.compiled(steps.language_model()))
    data = tf.data.Dataset.from_tensors((steps.X, steps.Y, steps.WEIGHTS)).repeat(2)
    history = model.fit(data, shuffle=False, verbose=0).history
    return [*history.values(), *model.get_weights()]

with tf_fused.backend("native"), routes.recorded() as taken:
    steps.assert_same(outcome(tf_fused.fuse), outcome(lambda x: x))
print(sorted(taken))
"""


@pytest.mark.slow
def test_each_replica_fuses_its_head():
    assert "cross entropy backward: scales" in checks.output_of("-c", _REPLICAS)
