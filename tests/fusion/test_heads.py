"""`fuse` on functions in which a product feeds a sparse cross-entropy."""

import numpy as np
import pretend
import pytest
import tensorflow as tf
from fusion_checks import assert_same, live_ops, random, results_and_gradients, traced

import tf_fused
from tf_fused.dispatch import _conditions

STOCK, OURS = "SparseSoftmaxCrossEntropyWithLogits", "TfFusedLinearCrossEntropy"
LABELS = tf.constant(np.random.default_rng(0).integers(11, size=(3, 5)))
INPUTS = [random(3, 5, 4), random(4, 11), random(11), LABELS, random(3, 5)]


def xent(z, y):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, z)


def as_weights(keeps):
    return tf.cast(keeps, tf.float32)


def mean_loss(h, k, b, y, w):
    return tf.reduce_mean(xent(h @ k + b, y))


def with_accuracy(h, k, b, y, w):
    z = 3 * tf.tanh((h @ k + b) / 3)
    return tf.reduce_sum(xent(z, y)), tf.reduce_mean(as_weights(tf.argmax(z, -1) == y))


def blanked(h, k, b, y, w):
    z = tf.where((y > 3)[..., None], h @ k + b, 0.0)
    return tf.reduce_sum(tf.where(y < 9, xent(z, y), 0.0))


def returns_the_losses(h, k, b, y, w):
    return [losses := xent(h @ k, y), tf.reduce_sum(losses)]


def kept_logits(h, k, b, y, w):
    return [z := h @ k, tf.reduce_sum(xent(z, y))]


def self_trained(h, k, b, y, w):
    return tf.reduce_sum(xent(z := h @ k, tf.argmax(z, -1)))


def weighted_by_mistakes(h, k, b, y, w):
    return tf.reduce_sum(xent(z := h @ k, y) * as_weights(tf.argmax(z, -1) != y))


def predicts(where):
    def function(h, k, b, y, w):
        z = h @ k
        loss = tf.reduce_sum(xent(z + b, y))
        return loss, as_weights(tf.argmax(z, -1) if where == "early" else tf.argmax(z, 1))

    return function


def on_logits(step):
    return lambda h, k, b, y, w: tf.reduce_sum(xent(step(h @ k, b, w), y))


def reductions_in(function):
    ops = live_ops(function.get_concrete_function().graph)
    return [op.get_attr("reduction").decode() for op in ops if op.type == OURS]


def fused_like_stock(function, inputs=INPUTS, known=True, tolerance=2e-5, **options):
    fused = tf_fused.fuse(traced(function, inputs, known, **options))
    expected = results_and_gradients(function, inputs)
    assert_same(results_and_gradients(fused, inputs), expected, tolerance)
    return fused, {op.type for op in live_ops(fused.get_concrete_function().graph)}


