"""Which code runs."""

import dataclasses
import inspect
import re
import threading

import checks
import keras
import numpy as np
import op_table
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import tf_fused
from tf_fused.base import _library
from tf_fused.dispatch import _backend, _first_use, _gpu


@pytest.fixture
def native_kernels():
    """These tests choose for themselves."""


def uses_kernels(device=None):
    def call(x):
        with tf.device(device) if device else tf.name_scope("anywhere"):
            return tf_fused.einsum("i,i", x, x)

    graph = tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec([2])).graph
    return any(op.type.startswith("TfFused") for op in graph.get_operations())


@pytest.fixture
def without_gpu(monkeypatch):
    monkeypatch.delenv("TF_FUSED_BACKEND", raising=False)
    monkeypatch.setattr(_backend, "_default_device_type", lambda: "CPU")


def test_blocks_nest_and_restore(without_gpu):
    assert uses_kernels()
    with pytest.raises(KeyError), tf_fused.backend("reference"):
        assert not uses_kernels()
        with tf_fused.backend("native"):
            assert uses_kernels()
        assert not uses_kernels()
        raise KeyError
    assert uses_kernels()


def test_a_block_holds_for_every_thread():
    seen = []
    with tf_fused.backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(uses_kernels()))
        thread.start()
        thread.join()
    assert seen == [False]


def test_the_environment_decides_outside_a_block(monkeypatch):
    monkeypatch.setenv("TF_FUSED_BACKEND", "reference")
    assert not uses_kernels()
    with tf_fused.backend("native"):
        assert uses_kernels()
    monkeypatch.setenv("TF_FUSED_BACKEND", "fast")
    with pytest.raises(ValueError, match="TF_FUSED_BACKEND is 'fast', but must be one of"):
        uses_kernels()


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="'cuda', but must be one of"), tf_fused.backend("cuda"):
        pass


def test_a_gradient_follows_its_forward_op():
    @tf.function(autograph=False)
    def gradient(x):
        with tf.GradientTape() as tape, tf_fused.backend("native"):
            tape.watch(x)
            y = tf_fused.einsum("i,i", x, x)
        with tf_fused.backend("reference"):
            return tape.gradient(y, x)

    graph = gradient.get_concrete_function(tf.TensorSpec([2])).graph
    assert "TfFusedEinsumGrad" in {op.type for op in graph.get_operations()}


def pretend_build(monkeypatch, architectures, version):
    monkeypatch.setitem(_library._record, "cuda", architectures)
    monkeypatch.setitem(_library._record, "cuda_version", version)


@pytest.fixture
def without_cuda(monkeypatch):
    pretend_build(monkeypatch, [], None)


def test_auto_leaves_a_gpu_graph_on_the_gpu_and_warns_once(without_gpu, without_cuda, monkeypatch):
    _backend._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="no GPU kernels") as caught:
        assert not uses_kernels("/GPU:0")
        monkeypatch.setattr(_backend, "_default_device_type", lambda: "GPU")
        assert not uses_kernels()
    assert len([w for w in caught if "GPU kernels" in str(w.message)]) == 1
    assert uses_kernels("/CPU:0")
    with tf.device("CPU"):
        assert uses_kernels()


def test_native_raises_on_a_device_without_kernels(without_cuda):
    with tf_fused.backend("native"), pytest.raises(ValueError, match="no GPU kernels"):
        uses_kernels("/GPU:0")


@pytest.fixture
def with_amx(without_gpu, monkeypatch):
    monkeypatch.setattr(_backend, "_tensorflow_uses_amx", lambda: True)


def op_types(case, dtype):
    specs = [tf.TensorSpec(shape, dtype) for shape in case.shapes]
    graph = tf.function(case.fused, autograph=False).get_concrete_function(*specs).graph
    return " ".join(op.type for op in graph.get_operations())


