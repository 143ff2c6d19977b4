"""The ops under XLA, on sizes that depend on values."""

import contextlib

import bounded
import checks
import numpy as np
import op_rows
import op_table
import pytest
import tensorflow as tf

import tf_fused

# Where not all: a layout or another input pins the other sizes.
FREE_SIZES = {
    "attention_by_position": {6},
    "block_weights": {3},
    "block_scores": {2},
    "block_mixing": {3},
    "block_unpack": set(),
    "block_softmax": set(),
    "block_pack": set(),
    "triangle_outgoing": {2, 3},
    "outer_product_mean": {6},
    "cross_entropy": {2, 3, 4, 7},
}
# These add nothing to the others but time.
REPEATS = {"attention", "qkv", "einsum", "einsum_batched", "einsum_lone_sum", "triangle_incoming"}
QUICK = ("attention_every_option", "index_select_cat")


def run_bounded(sizes):
    def bound(x, zero):
        return bounded.along((i for i, n in enumerate(x.shape) if n in sizes), x, zero)

    def runner(fused, inputs, upstreams):
        def step(zero, *groups):
            return checks.run(fused, *([bound(x, zero) for x in group] for group in groups))

        return bounded.compiled(step)(inputs, upstreams)

    return runner


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow])
        for name in op_table.SMALL
        if name not in REPEATS and FREE_SIZES.get(name, True)
    ],
)
def test_results_and_gradients_are_right(name):
    runner = run_bounded(FREE_SIZES.get(name, range(100)))
    checks.assert_matches_oracle(op_table.SMALL[name], tf.float64, runner=runner)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pack", "unpack", "softmax"])
def test_the_batch_of_a_block_method(method):
    case = op_table.block_method(method, (5,), op_rows.TINY_LAYOUT)
    checks.assert_matches_oracle(case, tf.float64, runner=run_bounded({5}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "einsum", "scaled_index_add", "additive_scores"])
def test_the_reference_is_right_or_refuses(name):
    case = op_table.SMALL[name]
    refusals = tf.errors.InvalidArgumentError, tf.errors.InternalError
    with tf_fused.backend("reference"), contextlib.suppress(*refusals):
        checks.assert_matches_oracle(case, tf.float64, runner=run_bounded({case.shapes[0][0]}))


@pytest.mark.parametrize("dtype", [tf.float32, pytest.param(tf.bfloat16, marks=pytest.mark.slow)])
def test_a_cache_that_grows_from_nothing_to_beyond_its_bound(dtype):
    q, k, v = (checks.random_tensor((2, n, 3, 8), dtype, i) for i, n in enumerate((4, 200, 200)))
    lengths = [0, 1, 5, 199, 200, 230]

    def attend(length):
        return tf_fused.attention(q, k[:, :length], v[:, :length])

    @tf.function(jit_compile=True, autograph=False)
    def every_length(lengths):
        return tf.map_fn(attend, lengths, fn_output_signature=tf.TensorSpec(q.shape, dtype))

    assert checks.same_bits(every_length(tf.constant(lengths)), map(attend, lengths))


def test_only_a_call_with_a_bounded_size_takes_the_other_target():
    @tf.function(jit_compile=True, autograph=False)
    def squares(x):
        kept = tf.boolean_mask(x, x > 0)
        return tf_fused.einsum("i,i", kept, kept), tf_fused.einsum("i,i", x, x)

    for values, expected in ([1.0, -1.0, 2.0], [5, 6]), ([-1.0, -1.0, -2.0], [0, 6]):
        np.testing.assert_array_equal(squares(tf.constant(values)), expected)
    program = squares.experimental_get_compiler_ir(tf.ones([3]))("hlo")
    assert [program.count(f'target="tf_fused{x}"') for x in ("", "_bounded")] == [1, 1]


def test_sizes_that_must_agree_may_have_different_bounds():
    a, b = tf.constant([1.0, 2.0, 3.0]), tf.constant([[4.0, 5.0, 6.0]])

    def step(zero, a, b):
        operands = [bounded.along([0], a, zero, room=1), bounded.along([1], b, zero, room=4)]
        return checks.run(lambda *x: tf_fused.einsum("i,ji->i", *x), operands, [a])

    actual = bounded.compiled(step)(a, b)
    assert checks.same_bits(actual, [a * b[0], a * b[0], (a * a)[None]])


def test_true_sizes_that_do_not_agree_are_refused():
    def dot(zero, x):
        return tf_fused.einsum("i,i", x[: zero + 2], x[: zero + 3])

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'i' has size 3 .* but size 2"):
        bounded.compiled(dot)(tf.ones([5])).numpy()


def test_an_index_between_a_size_and_its_bound_is_refused():
    def select(zero, x):
        return tf_fused.index_select_cat([x[: zero + 2]], [[3]])

    with pytest.raises(tf.errors.InvalidArgumentError, match="= 3 is not in"):
        bounded.compiled(select)(tf.ones([5, 2])).numpy()


def test_a_result_that_outgrows_its_bound_is_refused():
    def project(zero, x, kernel):
        # No size near the bound splits into three times 500 heads. The size of x does.
        return tf_fused.qkv_projection(x, kernel[:, : zero + 3000], num_heads=500)[0]

    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA has room for only"):
        bounded.compiled(project)(tf.ones([1500, 1]), tf.ones([1, 3001])).numpy()


@pytest.mark.slow
def test_running_out_of_memory_is_the_same_error_as_outside_xla():
    # With oneDNN, TensorFlow keeps XLA's buffers of the first call, so only our dense copy fails.
    program = """
import resource, bounded, tensorflow as tf, tf_fused
from tf_fused.self_check.memory import kilobytes
total = bounded.compiled(lambda zero, x: tf_fused.einsum("ij->", x[:, : zero + 4095]))
x = tf.ones([16384, 4096])
total(x).numpy()
room = 1024 * kilobytes("/proc/self/status", "VmSize:") + (128 << 20)
resource.setrlimit(resource.RLIMIT_AS, (room, room))
try:
    total(x).numpy()
except tf.errors.ResourceExhaustedError as error:
    print(error.message)
"""
    output = checks.output_of(
        "-c", program, cwd=checks.ROOT / "tests/support", TF_ENABLE_ONEDNN_OPTS="1"
    )
    assert "out of memory: cannot allocate" in output


@pytest.mark.slow
def test_the_second_derivative_of_block_softmax():
    case = op_table.block_method("softmax", (5,), op_rows.TINY_LAYOUT)
    [x] = checks.inputs_of(case, tf.float64)

    def step(zero, x):
        def slope(x):
            return checks.run(case.fused, [x], [x * x])[1]

        x = bounded.along([0], x, zero)
        return checks.run(slope, [x], [x])[1]

    np.testing.assert_allclose(bounded.compiled(step)(x), step(0, x), atol=1e-12)
