"""SavedModels: new ones load elsewhere, and old ones keep loading."""

import re
import subprocess

import checks
import keras
import numpy as np
import op_table
import pytest
import stored_model
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.framework import op_def_registry

import tf_fused
from tf_fused.base._library import raw_ops

OPS = {name for name in dir(raw_ops) if name.startswith("TfFused")}
CASE_COUNT = len(op_table.ONE_OF_EACH)

# Trains through each loaded function, in a process that has nothing of the tests'.
LOAD = """
import pathlib, sys
import numpy as np, tensorflow as tf
folder = pathlib.Path(sys.argv[1])
model = tf.saved_model.load(str(folder))
files = list(folder.glob("*.npz"))
for file in files:
    inputs, upstreams, exact = (
        [tf.constant(x) for name, x in np.load(file).items() if name.startswith(kind)]
        for kind in ("input", "upstream", "exact")
    )
    def step():
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = getattr(model, file.stem)(inputs)
        gradients = tape.gradient(results, inputs, upstreams)
        return results + [tf.convert_to_tensor(x) for x in gradients]
    for run in (step, tf.function(step, jit_compile=True))[: 1 + ("tf_fused" in sys.modules)]:
        for actual, expected in zip(run(), exact, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
print(len(files), "tf_fused" in sys.modules)
"""


@pytest.mark.slow
def test_native_ops_load_in_a_new_process_after_the_import(tmp_path):
    stored_model.export(tmp_path, stored_model.forward)
    stored_model.write_values(tmp_path)
    assert stored_model.native_ops_in(tmp_path) == {x for x in OPS if not x.endswith("Grad")}
    assert checks.output_of("-c", "import tf_fused" + LOAD, tmp_path).split() == [
        str(CASE_COUNT),
        "True",
    ]


@pytest.mark.slow
def test_a_reference_export_holds_no_trace_of_this_package(tmp_path):
    with tf_fused.backend("reference"):
        stored_model.export(tmp_path, stored_model.forward)
    stored_model.write_values(tmp_path)
    assert not re.search(rb"(?i)tf_?fused", (tmp_path / "saved_model.pb").read_bytes())
    assert checks.output_of("-c", LOAD, tmp_path).split() == [str(CASE_COUNT), "False"]


every_recording = pytest.mark.parametrize("folder", stored_model.RECORDED, ids=lambda f: f.name)


@pytest.mark.sweep
@every_recording
@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_a_recorded_model_gives_its_recorded_results(folder, xla):
    model = tf.saved_model.load(str(folder))
    files = list(folder.glob("*.npz"))
    assert files
    for file in files:
        inputs, upstreams, exact = stored_model.read_values(file)
        function = tf.function(getattr(model, file.stem), jit_compile=xla, autograph=False)
        results = function([tf.constant(x) for x in inputs + upstreams])
        for actual, expected in zip(results, exact, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


@every_recording
def test_definitions_have_only_gained_what_has_a_default(folder):
    recorded = text_format.Parse((folder / "definitions.pbtxt").read_text(), op_def_pb2.OpList())
    assert {old.name for old in recorded.op} == stored_model.native_ops_in(folder)
    for old in recorded.op:
        new = op_def_registry.get(old.name)
        for field in ("input_arg", "output_arg", "attr"):
            before, now = (list(getattr(x, field)) for x in (old, new))
            assert now[: len(before)] == before, f"{field} of {old.name}"
        assert all(attribute.HasField("default_value") for attribute in new.attr[len(old.attr) :])


def test_every_op_is_in_a_recorded_model():
    recorded = set().union(*map(stored_model.native_ops_in, stored_model.RECORDED))
    assert recorded == OPS


@pytest.mark.release
def test_the_documented_cpp_host(tmp_path):
    page = (checks.ROOT / "docs/deployment.md").read_text()
    (tmp_path / "host.cc").write_text(re.search(r"```cpp\n(.*?)```", page, re.DOTALL)[1])
    script = re.search(r"```sh\n(TF=.*?)```", page, re.DOTALL)[1]
    (tmp_path / "model").symlink_to(stored_model.RECORDED[0])
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "loaded\n"), done.stderr


def assert_tflite_agrees(model, batch):
    expected = model.predict(batch, verbose=0)
    with tf_fused.backend("reference"):
        content = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    interpreter = tf.lite.Interpreter(model_content=content)
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, batch.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, batch)
    interpreter.invoke()
    actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_fused_model_converts_to_tflite_under_the_reference():
    x = keras.Input((6, 8), batch_size=2)
    y = keras.layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    y = tf_fused.layers.GroupQueryAttention(4, 2, 1)(y, y)
    y = keras.ops.softmax(y @ keras.ops.transpose(y, [0, 2, 1])) @ y
    model, batch = tf_fused.fuse(keras.Model(x, y)), checks.random_tensor((2, 6, 8), tf.float32, 0)
    assert len(tf_fused.fusion_report(model, model.input)) == 3
    assert_tflite_agrees(model, batch)


@pytest.mark.parametrize("layers", [keras.layers, tf_fused.layers], ids=["switched", "stand_in"])
def test_so_does_one_of_any_length_with_a_padding_mask(layers):
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(9, 8, mask_zero=True)(tokens)
    model = keras.Model(tokens, layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    assert_tflite_agrees(tf_fused.fuse(model), np.array([[1, 2, 0, 0], [1, 2, 3, 4]], np.int32))
