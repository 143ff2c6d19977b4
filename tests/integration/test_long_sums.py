"""In a half type, the gradient of what many rows share is summed in float32.

All rows are alike, so that gradient is their number times the gradient for one row. Most
cases take float16, since TensorFlow's CPU kernels already widen some sums of bfloat16.
"""

import dataclasses
from collections.abc import Callable

import checks
import keras
import layer_checks
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tf_fused
from tf_fused import layers
from tf_fused.base import _arguments
from tf_fused.reference._einsum import contract
from tf_fused.reference._qkv_projection import project

ROWS = 4096
LAYOUT = tf_fused.BlockLayout([[True, False], [True, True]], 4)


@dataclasses.dataclass(frozen=True)
class Case:
    """`call(layer, x, *shared)`, where `x` is `[rows, *row]`."""

    call: Callable
    row: tuple
    shared: tuple = ()
    layer: Callable | None = None
    # How many of the first weights are checked. Keras's own sublayers sum as Keras does.
    own_weights: int | None = None
    known_shapes: bool = True


def op(function, row, *shared, **options):
    return Case(lambda _, *inputs: function(*inputs), row, shared, **options)


def layer(make, row, call=lambda layer, x: layer(x), *shared, **options):
    return Case(call, row, shared, make, **options)


def multi_head(**options):
    return lambda: layers.MultiHeadAttention(2, 4, **options)


def depth():
    branch = keras.layers.Activation("tanh")
    return layers.StochasticDepth(branch, 1e-9, layer_scale=0.5)


def blind_queries(layer, x, value):
    """A switched layer gives them the mean of the values."""
    return layer(layer_checks.with_mask(x[None], tf.zeros([1, len(x)], tf.bool)), value)


def attend(x, bias, table, sinks):
    return tf_fused.attention(x, x, x, bias, relative_bias=table, sinks=sinks)


def on_a_gpu(equation):
    return lambda *operands: contract(equation, list(operands), widens=False)


def projection_on_a_gpu(x, kernel, bias):
    return project(_arguments.qkv_projection(x, kernel, bias, 2, False), False, x.dtype)


def vectorized(x, kernel):
    return tf.vectorized_map(lambda row: tf_fused.einsum("c,ck->k", row, kernel), x)


def first_rows(x):
    return tf.zeros(tf.shape(x)[:1], tf.int32)


def one_expert(x, kernels, biases):
    return tf_fused.expert_matmul(x, kernels, first_rows(x)[:, None], biases)


def one_token(x, token, kernels):
    """It chooses as many experts as x has rows."""
    return tf_fused.expert_matmul(token, kernels, first_rows(x))


CASES = {
    "evoformer": layer(lambda: layers.EvoformerAttention(2, 4), (2, 8)),
    "evoformer_bias": layer(
        lambda: layers.EvoformerAttention(2, 4),
        (2, 8),
        lambda layer, x, bias: layer(x, biases=bias),
        (2, 2, 2),
        known_shapes=False,
    ),
    "block_sparse": layer(lambda: layers.BlockSparseDense(LAYOUT), (8,)),
    "depth": layer(depth, (8,)),
    "bahdanau": layer(
        lambda: layers.BahdanauAttention(4, normalize=True), (2, 8), lambda f, x: f(x, x)[0]
    ),
    "triangle": layer(layers.TriangleMultiplication, (2, 2, 4)),
    "outer_product": layer(lambda: layers.OuterProductMean(2, 4), (2, 2, 4)),
    "experts": layer(lambda: layers.MixtureOfExperts(4, 4), (8,)),
    "self_attention": layer(multi_head(), (2, 8), lambda f, x: f(x, x), own_weights=6),
    "shared_query": layer(
        multi_head(use_gate=True), (2, 8), lambda f, x, q: f(q, x), (1, 2, 8), own_weights=0
    ),
    "shared_keys": layer(
        lambda: layers.GroupQueryAttention(4, 4, 2, use_bias=False),
        (2, 8),
        lambda f, x, value: f(x, value),
        (1, 2, 8),
        own_weights=0,
    ),
    "bias_over_a_grid": layer(
        multi_head(use_bias=False),
        (2, 4),
        lambda f, x, value, bias: f(x[None], value, attention_bias=bias),
        (1, 2, 1, 4),
        (1, 2, 1, 2, 2, 1),
        own_weights=0,
    ),
    "blind_queries": layer(
        lambda: tf_fused.fuse(keras.layers.MultiHeadAttention(2, 4, use_bias=False)),
        (8,),
        blind_queries,
        (1, 2, 8),
    ),
    "additive": layer(layers.AdditiveAttention, (2, 8), lambda f, x, q: f([q, x]), (1, 2, 8)),
    "additive_of_any_batch": layer(
        layers.AdditiveAttention, (2, 8), lambda f, x, q: f([q, x]), (1, 2, 8), known_shapes=False
    ),
    "attention": op(attend, (2, 2, 4), (2, 2), (2, 3), (2,)),
    "attention_keys": op(lambda x, k: tf_fused.attention(x, k, k), (2, 4), (3, 1, 4)),
    "qkv_projection": op(
        lambda *xs: tf_fused.qkv_projection(*xs, num_heads=2), (2, 4), (4, 12), (12,)
    ),
    "qkv_projection_on_a_gpu": op(projection_on_a_gpu, (1, 4), (4, 12), (12,)),
    "einsum": op(lambda *xs: tf_fused.einsum("bij,bjk->bik", *xs), (2, 4), (1, 4, 3)),
    "einsum_on_a_gpu": op(on_a_gpu("bij,bjk->bik"), (2, 4), (1, 4, 3)),
    "einsum_on_a_gpu_of_a_lone_label": op(on_a_gpu("bij,jk->ik"), (2, 4), (4, 3)),
    "block_einsum": op(
        lambda *xs: tf_fused.block_einsum("bc,ck->bk", *xs, b_layout=LAYOUT), (8,), (3, 4, 4)
    ),
    "block_by_block": op(
        lambda *xs: tf_fused.block_einsum("brc,rc->brc", *xs, b_layout=LAYOUT), (8, 8), (3, 4, 4)
    ),
    "scaled_index_add": op(
        lambda x, scaling: tf_fused.scaled_index_add(x[:1], first_rows(x), x, scaling), (4,), (4,)
    ),
    "index_select_cat": op(
        lambda x, table: tf_fused.index_select_cat([table], [first_rows(x)]), (4,), (2, 4)
    ),
    "additive_scores": op(
        lambda x, *rest: tf_fused.additive_scores(x, x, *rest), (2, 4), (4,), (4,)
    ),
    # With so many experts, the reference makes many blocks of the one that is chosen.
    "expert_matmul": op(one_expert, (1, 4), (512, 4, 3), (512, 3)),
    "expert_matmul_of_one_token": op(one_token, (), (1, 4), (2, 4, 3)),
    "vectorized": op(vectorized, (4,), (4, 3)),
}
QUICK = ("evoformer", "block_sparse", "depth", "shared_query", "blind_queries")


