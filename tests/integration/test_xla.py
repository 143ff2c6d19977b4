"""Every op under jit_compile=True."""

import checks
import keras
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused


def compiled(function):
    return tf.function(function, jit_compile=True, autograph=False)


def assert_same_bits_as_outside_xla(case, dtype):
    inputs, upstreams = checks.operands(case, dtype)
    step = compiled(lambda xs, us: checks.run(case.fused, xs, us))
    assert checks.same_kernel_bits(
        case, step(inputs, upstreams), checks.run(case.fused, inputs, upstreams)
    )


@pytest.mark.sweep
@checks.every_type
@checks.every_case(op_table.SMALL)
def test_a_training_step_runs_the_same_kernels(case, dtype):
    assert_same_bits_as_outside_xla(case, dtype)


@pytest.mark.sweep(at_most=30)
@checks.every_case({**op_table.LARGE, **op_table.EMPTY})
def test_sizes_that_need_threads_or_nothing(case):
    assert_same_bits_as_outside_xla(case, tf.float32)


@checks.every_case(op_table.SMALL)
def test_one_gradient_alone(case):
    inputs, upstreams, exact = checks.prepare(case, tf.float64)
    step = compiled(lambda xs, us: checks.run(case.fused, xs, us, sources=xs[-1:])[-1])
    np.testing.assert_allclose(step(inputs, upstreams), exact[-1], atol=1e-12)


@checks.every_case(op_table.SMALL)
def test_a_function_that_was_traced_earlier_with_unknown_sizes(case):
    def runner(fused, inputs, upstreams):
        specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in inputs]
        traced = tf.function(fused, autograph=False).get_concrete_function(*specs)
        return compiled(lambda xs, us: checks.run(traced, xs, us))(inputs, upstreams)

    checks.assert_matches_oracle(case, tf.float64, runner=runner)


@pytest.mark.sweep(at_most=6)
@checks.every_case(op_table.SMALL)
def test_the_reference_compiles_too(case):
    def runner(fused, inputs, upstreams):
        return compiled(lambda xs, us: checks.run(fused, xs, us))(inputs, upstreams)

    with tf_fused.backend("reference"):
        checks.assert_matches_oracle(case, tf.float64, runner=runner)


def test_the_program_holds_custom_calls_and_no_conversion():
    case = op_table.SMALL["einsum"]
    inputs, upstreams, _ = checks.prepare(case, tf.bfloat16)
    step = compiled(lambda xs, us: checks.run(case.fused, xs, us))
    program = step.experimental_get_compiler_ir(inputs, upstreams)("optimized_hlo")
    assert program.count('custom_call_target="tf_fused"') == 2
    assert "convert(" not in program


def test_operands_that_xla_would_keep_in_another_layout():
    a, b = (checks.random_tensor((5, 5, 5), tf.float64, seed) for seed in (0, 1))

    def product(einsum, a, b):
        return tf.transpose(einsum("bij,bjk->bik", tf.transpose(a), b), [1, 2, 0])

    actual = compiled(lambda a, b: product(tf_fused.einsum, a, b))(a, b)
    np.testing.assert_allclose(actual, product(tf.einsum, a, b), atol=1e-12)


@pytest.mark.parametrize("bad", [3, -1, 2**32])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, index: tf_fused.index_select_cat([x], [index]),
        lambda x, index: tf_fused.scaled_index_add(x, index, x[:2]),
    ],
    ids=["index_select_cat", "scaled_index_add"],
)
def test_a_bad_index_raises(call, bad):
    function, x = compiled(call), tf.ones([3, 4])
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"\[1\] = {bad} is not in"):
        function(x, tf.constant([0, bad], tf.int64)).numpy()
    good = tf.constant([0, 2], tf.int64)
    np.testing.assert_array_equal(function(x, good), call(x, good))


def test_a_bad_shape_that_shows_only_when_compiling():
    spec = tf.TensorSpec([None])
    dot = compiled(lambda a, b: tf_fused.einsum("i,i", a, b)).get_concrete_function(spec, spec)
    with pytest.raises(tf.errors.InvalidArgumentError, match="'i'"):
        dot(tf.ones([2]), tf.ones([3]))


def test_dropout_draws_anew_on_every_call():
    x = checks.random_tensor((16, 2, 4), tf.float32, 0)
    attend = compiled(lambda x: tf_fused.attention(x, x, x, dropout_rate=0.5))
    assert not np.array_equal(attend(x), attend(x))


@pytest.mark.slow
def test_the_import_may_follow_the_first_use_of_xla():
    script = """
import tensorflow as tf
tf.function(lambda x: x + 1, jit_compile=True)(tf.ones([2]))
import tf_fused
with tf_fused.backend("native"), tf.device("CPU"):
    dot = tf.function(lambda x: tf_fused.einsum("i,i", x, x), jit_compile=True)
    print(float(dot(tf.ones([7]))))
"""
    assert checks.output_of("-c", script).split()[-1] == "7.0"


def test_a_bad_index_raises_although_the_result_is_empty():
    select = compiled(lambda x, index: tf_fused.index_select_cat([x], [index]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="= 5 is not in"):
        select(tf.zeros([3, 0]), tf.constant([5])).numpy()


@pytest.mark.slow
def test_automatic_clustering_leaves_the_ops_alone():
    script = """
import tensorflow as tf, tf_fused
@tf.function(autograph=False)
def count(x):
    kept = tf.sign(tf.boolean_mask(x * 2 + 1, x > 0)) + 1
    return tf.abs(tf_fused.einsum("i,i", kept, kept) * 2) + 1
with tf_fused.backend("native"), tf.device("CPU"):
    print([float(count(tf.constant([1.0, -1.0, 2.0]))) for _ in range(3)])
"""
    flags = "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"
    assert "[17.0, 17.0, 17.0]" in checks.output_of("-c", script, TF_XLA_FLAGS=flags)


class EveryFamily(keras.layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((8, 24), keras.initializers.RandomNormal(0, 0.3, seed=0))
        self.vector = self.add_weight((8,), keras.initializers.RandomNormal(0, 0.3, seed=1))

    def call(self, x):
        heads = tf_fused.attention(*tf_fused.qkv_projection(x, self.kernel, num_heads=2))
        y = tf.reshape(heads, tf.shape(x))
        y = tf_fused.scaled_index_add(y, [0], x[:1], self.vector)
        return tf_fused.einsum("bij->b", tf_fused.additive_scores(y, x, self.vector))


def test_keras_fits_as_it_does_without_xla():
    x = checks.random_tensor((10, 5, 8), tf.float32, 0)
    losses = []
    for jit_compile in (True, False):
        model = keras.Sequential([EveryFamily()])
        model.compile(keras.optimizers.SGD(1e-3), "mse", jit_compile=jit_compile)
        history = model.fit(x, x[:, 0, 0], batch_size=4, epochs=3, shuffle=False, verbose=0)
        assert model.jit_compile == jit_compile
        losses.append(history.history["loss"])
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert losses[0][-1] < losses[0][0]
