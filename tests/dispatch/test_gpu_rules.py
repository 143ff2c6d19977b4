"""What is chosen on a GPU, or in the scope of one."""

import contextlib
import dataclasses
import re

import checks
import keras
import numpy as np
import op_table
import pretend
import pytest
import tensorflow as tf
from pretend import op_types, uses_kernels

import tf_fused
from tf_fused.dispatch import _gpu, choose


@pytest.fixture
def without_cuda(monkeypatch):
    pretend.build(monkeypatch, [], None)


def test_auto_leaves_a_gpu_graph_on_the_gpu_and_warns_once(with_gpu, without_cuda):
    with pytest.warns(UserWarning, match="no GPU kernels") as caught:
        assert not uses_kernels("/GPU:0")
        assert not uses_kernels()
    assert len([w for w in caught if "GPU kernels" in str(w.message)]) == 1
    assert uses_kernels("/CPU:0")
    with tf.device("CPU"):
        assert uses_kernels()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scope", ["outside", "inside"])
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@checks.every_case(
    {x: op_table.ONE_OF_EACH[x] for x in ("attention_every_option", "triangle_outgoing")}
)
def test_in_the_scope_of_a_gpu_that_is_not_there_the_cpus_kernels_run(case, mode, scope):
    """The reference would not give the kernels' bits."""
    inputs = checks.inputs_of(case, tf.float32)

    def run(device):
        def step(inputs):
            with tf.device(device) if scope == "inside" else contextlib.nullcontext():
                return checks.run(case.fused, inputs, None)

        if mode != "eager":
            step = tf.function(step, jit_compile=mode == "xla", autograph=False)
        with tf.device(device if scope == "outside" else None):
            return step(inputs)

    assert checks.same_bits(run("GPU"), run("CPU"))


def test_a_site_in_the_scope_of_a_gpu_that_is_not_there_is_fused():
    def attend(x):
        with tf.device("GPU:0"):
            return tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x

    x = tf.random.normal([2, 9, 4])
    assert [site.fused for site in tf_fused.fusion_report(attend, x)] == [True]
    np.testing.assert_allclose(tf_fused.fuse(attend)(x), attend(x), atol=1e-5)


def test_the_gpu_of_another_job_is_taken_to_be_there(without_cuda):
    with pytest.warns(UserWarning, match="no GPU kernels"):
        assert not uses_kernels("/job:worker/device:GPU:0")


def test_native_raises_on_a_device_without_kernels(without_cuda):
    with tf_fused.backend("native"), pytest.raises(ValueError, match="no GPU kernels"):
        uses_kernels("/GPU:0")


@pytest.mark.filterwarnings("error::UserWarning")
def test_on_a_gpu_the_cross_entropy_runs_its_reference_without_a_warning(with_gpu):
    types = op_types(op_table.ONE_OF_EACH["cross_entropy"], tf.float16)
    assert "While" in types and "TfFused" not in types


@checks.every_case({k: x for k, x in op_table.ONE_OF_EACH.items() if k != "cross_entropy"})
def test_auto_uses_the_gpu_kernels_but_not_in_float64(case, with_gpu):
    assert "TfFused" in op_types(case, tf.float16)
    with pytest.warns(UserWarning, match="no GPU kernels for float64"):
        assert "TfFused" not in op_types(case, tf.float64)


def test_on_a_gpu_a_switched_layer_is_fused_only_where_no_size_can_be_bounded(with_gpu):
    layer = keras.layers.AdditiveAttention(use_scale=False)
    layer([tf.ones([2, 3, 4])] * 2)
    tf_fused.fuse(layer)

    def attend(x):
        return layer([x, x])

    def is_fused(function, length, jit_compile):
        traced = tf.function(function, jit_compile=jit_compile, autograph=False)
        graph = traced.get_concrete_function(tf.TensorSpec([2, length, 4])).graph
        return "TfFused" in str(graph.as_graph_def())

    assert is_fused(attend, 3, False)
    assert is_fused(attend, None, True)
    assert not is_fused(attend, None, False)
    # Keras's `fit` has the first form.
    assert is_fused(lambda x: tf.function(attend, jit_compile=True)(x + 1), None, False)
    assert not is_fused(lambda x: tf.function(attend, jit_compile=True)(x + 1), None, True)
    assert not is_fused(lambda x: attend(tf.boolean_mask(x, x[0, :, 0] > 0, axis=1)), 3, True)


