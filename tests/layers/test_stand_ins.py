"""Each stand-in against the Keras layer of its name, option by option."""

import dataclasses
import inspect
from collections.abc import Callable

import h5py
import keras
import layer_checks
import numpy as np
import pytest
import tensorflow as tf
from layer_checks import assert_close, random, random_mask, results_and_gradients, with_mask

import tf_fused

B, T, S, C = 2, 5, 7, 8
SELF, CROSS = [(B, T, C)], [(B, T, C), (B, S, C)]
GRID = [(B, 3, 4, C)]
FUSED, CORE, NONE = ["Attention", "QkvProjection"], ["Attention"], []
SIZES = {
    "MultiHeadAttention": {"num_heads": 3, "key_dim": 4},
    "GroupQueryAttention": {"head_dim": 4, "num_query_heads": 6, "num_key_value_heads": 2},
    "AdditiveAttention": {},
}


def attend(**options):
    def call(layer, query, value=None, key=None):
        return layer(query, query if value is None else value, key, **options)

    return call


def attend_list(**options):
    return lambda layer, *inputs: layer(list(inputs), **options)


def riding_masks(layer, query, value):
    """Masked queries are left out, since they see no key."""
    keep = random_mask(B, T, seed=1)
    result = layer(with_mask(query, keep), with_mask(value, random_mask(B, S)))
    np.testing.assert_equal(result._keras_mask.shape, keep.shape)
    return result * tf.cast(keep, result.dtype)[..., None]


def projections(layer):
    return layer._query_dense, layer._key_dense, layer._value_dense, layer._output_dense


def enable_lora(layer):
    for projection in projections(layer):
        projection.enable_lora(2, lora_alpha=3)
    layer_checks.randomize(layer)


def quantize(mode):
    return lambda layer: [projection.quantize(mode) for projection in projections(layer)]


@dataclasses.dataclass
class Case:
    kind: str
    ops: list[str]
    shapes: list[tuple[int, ...]]
    call: Callable
    options: dict
    prepare: Callable = lambda layer: None

    def inputs(self):
        return [random(*shape, seed=i) for i, shape in enumerate(self.shapes)]

    def layer(self, library, dtype="float32"):
        """The same weights from either library."""
        layer = getattr(library.layers, self.kind)(**SIZES[self.kind], **self.options, dtype=dtype)
        self.call(layer, *self.inputs())
        self.prepare(layer_checks.randomize(layer))
        return layer


def shared_cases(kind, heads):
    def case(ops, shapes, call=None, prepare=Case.prepare, **options):
        return Case(kind, ops, shapes, call or attend(), options, prepare)

    def masked(*shape, dtype=tf.bool, **options):
        return attend(attention_mask=tf.cast(random_mask(*shape), dtype), **options)

    causal, padding = attend(use_causal_mask=True), random_mask(B, S)
    return {
        "self": case(FUSED, SELF),
        "cross": case(CORE, CROSS),
        "own_key": case(CORE, [*CROSS, (B, S, 6)]),
        "no_bias": case(FUSED, SELF, use_bias=False),
        "gate": case(FUSED, SELF, use_gate=True),
        "idle_dropout": case(FUSED, SELF, attend(training=False), dropout=0.5, seed=1),
        "total_dropout": case(NONE, SELF, attend(training=False), dropout=1.0),
        "causal": case(FUSED, SELF, causal),
        "causal_cross": case(CORE, CROSS, causal),
        "causal_and_mask": case(CORE, CROSS, masked(B, T, S, use_causal_mask=True)),
        "window": case(FUSED, SELF, sliding_window=2),
        "causal_window": case(FUSED, SELF, causal, sliding_window=3),
        "window_and_masks": case(
            CORE,
            CROSS,
            masked(B, 1, S, value_mask=padding, key_mask=random_mask(B, S, seed=3)),
            sliding_window=5,
            dropout=0.1,
        ),
        "mask_of_pairs": case(CORE, CROSS, masked(T, S)),
        "mask_of_keys": case(CORE, CROSS, masked(B, 1, S, dtype=tf.int32)),
        "mask_of_heads": case(CORE, CROSS, masked(B, heads, T, S, dtype=tf.float32)),
        "value_mask": case(CORE, CROSS, attend(value_mask=padding, use_causal_mask=True)),
        "key_mask": case(CORE, CROSS, attend(key_mask=padding)),
        # With dropout, Keras's layers give zeros to a query that sees nothing, too.
        "query_mask": case(CORE, CROSS, attend(query_mask=random_mask(B, T)), dropout=0.1),
        "riding_masks": case(CORE, CROSS, riding_masks),
        "shared_query": case(CORE, [(1, T, C), (B, S, C)], dropout=0.1),
        "scores": case(NONE, CROSS, masked(B, T, S, return_attention_scores=True)),
        "lora": case(FUSED, SELF, prepare=enable_lora),
        "int8": case(CORE, SELF, prepare=quantize("int8")),
        "int4": case(CORE, SELF, prepare=quantize("int4")),
        "float8": case(CORE, SELF, prepare=quantize("float8")),
        "regularized": case(
            FUSED,
            SELF,
            lambda layer, x: layer(x, x) + sum(layer.losses),
            kernel_regularizer="l2",
            bias_regularizer="l1",
            kernel_constraint="non_neg",
            bias_constraint="max_norm",
            kernel_initializer="he_normal",
            bias_initializer="ones",
        ),
        "activity": case(
            CORE, SELF, lambda layer, x: layer(x, x) + sum(layer.losses), activity_regularizer="l2"
        ),
    }


