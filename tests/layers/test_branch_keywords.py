"""The keyword arguments that `StochasticDepth` passes on to its branch."""

import keras
import layer_checks
import numpy as np
import pytest
import tensorflow as tf
from layer_checks import assert_close, random, random_mask, with_mask

from tf_fused.layers import MultiHeadAttention, StochasticDepth

# Half of the samples are kept, and so count double.
RATE, X = 0.5, random(6, 3, 4)


class Calls(keras.layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function, self.supports_masking = function, True

    def call(self, x, extra=None, factor=1.0, mask=None):
        return self.function(x, extra, mask) * factor

    def compute_output_shape(self, shape):
        return shape


def times_extra(**options):
    return StochasticDepth(Calls(lambda x, extra, _: x * extra), RATE, **options)


def residual(result, update, training):
    """What `result` must be, for the samples that it shows to have been kept."""
    kept = np.any(np.asarray(result) != X, axis=(1, 2), keepdims=True)
    assert kept.sum() == (3 if training else 6)
    return X + update * (kept * 6 / kept.sum()).astype(np.float32)


def with_unknown_batch(function, jit_compile=False):
    signature = [tf.TensorSpec([None, 3, 4])] * 2
    return tf.function(function, input_signature=signature, jit_compile=jit_compile)


MODES = {
    "eager": lambda function: function,
    "graph": with_unknown_batch,
    "xla": lambda function: with_unknown_batch(function, jit_compile=True),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_rows_are_picked_or_shared_and_get_their_gradients(mode, training):
    layer = times_extra()

    @MODES[mode]
    def step(x, extra):
        with tf.GradientTape() as tape:
            tape.watch(extra)
            result = layer(x, extra=extra, factor=3.0, training=training)
        return result, tape.gradient(result, extra)

    for rows in (6, 1):
        extra = random(rows, 3, 4, seed=1)
        result, gradient = step(X, extra)
        with tf.GradientTape() as tape:
            tape.watch(extra)
            expected = residual(result, 3 * X * extra, training)
        assert_close([result, gradient], [expected, tape.gradient(expected, extra)])

    message = {
        "eager": "extra has a first axis of size 3 but must have one row for each sample of x, 6",
        "graph": r"extra has a first axis of size\] \[3\]",
        "xla": "first_axis_of_a_keyword_must_be_the_batch_or_1",
    }
    # As many rows as are kept, which the branch itself would take.
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message[mode]):
        step(X, random(3, 3, 4))


def test_a_row_that_turns_out_to_be_shared_is_not_repeated():
    layer = StochasticDepth(Calls(lambda x, extra, _: 0 * x + tf.reduce_sum(0 * extra + 1)), RATE)
    result = with_unknown_batch(lambda x, extra: layer(x, extra=extra, training=True))(X, X[:1])
    assert_close(result, residual(result, 12, training=True))


def test_a_batch_that_xla_only_bounds_works_in_inference():
    layer = times_extra()

    @tf.function(jit_compile=True)
    def total(x):
        is_chosen = x[:, 0, 0] > 0
        return tf.reduce_sum(layer(x[is_chosen], extra=(x + 1)[is_chosen]), 0)

    chosen = X[X[:, 0, 0] > 0]
    assert_close(total(X), tf.reduce_sum(chosen + chosen * (chosen + 1), 0))


@pytest.mark.parametrize("training", [False, True])
def test_nested_values_of_every_kind(training):
    def update(x, extra, _=None):
        ids, shared, nothing = extra["list"]
        assert nothing is None
        return x * extra["scalar"] + tf.cast(ids, x.dtype) * shared + extra["variable"]

    extra = {
        "list": [np.arange(6).reshape(6, 1, 1), random(1, 3, 4), None],
        "scalar": tf.constant(2.0),
        "variable": keras.Variable(random(6, 1, 4, seed=2)),
    }
    result = StochasticDepth(Calls(update), RATE)(X, extra=extra, factor=0.5, training=training)
    assert_close(result, residual(result, 0.5 * update(X, extra), training))


@pytest.mark.parametrize("training", [False, True])
def test_keras_masks_follow_their_rows(training):
    def update(x, extra, mask):
        masks = [x._keras_mask, extra._keras_mask, *([] if mask is None else [mask])]
        return 0 * x + sum(tf.cast(m, x.dtype)[..., None] * 2**i for i, m in enumerate(masks))

    layer = StochasticDepth(Calls(update), RATE)
    attached, of_extra, given = (random_mask(6, 3, seed=seed) for seed in range(3))
    x, extra = with_mask(X, attached), with_mask(X, of_extra)
    result = layer(x, extra=extra, training=training)
    assert_close(result, residual(result, update(x, extra, None), training))
    np.testing.assert_array_equal(result._keras_mask, attached)
    result = layer(x, extra=extra, mask=given, training=training)
    assert_close(result, residual(result, update(with_mask(X, given), extra, given), training))


def test_a_keras_mask_of_one_row_is_shared():
    def update(x, _, mask):
        return 0 * x + tf.cast(mask, x.dtype)[..., None]

    mask = tf.constant([[True, False, True]])
    result = StochasticDepth(Calls(update), RATE)(X, mask=mask, training=True)
    assert_close(result, residual(result, update(X, None, mask), True))


def test_a_half_policy_casts_the_input_but_no_keyword():
    def update(x, extra, _):
        assert (x.dtype, extra.dtype) == (tf.float16, tf.float32)
        return x

    with layer_checks.global_policy("mixed_float16"):
        layer = StochasticDepth(Calls(update, autocast=False), RATE, layer_scale=0.5)
    for training in (False, True):
        assert layer(X, extra=tf.fill([6], -1e9), training=training).dtype == tf.float16


def test_self_attention_keeps_its_single_projection():
    layer = StochasticDepth(MultiHeadAttention(2, 2), RATE)
    names = layer_checks.fused_ops(lambda x: layer(x, value=x, training=True), X)
    assert "QkvProjection" in names


@keras.saving.register_keras_serializable("test_branch_keywords")
class CrossAttention(keras.Model):
    """It has no `build`, so on loading only a call with its keywords can build its sublayer."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = keras.layers.MultiHeadAttention(2, 2)

    def call(self, x, value, attention_mask=None, use_causal_mask=False):
        options = {"attention_mask": attention_mask, "use_causal_mask": use_causal_mask}
        return self.attention(x, value, **options)


@pytest.mark.filterwarnings("ignore:.*build")
@pytest.mark.parametrize("make", [lambda: keras.layers.MultiHeadAttention(2, 2), CrossAttention])
def test_a_functional_model_is_saved_with_its_keywords(make, tmp_path):
    branch = make()
    x, value, mask = keras.Input((3, 4)), keras.Input((5, 7)), keras.Input((3, 5), dtype="bool")
    y = StochasticDepth(branch, RATE)(x, value=value, attention_mask=mask, use_causal_mask=True)
    layer_checks.randomize(keras.Model([x, value, mask], y)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")

    value, mask = random(6, 5, 7), random_mask(6, 3, 5)
    update = branch(X, value=value, attention_mask=mask, use_causal_mask=True)
    for training in (False, True):
        result = model([X, value, mask], training=training)
        assert_close(result, residual(result, update, training))


@keras.saving.register_keras_serializable("test_branch_keywords")
class WithoutBuild(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(4)

    def call(self, x):
        return self.dense(x)


@pytest.mark.filterwarnings("ignore:.*build")
def test_a_branch_that_only_a_call_builds_loads_without_keywords_too(tmp_path):
    model = keras.Sequential([keras.Input((3, 4)), StochasticDepth(WithoutBuild(), RATE)])
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), model(X))
