"""expert_matmul in the corners."""

import contextlib

import bounded
import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf
from row_makers import routing

import tf_fused


def compiled(function):
    return tf.function(function, jit_compile=True, autograph=False)


@pytest.mark.kernels
@checks.every_type
@pytest.mark.parametrize("transposed", [False, True])
def test_sizes_across_tile_edges(transposed, dtype):
    index = routing([0, 1, 2, 5, 6, 7, 16, 17, 23, 24, 25], 3)
    for channels, outputs in (1, 1), (7, 65), (16, 64), (33, 15), (129, 63), (241, 97):
        kernels, shared = (11, channels, outputs), outputs % 3 == 1
        case = op_table.expert_matmul(index, kernels, shared, transpose_kernels=transposed)
        checks.assert_exact(case, dtype)


@pytest.mark.parametrize(
    "counts",
    [[12, 0, 0, 0], [0, 0, 0, 12], [3, 3, 3, 3], [1, 1, 1, 9], [4, 4, 4, 1], [0, 1, 0, 0], [5]],
    ids=str,
)
def test_no_routing_drops_a_token(counts, backend):
    """Among them are those for which the reference needs the most blocks."""
    checks.assert_exact(op_table.expert_matmul(routing(counts, 1), (len(counts), 3, 2)), tf.float32)


def test_an_index_without_leading_dimensions(backend):
    y = tf_fused.expert_matmul([[1, 2]], [[[1], [10]], [[100], [1000]]], [1, 0, 1], [[3], [4]])
    assert y.numpy().tolist() == [[2104], [24], [2104]]


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_an_expert_without_a_token_affects_nothing(poison, dtype, backend):
    case = op_table.expert_matmul(routing([0, 9, 0, 1, 0], 2), (5, 9, 70))
    (x, kernels, biases), upstreams, _ = checks.prepare(case, dtype)
    is_idle, poison = tf.range(5) % 2 == 0, tf.constant(poison, dtype)
    spoiled = (
        tf.where(is_idle[:, None, None], poison, kernels),
        tf.where(is_idle[:, None], poison, biases),
    )
    actual = checks.run(case.fused, [x, *spoiled], upstreams)
    assert checks.same_bits(actual, checks.run(case.fused, [x, kernels, biases], upstreams))
    assert not any(checks.as_float64(gradient)[::2].any() for gradient in actual[2:])


def test_a_nan_reaches_only_its_own_slots_and_experts(backend):
    x, kernels = np.ones((4, 1, 3)), np.ones((3, 3, 2))
    x[0], kernels[2] = np.nan, np.nan
    case = op_table.expert_matmul([[0], [1], [2], [1]], kernels.shape, biased=False)
    results = checks.run(case.fused, [tf.constant(x), tf.constant(kernels)], None)
    spoiled = [np.flatnonzero(np.isnan(result).any((1, 2))).tolist() for result in results]
    assert spoiled == [[0, 2], [2], [0]]


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16], ids=["float32", "float16"])
def test_the_gradients_are_dense(dtype, backend):
    case = op_table.SMALL["experts"]
    variables = list(map(tf.Variable, checks.inputs_of(case, dtype)))
    with tf.GradientTape() as tape:
        y = case.fused(*variables)
    assert all(isinstance(x, tf.Tensor) for x in tape.gradient(y, variables))


def step(index):
    inputs = [tf.ones([2, 1, 1]), tf.ones([3, 1, 1]), tf.ones([3, 1])]
    return checks.run(lambda x, k, b: tf_fused.expert_matmul(x, k, index, b), inputs, None)


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("bad", [3, -1, 2**32])
def test_a_bad_index_is_reported_with_position_and_value(bad, traced, backend):
    call = tf.function(step, autograph=False) if traced else step
    message = rf"(?s)index at position\W+2\W+b?\W*is\W*{bad}"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call(tf.constant([[0, 1], [bad, 1]], tf.int64))


def test_under_xla_the_kernel_raises_for_it_and_the_reference_gives_zeros():
    index = tf.constant([[-1, 2], [3, 2**32 + 1]], tf.int64)
    with pytest.raises(tf.errors.InvalidArgumentError, match="index at position 0 is -1"):
        compiled(step)(index)[0].numpy()
    with tf_fused.backend("reference"):
        results = [np.ravel(x).tolist() for x in compiled(step)(index)]
    assert results == [[0, 2, 0, 0], [1, 0], [0, 0, 1], [0, 0, 1]]


@pytest.mark.parametrize("shared", [False, True])
def test_a_number_of_tokens_that_xla_only_bounds(shared, backend):
    """The reference may refuse to compile, but must not take the bound for the size."""
    index = routing([7, 0, 1, 2], 2)
    case = op_table.expert_matmul(index, (4, 3, 6), shared)

    def program(zero, index, inputs, upstreams):
        x, upstream = (bounded.along([0], t, zero) for t in (inputs[0], upstreams[0]))
        index = tf.pad(index, [[0, 2], [0, 0]])[: index.shape[0] + zero]
        return checks.run(
            lambda x, kernels, biases: tf_fused.expert_matmul(x, kernels, index, biases),
            [x, *inputs[1:]],
            [upstream],
        )

    def runner(_, inputs, upstreams):
        return bounded.compiled(program)(tf.constant(index), inputs, upstreams)

    refusals = (tf.errors.InvalidArgumentError,) if backend == "reference" else ()
    with contextlib.suppress(*refusals):
        checks.assert_matches_oracle(case, tf.float64, runner=runner)