def multi_head(ops, shapes, call=None, **options):
    return Case("MultiHeadAttention", ops, shapes, call or attend(), options)


def additive(shapes, call=None, ops=("AdditiveScores",), **options):
    return Case("AdditiveAttention", list(ops), shapes, call or attend_list(), options)


def grid_mask(*shape):
    return attend(attention_mask=random_mask(*shape))


TABLES = {
    "multi_head": {
        **shared_cases("MultiHeadAttention", 3),
        "value_dim": multi_head(FUSED, SELF, value_dim=6, use_gate=True),
        "output_size": multi_head(FUSED, SELF, output_shape=3),
        "output_shape": multi_head(FUSED, SELF, output_shape=(3, 2)),
        "all_axes": multi_head(FUSED, GRID),
        "all_axes_cross": multi_head(CORE, [*GRID, (B, 2, 5, C)], grid_mask(B, 3, 4, 2, 5)),
        "mask_of_some_axes": multi_head(FUSED, GRID, grid_mask(B, 1, 1, 1, 4)),
        "first_axis": multi_head(FUSED, GRID, grid_mask(B, 3, 3), attention_axes=1),
        "last_axis": multi_head(FUSED, GRID, grid_mask(B, 3, 1, 4, 4), attention_axes=-2),
        "causal_axis": multi_head(FUSED, GRID, attend(use_causal_mask=True), attention_axes=1),
        "apart_axes": multi_head(
            FUSED, [(B, 3, 2, 4, C)], grid_mask(B, 1, 3, 4, 3), attention_axes=(3, 1)
        ),
        "batch_axis": multi_head(NONE, SELF, attention_axes=0),
    },
    "grouped": shared_cases("GroupQueryAttention", 6),
    "additive": {
        "plain": additive(CROSS),
        "own_key": additive([(B, T, C), (B, S, 3), (B, S, C)]),
        "no_scale": additive(CROSS, use_scale=False),
        "causal": additive(CROSS, attend_list(use_causal_mask=True)),
        "masks": additive(CROSS, attend_list(mask=[random_mask(B, T), random_mask(B, S)])),
        "riding_masks": additive(
            CROSS, lambda layer, *x: riding_masks(lambda *masked: layer(list(masked)), *x)
        ),
        "scores": additive(CROSS, attend_list(return_attention_scores=True)),
        "idle_dropout": additive(CROSS, dropout=0.5, seed=1),
        "shared_query": additive([(1, T, C), (B, S, C)]),
        "grid": additive([(B, 3, T, C), (B, 3, S, C)]),
        "shared_channel": additive([(B, T, C), (B, S, 1)], ops=NONE),
    },
}
CASES = {f"{kind}-{name}": case for kind, table in TABLES.items() for name, case in table.items()}
# One with many options from each layer, for the checks that are slow.
RICH = ["multi_head-value_dim", "grouped-causal_and_mask", "additive-masks"]


