"""TensorFlow's NumPy behaviour, which KerasHub's users turn on. It cannot be turned off again."""

import checks
import pytest

PROGRAM = """
import sys
sys.path.append("tests/support")
import checks, every_layer, op_table
import numpy as np, tensorflow as tf
import tf_fused

def step(model):
    with tf.GradientTape() as tape:
        y = model(every_layer.TOKENS, training=False)
    return [y, *map(tf.convert_to_tensor, tape.gradient(y, model.trainable_variables))]

def protein_step():
    with tf.GradientTape() as tape:
        tape.watch(msa)
        y = triangle(outer(msa, mask=tf.ones([3, 5])), mask=tf.ones([5, 5]))
    return [y, tape.gradient(y, msa)]

def experts_step():
    with tf.GradientTape() as tape:
        results = [experts(msa, mask=msa[..., 0] > 0, training=True), *experts.losses]
    return results + tape.gradient(results, experts.trainable_variables)

def attend(x):
    return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 2) @ x

def results():
    for backend in ("native", "reference"):
        with tf_fused.backend(backend):
            for case in op_table.ONE_OF_EACH.values():
                for dtype in (tf.float32, tf.bfloat16):
                    inputs, upstreams, _ = checks.prepare(case, dtype)
                    yield checks.run(case.fused, inputs, upstreams)
            yield step(model)
            yield protein_step()
            yield experts_step()
    yield tf.function(step, autograph=False)(model)
    yield [tf_fused.fuse(attend)(msa)]
    yield [tf_fused.t5_relative_bias(msa[0, :4], 8), tf_fused.alibi_relative_bias(3, 4)]
    yield tf_fused.merge_attention([msa, msa], [msa[..., 0], msa[..., 1]])

msa = checks.random_tensor((3, 5, 4), tf.float32, 0)
outer, triangle = tf_fused.layers.OuterProductMean(2, 4), tf_fused.layers.TriangleMultiplication()
protein_step()
for layer in (outer, triangle):
    every_layer.layer_checks.randomize(layer)
experts = tf_fused.layers.MixtureOfExperts(3, 4, balance_loss=0.5)
model = every_layer.make()
before = list(results())
tf.experimental.numpy.experimental_enable_numpy_behavior()
assert (tf.constant(1) + tf.constant(0.5)).dtype == tf.float64
for number, (expected, actual) in enumerate(zip(before, results(), strict=True)):
    # Not the same bits: the reference's operators become other ops.
    largest = max(np.abs(checks.as_float64(x)).max() for x in expected)
    for x, y in zip(expected, actual, strict=True):
        assert x.dtype == y.dtype and x.shape == y.shape, number
        limit = largest * (1e-5 if x.dtype == tf.float32 else 2**-7)
        assert checks.largest_error(y, checks.as_float64(x)) <= limit, number
every_layer.make()(every_layer.TOKENS, training=True)

def dropping(x):
    hidden = tf.where(x[0, :, 0] > 0, tf.matmul(x, x, transpose_b=True) * x[0, 0, 0], -1e4)
    return tf.nn.dropout(tf.nn.softmax(hidden - 1e4 * x[0, :, 0]), 0.5) @ x

assert [x.reason for x in tf_fused.fusion_report(dropping, msa)] == [""]
print(len(before), "results are the same")
"""


@pytest.mark.slow
def test_it_changes_no_result_of_an_op_or_a_layer():
    assert checks.output_of("-c", PROGRAM) == "74 results are the same\n"