@pytest.mark.parametrize(
    "case",
    [
        op_table.einsum("btc,ck->btk", (2, 20, 40), (40, 33)),
        op_table.einsum("...hd, khd", (4, 9, 4, 8), (50, 4, 8)),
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


def pretend_cards(monkeypatch, *capabilities):
    monkeypatch.setattr(_gpu, "_visible_cards", lambda: [("a card", x) for x in capabilities])


@pytest.fixture
def with_gpu(without_gpu, monkeypatch):
    """Enough of one to trace for."""
    pretend_build(monkeypatch, ["sm_80", "sm_90"], [13, 0])
    monkeypatch.setattr(_backend, "_default_device_type", lambda: "GPU")
    monkeypatch.setattr(_gpu, "_driver_version", lambda: (13, 0))
    monkeypatch.setattr(_first_use, "_faults", {})
    pretend_cards(monkeypatch, (9, 0), (8, 0))
    _backend._warn_once.cache_clear()


@checks.every_case(op_table.ONE_OF_EACH)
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
    assert _backend.uses_native_kernels("einsum", np.ones(2), [tf.ones(2), None])
    assert _backend.uses_native_kernels("einsum", [1.0, 2.0], np.ones(2, int))
    with pytest.warns(UserWarning, match="float64"):
        assert not _backend.uses_native_kernels("einsum", np.ones(2, int), np.ones(2))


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
    pretend_cards(monkeypatch, compiles_ptx)
    pretend_build(monkeypatch, built, [13, 0])
    assert uses_kernels()
    pretend_cards(monkeypatch, has_code)
    pretend_build(monkeypatch, built, [13, 1])
    assert uses_kernels()
    pretend_cards(monkeypatch, compiles_ptx)
    with pytest.warns(UserWarning, match=r"the driver runs only CUDA 13\.0"):
        assert not uses_kernels()


@pytest.mark.parametrize(("capability", "device"), [((7, 5), "CPU"), ((8, 0), None)])
@checks.every_case(op_table.ONE_OF_EACH)
def test_the_gradient_of_a_cpu_op_avoids_an_unfit_gpu(
    case, capability, device, with_gpu, monkeypatch
):
    pretend_cards(monkeypatch, capability)

    def on_cpu(*inputs):
        with tf.device("CPU"), tf_fused.backend("native"):
            return case.fused(*inputs)

    step = tf.function(lambda xs: checks.run(on_cpu, xs, None), autograph=False)
    graph = step.get_concrete_function([tf.TensorSpec(shape) for shape in case.shapes]).graph
    _, backward = (op for op in graph.get_operations() if op.type.startswith("TfFused"))
    assert tf.DeviceSpec.from_string(backward.device).device_type == device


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
    ("length", "dtype", "is_fused"),
    [
        (2047, tf.float32, False),
        (2048, tf.float32, True),
        (None, tf.float32, True),
        (16, tf.bfloat16, True),
    ],
)
def test_auto_leaves_float32_logits_under_256_mb_to_tensorflow(length, dtype, is_fused, with_gpu):
    case = op_table.attention((2, 4, 8, 64))
    case = dataclasses.replace(case, shapes=[(2, length, 8, 64)] * 3)
    assert ("TfFused" in op_types(case, dtype)) == is_fused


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
    pretend_cards(monkeypatch, capability)

    def products(prepare):
        kind = keras.layers.GroupQueryAttention if grouped else keras.layers.MultiHeadAttention
        layer = kind(*[4] * (2 + grouped), dtype=dtype)
        layer.build((2, 9, 8), (2, 9, 8))
        call = tf.function(lambda x: prepare(layer)(x, x, use_causal_mask=True), autograph=False)
        graph = call.get_concrete_function(tf.TensorSpec((2, 9, 8), dtype)).graph
        ops = (op for op in graph.get_operations() if re.search("Einsum|MatMul|TfFused", op.type))
        return [(op.type, op.outputs[0].dtype, op.outputs[0].shape) for op in ops]

    assert products(tf_fused.fuse) == products(lambda layer: layer)


@pytest.fixture
def with_trials_on_the_cpu(with_gpu, monkeypatch):
    monkeypatch.setattr(_first_use, "_devices", lambda: ["CPU:0"])


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32], ids=repr)
@pytest.mark.parametrize("family", _first_use._TRIALS)
def test_right_kernels_pass_the_check_on_first_use(family, dtype, with_trials_on_the_cpu):
    assert _first_use.fault_of(family, dtype) is None