def cases(names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


@pytest.mark.sweep
@cases(list(CASES))
def test_results_gradients_and_weight_files_are_those_of_keras(case, tmp_path, request):
    stock, fused, inputs = case.layer(keras), case.layer(tf_fused), case.inputs()
    assert layer_checks.fused_ops(lambda *x: case.call(fused, *x), *inputs) == case.ops
    assert {**fused.get_config(), "name": ""} == {**stock.get_config(), "name": ""}
    assert weight_file(fused, tmp_path) == weight_file(stock, tmp_path)
    # Keras's float8 projections have gradients only in a graph.
    jit_compile = False if "float8" in request.node.name else None
    assert_close(
        results_and_gradients(case.call, fused, inputs, jit_compile),
        results_and_gradients(case.call, stock, inputs, jit_compile),
    )


def weight_file(layer, folder):
    holder = keras.Model(name="holder")
    holder.parts, holder.built = [layer], True
    holder.save_weights(folder / "layer.weights.h5")
    contents = {}
    with h5py.File(folder / "layer.weights.h5") as file:
        file.visititems(
            lambda path, x: contents.update({path: x[()].tobytes() if hasattr(x, "dtype") else b""})
        )
    assert any("attention" in path for path in contents)
    return contents


@pytest.mark.parametrize("kind", SIZES)
def test_the_table_covers_every_option_of_the_installed_keras(kind):
    stock, fused = getattr(keras.layers, kind), getattr(tf_fused.layers, kind)
    tried = {name for case in CASES.values() if case.kind == kind for name in case.options}
    untried = set(inspect.signature(stock).parameters) - tried - set(SIZES[kind])
    assert untried <= {"kwargs", "flash_attention"}
    ours, theirs = (inspect.signature(x.call).parameters.values() for x in (fused, stock))
    assert [
        (x.name, x.default) for x in ours if x.name not in ("attention_bias", "segment_ids")
    ] == [(x.name, x.default) for x in theirs]


def test_flash_attention_runs_although_keras_refuses_it_on_tensorflow():
    flash = dataclasses.replace(CASES["multi_head-self"], options={"flash_attention": True})
    x = random(B, T, C)
    assert_close(flash.layer(tf_fused)(x, x), CASES["multi_head-self"].layer(keras)(x, x))


@pytest.mark.sweep
@cases([*RICH, "multi_head-lora"])
@layer_checks.every_policy_and_compiler
def test_under_each_policy_and_compiler(case, policy, jit_compile):
    inputs = case.inputs()
    exact = results_and_gradients(case.call, case.layer(keras), inputs)
    actual = results_and_gradients(case.call, case.layer(tf_fused, policy), inputs, jit_compile)
    if policy == "float32":
        assert_close(actual, exact)
    else:
        stock = results_and_gradients(case.call, case.layer(keras, policy), inputs)
        layer_checks.assert_as_accurate(actual, stock, exact, policy.removeprefix("mixed_"))


@cases(["multi_head-causal_window", "multi_head-all_axes_cross", "grouped-cross", "additive-plain"])
def test_sizes_that_are_unknown_while_tracing(case):
    fused, inputs = case.layer(tf_fused), case.inputs()
    specs = [tf.TensorSpec([None] * (len(shape) - 1) + [C]) for shape in case.shapes]
    traced = tf.function(lambda *x: case.call(fused, *x), input_signature=specs)
    assert_close(traced(*inputs), case.call(case.layer(keras), *inputs))


@pytest.mark.parametrize("kind", ["MultiHeadAttention", "GroupQueryAttention"])
def test_a_new_layer_has_the_initial_scale_of_keras(kind):
    x = random(1, 2, 512)
    layers = [getattr(library.layers, kind)(**SIZES[kind]) for library in (keras, tf_fused)]
    for layer in layers:
        layer(x, x)
    stock, fused = ([np.std(w) for w in layer.get_weights()] for layer in layers)
    np.testing.assert_allclose(fused, stock, rtol=0.06)


def test_padding_and_causality_need_no_tensor_of_all_pairs():
    layer, length = CASES["grouped-self"].layer(tf_fused), 37

    def call(x, mask):
        x = with_mask(x, mask)
        return layer(x, x, use_causal_mask=True)

    traced = tf.function(call).get_concrete_function(random(B, length, C), random_mask(B, length))
    shapes = [x.shape for op in traced.graph.get_operations() for x in op.outputs if x.shape.rank]
    assert max(shape.as_list().count(length) for shape in shapes) == 1


@cases(["multi_head-self", "grouped-self"])
def test_masks_are_left_on_the_tensors_as_keras_leaves_them(case):
    def masks(library):
        x = with_mask(random(B, T, C), random_mask(B, T))
        result = case.layer(library)(x, x)
        return [
            None if t._keras_mask is None else t._keras_mask.numpy().tolist() for t in (x, result)
        ]

    assert masks(tf_fused) == masks(keras)


@pytest.mark.parametrize("kind", ["MultiHeadAttention", "GroupQueryAttention"])
def test_dropout_follows_training_and_the_seed_and_keeps_the_mean(kind):
    case = Case(kind, FUSED, SELF, attend(), {"dropout": 0.25, "seed": 7})
    x = tf.tile(random(1, T, C), [2000, 1, 1])
    layer, twin = case.layer(tf_fused), case.layer(tf_fused)
    step = tf.function(lambda: layer(x, x, training=True))
    first, second, plain = step(), step(), layer(x, x)
    assert_close(twin(x, x, training=True), first)
    assert np.abs(first - second).max() > 0.1
    stock = case.layer(keras)(x, x, training=True)
    np.testing.assert_allclose(np.std(first, 0), np.std(stock, 0), rtol=0.15)
    assert np.all(np.abs(np.mean(first, 0) - plain[0]) < 5 * np.std(first, 0) / np.sqrt(len(x)))


def biased_by_hand(layer, query, value, bias, mask):
    q, k, v = (f(x) for f, x in zip(projections(layer), (query, value, value), strict=False))
    k, v = (tf.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    logits = tf.einsum("bqhd,bkhd->bhqk", q, k) / 2 + bias
    scores = tf.nn.softmax(tf.where(mask[:, None], logits, -np.inf))
    return layer._output_dense(tf.einsum("bhqk,bkhd->bqhd", scores, v)), scores


@cases(["multi_head-cross", "grouped-cross"])
@pytest.mark.parametrize("scores", [False, True], ids=["fused", "with_scores"])
@pytest.mark.parametrize("bias_shape", [(T, S), (B, 1, 1, S)])
def test_attention_bias_is_added_to_the_logits_and_trained(case, scores, bias_shape):
    layer, mask = case.layer(tf_fused), random_mask(B, T, S)
    inputs = [*case.inputs(), random(*bias_shape, seed=3)]

    def call(layer, query, value, bias):
        options = {"attention_mask": mask, "return_attention_scores": scores}
        return layer(query, value, attention_bias=bias, **options)

    def by_hand(*arguments):
        return biased_by_hand(*arguments, mask)[: 1 + scores]

    assert_close(*(results_and_gradients(f, layer, inputs) for f in (call, by_hand)))


def test_attention_bias_over_several_axes():
    layer, x = CASES["multi_head-all_axes"].layer(tf_fused), random(*GRID[0])
    biases = [random(3, 3, 1, 3, 4, seed=1), random(4, seed=2)]
    by_keras, _ = layer(x, x, attention_bias=biases, return_attention_scores=True)
    assert_close(layer(x, x, attention_bias=biases), by_keras)


@pytest.mark.parametrize("scores", [False, True], ids=["fused", "with_scores"])
def test_attention_bias_is_not_rounded_to_float16(scores):
    layer = CASES["multi_head-self"].layer(tf_fused, "mixed_float16")
    x, bias = keras.Input((T, C)), keras.Input((1, T, T))
    model = keras.Model([x, bias], layer(x, x, attention_bias=bias, return_attention_scores=scores))
    inputs = random(B, T, C)
    # A finite bias this large swallows the logits, which leaves equal weights. -inf leaves none.
    result = tf.nest.flatten(model([inputs, tf.fill((B, 1, T, T), -1e9)]))[0]
    uniform = layer(0 * inputs, inputs, 0 * inputs)
    np.testing.assert_allclose(result, uniform, atol=4e-3)


def test_a_subclass_keeps_its_own_softmax_and_refuses_a_bias():
    def sharpened(base):
        class Sharp(base):
            def _masked_softmax(self, scores, attention_mask=None):
                return super()._masked_softmax(3 * scores, attention_mask)

        layer = Sharp(3, 4, dropout=0.1)
        layer(x, x)
        return layer_checks.randomize(layer)

    x = random(B, T, C)
    fused = sharpened(tf_fused.layers.MultiHeadAttention)
    assert_close(fused(x, x), sharpened(keras.layers.MultiHeadAttention)(x, x))
    with pytest.raises(ValueError, match="Sharp overrides _masked_softmax"):
        fused(x, x, attention_bias=random(T, T))


@pytest.mark.parametrize(
    ("bias", "error", "message"),
    [
        (random_mask(T, T), TypeError, "attention_bias has type bool"),
        ([[0.0] * T] * T, TypeError, "attention_bias holds a list"),
        (random(T, T + 1), tf.errors.InvalidArgumentError, r"biases\[0\]"),
    ],
)
def test_a_bad_attention_bias_is_named(bias, error, message):
    x = random(B, T, C)
    with pytest.raises(error, match=message):
        CASES["multi_head-self"].layer(tf_fused)(x, x, attention_bias=bias)
