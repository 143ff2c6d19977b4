"""Dropout without a seed, when the forward pass runs twice."""

import checks
import keras
import layer_checks
import numpy as np
import pytest
import tensorflow as tf

import tf_fused
from tf_fused.base._library import raw_ops
from tf_fused.base._recomputation import is_recomputing

X, VALUE = (checks.random_tensor((4, 12, 2, 8), tf.float32, seed) for seed in range(2))
MODES = {
    "eager": lambda step: step,
    "graph": tf.function,
    "xla": lambda step: tf.function(step, jit_compile=True),
}


def attend(value):
    return tf_fused.attention(X, X, value, dropout_rate=0.5)


def sum_and_its_gradient(linear, x=VALUE):
    """For a linear function, sum(x * gradient) is the sum, if both passes drop the same."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(linear(x) * X)
    return total, tf.reduce_sum(x * tf.convert_to_tensor(tape.gradient(total, x)))


def assert_both_passes_agree(linear, mode):
    step = MODES[mode](lambda x: sum_and_its_gradient(linear, x))
    totals = np.array([step(VALUE) for _ in range(4)])
    np.testing.assert_allclose(totals[:, 0], totals[:, 1], rtol=1e-4, atol=1e-4)
    assert len(set(totals[:, 0])) > 1, "every step dropped the same"


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_both_passes_show_on_the_call_stack(mode):
    """This fails if TensorFlow renames the private functions that run them."""
    seen = []

    def note(x):
        seen.append(is_recomputing())
        return 2 * x

    MODES[mode](lambda x: sum_and_its_gradient(lambda x: note(tf.recompute_grad(note)(x)), x))(X)
    assert seen == [True, False, True]


def called_twice(x):
    recomputed = tf.recompute_grad(attend)
    return recomputed(x) + recomputed(recomputed(x))


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "linear",
    [
        tf.recompute_grad(attend),
        tf.recompute_grad(lambda x: attend(attend(x))),
        tf.recompute_grad(lambda x: attend(tf.recompute_grad(attend)(attend(x)))),
        called_twice,
    ],
    ids=["once", "two_sites", "nested", "called_twice"],
)
def test_the_second_pass_drops_what_the_first_did(linear, mode, backend):
    assert_both_passes_agree(linear, mode)


def stand_in():
    layer = tf_fused.layers.MultiHeadAttention(2, 4, dropout=0.5, use_bias=False)
    return lambda x: layer(X, x, X, training=True)


def switched():
    layer = tf_fused.fuse(keras.layers.MultiHeadAttention(2, 4, dropout=0.5, use_bias=False))
    return lambda x: layer(X, x, X, training=True)


def stochastic_depth():
    layer = tf_fused.layers.StochasticDepth(keras.layers.Dense(8, use_bias=False), 0.5, seed=0)
    return lambda x: layer(x, training=True)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("make", [stand_in, switched, stochastic_depth])
def test_a_layer_under_recompute_grad(make, mode):
    linear = make()
    linear(X)
    assert_both_passes_agree(tf.recompute_grad(linear), mode)


def test_a_model_that_is_built_in_the_first_pass():
    model = keras.Sequential([keras.layers.Identity(), keras.layers.Lambda(attend)])
    assert_both_passes_agree(tf.recompute_grad(lambda x: model(x)), "eager")


@pytest.mark.parametrize("mode", MODES)
def test_a_layer_under_a_remat_scope(mode):
    calls = []

    class Attend(keras.layers.Layer):
        def call(self, x):
            calls.append(x)
            return attend(x)

    with keras.RematScope("full"):
        layer = Attend()
    layer(X)
    calls.clear()
    sum_and_its_gradient(layer)
    assert len(calls) == 2
    assert_both_passes_agree(layer, mode)


def dropout():
    return attend


def traced(linear, **options):
    return tf.function(linear, input_signature=[tf.TensorSpec(X.shape)], autograph=False, **options)


def with_its_gradient(function, *modes):
    """TensorFlow keeps the gradient, so that a later call traces nothing."""
    for mode in modes:
        MODES[mode](lambda x: sum_and_its_gradient(function, x))(VALUE)
    return function


def saved_and_loaded(linear, folder):
    module = tf.Module()
    module.function = traced(linear)
    concrete = module.function.get_concrete_function()
    module.kept = list(concrete.variables)
    tf.saved_model.save(module, str(folder), concrete)
    return tf.saved_model.load(str(folder))


def loaded(linear, folder):
    module = saved_and_loaded(linear, folder)
    return with_its_gradient(lambda x: module.function(x), "eager", "graph")


def signature(linear, folder):
    module = saved_and_loaded(lambda x: linear(x), folder)
    return lambda x: module.signatures["serving_default"](x=x)["output_0"]


def concrete(linear, _):
    function = traced(linear).get_concrete_function()
    return with_its_gradient(lambda x: function(x), "eager", "graph")


def loop(linear, _=None):
    def looped(x):
        def body(i, total):
            return i + 1, total + linear(x)

        return tf.while_loop(lambda i, _: i < 2, body, (0, 0 * x), maximum_iterations=2)[1]

    return looped


def nested(linear, _):
    inner = with_its_gradient(traced(linear), "graph")
    return with_its_gradient(traced(lambda x: inner(x) + inner(x)), "eager")


def branch(linear, _):
    return lambda x: tf.cond(tf.reduce_max(x) > 0, lambda: linear(x), lambda: x)


# Each makes a function that runs the one that it is given, from that and a folder.
ONCE = {
    "function": lambda f, _: traced(f),
    "traced_earlier": lambda f, _: with_its_gradient(traced(f), "eager", "graph"),
    "compiled": lambda f, _: with_its_gradient(traced(f, jit_compile=True), "eager"),
    "concrete": concrete,
    "loaded": loaded,
    "signature": signature,
    "branch": branch,
    "recomputed_function": lambda f, _: traced(tf.recompute_grad(traced(f))),
}
# These add up two runs.
TWICE = {
    "nested": nested,
    "loop": loop,
    "loop_in_a_function": lambda f, _: with_its_gradient(traced(loop(f)), "eager"),
    "function_in_a_loop": lambda f, _: loop(traced(f)),
    "recomputed_in_a_loop": lambda f, _: loop(tf.recompute_grad(traced(f))),
    "loaded_loop": lambda f, folder: loaded(loop(f), folder),
    "loaded_nested": lambda f, folder: loaded(nested(f, None), folder),
    "vectorized": lambda f, _: lambda x: tf.reduce_sum(tf.vectorized_map(f, tf.stack([x, x])), 0),
}
WRAPPERS = ONCE | TWICE


def case(*values, slow=True):
    name = "-".join(getattr(x, "__name__", x) for x in values)
    return pytest.param(*values, id=name, marks=[pytest.mark.slow] * slow)


def cases():
    yield case("traced_earlier", dropout, "eager", "native", slow=False)
    yield case("traced_earlier", switched, "graph", "native", slow=False)
    yield case("loop", dropout, "graph", "native", slow=False)
    yield case("loaded", dropout, "eager", "native", slow=False)
    for name in ("compiled", "concrete", "signature", "recomputed_in_a_loop", "loaded_nested"):
        yield case(name, dropout, "eager", "native")
    for name in ("function", "branch", "recomputed_function", "function_in_a_loop", "vectorized"):
        yield case(name, dropout, "graph", "native")
    yield case("loop_in_a_function", stand_in, "eager", "native")
    yield case("traced_earlier", stochastic_depth, "eager", "native")
    yield case("traced_earlier", dropout, "eager", "reference")
    yield case("function", dropout, "xla", "native")


@pytest.mark.parametrize(
    ("wrapper", "make", "mode", "backend"), list(cases()), indirect=["backend"]
)
def test_a_seed_that_is_drawn_further_in(wrapper, make, mode, backend, tmp_path):
    linear = make()
    linear(X)
    inner = WRAPPERS[wrapper](linear, tmp_path)
    assert_both_passes_agree(tf.recompute_grad(lambda x: inner(x)), mode)


@pytest.mark.parametrize("wrapper", [case(x, slow=x != "loop") for x in TWICE])
def test_two_runs_in_one_pass_drop_differently(wrapper, tmp_path):
    def kept(x):
        """Each query has one key, so its result is 0 or 2."""
        return tf_fused.attention(*[x[:, :1]] * 3, dropout_rate=0.5) + 0 * x

    inner = TWICE[wrapper](kept, tmp_path)
    for function in (inner, tf.recompute_grad(lambda x: inner(x))):
        step = tf.function(function, autograph=False)
        assert 2 in np.array([step(tf.ones_like(X)) for _ in range(8)])


def test_a_layer_with_a_seed_stays_repeatable_in_a_function():
    results = []
    for _ in range(2):
        layer = tf_fused.layers.StochasticDepth(keras.layers.Identity(), 0.5, seed=0)
        inner = tf.function(lambda x, layer=layer: layer(x, training=True), autograph=False)
        results.append(tf.recompute_grad(inner)(tf.ones([64, 1])))
    np.testing.assert_array_equal(*results)


def test_a_function_under_a_remat_scope():
    inner = with_its_gradient(traced(attend), "eager")
    with keras.RematScope("full"):
        layer = keras.layers.Lambda(lambda x: inner(x))
    assert_both_passes_agree(layer, "eager")


def attend_with_a_drawn_seed(x):
    seed = tf.random.uniform([2], maxval=2**40, dtype=tf.int64)
    return tf_fused.attention(X, X, x, dropout_rate=0.5, seed=seed)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_callers_seed_is_replayed_too(mode):
    assert_both_passes_agree(tf.recompute_grad(attend_with_a_drawn_seed), mode)


@pytest.mark.parametrize(
    ("wrapper", "backend"),
    [
        case("traced_earlier", "native", slow=False),
        case("function", "reference"),
        *(case(x, "native") for x in ("loaded", "nested", "loop", "vectorized")),
    ],
    indirect=["backend"],
)
def test_a_callers_seed_that_is_drawn_further_in_fails_the_gradient(wrapper, backend, tmp_path):
    inner = WRAPPERS[wrapper](attend_with_a_drawn_seed, tmp_path)
    linear = tf.recompute_grad(lambda x: inner(x))
    assert np.isfinite(tf.function(linear, autograph=False)(X)).all()
    with pytest.raises(ValueError, match="draw a seed outside"):
        tf.function(lambda x: sum_and_its_gradient(linear, x), autograph=False)(VALUE)


def test_a_graph_without_a_slot_fails_the_gradient():
    @traced
    def inner(x):
        return raw_ops.tf_fused_attention(
            **{name: [] for name in ("biases", "mask", "query_offset", "query_ids", "key_ids")},
            **{"query": X, "key": X, "value": x, "relative_bias": [], "sinks": []},
            seed=[tf.random.uniform([2], maxval=2**40, dtype=tf.int64)],
            dropout_rate="0.5",
            Taccumulator=tf.float32,
        ).output

    with pytest.raises(tf.errors.InvalidArgumentError, match="draw a seed outside"):
        sum_and_its_gradient(tf.recompute_grad(inner))


def test_stock_dropout_that_was_fused_still_runs():
    def stock(x):
        weights = tf.nn.dropout(tf.nn.softmax(tf.matmul(x, x, transpose_b=True)), 0.5)
        return weights @ x

    inner = traced(tf_fused.fuse(stock))
    assert "TfFusedAttention" in layer_checks.operations(inner, X)
    assert np.isfinite(sum_and_its_gradient(tf.recompute_grad(inner))).all()


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_seed_that_is_drawn_outside_is_the_remedy(mode):
    @tf.function
    def inner(x, seed):
        return tf_fused.attention(X, X, x, dropout_rate=0.5, seed=seed + 1)

    def linear(x):
        seed = tf.random.uniform([2], maxval=2**40, dtype=tf.int64)
        return tf.recompute_grad(lambda x: inner(x, seed))(x)

    assert_both_passes_agree(linear, mode)


def test_a_function_with_dropout_keeps_its_gradient_outside_recomputation():
    assert_both_passes_agree(tf.function(attend), "eager")
