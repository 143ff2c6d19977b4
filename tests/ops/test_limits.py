"""Sizes at and past what a machine, or a 32-bit offset, can hold."""

import gc
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused
from tf_fused.base._library import raw_ops

ONE = tf.ones([1, 1, 1])
NO_BLOCKS = tf_fused.BlockLayout([[False]], 1 << 23)


def in_a_new_process(function):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function).result()


def ask_for_vast_results():
    calls = [
        (lambda x: tf_fused.einsum("ik,jk->ij", x, x), (1 << 23, 0)),
        (NO_BLOCKS.unpack, (0, 1 << 23, 1 << 23)),
        (lambda x: tf_fused.additive_scores(x, x, x[0]), (1 << 23, 0)),
    ]
    for call, shape in calls:
        traced = [tf.function(call, autograph=False, jit_compile=xla) for xla in (False, True)]
        for function in call, *traced:
            with tf_fused.backend("native"), pytest.raises(tf.errors.ResourceExhaustedError):
                function(tf.zeros(shape)).numpy()


@pytest.mark.slow
def test_a_result_that_no_machine_can_hold(monkeypatch):
    # oneDNN's allocator would wait ten seconds before it refused each one.
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    in_a_new_process(ask_for_vast_results)


@pytest.mark.parametrize(
    ("call", "limit", "message"),
    [
        (lambda n: tf_fused.einsum("ik,jl->ijl", *[tf.zeros([n, 0])] * 2), 1 << 24, "exceed 2^48"),
        (lambda n: tf_fused.einsum("...,...", *[tf.zeros([1] * n)] * 2), 32, "rank is over 32"),
        (lambda n: tf_fused.einsum("," * (n - 1), *[1.0] * n), 64, "limit is 64"),
        (lambda n: tf_fused.attention(*[ONE] * 3, [ONE] * n), 32, "limit is 32"),
    ],
    ids=["elements", "rank", "operands", "biases"],
)
def test_a_stated_limit_is_exact(call, limit, message):
    call(limit)
    with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
        call(limit + 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tf_fused.einsum("ihk,jhk->ij", x, x),
        lambda x: tf_fused.reference.einsum("ihk,jhk->ij", x, x),
        lambda x: tf_fused.reference.attention(x, x, x),
    ],
    ids=["einsum", "reference_einsum", "reference_attention"],
)
def test_a_size_that_would_overflow_is_refused(call):
    with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape("exceed 2^48")):
        call(tf.zeros([1 << 40, 1, 0]))


@pytest.mark.parametrize("name", ["tf_fused_qkv_projection", "TfFusedQkvProjection"])
@pytest.mark.parametrize("count", [2, 10**5, np.int64(2**31), 2**62])
def test_a_vast_number_of_residuals_is_refused_before_tensorflow_makes_them(name, count):
    def call():
        tensors = {"x": ONE, "kernels": [tf.ones([1, 3])], "biases": []}
        getattr(raw_ops, name)(**tensors, num_heads=1, num_residual=count)

    with pytest.raises(tf.errors.InvalidArgumentError, match=f"num_residual is {count}, but"):
        call()
    with pytest.raises(ValueError, match=f"num_residual is {count}, but"):
        tf.function(call, autograph=False)()


WEIGHTS = checks.random_tensor((256, 24), tf.float16, 1, scale=1 / 16)
LAYOUT = tf_fused.BlockLayout(np.eye(16, 2, dtype=bool) | np.eye(16, 2, -14, dtype=bool), 16)
ONE_BLOCK = tf_fused.BlockLayout([[True]], 16)


def shaped(x, *shape):
    return tf.reshape(x, [x.shape[0], *shape])


def attend_to(x):
    query = tf.ones([x.shape[0], 1, 1, 1], x.dtype)
    return tf_fused.attention(query, tf.ones([x.shape[0], 4, 1, 1], x.dtype), shaped(x, 4, 1, 64))


def attend_with_bias(x):
    """The bias is not trained, because its float32 sums would take another 9 GB."""
    key, value = WEIGHTS[:, :1, None] * 16, WEIGHTS[:, None, 1:5] * 16
    return tf_fused.attention(x[:, :1, None], key, value, tf.stop_gradient(x))


