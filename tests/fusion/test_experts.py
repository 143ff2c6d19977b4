"""`fuse` on functions that run every expert on every token, and weigh the results."""

import cProfile

import keras
import numpy as np
import pretend
import pytest
import tensorflow as tf
from fusion_checks import assert_same, live_ops, random, results_and_gradients

import tf_fused
from tf_fused.fusion.analysis.operations import BROADCASTING, UNARY
from tf_fused.fusion.patterns.experts import repeating

OURS = "TfFusedExpertMatmul"
# As many tokens as experts, so that no size tells the two apart.
T, E, K, C, M = 5, 5, 2, 3, 4
INPUTS = [random(T, C), random(C, E), random(E, C, M), random(E, M, C), random(E, M)]


def top(logits):
    return tf.math.top_k(tf.nn.softmax(logits), K)


def one_hot(logits):
    shares, index = top(logits)
    return tf.reduce_sum(tf.one_hot(index, logits.shape[-1]) * shares[..., None], -2)


def is_chosen(logits):
    return tf.reduce_any(top(logits)[1][..., None] == tf.range(E), 1)


def pairs(index):
    rows = tf.broadcast_to(tf.range(tf.shape(index)[0])[:, None], tf.shape(index))
    return tf.stack([rows, index], -1)


def scattered(logits, coordinates=pairs):
    shares, index = top(logits)
    places = coordinates(index)
    return tf.scatter_nd(places, tf.reshape(shares, tf.shape(places)[:-1]), tf.shape(logits))


def flat_pairs(index):
    return tf.stack([tf.repeat(tf.range(tf.shape(index)[0]), K), tf.reshape(index, [-1])], 1)


def scattered_logits(logits, fill=-np.inf):
    largest, index = tf.math.top_k(logits, K)
    blank = tf.fill(tf.shape(logits), fill)
    return tf.nn.softmax(tf.tensor_scatter_nd_update(blank, pairs(index), largest))


def renormalized(logits):
    weights = tf.nn.softmax(logits) * tf.reduce_max(tf.one_hot(top(logits)[1], E), 1)
    return weights / tf.reduce_sum(weights, -1, keepdims=True)


def first_and_second(logits):
    first, second = (tf.one_hot(tf.argmax(x, -1), E) for x in (logits, logits * logits))
    return first * logits + second * 3


def any_index(logits):
    index = tf.constant([[0, 0], [-1, 2], [4, 5], [3, 1], [7, 7]])
    return tf.einsum("tk,tke->te", logits[:, :K], tf.one_hot(index, E))


def mixture(route=one_hot, step=lambda h, b: tf.nn.silu(h), end=lambda y, weights: y):
    def function(x, router, up, down, bias):
        weights = route(x @ router)
        hidden = step(tf.einsum("tc,ecm->etm", x, up), bias[:, None])
        results = tf.einsum("etm,emc->etc", hidden, down)
        return end(tf.reduce_sum(results * tf.transpose(weights)[..., None], 0), weights)

    return function


def tokens_first(x, router, up, down, bias):
    hidden = tf.nn.relu(tf.tensordot(x, up, [[1], [1]]) + bias)
    return tf.einsum("te,tec->ct", one_hot(x @ router), tf.einsum("tem,emc->tec", hidden, down))


def weighted_early(x, router, up, down, bias):
    return tf.einsum("te,etm,emc->tc", one_hot(x @ router), tf.tanh(x @ up), down)


def tiled(x, router, up, down, bias):
    copies = tf.reshape(tf.tile(x, [E, 1]), [E, -1, C])
    results = tf.matmul(tf.matmul(copies, down, transpose_b=True), tf.transpose(up, [0, 2, 1]))
    weights = one_hot(x @ router)[:, None]
    return tf.squeeze(weights @ tf.transpose(results, [1, 0, 2]), 1)


def merged(x, router, up, down, bias):
    hidden = tf.einsum("tc,ecm->tem", x, up) * one_hot(x @ router)[..., None]
    return tf.reshape(hidden, [-1, E * M]) @ tf.reshape(down, [E * M, C])


