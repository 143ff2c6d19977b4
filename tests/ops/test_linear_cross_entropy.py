"""What is particular to linear_cross_entropy. The op table has its ordinary values."""

import functools
import itertools

import bounded
import checks
import numpy as np
import op_table
import oracles
import pytest
import routes
import tensorflow as tf

import tf_fused
from tf_fused import _core, linear_cross_entropy

MODES = {
    "eager": lambda function: function,
    "graph": functools.partial(tf.function, autograph=False),
    "xla": functools.partial(tf.function, autograph=False, jit_compile=True),
}
SCALES = "cross entropy backward: scales"
AGAIN = "cross entropy backward: logits made again"

every_mode = pytest.mark.parametrize("mode", MODES)


def operands(tokens=9, channels=5, words=700, dtype=tf.float64):
    """hidden, kernel and bias; and the labels."""
    shapes = (tokens, channels), (channels, words), (words,)
    inputs = [checks.random_tensor(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    return inputs, np.random.default_rng(3).integers(0, words, tokens)


def head(labels, **options):
    return lambda x, kernel, *bias: linear_cross_entropy(x, kernel, labels, *bias, **options)


def step(inputs, labels, mode="eager", upstream=None, **options):
    """The loss and the gradients."""
    return MODES[mode](lambda xs: checks.run(head(labels, **options), xs, upstream))(inputs)


def exact(inputs, labels, upstream=1.0, **options):
    arrays = map(checks.as_float64, inputs)
    [loss], backward = oracles.linear_cross_entropy(*arrays, labels=labels, **options)
    return [loss if options.get("reduction") == "none" else loss[0], *backward(upstream)]


def assert_close(actual, expected, tolerance=1e-12):
    for x, y in zip(actual, map(checks.as_float64, expected), strict=True):
        largest = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(checks.as_float64(x), y, rtol=0, atol=tolerance * largest)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_bias_counts_under_every_option(reduction, backend):
    options = {"soft_cap": [None, 1.5], "label_smoothing": [0, 0.3, 1], "transpose_kernel": [0, 1]}
    for values in itertools.product(*options.values()):
        chosen = dict(zip(options, values, strict=True))
        case = op_table.linear_cross_entropy((7, 3), 11, reduction=reduction, **chosen)
        checks.assert_matches_oracle(case, tf.float64)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [tf.float64, tf.bfloat16], ids=["float64", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_sizes_on_each_side_of_every_edge(transposed, dtype):
    tokens, channels = [1, 11, 12, 13, 16, 17, 49, 431, 432, 433], [1, 2, 15, 17, 64, 65, 513, 1025]
    words = [1, 2, 17, 63, 65, 511, 512, 513, 1024, 1025]
    sizes = [(n, 7, 19) for n in tokens] + [(17, n, 19) for n in channels]
    for *hidden, count in sizes + [(17, 7, n) for n in words]:
        case = op_table.linear_cross_entropy(tuple(hidden), count, transpose_kernel=transposed)
        checks.assert_matches_oracle(case, dtype)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [tf.float64, tf.float32], ids=["float64", "float32"])
def test_a_few_tokens_stream_the_kernel(dtype):
    for hidden, words in ((1, 241), 513), ((16, 481), 1025), ((2, 7), 65):
        with routes.recorded() as taken:
            checks.assert_matches_oracle(op_table.linear_cross_entropy(hidden, words), dtype)
        assert "streaming" in taken


@checks.every_type
def test_the_types_of_the_results(dtype, backend):
    (x, kernel, _), labels = operands(dtype=dtype)
    loss, predictions = linear_cross_entropy(x[0], kernel, labels[0], return_predictions=True)
    assert (loss.dtype, loss.shape) == (tf.float64 if dtype == tf.float64 else tf.float32, ())
    assert (predictions.dtype, predictions.shape) == (tf.int64, ())


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (1, 3), (2, 3)])
def test_weights_broadcast_have_any_float_type_and_take_no_gradient(shape, backend):
    (x, *rest), labels = operands(6)
    inputs, labels = [tf.reshape(x, [2, 3, 5]), *rest], labels.reshape(2, 3)
    values = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    for dtype in checks.FLOAT_TYPES:
        weights = tf.Variable(checks.as_tensor(values, dtype))
        assert_close(step(inputs, labels, weights=weights), exact(inputs, labels, weights=values))
    with tf.GradientTape() as tape:
        loss = head(labels, weights=weights)(*inputs)
    assert tape.gradient(loss, weights) is None


