"""What happens on a card that is too old for the kernels: here a stand-in for a T4."""

import checks
import numpy as np
import pytest
import stand_in
import tensorflow as tf
from stand_in import our_launches

import tf_fused

WAY_OUT = r'Tesla T4 has compute capability 7\.5.*backend\("reference"\)'
X = np.random.default_rng(0).normal(size=[5, 2, 8]).astype(np.float16)

pytestmark = pytest.mark.filterwarnings("ignore:tf_fused has no GPU kernels")


@pytest.fixture(autouse=True)
def _afresh():
    stand_in.start_afresh()


def attend(x):
    return tf_fused.attention(x, x, x)


def attend_on_cpu(x):
    with tf.device("CPU"):
        return attend(x)


def is_stock(function):
    graph = function.get_concrete_function(X).graph
    return not any("TfFused" in op.type for op in graph.get_operations())


def test_auto_falls_back_and_names_the_card():
    with pytest.warns(UserWarning, match=r"Tesla T4 has 7\.5"):
        assert is_stock(tf.function(attend))


def test_a_function_first_called_on_the_cpu_falls_back():
    function = tf.function(attend)
    with tf.device("CPU"):
        np.testing.assert_allclose(function(X), tf_fused.reference.attention(X, X, X), atol=2e-3)
    assert is_stock(function) and function.experimental_get_tracing_count() == 1


def test_a_cpu_scope_inside_a_compiled_function_falls_back():
    function = tf.function(attend_on_cpu, jit_compile=True)
    assert is_stock(function)


def test_an_eager_call_on_the_cpu_keeps_the_cpus_kernels(monkeypatch):
    monkeypatch.delattr("tf_fused.ops.attention.checked_attention")
    stand_in.assert_right(stand_in.ATTENTION, tf.float16, stand_in.runner("CPU"))
    assert not stand_in.launches()


def test_its_jacobian_stays_off_the_card():
    x = tf.constant(X[:2, :1, :2])
    with tf.GradientTape() as tape, tf.device("CPU"):
        tape.watch(x)
        y = attend(x)
    assert tape.jacobian(y, x).shape == (2, 1, 2) * 2
    assert not our_launches()


def test_native_names_the_card():
    with (
        tf_fused.backend("native"),
        pytest.raises(ValueError, match=r"Tesla T4 has 7\.5.*Under 'auto'"),
    ):
        attend(X)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_native_trace_that_reaches_the_card_says_the_way_out(jit_compile):
    function = tf.function(attend, jit_compile=jit_compile)
    with tf_fused.backend("native"), tf.device("CPU"):
        function(X)
    with pytest.raises(tf.errors.InvalidArgumentError, match=WAY_OUT), tf.device("GPU"):
        function(X).numpy()
    assert not our_launches()


def test_a_stored_op_says_the_way_out(tmp_path):
    module = tf.Module()
    module.attend = tf.function(attend, input_signature=[tf.TensorSpec(X.shape, tf.float16)])
    with tf_fused.backend("native"), tf.device("CPU"):
        expected = module.attend(X)
        tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    with pytest.raises(tf.errors.InvalidArgumentError, match=WAY_OUT):
        loaded.attend(X).numpy()
    assert not our_launches()
    with tf.device("CPU"):
        assert checks.same_bits([loaded.attend(X)], [expected])