def test_a_kernel_that_is_slightly_wrong_is_tried_once_and_never_used(
    with_trials_on_the_cpu, monkeypatch
):
    trial, calls = _first_use._TRIALS["einsum"], []
    wrong = dataclasses.replace(
        trial, native=lambda *x: calls.append(x) or trial.native(*x) * 1.001
    )
    monkeypatch.setitem(_first_use._TRIALS, "einsum", wrong)
    with pytest.warns(UserWarning, match="float32 kernels of einsum failed a check") as caught:
        assert not uses_kernels() and not uses_kernels()
    assert len(calls) == len(caught) == 1
    with tf_fused.backend("native"):
        assert uses_kernels()


@pytest.mark.parametrize("name", tf_fused.reference.__all__)
def test_the_reference_has_the_same_signature(name):
    native, reference = (
        inspect.signature(getattr(m, name)) for m in (tf_fused, tf_fused.reference)
    )
    assert native.parameters == reference.parameters
    assert "name" in native.parameters


def test_build_info():
    info = tf_fused.build_info()
    assert info["tensorflow"].split(".")[:2] == tf.__version__.split(".")[:2]
    assert info["isa"] in info["available_isas"]
    assert all(re.fullmatch(r"sm_\d{2,3}", name) for name in info["cuda"])
    assert (info["cuda_version"] is None) == (not info["cuda"])


@pytest.mark.parametrize("device_type", ["GPU", "XLA_GPU_JIT"])
def test_every_op_has_gpu_kernels_if_and_only_if_the_build_says_so(device_type):
    def types_on(device_type):
        return {
            kernel.op: [list(c.allowed_values.list.type) for c in kernel.constraint]
            for kernel in kernels.get_all_registered_kernels().kernel
            if kernel.op.startswith("TfFused") and kernel.device_type == device_type
        }

    types = [[dtype.as_datatype_enum for dtype in (tf.float16, tf.bfloat16, tf.float32)]]
    ops = types_on("CPU")
    assert set(ops) == {name for name in dir(_library.raw_ops) if name.startswith("TfFused")}
    ops = [name for name in ops if not re.search("Triangle|OuterProduct", name)]
    assert types_on(device_type) == dict.fromkeys(
        ops if tf_fused.build_info()["cuda"] else (), types
    )


@pytest.mark.slow
def test_another_tensorflow_minor_is_explained(tmp_path):
    _library._check_tensorflow("2.21.0", "2.21.3")
    installed = tmp_path / "tf_fused-0.1.0.dist-info"
    installed.mkdir()
    (installed / "direct_url.json").write_text('{"url": "file:///a/clone", "dir_info": {}}')
    program = "import tensorflow as tf; tf.__version__ = '2.99.1'; import tf_fused"
    message = checks.run_python("-c", program, cwd=tmp_path).stderr
    assert f"ImportError: tf_fused was built for TensorFlow {tf.__version__}, but" in message
    assert "TensorFlow 2.99.1 is installed" in message
    assert "pip install --force-reinstall --no-deps --no-cache-dir file:///a/clone" in message


def test_the_self_check_passes_outside_the_clone(tmp_path):
    output = checks.output_of("-m", "tf_fused", cwd=tmp_path)
    assert f"isa: {tf_fused.build_info()['isa']}" in output
    assert all(name in output for name in tf_fused.reference.__all__)
    assert output.endswith("All checks passed.\n")
