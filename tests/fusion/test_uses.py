"""Which tensors count as used, and that each keeps its value and its gradient."""

import contextvars
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusion_checks import (
    assert_same,
    assert_unchanged,
    live_ops,
    random,
    results_and_gradients,
)
from tensorflow.python.framework import op_callbacks

import tf_fused
from tf_fused.fusion import PATTERNS, Region
from tf_fused.fusion.analysis import reach

X = random(2, 20, 4)
KEPT = []
IN_CONTEXT = contextvars.ContextVar("kept")
OWNER = tf.Module()
WEAK = weakref.ref(OWNER)
OTHER_MODULE = types.ModuleType("recorder")
exec("kept = []\ndef keep(x): kept.append(x)", vars(OTHER_MODULE))


def weights_of(x, keys=None):
    return tf.nn.softmax(x @ (tf.linalg.matrix_transpose(tf.cos(x)) if keys is None else keys))


def attend(x):
    return weights_of(x) @ x


class Keeping(keras.layers.Layer):
    def __init__(self, keep, which):
        super().__init__()
        self.keep, self.which = keep, which

    def call(self, x, notes):
        keys = tf.transpose(tf.cos(x), [0, 2, 1])
        weights = weights_of(x, keys)
        return weights @ x, self.keep(self, notes, {"keys": keys, "weights": weights}[self.which])


def in_a_closure():
    kept = []
    return lambda layer, notes, x: kept.append(x), lambda *_: kept.pop()


PLACES = {
    "results": (lambda layer, notes, x: x, lambda layer, notes, result: result),
    "attribute": (lambda layer, _, x: setattr(layer, "kept", x), lambda layer, *_: layer.kept),
    "argument": (lambda _, notes, x: setattr(notes, "x", x), lambda _, notes, __: notes.x),
    "closure": in_a_closure(),
    "global": (lambda layer, notes, x: KEPT.append(x), lambda *_: KEPT.pop()),
    "another module": (lambda *x: OTHER_MODULE.keep(x[2]), lambda *_: OTHER_MODULE.kept.pop()),
    "context": (lambda *x: IN_CONTEXT.get().append(x[2]), lambda *_: IN_CONTEXT.get().pop()),
    "weak reference": (lambda *x: setattr(WEAK(), "kept", x[2]), lambda *_: WEAK().kept),
    "collection": (
        lambda *x: tf.compat.v1.add_to_collection("kept", x[2]),
        lambda *_: tf.compat.v1.get_collection("kept")[-1],
    ),
}


@pytest.mark.parametrize("which", ["keys", "weights"])
@pytest.mark.parametrize("place", PLACES)
def test_a_tensor_that_the_program_holds_keeps_its_gradient(place, which):
    keep, fetch = PLACES[place]
    IN_CONTEXT.set([])

    def gradients(layer):
        def step(x):
            notes = types.SimpleNamespace()
            with tf.GradientTape() as tape:
                tape.watch(x)
                y, result = layer.call(x, notes)
                loss = y**2
            return tape.gradient(loss, [x, fetch(layer, notes, result)])

        traced = tf.function(step, autograph=False).get_concrete_function(X)
        return traced(X), "Softmax" in {op.type for op in live_ops(traced.graph)}

    actual, is_stock = gradients(tf_fused.fuse(Keeping(keep, which)))
    assert_same(actual, gradients(Keeping(keep, which))[0])
    assert is_stock == (which == "weights")


@tf.RegisterGradient("TripledTranspose")
def tripled_transpose(op, upstream):
    return 3 * tf.transpose(upstream, tf.math.invert_permutation(op.inputs[1])), None


@tf.RegisterGradient("TripledIdentity")
def tripled_identity(op, upstream):
    return 3 * upstream


def test_an_op_with_its_own_gradient_is_not_bypassed():
    def function(x):
        graph = tf.compat.v1.get_default_graph()
        with graph.gradient_override_map({"Transpose": "TripledTranspose"}):
            keys = tf.transpose(tf.cos(x), [0, 2, 1])
        with graph.gradient_override_map({"Identity": "TripledIdentity"}):
            return weights_of(x, keys) @ x

    stock = tf.function(function)
    assert tf_fused.fusion_report(function, X)[0].fused
    assert_same(*(results_and_gradients(f, [X]) for f in (tf_fused.fuse(stock), stock)))


def fused_in_this_trace(function, *args):
    with Region(PATTERNS, lambda report: None) as region:
        return region.finish(function(*args), function, args)


@pytest.mark.parametrize("skipped", ["keys", "logits"])
def test_an_op_that_a_tape_skipped_passes_no_gradient(skipped):
    def site(x, tape):
        keys, logits = tf.cos(x), None
        if skipped == "logits":
            logits = tf.matmul(x, keys, transpose_b=True)
        with tape.stop_recording():
            made = tf.transpose(keys, [0, 2, 1]) if logits is None else logits / 2
        return (weights_of(x, made) if logits is None else tf.nn.softmax(made)) @ x

    def gradient(run):
        with tf.GradientTape() as tape:
            tape.watch(x := tf.identity(X))
            y = run(site, x, tape) ** 2
        return tape.gradient(y, [x])

    runs = fused_in_this_trace, lambda function, *args: function(*args)
    assert_same(*(tf.function(gradient, autograph=False)(run) for run in runs))