def side_by_side(x, router, up, down, bias):
    hidden = tf.reshape(x @ tf.reshape(up, [C, E * M]), [-1, E, M])
    return tf.reduce_sum(hidden * one_hot(x @ router)[..., None], 1)


def weighted_tokens(x, router, up, down, bias):
    hidden = tf.einsum("te,tc->etc", one_hot(x @ router), x) @ up
    return tf.reduce_sum((hidden * tf.sigmoid(hidden)) @ down, 0)


def one_choice_for_all(x, router, up, down, bias):
    weights = one_hot(tf.reduce_mean(x @ router, 0))
    return tf.einsum("e,etm->tm", weights, tf.nn.gelu(x @ up))


def low_rank_update(x, router, up, down, bias):
    kernels = tf.tanh(up + tf.nn.l2_normalize(random(E, C, 2) @ random(E, 2, M), 1))
    return mixture()(x, router, kernels, down, bias)


def heads(x, router, up, down, bias):
    hidden = tf.einsum("tc,echd->tehd", x, tf.reshape(up, [E, C, 2, 2]))
    return tf.einsum("te,tehd->thd", one_hot(x @ router), tf.tanh(hidden))


def one_choice_with_tokens_last(x, router, up, down, bias):
    hidden = tf.tanh(tf.einsum("tc,ecm->emt", x[1:], up) + bias[..., None])
    return tf.einsum("e,emt->mt", one_hot(tf.reduce_mean(x @ router, 0)), hidden)


def layer_norm(h, b):
    mean, variance = tf.nn.moments(h, [-1], keepdims=True)
    return (h - mean) * tf.math.rsqrt(variance + 0.1) * b


def gated(h, b):
    gate, value = tf.split(h + b, 2, -1)
    return tf.nn.silu(gate) * value