def test_arrays_count_as_float64_only_without_a_tensor_beside_them(with_gpu):
    assert choose("additive_scores", [np.ones(2), [tf.ones(2), None]]).is_kernel
    assert choose("additive_scores", [[1.0, 2.0], np.ones(2, int)]).is_kernel
    with pytest.warns(UserWarning, match="float64"):
        assert not choose("additive_scores", [np.ones(2, int), np.ones(2)]).is_kernel


def test_heads_that_are_too_wide_for_a_gpu(with_gpu):
    assert "TfFused" in op_types(op_table.attention((2, 1, 256)), tf.float16)
    wide = op_table.attention((2, 1, 8), value_size=257)
    with pytest.warns(UserWarning, match="head sizes over 256"):
        assert "TfFused" not in op_types(wide, tf.float16)
    with tf_fused.backend("native"), tf.device("GPU"), pytest.raises(ValueError, match="over 256"):
        op_types(wide, tf.float16)


@pytest.mark.parametrize(
    ("query", "answer", "message"),
    [
        ("_driver_version", (12, 9), "built with CUDA 13.0, and the driver runs only CUDA 12.9"),
        ("_visible_cards", [("H100", (9, 0)), ("T4", (7, 5))], "below 8.0, and T4 has 7.5"),
    ],
)
def test_auto_passes_over_a_gpu_that_cannot_run_the_kernels(
    query, answer, message, with_gpu, monkeypatch
):
    monkeypatch.setattr(_gpu, query, lambda: answer)
    with pytest.warns(UserWarning, match=message):
        assert not uses_kernels()
    with tf_fused.backend("native"), pytest.raises(ValueError, match=message):
        uses_kernels()


@pytest.mark.parametrize(
    ("built", "has_code", "compiles_ptx"),
    [
        (["sm_80", "sm_90"], (8, 6), (12, 0)),
        (["sm_89"], (8, 9), (8, 6)),
        (["sm_120"], (12, 1), (9, 0)),
    ],
)
def test_only_a_card_that_compiles_ptx_needs_the_toolkits_minor_version(
    built, has_code, compiles_ptx, with_gpu, monkeypatch
):
    pretend.cards(monkeypatch, compiles_ptx)
    pretend.build(monkeypatch, built, [13, 0])
    assert uses_kernels()
    pretend.cards(monkeypatch, has_code)
    pretend.build(monkeypatch, built, [13, 1])
    assert uses_kernels()
    pretend.cards(monkeypatch, compiles_ptx)
    with pytest.warns(UserWarning, match=r"the driver runs only CUDA 13\.0"):
        assert not uses_kernels()


@pytest.mark.parametrize(("capability", "device"), [((7, 5), "CPU"), ((8, 0), None)])
@checks.every_case(op_table.ONE_OF_EACH)
def test_the_gradient_of_a_cpu_op_avoids_an_unfit_gpu(
    case, capability, device, with_gpu, monkeypatch
):
    pretend.cards(monkeypatch, capability)

    def on_cpu(*inputs):
        with tf.device("CPU"), tf_fused.backend("native"):
            return case.fused(*inputs)

    step = tf.function(lambda xs: checks.run(on_cpu, xs, None), autograph=False)
    graph = step.get_concrete_function([tf.TensorSpec(shape) for shape in case.shapes]).graph
    _, backward = (op for op in graph.get_operations() if op.type.startswith("TfFused"))
    assert tf.DeviceSpec.from_string(backward.device).device_type == device


def test_such_a_gradient_names_a_cpu_that_exists_in_the_scope_of_a_second_gpu(
    with_gpu, monkeypatch
):
    pretend.cards(monkeypatch, (7, 5))

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape, tf.device("CPU:0"), tf_fused.backend("native"):
            tape.watch(x)
            y = tf_fused.einsum("i,i", x, x)
        with tf.device("GPU:1"):
            return tape.gradient(y, x)

    ops = step.get_concrete_function(tf.TensorSpec([2])).graph.get_operations()
    assert [op.device for op in ops if op.type == "TfFusedEinsumGrad"] == ["/device:CPU:0"]


def test_a_cpu_that_is_not_there_counts_as_the_gpu(with_gpu, without_cuda, monkeypatch):
    """Inside `tf.device("GPU:1")`, "CPU" means CPU:1, and soft placement makes that a GPU."""
    x = tf.ones([2])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: None)
    with tf.device("GPU:1"):
        with tf.device("CPU:0"):
            assert choose("additive_scores", [x]).is_kernel
        with tf.device("CPU"), pytest.warns(UserWarning, match="no GPU kernels"):
            assert not choose("additive_scores", [x]).is_kernel
    two = [tf.config.LogicalDeviceConfiguration()] * 2
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: two)
    with tf.device("CPU:1"):
        assert choose("additive_scores", [x]).is_kernel