def test_a_tape_that_has_closed_differentiates_the_draws_that_were_used():
    def site(values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            return tape, tf.nn.dropout(weights_of(X), 0.5) @ values

    @tf.function(autograph=False)
    def function(values):
        tape, weights = fused_in_this_trace(site, values)
        return weights, tape.gradient(weights, values)

    weights, gradient = function(tf.eye(20, batch_shape=[2]))
    assert_same([gradient[..., 0]], [tf.reduce_sum(weights, 1)])


def dropping(x, values):
    return tf.nn.experimental.stateless_dropout(weights_of(x), 0.5, [1, 2]) @ values


INNER = tf.function(dropping)
RECOMPUTED = {
    "directly": dropping,
    "in a function": lambda x, values: INNER(x, values),
    "in a branch": lambda x, values: tf.cond(
        x[0, 0, 0] < 9, lambda: INNER(x, values), lambda: values
    ),
}


@pytest.mark.parametrize("is_outside", [True, False], ids=["fused outside", "fused inside"])
@pytest.mark.parametrize("site", RECOMPUTED.values(), ids=RECOMPUTED)
def test_seeded_dropout_draws_the_same_in_both_passes(site, is_outside):
    if is_outside:
        function = tf_fused.fuse(lambda *inputs: tf.recompute_grad(site)(*inputs))
    else:
        inner = tf.recompute_grad(lambda *inputs: fused_in_this_trace(site, *inputs))
        function = tf.function(lambda *inputs: inner(*inputs), autograph=False)
    values = tf.eye(20, batch_shape=[2])
    with tf.GradientTape() as tape:
        tape.watch(values)
        weights = function(X, values)
    assert_same([tape.gradient(weights, values)[..., 0]], [tf.reduce_sum(weights, 1)])


def test_recomputation_without_arguments_draws_the_same():
    values = tf.Variable(tf.eye(20, batch_shape=[2]))
    function = tf_fused.fuse(lambda: tf.recompute_grad(lambda: dropping(X, values))())
    with tf.GradientTape() as tape:
        weights = function()
    assert_same([tape.gradient(weights, values)[..., 0]], [tf.reduce_sum(weights, 1)])


def test_recomputation_by_hand_draws_the_same():
    def function(x, values):
        return dropping(x, values), results_and_gradients(dropping, [x, values])[0]

    assert_same(*([x] for x in tf_fused.fuse(function)(X, tf.eye(20, batch_shape=[2]))))


def test_a_custom_gradient_after_the_site_does_not_enclose_it():
    assert tf_fused.fusion_report(lambda x: tf.nn.silu(dropping(x, x)), X)[0].fused


@pytest.mark.parametrize(
    "site", [dropping, lambda x, v: weights_of(x) @ v], ids=["dropout", "plain"]
)
def test_a_tangent_is_a_use(site):
    @tf.function(autograph=False)
    def function(values):
        with tf.autodiff.ForwardAccumulator(values, values) as accumulator:
            y = fused_in_this_trace(site, X, values)
        return y, accumulator.jvp(y)

    traced = function.get_concrete_function(X)
    assert_same(*([x] for x in traced(X)))
    assert "TfFusedAttention" not in {op.type for op in live_ops(traced.graph)}


def test_a_loss_that_keras_keeps_out_of_sight_has_the_results_draws():
    class Penalising(keras.layers.Layer):
        def call(self, x):
            weights = tf.nn.dropout(weights_of(x), 0.5)
            self.add_loss(tf.reduce_sum(weights))
            return weights @ tf.ones([2, 20, 1])

    layer = tf_fused.fuse(Penalising())
    layer(X)
    y, _, losses = tf.function(lambda x: layer.stateless_call([], [], x, return_losses=True))(X)
    assert_same([tf.reduce_sum(y)], losses[-1:])


def test_another_op_callback_may_come_first(request):
    def silent(*_, **__):
        return None

    op_callbacks.add_op_callback(silent)
    request.addfinalizer(lambda: op_callbacks.remove_op_callback(silent))
    assert_unchanged(attend, [X])


def test_learned_keys_are_no_dense_layer():
    keys = tf.Variable(random(9, 4))
    assert_unchanged(lambda x: tf.nn.softmax(tf.matmul(x, keys, transpose_b=True)) @ keys, [X])


def with_a_reader(read):
    def function(x):
        weights = weights_of(x)
        return weights @ x * read(weights)

    return function


READERS = {
    "dropped": lambda w: (tf.reshape(w, [-1, 20]) ** 2, 1.0)[1],
    "shape": lambda w: tf.cast(tf.shape(w)[1] + tf.size(w), w.dtype),
    "shape of a reshape": lambda w: tf.cast(tf.shape(tf.reshape(w, [-1, 2]))[0], w.dtype),
    "ones": lambda w: tf.reduce_sum(tf.ones_like(w[0])),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_reader_that_needs_no_values_is_no_use(read):
    assert_unchanged(with_a_reader(read), [X], known=False)


@pytest.mark.parametrize(
    "read",
    [
        lambda w: (tf.debugging.check_numerics(w, "weights"), 1.0)[1],
        lambda w: tf.cast(tf.shape(tf.pad(w, [[1, 1]] * 3))[0], w.dtype),
    ],
    ids=["an effect", "a shape that is not understood"],
)
def test_a_reader_that_makes_the_stock_ops_run_is_a_use(read):
    assert_unchanged(with_a_reader(read), [X], fused=False, known=False)


def test_a_site_whose_result_is_dropped_is_not_reported():
    assert not tf_fused.fusion_report(lambda x: (attend(x), x)[1], X)


@pytest.mark.parametrize("is_last", [True, False], ids=["its result", "further ops"])
def test_an_imported_graph_is_fused(is_last):
    with tf.Graph().as_default() as graph:
        result = attend(tf.compat.v1.placeholder(tf.float32, [None, 20, 4], "x"))

    def function(x):
        (y,) = tf.graph_util.import_graph_def(graph.as_graph_def(), {"x:0": x}, [result.name])
        return y if is_last else 2 * y

    assert [x.fused for x in tf_fused.fusion_report(function, X)] == [True]
    fused = tf_fused.fuse(function)
    assert "Softmax" not in {op.type for op in live_ops(fused.get_concrete_function(X).graph)}
    assert_same(*(results_and_gradients(f, [X]) for f in (fused, tf.function(function))))


def test_an_imported_branch_of_tensorflow_1_stays_stock():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, X.shape, "x")
        tf.compat.v1.disable_control_flow_v2()
        try:
            result = tf.cond(x[0, 0, 0] < 9, lambda: attend(attend(x)), lambda: x)
        finally:
            tf.compat.v1.enable_control_flow_v2()

    def function(x):
        return tf.graph_util.import_graph_def(graph.as_graph_def(), {"x:0": x}, [result.name])

    assert_same(tf_fused.fuse(function)(X), [attend(attend(X))])
    assert "control flow" in tf_fused.fusion_report(function, X)[0].reason


def test_eager_ops_may_run_during_the_trace():
    def function(x):
        with tf.init_scope():
            weight = tf.ones([4, 4]) @ tf.eye(4)
        return attend(x @ weight / 4)

    assert_unchanged(function, [X])


LOOK_ALIKES = {
    "a router": lambda x: tf.einsum(
        "bte,bted->btd", tf.nn.softmax(x @ x[0, :4]), x[..., None] * x[..., None, :]
    ),
    "a router with a mask": lambda x: (tf.nn.softmax(x @ np.eye(4, dtype="f")) * x) @ x[:, :4],
    "one key": lambda x: tf.nn.softmax(tf.matmul(x, x[:, :1], transpose_b=True)) @ x[:, :1],
}


@pytest.mark.parametrize("function", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_is_neither_reported_nor_warned_of(function, caplog):
    assert not tf_fused.fusion_report(function, X)
    assert_same([tf_fused.fuse(function)(X)], [function(X)])
    assert not caplog.records


@pytest.mark.parametrize("option", ["auto_mixed_precision", "auto_mixed_precision_onednn_bfloat16"])
def test_grapplers_mixed_precision_keeps_float32_sites(option, request):
    tf.config.optimizer.set_experimental_options({option: True})
    request.addfinalizer(lambda: tf.config.optimizer.set_experimental_options({option: False}))
    assert "auto_mixed_precision" in tf_fused.fusion_report(attend, X)[0].reason
    assert tf_fused.fusion_report(attend, tf.cast(X, tf.bfloat16))[0].fused
    layer = tf_fused.fuse(keras.layers.MultiHeadAttention(2, 4))
    layer(X, X)
    graph = tf.function(lambda x: layer(x, x)).get_concrete_function(X).graph
    assert "TfFusedAttention" not in {op.type for op in live_ops(graph)}


def test_the_search_for_held_tensors_stays_within_the_layer(monkeypatch):
    """Or each layer's call would walk the whole model, and a trace would take quadratic time."""

    class Attending(keras.layers.Layer):
        def call(self, x):
            return attend(x)

    def visits(depth):
        x = y = keras.Input(X.shape[1:])
        for _ in range(depth):
            y = Attending()(y)
        layer, visited = tf_fused.fuse(keras.Model(x, y)).layers[1], []
        with monkeypatch.context() as patch:
            held_by = reach._held_by
            patch.setattr(reach, "_held_by", lambda x: visited.append(x) or held_by(x))
            tf.function(layer, autograph=False).get_concrete_function(X)
        return len(visited)

    assert 0 < visits(8) < 1.1 * visits(1)