def halves(step):
    def function(x, router, up, down, bias):
        return mixture(step=step)(x, router, up, down[:, : M // 2], bias)

    return function


def dropout(h, b):
    return tf.nn.experimental.stateless_dropout(h, 0.5, [1, 2], "philox")


def traced(function, known=True, **options):
    specs = [tf.TensorSpec(x.shape) for x in INPUTS]
    specs[0] = specs[0] if known else tf.TensorSpec([None, C])
    return tf.function(function, specs, autograph=False, **options)


def fused_like_stock(function, known=True, inputs=INPUTS, **options):
    """Returns the ops that run."""
    fused = tf_fused.fuse(traced(function, known, **options))
    assert_same(results_and_gradients(fused, inputs), results_and_gradients(function, inputs))
    return live_ops(fused.get_concrete_function().graph)


def report_of(function):
    return [x for x in tf_fused.fusion_report(function, *INPUTS) if x.kind == "experts"]


FUSED = {
    "one-hot": mixture(),
    "scatter": mixture(scattered),
    "flat scatter": mixture(lambda z: scattered(z, flat_pairs)),
    "softmax of a scatter": mixture(scattered_logits),
    "softmax of a mask": mixture(lambda z: tf.nn.softmax(tf.where(~is_chosen(z), -np.inf, z))),
    "an added mask": mixture(lambda z: tf.nn.softmax(z + tf.where(is_chosen(z), 0.0, -np.inf))),
    "a capacity": mixture(lambda z: tf.where(tf.cumsum(tf.sign(one_hot(z))) > 2, 0.0, one_hot(z))),
    "mask": mixture(lambda z: tf.where(is_chosen(z), z, 0.0)),
    "renormalized": mixture(renormalized),
    "two choices": mixture(first_and_second),
    "repeats and experts that do not exist": mixture(any_index),
    "weights in another loss": mixture(end=lambda y, weights: y + tf.reduce_sum(weights**2)),
    "split": halves(gated),
    "slices": halves(lambda h, b: h[..., ::2] * tf.slice(h, [0, 0, 1], [-1, -1, 2])),
    "a product read twice": mixture(step=lambda h, b: (h + b) * h),
    "scales": mixture(step=lambda h, b: h * b * b[..., :1] + b[0]),
    "a layer norm": mixture(step=layer_norm),
    "unit length": mixture(step=lambda h, b: tf.nn.l2_normalize(h, -1)),
    "dropout": mixture(step=dropout),
    "a shared matrix": mixture(step=lambda h, b: h @ b[:M, 0] + b),
    **{x.__name__: x for x in (tokens_first, weighted_early, tiled, merged, side_by_side)},
    **{x.__name__: x for x in (weighted_tokens, one_choice_for_all, low_rank_update)},
    **{x.__name__: x for x in (heads, one_choice_with_tokens_last)},
}


@pytest.mark.sweep
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("case", FUSED)
def test_a_mixture_is_fused_however_it_is_written(case, known):
    ops = fused_like_stock(FUSED[case], known)
    assert OURS in {op.type for op in ops}
    # No product takes all kernels any more.
    products = [op for op in ops if "MatMul" in op.type or op.type == "Einsum"]
    assert not [x for op in products for x in op.inputs if x.shape.num_elements() == E * C * M]


@pytest.mark.parametrize("function", [mixture(), tokens_first, tiled, merged])
def test_kernels_are_read_in_place(function):
    graph = tf_fused.fuse(traced(function)).get_concrete_function().graph
    kernels = [op.inputs[1] for op in live_ops(graph) if op.type == OURS]
    assert [x.op.type for x in kernels] == ["Placeholder"] * 2


@pytest.mark.parametrize("tokens", [0, 1])
def test_no_token_or_one_under_xla_and_without(tokens):
    inputs = [INPUTS[0][:tokens], *INPUTS[1:]]
    fused_like_stock(halves(gated), False, inputs, jit_compile=bool(tokens))


@pytest.mark.slow
def test_tokens_that_may_yet_broadcast_have_a_gradient_in_a_loop_under_xla():
    def loop(x, logits):
        def turn(y):
            mixed = tf.einsum("te,etm->tm", one_hot(logits), x @ INPUTS[2])
            return [y + tf.ensure_shape(mixed, [T, M])]

        return tf.while_loop(lambda _: True, turn, [tf.zeros([T, M])], maximum_iterations=2)

    inputs, fused = [INPUTS[0], random(T, E)], tf_fused.fuse(loop).python_function
    specs = [tf.TensorSpec([None, x.shape[1]]) for x in inputs]
    compiled = tf.function(input_signature=specs, autograph=False, jit_compile=True)
    ours = compiled(lambda *xs: results_and_gradients(fused, xs))
    stock = compiled(lambda *xs: results_and_gradients(loop, xs))
    assert_same(ours(*inputs), stock(*inputs))
    assert OURS in str(ours.get_concrete_function().graph.as_graph_def())


def test_the_gradient_of_a_scale_for_each_expert_is_dense():
    scales = tf.Variable(INPUTS[4])
    fused = tf_fused.fuse(traced(mixture(step=lambda h, b: h * scales[:, None])))
    with tf.GradientTape() as tape:
        result = fused(*INPUTS)
    assert isinstance(tape.gradient(result, scales), tf.Tensor)


def test_the_nans_of_an_expert_that_no_token_chose_reach_nothing():
    function = mixture(lambda z: one_hot(z - [0, 0, 0, 0, 1e3]), lambda h, b: (h + b) * b)
    spoiled = [*INPUTS[:2], *(tf.concat([x[:-1], np.nan * x[-1:]], 0) for x in INPUTS[2:])]
    fused = tf_fused.fuse(traced(function))
    assert_same(results_and_gradients(fused, spoiled), results_and_gradients(function, INPUTS))


@tf.custom_gradient
def doubling(x):
    return tf.identity(x), lambda upstream: 2 * upstream


def by_threshold(logits):
    return tf.where(logits >= tf.math.top_k(logits, K)[0][:, -1:], logits, 0.0)


def returns_the_hidden_units(*inputs):
    kept = []
    return [mixture(step=lambda h, b: kept.append(h) or tf.nn.silu(h))(*inputs), *kept]


STAYING = {
    "mix tokens or experts": mixture(step=lambda h, b: tf.cumsum(h, 1)),
    "read in two orders": mixture(step=lambda h, b: h * tf.transpose(h, [1, 0, 2])),
    "mixes tokens or experts": mixture(step=lambda h, b: tf.transpose(h, [1, 0, 2])),
    "it mixes tokens": mixture(step=lambda h, b: tf.einsum("etm,fe->ftm", h, random(E, E))),
    "tokens or experts": mixture(step=lambda h, b: tf.einsum("etm,st->esm", h, random(T, T))),
    "also used by Mean": mixture(step=lambda h, b: h - tf.reduce_mean(h, 0)),
    "reduces other axes": mixture(step=lambda h, b: h - tf.reduce_mean(h, 1, True)),
    "two orders": mixture(step=lambda h, b: h - tf.reduce_mean(h, [1, 2], True)),
    "cuts another axis": mixture(step=lambda h, b: h[::-1]),
    "a gradient of its own": mixture(step=lambda h, b: doubling(h)),
    "a gradient of their own": mixture(lambda z: doubling(one_hot(z))),
    "their gradient needs every expert": mixture(end=lambda y, weights: [y, weights]),
    "all experts are returned or kept": returns_the_hidden_units,
    "a tie lets more experts pass": mixture(by_threshold),
    "and not -inf": mixture(lambda z: scattered_logits(z, -3.0)),
}


@pytest.mark.sweep(at_most=6)
@pytest.mark.parametrize("reason", STAYING)
def test_a_mixture_that_the_op_cannot_serve_stays_stock(reason):
    assert OURS not in {op.type for op in fused_like_stock(STAYING[reason])}
    (entry,) = report_of(STAYING[reason])
    assert reason in entry.reason


def straight_through(logits):
    return tf.stop_gradient(one_hot(logits) - logits) + logits


LOOK_ALIKES = {
    "soft": mixture(tf.nn.softmax),
    "a floor": mixture(lambda z: one_hot(z) + 0.1),
    "an added finite mask": mixture(lambda z: tf.nn.softmax(z + tf.where(is_chosen(z), 0.0, -9.0))),
    "smoothed": mixture(lambda z: tf.one_hot(tf.argmax(z, -1), E, 0.9, 0.1)),
    "straight through": mixture(straight_through),
    "experts choose tokens": mixture(lambda z: tf.transpose(one_hot(tf.transpose(z)))),
    "a scatter to other tokens": mixture(lambda z: scattered(z, lambda x: pairs(x) * [0, 1])),
    "a table": lambda x, router, up, down, bias: one_hot(x @ router) @ bias,
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_a_look_alike_gets_no_entry(case):
    assert not report_of(LOOK_ALIKES[case])


def test_each_elementwise_op_can_be_repeated():
    def check():
        for op_type in (*UNARY, *BROADCASTING):
            dtype = {"Logi": tf.bool, "Bitw": tf.int32}.get(op_type[:4], tf.float32)
            inputs = [tf.ones([2], dtype)] * (1 + (op_type in BROADCASTING))
            attributes = {"Cast": {"DstT": tf.float16}, "LeakyRelu": {"alpha": 0.5}}.get(
                op_type, {}
            )
            if op_type == "SelectV2":
                inputs.insert(0, inputs[0] > 0)
            values = {k: _attribute(x) for k, x in attributes.items()}
            op = inputs[0].graph.create_op(op_type, inputs, attrs=values | _types(op_type, inputs))
            again = repeating.elementwise(op)(*inputs).op
            assert (again.type, again.node_def.attr) == (op.type, op.node_def.attr)

    tf.function(check, autograph=False).get_concrete_function()


def _attribute(value):
    kind = tf.compat.v1.AttrValue
    return kind(type=value.as_datatype_enum) if isinstance(value, tf.DType) else kind(f=value)


def _types(op_type, inputs):
    name = "SrcT" if op_type == "Cast" else "T"
    return {} if op_type.startswith("Logical") else {name: _attribute(inputs[-1].dtype)}


class Experts(keras.layers.Layer):
    def call(self, x, weights):
        hidden = tf.nn.silu(x @ INPUTS[2])
        return tf.einsum("te,etm->tm", weights, hidden * tf.stop_gradient(hidden))


class Block(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.experts = Experts()

    def call(self, x):
        return self.experts(x, one_hot(x @ INPUTS[1]))


def test_weights_that_a_sublayer_is_given_are_judged_when_its_caller_ends(caplog):
    stock, fused = Block(), tf_fused.fuse(Block())
    step = tf.function(lambda x: results_and_gradients(fused, [x]), autograph=False)
    assert_same(step(INPUTS[0]), results_and_gradients(stock, INPUTS[:1]))
    graph = step.get_concrete_function(INPUTS[0]).graph
    assert {OURS, f"{OURS}Grad"} <= {op.type for op in live_ops(graph)} and not caplog.records


def entry_for(tokens, experts, side, dtype=tf.float32, kernels="ecm"):
    def function(x, logits, up):
        weights = tf.cast(one_hot(logits), dtype)
        return tf.einsum("te,etm->tm", weights, tf.einsum(f"tc,{kernels}->etm", x, up))

    shape = [experts if x == "e" else side for x in kernels]
    specs = ([tokens, side], dtype), ([tokens, experts],), (shape, dtype)
    with tf_fused.backend("auto"):
        (entry,) = tf_fused.fusion_report(function, *(tf.TensorSpec(*x) for x in specs))
    assert entry.fused or entry.is_for_speed
    return entry


def test_auto_leaves_an_unknown_number_of_choices_or_experts_stock():
    def function(x, logits, up, choices):
        shares, index = tf.math.top_k(logits, K if choices is None else choices)
        weights = tf.einsum("tk,tke->te", shares, tf.one_hot(index, tf.shape(logits)[1]))
        return tf.einsum("te,etm->tm", weights, x @ up)

    def report(experts, choices):
        specs = map(tf.TensorSpec, [[T, C], [T, experts], [experts, C, M]])
        with tf_fused.backend("auto"):
            return [x.reason for x in tf_fused.fusion_report(function, *specs, choices)]

    assert report(E, tf.TensorSpec([], tf.int32)) == ["the number of chosen experts is unknown"]
    assert not report(None, None)


def test_auto_leaves_a_mixture_stock_where_little_would_be_gained(monkeypatch):
    pretend.no_gpu(monkeypatch)
    assert entry_for(None, 4, 32).fused and "over half" in entry_for(None, 3, 256).reason
    assert entry_for(None, 10, 16).fused and "so small" in entry_for(None, 4, 31).reason
    assert entry_for(1, 8, 256, kernels="emc").fused
    assert entry_for(1024, 8, 256, kernels="cem").fused
    for tokens in (None, 1, 1023):
        assert "must be copied" in entry_for(tokens, 8, 256, kernels="cem").reason


@pytest.mark.parametrize(("pose", "dtype"), [(pretend.gpu, tf.float32), (pretend.amx, tf.bfloat16)])
def test_auto_takes_at_most_an_eighth_from_the_vendors_products(monkeypatch, pose, dtype):
    pose(monkeypatch)
    assert entry_for(None, 16, 64, dtype).fused
    assert "an eighth" in entry_for(None, 15, 64, dtype).reason


def calls_to_fuse(layers):
    """How many functions of this package run while a stack of mixtures is traced."""

    def stack(x, *weights):
        for _ in range(layers):
            x += halves(gated)(x * tf.math.rsqrt(tf.reduce_sum(x * x, -1, True)), *weights)
        return x

    with cProfile.Profile() as profile:
        report = report_of(stack)
    assert [x.fused for x in report] == [True] * layers
    return sum(x.callcount for x in profile.getstats() if "tf_fused/fusion" in str(x.code))


def test_the_work_of_tracing_grows_as_the_layers_do():
    assert calls_to_fuse(8) < 4.2 * calls_to_fuse(2)