@pytest.mark.parametrize("is_inner", [False, True])
def test_native_raises_for_a_site_on_a_device_without_kernels(is_inner, without_cuda):
    def attend(x):
        with tf.device("GPU:0"):
            return tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x

    inner = tf.function(attend, autograph=False) if is_inner else attend
    with tf_fused.backend("native"), pytest.raises(ValueError, match="no GPU kernels"):
        tf_fused.fuse(lambda x: inner(x)).get_concrete_function(tf.TensorSpec([2, 9, 4]))


@pytest.mark.parametrize(
    "case",
    [
        op_table.einsum("btc,ck->btk", (2, 20, 40), (40, 33)),
        op_table.einsum("bik,bkj->bij", (2, 32, 40), (2, 40, 33)),
        op_table.einsum("bik,bkj->bij", (2, 32, 40), (1, 40, 33)),
        op_table.einsum("ij,jk,kl->il", (32, 40), (40, 33), (33, 32)),
        op_table.qkv_projection((2, 20, 40), (4, 8)),
    ],
)
def test_auto_leaves_a_dense_product_on_a_gpu_to_tensorflow(case, with_gpu):
    assert "TfFused" not in op_types(case, tf.float16) + op_types(case, tf.float32)
    checks.assert_matches_oracle(case, tf.float16)
    with tf.device("CPU"):
        assert "TfFused" in op_types(case, tf.float16)


@pytest.mark.parametrize(
    ("batch", "length", "dtype", "is_fused"),
    [
        (2, 2048, tf.float32, False),
        (2, 2049, tf.float32, True),
        (None, 2896, tf.float32, False),
        (None, 2897, tf.float32, True),
        (2, None, tf.float32, True),
        (2, 16, tf.bfloat16, True),
    ],
)
def test_auto_leaves_float32_logits_of_up_to_256_mb_to_tensorflow(
    batch, length, dtype, is_fused, with_gpu
):
    case = op_table.attention((2, 4, 8, 64))
    case = dataclasses.replace(case, shapes=[(batch, length, 8, 64)] * 3)
    assert ("TfFused" in op_types(case, dtype)) == is_fused


def test_a_fused_site_runs_the_kernel_even_if_its_tensors_tell_less_of_their_sizes(with_gpu):
    """Only the rewriter knows that the batch is a multiple of 64, and so the logits large."""

    def attend(x):
        x = tf.reshape(x, [-1, 2048, 8])
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x

    spec = tf.TensorSpec([None, 64, 2048, 8])
    assert [site.fused for site in tf_fused.fusion_report(attend, spec)] == [True]
    graph = tf_fused.fuse(attend).get_concrete_function(spec).graph
    assert "TfFusedAttention" in {op.type for op in graph.get_operations()}


def test_a_product_of_unknown_sizes_stays_with_tensorflow_in_its_own_type(with_gpu):
    case = op_table.einsum("bik,bkj->bij", (2, 32, 40), (2, 40, 33))
    types = op_types(
        dataclasses.replace(case, shapes=[(None, 32, None), (None, None, 33)]), tf.half
    )
    assert "Einsum" in types and "TfFused" not in types


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "float32")])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.filterwarnings("ignore:tf_fused has no GPU kernels")
def test_a_fused_layer_that_falls_back_runs_what_the_stock_one_does(
    grouped, capability, dtype, with_gpu, monkeypatch
):
    pretend.cards(monkeypatch, capability)

    def products(prepare):
        kind = keras.layers.GroupQueryAttention if grouped else keras.layers.MultiHeadAttention
        layer = kind(*[4] * (2 + grouped), dtype=dtype)
        layer.build((2, 9, 8), (2, 9, 8))
        call = tf.function(lambda x: prepare(layer)(x, x, use_causal_mask=True), autograph=False)
        graph = call.get_concrete_function(tf.TensorSpec((2, 9, 8), dtype)).graph
        ops = (op for op in graph.get_operations() if re.search("Einsum|MatMul|TfFused", op.type))
        return [(op.type, op.outputs[0].dtype, op.outputs[0].shape) for op in ops]

    assert products(tf_fused.fuse) == products(lambda layer: layer)