def gradients(case, layer, rows, dtype, jit_compile):
    x, *shared = (
        checks.random_tensor(shape, dtype, i, 0.5)
        for i, shape in enumerate([(1, *case.row), *case.shared])
    )
    inputs = [tf.repeat(x, rows, 0), *shared]

    def run(x, *shared):
        with tf.GradientTape() as tape:
            tape.watch(shared)
            results = tf.nest.flatten(case.call(layer, x, *shared))
        weights = [] if layer is None else layer.trainable_weights
        weights = [weight.value for weight in weights[: case.own_weights]]
        # Sums of a power of two would hide their roundings.
        upstreams = [tf.ones_like(y) * (1.0078125 / 16) for y in results]
        zero = tf.UnconnectedGradients.ZERO
        return tape.gradient(results, [*shared, *weights], upstreams, zero)

    specs = [
        tf.TensorSpec(x.shape if case.known_shapes else (None, *x.shape[1:]), dtype) for x in inputs
    ]
    if jit_compile is not None:
        run = tf.function(run, specs, jit_compile=jit_compile, autograph=False)
    return list(map(checks.as_float64, run(*inputs)))


def assert_sums_in_float32(case, dtype, jit_compile):
    with layer_checks.global_policy(f"mixed_{dtype.name}"):
        layer = case.layer and case.layer()
        if layer is not None:
            gradients(case, layer, 1, dtype, None)
            layer_checks.randomize(layer)
    one = gradients(case, layer, 1, dtype, None)
    many = gradients(case, layer, ROWS, dtype, jit_compile)
    size = max(np.abs(x).max() for x in one)
    assert size > 0
    for i, (total, term) in enumerate(zip(many, one, strict=True)):
        # A gradient that cancels is measured against the others.
        scale = max(np.abs(term).max(), size / 8)
        rounding = float(ml_dtypes.finfo(dtype.as_numpy_dtype).eps) * scale
        assert np.abs(total / ROWS - term).max() <= 4 * rounding, i


@pytest.mark.parametrize("name", QUICK)
def test_in_eager_mode(name):
    assert_sums_in_float32(CASES[name], tf.float16, None)


@pytest.mark.slow
@checks.every_case(CASES)
def test_every_layer_and_op(case, backend):
    if backend == "reference" and case.call is blind_queries:
        pytest.skip("a switched layer then runs Keras's own code, and sums as Keras does")
    assert_sums_in_float32(case, tf.float16, None if case.known_shapes else False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["evoformer_bias", "depth", "additive_of_any_batch", "vectorized"])
def test_in_bfloat16_under_xla(name):
    assert_sums_in_float32(CASES[name], tf.bfloat16, True)


def test_the_sweep_has_every_layer():
    swept = {type(case.layer()).__name__ for case in CASES.values() if case.layer}
    public = {x.__name__ for x in vars(layers).values() if isinstance(x, type)}
    assert public <= swept


def test_the_gradient_of_an_output_bias_counts_the_rows():
    layer = layers.EvoformerAttention(2, 4, dtype="mixed_bfloat16")
    with tf.GradientTape() as tape:
        output = layer(tf.ones([1, 32, 64, 16]))
    np.testing.assert_array_equal(tape.gradient(output, layer.output_bias.value), [2048] * 16)