@pytest.mark.sweep
@every_mode
@pytest.mark.parametrize(
    "options",
    [{"ignore_label": 4}, {"weights": 0.0}, {"weights": [1.0, -1.0]}],
    ids=["ignored", "weightless", "cancelling"],
)
def test_a_mean_over_no_weight_is_zero(options, mode, backend):
    results = step(operands(2)[0], [4, 4], mode, **options)
    assert not any(checks.as_float64(x).any() for x in results)


@pytest.mark.sweep
@every_mode
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_token_of_weight_0_adds_nothing_whatever_it_holds(reduction, mode, backend):
    (x, *rest), labels = operands(600, words=40)
    weights = np.arange(600) % 3 * 0.5
    labels[1::6] = -100
    options = {"weights": weights, "ignore_label": -100, "reduction": reduction}
    spoiled = tf.where(((weights == 0) | (labels < 0))[:, None], np.float64("nan"), x)
    actual = step([spoiled, *rest], labels, mode, **options)
    assert_close(actual, exact([x, *rest], labels, **options))


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16], ids=["float32", "float16"])
def test_nor_under_an_infinite_upstream(dtype, backend):
    inputs, labels = operands(2, dtype=dtype)
    dhidden = step(inputs, labels, upstream=[tf.constant(np.inf)], weights=[0.0, 1.0])[1].numpy()
    assert not dhidden[0].any() and not np.isfinite(dhidden[1]).any()


@pytest.mark.sweep
@every_mode
def test_predictions_are_the_first_largest_logits_of_all_tokens(mode, backend):
    # Small integers, so that ties are exact. They fall within vectors, and across blocks of words.
    draw = np.random.default_rng(0)
    x, kernel, bias = (draw.integers(-2, 3, s).astype("f") for s in [(2, 450, 6), (6, 1300), 1300])
    labels, weights = draw.integers(-1, 3, (2, 450)), draw.integers(0, 2, (2, 450)).astype("f")
    logits = x @ kernel + bias
    assert ((logits == logits.max(-1, keepdims=True)).sum(-1) > 1).mean() > 0.2
    options = {"weights": weights, "ignore_label": -1}

    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss, predictions = head(labels, **options, return_predictions=True)(x, kernel, bias)
        return predictions, loss, tape.gradient(loss, x)

    predictions, *results = MODES[mode](both)(tf.constant(x))
    np.testing.assert_array_equal(predictions, logits.argmax(-1))
    assert_close(results, exact([x, kernel, bias], labels, **options)[:2], 1e-5)


def test_a_token_that_holds_nan_predicts_some_word(backend):
    loss, predictions = linear_cross_entropy(
        [[np.nan], [1]], tf.range(600.0)[None], [0, 599], return_predictions=True, reduction="none"
    )
    assert np.isnan(loss[0]) and np.isfinite(loss[1])
    assert 0 <= predictions[0] < 600 and predictions[1] == 599


@pytest.mark.kernels
@pytest.mark.parametrize("cap", [None, 2.0])
def test_banned_words_are_as_if_they_were_not_there(cap, backend):
    (x, kernel, bias), labels = operands(words=1100)
    # The whole first block of words, and every other word after it.
    kept = np.arange(600, 1100, 2)
    labels, banning = labels % len(kept), np.full(1100, -np.inf)
    banning[kept] = bias.numpy()[kept]
    inputs = [x, kernel, tf.constant(banning)]
    loss, dx, dkernel, dbias = map(np.array, step(inputs, kept[labels], soft_cap=cap))
    expected = exact([x, kernel.numpy()[:, kept], banning[kept]], labels, soft_cap=cap)
    assert_close([loss, dx, dkernel[:, kept], dbias[kept]], expected)
    assert not np.delete(dkernel, kept, 1).any() and not np.delete(dbias, kept).any()
    assert np.isin(head(labels, soft_cap=cap, return_predictions=True)(*inputs)[1], kept).all()

    for targets, smoothing in (kept[labels], 0.1), (labels, 0), (labels, 1):
        loss, *gradients = step(inputs, targets, soft_cap=cap, label_smoothing=smoothing)
        assert loss == np.inf and all(np.isfinite(x).all() for x in gradients)


