"""Where stock ops keep the work on a CPU. The tests of AMX pretend it, and so run on any."""

import checks
import keras
import numpy as np
import op_table
import pretend
import pytest
import tensorflow as tf
from pretend import op_types

import tf_fused
from tf_fused.base import _library


def attend(x):
    logits = tf.einsum("bqhd,bkhd->bhqk", x, x)
    return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(logits), x)


def reason_for(shape, dtype=tf.bfloat16, jit_compile=False, function=attend):
    """Empty if the site is fused."""
    function = tf.function(function, jit_compile=jit_compile, autograph=False)
    (site,) = tf_fused.fusion_report(function, tf.TensorSpec(shape, dtype))
    return site.reason


def types_in(graph):
    """Of the ops in it and in all that it calls."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(x.node_def for x in definition.library.function)]
    return {node.op for body in bodies for node in body}


@pytest.mark.parametrize(
    ("batch", "length", "stays_stock"),
    [(2, 4096, True), (2, 4097, False), (None, 5792, True), (None, 5793, False), (2, None, False)],
)
def test_with_amx_a_site_of_up_to_256_mb_stays_stock(batch, length, stays_stock, with_amx):
    reason = reason_for([batch, length, 4, 64])
    assert "AMX" in reason if stays_stock else not reason


@pytest.mark.parametrize(
    ("flags", "onednn", "jit_compile", "types"),
    [
        ((), True, False, []),
        (("amx_bf16",), True, False, ["bfloat16"]),
        (("amx_bf16", "amx_fp16"), True, False, ["bfloat16", "float16"]),
        (("amx_bf16", "amx_fp16"), False, False, []),
        (("amx_bf16", "amx_fp16"), True, True, ["bfloat16"]),
        (("amx_bf16", "amx_fp16"), False, True, ["bfloat16"]),
    ],
)
def test_only_types_that_stock_ops_would_give_to_amx_stay_stock(
    flags, onednn, jit_compile, types, monkeypatch
):
    pretend.amx(monkeypatch, flags, onednn)
    every_type = "bfloat16", "float16", "float32"
    assert [x for x in every_type if reason_for([2, 64, 2, 32], x, jit_compile)] == types


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16], ids=repr)
def test_xla_widens_float16_products_but_not_bfloat16_ones(dtype):
    """The rule rests on this."""
    x = tf.ones([256, 256], dtype)
    product = tf.function(lambda a, b: a @ b, jit_compile=True, autograph=False)
    program = product.experimental_get_compiler_ir(x, x)(stage="optimized_hlo")
    if dtype == tf.bfloat16 and "ynn_fusion" not in program:
        pytest.skip("this XLA gives no product to YNNPACK")
    assert ("convert(" in program) == (dtype == tf.float16)


def test_with_amx_a_site_that_widens_only_its_first_product_stays_stock(with_amx):
    def mixed(x):
        wide = tf.cast(x, tf.float32)
        weights = tf.nn.softmax(tf.matmul(wide, wide, transpose_b=True))
        return tf.cast(weights, x.dtype) @ x

    assert "AMX" in reason_for([2, 64, 32], function=mixed)


def test_kernels_that_use_amx_themselves_keep_bfloat16_but_not_float16(monkeypatch):
    pretend.amx(monkeypatch, ("amx_bf16", "amx_fp16"))
    monkeypatch.setattr(_library, "_isa", "amx_bf16")
    assert not reason_for([2, 64, 2, 32])
    assert "AMX" in reason_for([2, 64, 2, 32], tf.float16)


def test_with_amx_native_still_fuses(with_amx):
    with tf_fused.backend("native"):
        assert not reason_for([2, 64, 2, 32])


def test_with_amx_a_call_of_the_op_keeps_the_kernel(with_amx):
    assert "TfFusedAttention" in op_types(op_table.attention((2, 64, 2, 32)), tf.bfloat16)


def test_with_amx_the_cross_entropy_runs_its_half_type_chunks_in_stock_ops(with_amx):
    case = op_table.ONE_OF_EACH["cross_entropy"]
    assert "TfFused" not in op_types(case, tf.bfloat16)
    assert "TfFused" in op_types(case, tf.float32)


class HandWritten(keras.layers.Layer):
    def call(self, x, _):
        return tf.reshape(attend(tf.reshape(x, [-1, 16, 2, 4])), [-1, 16, 8])


LAYERS = {
    "switched": lambda **x: keras.layers.MultiHeadAttention(2, 4, **x),
    "stand_in": lambda **x: tf_fused.layers.MultiHeadAttention(2, 4, **x),
    "site": HandWritten,
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("hardware", ["amx", "gpu", "no_gpu"])
def test_fit_with_an_unknown_batch(hardware, kind, monkeypatch, caplog):
    getattr(pretend, hardware)(monkeypatch)
    policy = "float32" if hardware == "gpu" else "mixed_bfloat16"
    inputs = keras.Input((16, 8))
    x = keras.layers.Dense(8, dtype=policy)(inputs)
    model = keras.Model(inputs, LAYERS[kind](dtype=policy)(x, x))
    if kind != "stand_in":
        tf_fused.fuse(model)
    traces, step = [], model.train_step

    def watched(data):
        traces.append((data[0].shape[0], tf.compat.v1.get_default_graph()))
        return step(data)

    model.train_step = watched
    model.compile("sgd", "mse", jit_compile=False)
    data = np.random.default_rng(0).normal(size=[5, 16, 8])
    assert np.isfinite(model.fit(data, data, batch_size=2, verbose=0).history["loss"]).all()
    batch, graph = traces[-1]
    assert batch is None
    types = types_in(graph)
    assert ("TfFusedAttention" in types) == (hardware == "no_gpu")
    # The reference looks for rows that see nothing with this op, which the layers' code lacks.
    assert "All" not in types
    # Nobody would want a site fused that is faster as it is.
    assert not [x for x in caplog.records if x.name == "tf_fused"]


def test_with_amx_fuse_warns_only_of_a_site_that_it_cannot_read(with_amx, caplog):
    def two_sites(x):
        x = attend(x)
        return tf.nn.softmax(tf.nn.relu(tf.matmul(x, x, transpose_b=True))) @ x

    tf_fused.fuse(two_sites).get_concrete_function(tf.TensorSpec([2, 9, 2, 4], tf.bfloat16))
    (message,) = caplog.messages
    assert "Relu" in message and "AMX" not in message


def stand_in(grouped=False, **options):
    kind = tf_fused.layers.GroupQueryAttention if grouped else tf_fused.layers.MultiHeadAttention
    layer = kind(*[4] * (2 + grouped), dtype="mixed_bfloat16", **options)
    layer.build((2, 9, 8), (2, 9, 8))
    return layer


X = tf.random.stateless_normal([2, 9, 8], [0, 0])
PAIRS = np.random.default_rng(0).random([2, 9, 9]) < np.linspace(0, 1, 9)[:, None]


@pytest.mark.sweep
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_causal_mask": True},
        # The first query sees no key.
        {"attention_mask": PAIRS},
        {"attention_mask": PAIRS, "attention_bias": tf.range(9.0) / 4},
        {"value_mask": tf.sequence_mask([0, 5], 9)},
        {"segment_ids": (np.arange(9) // 3, np.arange(9) // 3 + 1)},
    ],
    ids=lambda x: "-".join(x) or "plain",
)
def test_a_stand_in_that_leaves_the_work_to_amx_gives_what_the_kernels_do(
    options, grouped, with_amx
):
    layer = stand_in(grouped)
    function = tf.function(lambda x: layer(x, x, **options), autograph=False)
    graph = function.get_concrete_function(X).graph
    assert "TfFusedAttention" not in types_in(graph)
    products = [x for x in graph.get_operations() if x.type == "Einsum" or "MatMul" in x.type]
    assert {x.outputs[0].dtype for x in products} == {tf.bfloat16}
    with tf_fused.backend("native"):
        expected = tf.cast(layer(X, X, **options), tf.float32)
    error = np.abs(tf.cast(function(X), tf.float32) - expected).max()
    assert error < 0.03 * np.abs(expected).max()


def with_own_call(grouped=False, **options):
    """A subclass that calls `_compute_attention` itself, as one with a cache does."""
    kind = tf_fused.layers.GroupQueryAttention if grouped else tf_fused.layers.MultiHeadAttention

    class Own(kind):
        def call(self, query, value, pairs=None, training=None, causal=False):
            projected = self._query_dense(query), self._key_dense(value), self._value_dense(value)
            heads, _ = self._compute_attention(*projected, pairs, training, use_causal_mask=causal)
            return self._output_dense(heads)

    layer = Own(*[4] * (2 + grouped), dtype="mixed_bfloat16", **options)
    layer.build((2, 9, 8), (2, 9, 8))
    return layer


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_subclass_with_its_own_call_leaves_masked_work_to_amx_too(grouped, causal, with_amx):
    layer = with_own_call(grouped)
    function = tf.function(lambda x: layer(x, x, pairs=PAIRS, causal=causal), autograph=False)
    assert "TfFusedAttention" not in types_in(function.get_concrete_function(X).graph)
    assert not (grouped and layer._return_attention_scores)
    with tf_fused.backend("native"):
        expected = tf.cast(layer(X, X, pairs=PAIRS, causal=causal), tf.float32)
    error = np.abs(tf.cast(function(X), tf.float32) - expected).max()
    assert error < 0.03 * np.abs(expected).max()


def keras_layer(**options):
    layer = keras.layers.MultiHeadAttention(4, 4, dtype="mixed_bfloat16", **options)
    layer.build((2, 9, 8), (2, 9, 8))
    return layer


def switched(**options):
    return tf_fused.fuse(keras_layer(**options))


@pytest.mark.parametrize(
    ("make", "backend"),
    [(stand_in, "auto"), (with_own_call, "auto"), (switched, "auto"), (switched, "reference")],
)
def test_a_layer_in_the_code_of_keras_drops_the_same_weights_when_it_is_recomputed(
    make, backend, with_amx
):
    def step(wrap):
        keras.utils.set_random_seed(0)
        layer = make(dropout=0.5, seed=1)
        with tf.GradientTape() as tape:
            tape.watch(X)
            y = wrap(lambda x: layer(x, x, training=True))(X)
        assert not checks.same_bits([y], [layer(X, X)])
        return y, tape.gradient(y, X)

    with tf_fused.backend(backend):
        assert checks.same_bits(step(tf.recompute_grad), step(lambda call: call))


def test_under_the_reference_a_switched_layer_trains_with_the_bits_of_keras():
    def step(make):
        keras.utils.set_random_seed(0)
        return make(dropout=0.5, seed=1)(X, X, attention_mask=PAIRS, training=True)

    with tf_fused.backend("reference"):
        assert checks.same_bits([step(switched)], [step(keras_layer)])


def test_a_stand_in_that_keras_cannot_run_keeps_the_kernel(with_amx):
    layer = stand_in(flash_attention=True)
    graph = tf.function(lambda x: layer(x, x), autograph=False).get_concrete_function(X).graph
    assert "TfFusedAttention" in types_in(graph)


def test_wide_heads_stay_stock_unless_keys_are_hidden():
    def causal(x):
        logits = tf.einsum("bqhd,bkhd->bhqk", x, x)
        logits = tf.where(tf.range(257)[:, None] >= tf.range(257), logits, -np.inf)
        return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(logits), x)

    assert "heads and lengths of over 256" in reason_for([None, 257, 1, 257], tf.float32)
    assert not reason_for([None, 257, 1, 257], tf.float32, function=causal)
    assert not reason_for([None, 257, 1, 256], tf.float32)
    assert not reason_for([None, 256, 1, 257], tf.float32)
    assert not reason_for([None, 8193, 1, 257], tf.float32)


def test_many_tiny_heads_stay_stock_under_xla():
    assert "XLA's own code" in reason_for([512, 3, 2, 28], jit_compile=True)
    assert "XLA's own code" in reason_for([None, 3, 2, 28], jit_compile=True)
    assert not reason_for([512, 3, 2, 28])
    assert not reason_for([512, 4, 2, 4], jit_compile=True)
    assert not reason_for([512, 3, 2, 29], jit_compile=True)
    assert not reason_for([511, 3, 2, 28], jit_compile=True)


@pytest.mark.parametrize(
    "case",
    [
        op_table.einsum("btc,ck->btk", (2, 20, 40), (40, 33)),
        op_table.einsum("...hd, khd", (4, 9, 4, 8), (50, 4, 8)),
        op_table.einsum("bik,bkj->bij", (2, 32, 40), (2, 40, 33)),
        op_table.qkv_projection((2, 20, 40), (4, 8), heads_first=True, with_residual=True),
    ],
)
def test_auto_leaves_a_dense_bfloat16_product_to_amx(case, with_amx):
    types = op_types(case, tf.bfloat16)
    assert "TfFused" not in types and "Cast" not in types
    checks.assert_matches_oracle(case, tf.bfloat16)
    assert "TfFused" in op_types(case, tf.float32)
    with tf_fused.backend("native"):
        assert "TfFused" in op_types(case, tf.bfloat16)


@pytest.mark.parametrize(
    "case",
    [
        op_table.einsum("ik,kj->ij", (1, 64), (64, 64)),
        op_table.einsum("ik,kj->ij", (64, 1), (64, 64)),
        op_table.einsum("ik,kj->j", (64, 64), (64, 64)),
        op_table.einsum("iik,kj->j", (64, 64, 64), (64, 64)),
        op_table.einsum("ikc,jkc->ijc", (64, 64, 64), (64, 64, 64)),
        op_table.qkv_projection((1, 1, 64), (4, 16)),
    ],
)
def test_auto_keeps_what_amx_would_not_help(case, with_amx):
    assert "TfFused" in op_types(case, tf.bfloat16)