FUSED = {
    "mean": (mean_loss, "sum"),
    "cap and accuracy": (with_accuracy, "sum"),
    "blanked tokens that still count": (blanked, "sum"),
    "mask": (lambda h, k, b, y, w: tf.reduce_mean(xent(h @ k, y) * as_weights(y > 4)), "sum"),
    "trained weights": (lambda h, k, b, y, w: tf.reduce_sum(xent(h @ k, y) * w), "none"),
    "losses": (returns_the_losses, "none"),
    "other fill": (lambda h, k, b, y, w: tf.reduce_sum(tf.where(y > 4, xent(h @ k, y), 2)), "none"),
    "weights that repeat the losses": (
        lambda h, k, b, y, w: tf.reduce_mean(xent(h @ k, y) * np.float32([[[1]], [[3]]])),
        "sum",
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("case", FUSED)
def test_a_head_is_fused_with_all_that_the_op_can_do(case, known):
    function, reduction = FUSED[case]
    fused, types = fused_like_stock(function, known=known)
    # Only the last size of each input is known, which for the kernel is the classes.
    assert reductions_in(fused) == [reduction] and not {STOCK, "BatchMatMulV2", "ArgMax"} & types


def test_shifted_logits_and_a_tied_embedding_are_read_in_place():
    def function(h, table, y):
        return tf.reduce_mean(xent(tf.tensordot(h, tf.transpose(table), 1)[:, :-1], y[:, 1:]))

    _, types = fused_like_stock(function, [INPUTS[0], random(11, 4), LABELS])
    assert OURS in types and not {"Transpose", "MatMul"} & types


STAYING = {
    "returned or kept": kept_logits,
    "may depend on ArgMax": self_trained,
    "may depend on ArgMax, which": weighted_by_mistakes,
    "also used by ArgMax": predicts("early"),
    "used by ArgMax": predicts("over the tokens"),
    "not understood": on_logits(lambda z, b, w: tf.nn.relu(z)),
    "not as by a soft cap": on_logits(lambda z, b, w: z / 2),
    "no soft cap": on_logits(lambda z, b, w: 3 * tf.tanh(z / 2)),
    "straight to the product": on_logits(lambda z, b, w: 2 * tf.tanh(z / 2) + b),
    "one number for each class": on_logits(lambda z, b, w: z + w[..., None]),
    "whole tokens": on_logits(lambda z, b, w: tf.where(b > 0, z, 0.0)),
    "sum in float32": on_logits(lambda z, b, w: tf.cast(z, tf.float64)),
    "cuts or moves the classes": on_logits(lambda z, b, w: z[..., ::-1]),
}


@pytest.mark.parametrize("reason", STAYING)
def test_a_head_that_the_op_cannot_serve_stays_stock(reason):
    _, types = fused_like_stock(STAYING[reason])
    (entry,) = tf_fused.fusion_report(traced(STAYING[reason], INPUTS), *INPUTS)
    assert OURS not in types and entry.kind == "cross_entropy" and reason in entry.reason


def test_tokens_whose_logits_are_set_to_infinity_keep_the_site_stock():
    # Their stock loss is NaN, and not that of equal logits.
    function = on_logits(lambda z, b, w: tf.where(w[..., None] > 0, z, -np.inf))
    (entry,) = tf_fused.fusion_report(traced(function, INPUTS), *INPUTS)
    assert not entry.fused and "whole tokens" in entry.reason


def test_weights_that_wait_for_the_predictions_through_a_variable_keep_the_site_stock():
    mistakes = tf.Variable(tf.zeros([3, 5], tf.int32))

    def function(h, k, b, y, w):
        mistakes.assign(tf.cast(tf.argmax(z := h @ k, -1) != y, tf.int32))
        return tf.reduce_sum(xent(z, y) * as_weights(mistakes))

    assert OURS not in fused_like_stock(function)[1]


def test_a_cap_makes_a_bias_of_minus_infinity_finite():
    bias = tf.where(tf.range(11) == tf.cast(LABELS[0, 0], tf.int32), -np.inf, INPUTS[2])
    assert OURS in fused_like_stock(with_accuracy, [*INPUTS[:2], bias, *INPUTS[3:]])[1]


@pytest.mark.parametrize("label", [-1, 11, 2**32 + 5])
def test_a_label_that_is_no_class_raises_or_gives_nan_where_the_stock_op_does(label):
    def function(h, k, b, y, w):
        return xent(h @ k, y), tf.reduce_sum(tf.where(y != label, xent(h @ k, y), 0.0))

    inputs = [*INPUTS[:3], tf.tensor_scatter_nd_update(LABELS, [[1, 2]], [label]), INPUTS[4]]
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{label} is not in \[0, 11\)"):
        tf_fused.fuse(traced(function, inputs))(*inputs)
    stock = traced(function, inputs, jit_compile=True)
    fused = tf_fused.fuse(stock)
    assert_same(fused(*inputs), stock(*inputs))
    assert np.isnan(fused(*inputs)[0]).sum() == 1
    assert sorted(reductions_in(fused)) == ["none", "sum"]


def entry_for(tokens, classes, dtype=tf.float32, function=mean_loss, channels=8):
    shapes = [*tokens, channels], [channels, classes], [classes]
    floats = [tf.TensorSpec(x, dtype) for x in shapes]
    (entry,) = tf_fused.fusion_report(function, *floats, tf.TensorSpec(tokens, tf.int32), None)
    return entry


def test_auto_leaves_a_head_of_under_1000_classes_stock_without_a_warning(monkeypatch, caplog):
    pretend.no_gpu(monkeypatch)
    with tf_fused.backend("auto"):
        assert entry_for([2, 9], 1000).fused and entry_for([2, 9], 999).is_for_speed
        for function in (mean_loss, kept_logits, STAYING["not understood"]):
            assert OURS not in fused_like_stock(function)[1]
    assert not caplog.records


def test_auto_makes_wide_logits_twice_only_above_256_mb(monkeypatch):
    pretend.no_gpu(monkeypatch)
    total, most = tf.Variable(0.0), (256 << 20) // (4096 * 4)

    def evaluates(*inputs):
        total.assign_add(mean_loss(*inputs))

    with tf_fused.backend("auto"):
        assert entry_for([None, most], 4096, channels=129).is_for_speed
        assert entry_for([None, most], 4096, channels=128).fused
        assert entry_for([None, 8], 1000, channels=65).is_for_speed
        assert entry_for([None, 8], 1000, channels=64).fused
        assert entry_for([None, most + 1], 4096, channels=129).fused
        assert entry_for([None, most], 4096, function=evaluates, channels=129).fused


@pytest.mark.parametrize(("pose", "dtype"), [(pretend.gpu, tf.float32), (pretend.amx, tf.bfloat16)])
def test_auto_takes_the_stock_chunks_only_above_256_mb(monkeypatch, pose, dtype):
    pose(monkeypatch)
    most = (256 << 20) // (4096 * dtype.size)
    with tf_fused.backend("auto"):
        assert entry_for([None, most], 4096, dtype).is_for_speed
        assert entry_for([None], 4096, dtype).is_for_speed
        assert entry_for([None, most + 1], 4096, dtype).fused


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize("wrap", [lambda x: x, tf.function], ids=["plain", "nested"])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_stock_chunks_run_before_an_effect_that_reads_the_loss(monkeypatch, wrap, jit_compile):
    monkeypatch.setattr(_conditions, "MOST_LOGIT_BYTES", 0)
    monkeypatch.setattr(_conditions._devices, "stock_products_use_amx", lambda _: True)

    def function(*inputs):
        results = wrap(with_accuracy)(*inputs)
        tf.debugging.assert_positive(results[0])
        return results

    inputs = [INPUTS[0], random(4, 1000), random(1000), *INPUTS[3:]]
    with tf_fused.backend("auto"):
        fused, _ = fused_like_stock(function, inputs, known=False, jit_compile=jit_compile)
        (entry,) = tf_fused.fusion_report(function, *inputs)
        assert entry.fused and OURS not in str(fused.get_concrete_function().graph.as_graph_def())