@pytest.mark.kernels
def test_an_offset_common_to_all_logits_costs_no_digits(backend):
    draw = np.random.default_rng(0)
    inputs = [tf.constant(draw.integers(-1, 2, s), tf.float32) for s in [(9, 4), (4, 1500), 1500]]
    labels = draw.integers(0, 1500, 9)
    actual = step([*inputs[:2], inputs[2] + 2**20], labels, label_smoothing=0.5)
    assert_close(actual, exact(inputs, labels, label_smoothing=0.5), 1e-5)


@pytest.mark.sweep(at_most=2)
@pytest.mark.parametrize("label", [-1, 700, 2**32 + 5, -(2**63)])
def test_a_label_that_is_no_word_is_an_error_whatever_its_weight(label, backend):
    inputs, _ = operands(3)
    call = head(np.array([5, label, 5]), weights=[1.0, 0, 1], ignore_label=5)
    for mode in ("eager", "graph"):
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=rf"position\W+1[\Wb]+is\W+{label}"
        ):
            MODES[mode](call)(*inputs)
    if backend == "reference":
        assert np.isnan(MODES["xla"](call)(*inputs))
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="labels at position 1"):
            MODES["xla"](call)(*inputs).numpy()


def test_ignore_label_is_not_narrowed_to_the_labels_type(backend):
    inputs, labels = operands()[0], tf.fill([9], 5)
    assert head(labels, ignore_label=2**32 + 5)(*inputs) == head(labels)(*inputs) > 0


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_kernels_gradient_is_summed_in_float32_over_many_chunks(reduction, backend):
    # Every token adds the same, so a sum in bfloat16 would fall behind.
    inputs = [tf.ones([40_000, 1], tf.bfloat16), *(tf.zeros(s, tf.bfloat16) for s in [(1, 2), 2])]
    _, _, dkernel, dbias = step(inputs, np.zeros(40_000, int), "graph", reduction=reduction)
    assert_close([dkernel, dbias], [[[-20_000.0, 20_000]], [-20_000.0, 20_000]], 2**-8)


def test_small_probabilities_survive_until_the_loss_is_scaled(backend):
    # Each gradient of a logit is 1 / (V * tokens), which is 0 in float16.
    words, tokens, scale = 128_256, 512, 2.0**15
    inputs = [tf.ones([tokens, 1], tf.float16), tf.zeros([1, words], tf.float16)]
    weights = tf.fill([tokens], 1 / 2048)
    options = {"upstream": [tf.constant(scale)], "weights": weights, "reduction": "sum"}
    dkernel = step(inputs, np.zeros(tokens, int), **options)[2]
    np.testing.assert_allclose(dkernel[0, 1:], scale / 4 / words, rtol=2**-10)


def test_it_makes_no_infinity_or_nan_of_its_own(backend):
    inputs, labels = operands()
    options = {"soft_cap": 2.0, "weights": np.arange(9.0)}
    tf.debugging.enable_check_numerics()
    try:
        actual = step(inputs, labels, "graph", **options)
    finally:
        tf.debugging.disable_check_numerics()
    assert_close(actual, exact(inputs, labels, **options))


def test_a_persistent_tape_can_be_asked_again(backend):
    inputs, labels = operands()
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        loss = head(labels)(*inputs)
    for upstream in (3.0, -2.0):
        actual = tape.gradient(loss, inputs, tf.constant(upstream, tf.float64))
        assert_close(actual, exact(inputs, labels, upstream)[1:])