def last_row(x):
    return tf.constant([x.shape[0] - 1])


# Each takes `[rows, 256]`, and its last row of results depends on the last row of that alone.
ROW_BY_ROW = {
    "attention": attend_to,
    "attention_bias": attend_with_bias,
    "qkv_projection": lambda x: tf_fused.qkv_projection(x, WEIGHTS, num_heads=1)[2],
    "einsum": lambda x: tf_fused.einsum("tc,ck->tk", x, WEIGHTS),
    "elementwise_einsum": lambda x: tf_fused.einsum("tc,c->tc", x, WEIGHTS[:, 0]),
    "block_einsum": lambda x: tf_fused.block_einsum(
        "tc,ck->tk", x, tf.reshape(WEIGHTS[:, :4], [4, 16, 16]), b_layout=LAYOUT
    ),
    "block_pack": lambda x: ONE_BLOCK.pack(shaped(x, 16, 16)),
    "block_softmax": lambda x: ONE_BLOCK.softmax(shaped(x, 1, 16, 16)),
    "scaled_index_add": lambda x: tf_fused.scaled_index_add(x, last_row(x), WEIGHTS[None, :, 0]),
    "index_select_cat": lambda x: tf_fused.index_select_cat([x], [last_row(x)])[None],
    "additive_scores": lambda x: tf_fused.additive_scores(
        WEIGHTS[:, :1].numpy().T, x, WEIGHTS[:, 1]
    )[0, :, None],
    "linear_cross_entropy": lambda x: tf.cast(
        tf_fused.linear_cross_entropy(x, WEIGHTS, tf.ones(x.shape[0], tf.int32), reduction="none"),
        x.dtype,
    ),
    "expert_matmul": lambda x: tf_fused.expert_matmul(
        shaped(x, 1, 256), tf.stack([-WEIGHTS, WEIGHTS]), tf.ones([x.shape[0], 1], tf.int32)
    ),
}


@pytest.fixture(scope="module")
def huge():
    """Zeros but for the last row, which lies past element 2^31."""
    return tf.pad(checks.random_tensor((1, 256), tf.float16, 0), [[(1 << 23) + 2, 0], [0, 0]])


@pytest.mark.huge
@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_more_than_2_to_the_31_elements(name, huge):
    def last_rows(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = ROW_BY_ROW[name](x)
        return [checks.as_float64(t[-1]) for t in (y, tape.gradient(y, x, y))]

    for actual, expected in zip(last_rows(huge), last_rows(huge[-1:]), strict=True):
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(actual, expected, atol=2**-9 * np.abs(expected).max())


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def growth_while_shapes_keep_changing():
    families = [
        lambda a, b: op_table.attention((a, 2, 8), (b, 2, 8), biases=[(a, b)]),
        lambda a, b: op_table.qkv_projection((a, b), (2, 4)),
        lambda a, b: op_table.einsum("ik,kj->ij", (a, b), (b, 9)),
        lambda a, b: op_table.block_einsum(
            "stc,ck->stk", (a, b, 6), (6, 8), "b", op_table.TINY_LAYOUT
        ),
        lambda a, b: op_table.scaled_index_add((a, b), [0]),
        lambda a, b: op_table.index_select_cat([(a, b)], [[0]]),
        lambda a, b: op_table.additive_scores((), a, b, 8),
        lambda a, b: op_table.linear_cross_entropy((a, 8), b),
        lambda a, b: op_table.expert_matmul(op_table.random_index((a, 2), b), (b, 8, 9)),
    ]
    random = np.random.default_rng(0)

    def train(steps):
        for step in range(steps):
            case = families[step % len(families)](*map(int, random.integers(1, 100, 2)))
            checks.run(case.fused, checks.inputs_of(case, tf.float32), None)
        return resident_megabytes()

    warm = train(2000)
    return train(10_000) - warm


@pytest.mark.release
def test_memory_is_flat_while_shapes_keep_changing():
    # This process also grows by touching pages that earlier tests have freed.
    growth = in_a_new_process(growth_while_shapes_keep_changing)
    # Losing even half a kilobyte in each step would show.
    assert growth < 5
