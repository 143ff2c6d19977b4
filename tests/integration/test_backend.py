"""Which code runs."""

import inspect
import re
import threading

import checks
import pretend
import pytest
import tensorflow as tf
from pretend import uses_kernels
from tensorflow.python.framework import kernels

import tf_fused
from tf_fused.base import _library


@pytest.fixture
def native_kernels():
    """These tests choose for themselves."""


def test_blocks_nest_and_restore(monkeypatch):
    pretend.no_gpu(monkeypatch)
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
    ops = [name for name in ops if not re.search("Triangle|OuterProduct|CrossEntropy", name)]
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


@pytest.mark.slow
def test_the_self_check_passes_outside_the_clone(tmp_path):
    output = checks.output_of("-m", "tf_fused", cwd=tmp_path)
    assert f"isa: {tf_fused.build_info()['isa']}" in output
    assert all(name in output for name in tf_fused.reference.__all__)
    assert output.endswith("All checks passed.\n")