@pytest.mark.sweep
@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_a_trace_is_differentiated_later(xla, backend):
    inputs, labels = operands(300, words=40)
    specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in inputs]
    traced = tf.function(head(labels, soft_cap=2.0), specs, autograph=False, jit_compile=xla)
    assert_close(checks.run(traced, inputs, None), exact(inputs, labels, soft_cap=2.0))


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_reference_sums_a_wide_kernels_gradient_in_parts(transposed, backend):
    case = op_table.linear_cross_entropy((500, 259), 9, transpose_kernel=transposed)
    for runner in checks.run, tf.function(checks.run, autograph=False):
        checks.assert_matches_oracle(case, tf.float64, runner=runner)


def test_a_trace_that_tapes_one_input_has_gradients_for_all(backend):
    inputs, labels = operands()

    @tf.function(autograph=False)
    def taping_hidden(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            return head(labels)(x, *rest)

    assert_close(checks.run(taping_hidden, inputs, None), exact(inputs, labels))


@pytest.mark.sweep
@every_mode
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_forward_mode_and_a_hessian_times_a_vector(reduction, mode, backend):
    (x, kernel, bias), labels = operands(4, 3, 6)
    bias, labels = tf.concat([bias[:5], [-np.inf]], 0), labels % 5
    options = {"weights": np.array([2.0, 0, 1, 1]), "soft_cap": 3.0, "reduction": reduction}
    direction = checks.random_tensor(kernel.shape, kernel.dtype, 9)

    def slopes(x, kernel):
        with tf.autodiff.ForwardAccumulator(kernel, direction) as accumulator:
            results = checks.run(head(labels, **options), [x, kernel, bias], None, sources=[x])
        return accumulator.jvp(results)

    ahead, behind = (
        exact([x, kernel[:, :5] + h * direction[:, :5], bias[:5]], labels, **options)[:2]
        for h in (1e-6, -1e-6)
    )
    expected = [(a - b) / 2e-6 for a, b in zip(ahead, behind, strict=True)]
    assert_close(MODES[mode](slopes)(x, kernel), expected, 1e-7)


@pytest.mark.sweep(at_most=2)
@pytest.mark.parametrize("backend", ["reference"], indirect=True)
@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
@pytest.mark.parametrize("wrap", ["while_loop", "recompute_grad", "vectorized_map"])
def test_the_reference_inside_other_control_flow(wrap, xla, backend):
    inputs, labels = operands(300, words=7)
    call = head(labels, weights=np.arange(300.0) % 9)
    wrapped = {
        "while_loop": lambda *xs: tf.while_loop(
            lambda _: True,
            lambda total: [total + call(*xs) / 2],
            [tf.zeros([], tf.float64)],
            maximum_iterations=2,
        )[0],
        "recompute_grad": tf.recompute_grad(call),
        "vectorized_map": lambda x, *rest: tf.vectorized_map(
            lambda x: call(x, *rest), tf.stack([-x, x])
        )[1],
    }[wrap]
    traced = tf.function(lambda xs: checks.run(wrapped, xs, None), autograph=False, jit_compile=xla)
    assert_close(traced(inputs), exact(inputs, labels, weights=np.arange(300.0) % 9))


def test_vectorized_map_gives_each_sequence_its_gradients_and_predictions(backend):
    (x, kernel, bias), labels = operands(6)
    stacks = tf.reshape(x, [2, 3, 5]), labels.reshape(2, 3), np.array([[1.0, 0, 2], [0, 0, 0]])

    def one(entry):
        call = head(entry[1], weights=entry[2], return_predictions=True)
        with tf.GradientTape() as tape:
            tape.watch([entry[0], kernel])
            loss, predictions = call(entry[0], kernel, bias)
        return [predictions, loss, *tape.gradient(loss, [entry[0], kernel])]

    predictions, *results = tf.vectorized_map(one, stacks, fallback_to_while_loop=False)
    np.testing.assert_array_equal(predictions, tf.argmax(stacks[0] @ kernel + bias, -1))
    for i, (rows, targets, weights) in enumerate(zip(*stacks, strict=True)):
        expected = exact([rows, kernel, bias], targets, weights=weights)
        assert_close([result[i] for result in results], expected[:3])


def test_tokens_that_xla_only_bounds(backend):
    inputs, labels = operands(300, words=7)
    weights = tf.constant(np.arange(300.0) % 9)

    def bounded_step(zero, x, *rest):
        call = head(
            tf.pad(labels, [[0, 2]])[: 300 + zero], weights=bounded.along([0], weights, zero)
        )
        return checks.run(call, [bounded.along([0], x, zero), *rest], None)

    expected = exact(inputs, labels, weights=weights.numpy())
    assert_close(bounded.compiled(bounded_step)(*inputs), expected)


def made_early(function, *inputs):
    """The gradients that the forward op makes in the trace of `function`."""
    graph = tf.function(function, autograph=False).get_concrete_function(*inputs).graph
    [op] = (op for op in graph.get_operations() if op.type == "TfFusedLinearCrossEntropy")
    return {name for name in ("hidden", "kernel", "bias") if op.get_attr(f"with_d{name}")}


def test_the_forward_pass_makes_the_gradients_that_its_own_tape_records():
    (x, kernel, bias), labels = operands()
    frozen, bias = tf.Variable(kernel, trainable=False), tf.Variable(bias)

    def untaped(x, **options):
        return head(labels, **options)(x, frozen, bias)

    def taped(x, **options):
        return checks.run(functools.partial(untaped, **options), [x], None)

    assert made_early(taped, x) == {"hidden", "bias"}
    assert made_early(functools.partial(taped, reduction="none"), x) == set()
    assert made_early(untaped, x) == set()
    # This trace may be called again for evaluation.
    with tf.GradientTape() as outer:
        outer.watch(x)
        assert made_early(untaped, x) == set()


@every_mode
def test_which_backward_pass_runs(mode):
    inputs, labels = operands()
    for reduction, route in ("mean", SCALES), ("sum", SCALES), ("none", AGAIN):
        with routes.recorded() as taken:
            step(inputs, labels, mode, reduction=reduction)[-1].numpy()
        assert taken & {SCALES, AGAIN} == {route}


def products_of_the_reference(monkeypatch, call):
    """How many rows of `hidden` each of its products has."""
    rows, matmul = [], tf.matmul

    def counting(a, b, **options):
        rows.append(a.shape[0])
        return matmul(a, b, **options)

    with monkeypatch.context() as patch, tf_fused.backend("reference"):
        patch.setattr(tf, "matmul", counting)
        call()
    return rows


def test_the_reference_makes_no_more_products_than_it_must(monkeypatch):
    inputs, labels = operands(896, words=8)
    weights = np.arange(896) % 4 == 0

    def count(sources, **options):
        call = head(labels, weights=weights.astype("f"), **options)
        run = functools.partial(checks.run, call, inputs, None, sources) if sources else None
        rows = products_of_the_reference(monkeypatch, run or (lambda: call(*inputs)))
        return sum(rows) / weights.sum()

    assert [count(sources) for sources in ([], inputs[:1], inputs)] == [1, 2, 3]
    assert count(inputs, reduction="none") == 4
    assert count([], return_predictions=True) == 4


def raw_arguments(tokens, channels, words, **more):
    floats = {"hidden": np.ones((tokens, channels), "f"), "kernel": np.ones((channels, words), "f")}
    return {**floats, "labels": np.zeros(tokens, int), **more}


def test_tokens_of_weight_0_cost_the_kernel_no_loops():
    def loops(tokens, **more):
        arguments = raw_arguments(tokens, 64, 4096, with_dkernel=True, **more)
        return len(_core.time_tasks("LinearCrossEntropy", arguments, threads=2))

    assert loops(4000, weights=(np.arange(4000) % 10 == 0).astype("f")) == loops(400) < loops(4000)


@pytest.mark.parametrize("shape", [(432, 64, 40_000), (432, 1024, 4000)], ids=["wide", "deep"])
def test_both_long_loops_have_a_task_for_each_thread(shape):
    arguments = raw_arguments(*shape, with_dhidden=True, with_dkernel=True)
    loops = sorted(_core.time_tasks("LinearCrossEntropy", arguments, threads=16), key=sum)
    assert min(map(len, loops[-2:])) >= 16
