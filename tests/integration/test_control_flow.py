"""Every op inside TensorFlow's loops, branches and transformations."""

from concurrent.futures import ThreadPoolExecutor

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf

every_op = checks.every_case(op_table.ONE_OF_EACH)
with_and_without_xla = pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])


def assert_wrapping_changes_nothing(case, wrap, xla):
    """`wrap(function, *inputs)` gives what `function(*inputs)` does, in a roundabout way."""

    def runner(fused, inputs, upstreams):
        def flat(*xs):
            return tf.nest.flatten(fused(*xs))

        def step(xs, us):
            return checks.run(lambda *ys: wrap(flat, *ys), xs, us)

        return tf.function(step, autograph=False, jit_compile=xla)(inputs, upstreams)

    checks.assert_matches_oracle(case, tf.float64, runner=runner)


@pytest.mark.sweep(at_most=8)
@with_and_without_xla
@every_op
def test_while_loop(case, xla):
    def in_two_halves(function, *inputs):
        def body(i, totals):
            return i + 1, [t + y / 2 for t, y in zip(totals, function(*inputs), strict=True)]

        zeros = [tf.zeros(y.shape, y.dtype) for y in function(*inputs)]
        return tf.while_loop(lambda i, _: i < 2, body, (0, zeros), maximum_iterations=2)[1]

    assert_wrapping_changes_nothing(case, in_two_halves, xla)


@pytest.mark.sweep(at_most=8)
@with_and_without_xla
@every_op
def test_cond(case, xla):
    def in_a_branch(function, *inputs):
        return tf.cond(
            tf.reduce_all(tf.math.is_finite(inputs[0])),
            lambda: function(*inputs),
            lambda: function(*(2 * x for x in inputs)),
        )

    assert_wrapping_changes_nothing(case, in_a_branch, xla)


@pytest.mark.sweep
@with_and_without_xla
@every_op
def test_recompute_grad(case, xla):
    assert_wrapping_changes_nothing(case, lambda f, *xs: tf.recompute_grad(f)(*xs), xla)


@pytest.mark.sweep(at_most=6)
@with_and_without_xla
@every_op
def test_vectorized_map_gives_each_entry_its_own_gradients(case, xla):
    (first, *shared), upstreams, _ = checks.prepare(case, tf.float64)
    stack = tf.stack([first, -first, 2 * first])

    def step(x):
        return checks.run(case.fused, [x, *shared], upstreams)

    @tf.function(autograph=False, jit_compile=xla)
    def mapped(stack):
        return tf.vectorized_map(step, stack, fallback_to_while_loop=False)

    results = mapped(stack)
    for i, x in enumerate(stack):
        assert checks.same_kernel_bits(case, [result[i] for result in results], step(x))


@pytest.mark.sweep(at_most=4)
@with_and_without_xla
@every_op
def test_the_gradient_of_a_vectorized_map(case, xla):
    def as_one_entry(function, *inputs):
        stacks = [tf.stack([-x, x]) for x in inputs]
        return [y[1] for y in tf.vectorized_map(lambda xs: function(*xs), stacks)]

    assert_wrapping_changes_nothing(case, as_one_entry, xla)


@pytest.mark.sweep(at_most=8)
@checks.every_case(op_table.SMALL)
def test_a_tf1_graph_and_session(case, backend):
    inputs, upstreams, exact = checks.prepare(case, tf.float64)
    values = [x.numpy() for x in inputs + upstreams]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        fed = [tf.compat.v1.placeholder(tf.float64, [None] * x.ndim) for x in values]
        results = tf.nest.flatten(case.fused(*fed[: len(inputs)]))
        gradients = tf.gradients(results, fed[: len(inputs)], fed[len(inputs) :])
        actual = session.run(results + gradients, dict(zip(fed, values, strict=True)))
    for result, expected in zip(actual, exact, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-12)


def training_step(case):
    return lambda inputs, upstreams: checks.run(case.fused, inputs, upstreams)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_many_python_threads_at_once(mode):
    threaded = ["attention_shared_bias", "einsum_split_sum", "scaled_index_add_narrow"]
    jobs = []
    for case in [*op_table.ONE_OF_EACH.values(), *map(op_table.LARGE.get, threaded)]:
        inputs, upstreams = checks.operands(case, tf.float32)
        step = training_step(case)
        expected = step(inputs, upstreams)
        if mode != "eager":
            step = tf.function(step, autograph=False, jit_compile=mode == "xla")
        jobs += 8 * [(case, step, inputs, upstreams, expected)]

    def agrees(job):
        case, step, inputs, upstreams, expected = job
        return checks.same_kernel_bits(case, step(inputs, upstreams), expected)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(agrees, jobs + jobs[::-1]))
