"""The table of cases through TensorFlow, on each visible GPU. `pytest -m gpu` runs it."""

import contextlib
import functools
import os

import checks
import comparison
import op_rows
import op_table
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

import tf_fused

# Without `device_name`, TensorFlow would run a stock kernel to find the device.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:device_name is being")]

GPUS = tf.config.get_visible_devices("GPU")
TYPES = (tf.float16, tf.bfloat16, tf.float32)


@pytest.fixture(params=range(len(GPUS) or 1), ids="gpu{}".format)
def gpu(request):
    """The name of a card that the kernels should serve."""
    if not GPUS:
        if request.config.option.markexpr.strip() != "gpu":
            pytest.skip("the tests see GPUs only under exactly `-m gpu`")
        if not tf.test.is_built_with_cuda():
            pytest.skip("this TensorFlow was built without CUDA")
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            pytest.skip(f"TensorFlow sees no GPU, and CUDA_VISIBLE_DEVICES is {visible!r}")
        pytest.skip("TensorFlow sees no GPU; it needs NVIDIA's driver and tensorflow[and-cuda]")
    if not tf_fused.build_info()["cuda"]:
        pytest.skip("tf_fused was built without CUDA; install it again with TF_FUSED_CUDA=1")
    for card in map(tf.config.experimental.get_device_details, GPUS):
        if card["compute_capability"] < (8, 0):
            name = card["device_name"]
            pytest.skip(f"the {name} is older than sm_80; hide it with CUDA_VISIBLE_DEVICES")
    return f"GPU:{request.param}"


def require(condition, message):
    """Not an `assert`: on the stand-in driver those may be excused, and this never is."""
    if not condition:
        pytest.fail(message)


def device_of(tensor):
    return tensor.backing_device.rpartition("device:")[2]


@contextlib.contextmanager
def our_eager_ops():
    """Gives a list that gets the type of each of our ops that runs, and where it ran."""
    seen = []

    def record(op_type, inputs, attributes, outputs, op_name=None, graph=None):
        if op_type.startswith("TfFused"):
            seen.append((op_type, device_of(outputs[0])))

    op_callbacks.add_op_callback(record)
    try:
        yield seen
    finally:
        op_callbacks.remove_op_callback(record)


def run_eagerly(name, gpu, inputs, upstreams):
    """Soft placement would move an op to the CPU without a word, so this looks at each."""
    with tf.device(gpu), our_eager_ops() as seen:
        results = checks.run(op_table.ALL[name].fused, inputs, upstreams)
    require(seen, "none of our ops ran")
    require({device for _, device in seen} == {gpu}, f"not all of {seen} ran on {gpu}")
    return results


def run_under_xla(name, gpu, inputs, upstreams):
    """XLA runs a whole program on one device, so this looks at the program and at its results."""

    @tf.function(jit_compile=True, autograph=False)
    def step(inputs, upstreams):
        return checks.run(op_table.ALL[name].fused, inputs, upstreams)

    with tf.device(gpu):
        results = step(inputs, upstreams)
        program = step.experimental_get_compiler_ir(inputs, upstreams)("hlo", f"/device:{gpu}")
    # On a GPU, a call whose results are all empty is left out.
    if name not in op_rows.EMPTY:
        require('custom_call_target="tf_fused"' in program, "the program holds none of our ops")
        require(device_of(results[0]) == gpu, f"the program did not run on {gpu}")
    return results


@pytest.mark.parametrize("run", [run_eagerly, run_under_xla], ids=["eager", "xla"])
@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("name", op_rows.ALL)
def test_results_and_gradients(name, dtype, run, gpu):
    row, case = op_rows.ALL[name], op_table.ALL[name]
    with tf.device("CPU"):
        inputs, upstreams, exact = checks.prepare(case, dtype)
    actual = run(name, gpu, inputs, upstreams)
    require(
        [x.dtype for x in actual] == [x.dtype for x in upstreams + inputs], "a type has changed"
    )

    def yardstick():
        """The emulator's where the row has one, since these kernels round more than the CPU's."""
        if row.plain:
            in_type = functools.partial(comparison.rounded, dtype=dtype.name)
            arrays = [list(map(checks.as_float64, group)) for group in (upstreams, inputs)]
            return row.plain(in_type, arrays[0], *arrays[1])
        with tf.device("CPU"):
            return list(map(checks.as_float64, checks.run(case.stock, inputs, upstreams)))

    actual = list(map(checks.as_float64, actual))
    comparison.assert_within_tolerance(actual, exact, len(upstreams), dtype.name, yardstick)


@pytest.mark.skipif("TF_FUSED_CARDS" in os.environ, reason="the stand-in driver has no cuBLAS")
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("name", [x for x in op_table.ALL if x.startswith("cross_entropy")])
def test_the_loss_that_a_card_computes_in_stock_ops(name, dtype, jit_compile, gpu, request):
    tf.config.experimental.enable_tensor_float_32_execution(False)
    request.addfinalizer(lambda: tf.config.experimental.enable_tensor_float_32_execution(True))

    def on_the_card(function, inputs, upstreams):
        @tf.function(jit_compile=jit_compile, autograph=False)
        def step(inputs, upstreams):
            return checks.run(function, inputs, upstreams)

        with tf.device(gpu), tf_fused.backend("auto"):
            results = step(inputs, upstreams)
        require(device_of(results[0]) == gpu, f"the loss was not computed on {gpu}")
        return results

    with tf.device("CPU:0"):
        checks.assert_matches_oracle(op_table.ALL[name], dtype, runner=on_the_card)


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_a_bad_shape_raises_what_it_does_on_the_cpu(jit_compile, gpu):
    for device in ("CPU", gpu):
        dot = tf.function(
            lambda a, b: tf_fused.einsum("i,i", a, b),
            input_signature=[tf.TensorSpec([None])] * 2,
            jit_compile=jit_compile,
            autograph=False,
        )
        refused = pytest.raises(tf.errors.InvalidArgumentError, match="'i' has size 3")
        with tf.device(device), refused:
            dot([1.0, 2.0], [1.0, 2.0, 3.0]).numpy()
