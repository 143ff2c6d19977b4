"""Keys that finite numbers hide, and the order in which a logit is summed."""

import checks
import hiding_rows
import numpy as np
import op_table
import pytest
import routes
import tensorflow as tf

import tf_fused
from tf_fused.base._hiding import Hiding
from tf_fused.base._library import raw_ops
from tf_fused.ops.attention import attention_with_hiding

EXACT = "attention: rows that weigh hidden or faint keys"
PRODUCTS = "attention: products in such rows"
both_backends = pytest.mark.parametrize("backend", ["native", "reference"], indirect=True)


def operands(queries=20, keys=20, dtype=tf.float32):
    shapes = [(2, length, 3, 8) for length in (queries, keys, keys)]
    return [checks.random_tensor(shape, dtype, i) for i, shape in enumerate(shapes)]


def filled(fill, ceiling=None, **options):
    return Hiding(tf.constant(fill if ceiling is None else ceiling), [tf.constant(fill)], **options)


def routes_of(function, inputs):
    with routes.recorded() as taken:
        checks.run(function, inputs, None)
    return taken


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(10))
def test_drawn_calls_match_numpy(seed):
    checks.assert_matches_oracle(op_table.as_case(hiding_rows.drawn(seed)), tf.float64)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 135))
def test_more_drawn_calls_match_numpy(seed):
    case = op_table.as_case(hiding_rows.drawn(seed))
    checks.assert_matches_oracle(case, tf.bfloat16 if seed % 3 == 0 else tf.float64)
    if seed % 7 == 0:
        with tf_fused.backend("reference"):
            checks.assert_matches_oracle(case, tf.float64)


@both_backends
@pytest.mark.parametrize("queries", [2, 20], ids=["decoding", "packed"])
@pytest.mark.parametrize(
    ("fill", "logit", "ceiling"),
    [
        (-1e4, -1e4 + 3, None),
        (-1e4, -2e4, None),
        # The neighbouring numbers, 64 and 2e31 away.
        (-1e9, -1e9, None),
        (-1e9, -1e9 + 64, None),
        (-2e38, -2e38, None),
        (-2e38, 2e38, None),
        (2e38, -2e38, None),
        (-3.0, 0.0, np.inf),
        (-3.0, 0.0, np.nan),
    ],
)
def test_a_fill_competes_with_the_visible_logits(fill, logit, ceiling, queries, backend):
    q, k, v = operands(queries)
    mask = np.arange(20) < 5

    def ours(v):
        hiding = filled(fill, ceiling)
        return attention_with_hiding(0 * q, k, v, np.float32(logit), mask=mask, hiding=hiding)

    def stock(v):
        weights = tf.nn.softmax(tf.where(mask, logit, fill)) * tf.ones([queries, 1])
        return tf.einsum("qk,bkhd->bqhd", weights, v)

    for actual, exact in zip(*(checks.run(f, [v], None) for f in (ours, stock)), strict=True):
        np.testing.assert_allclose(
            actual, exact, rtol=1e-5, atol=1e-6 if actual.shape[1] == queries else 0
        )


@both_backends
@pytest.mark.parametrize("ceiling", [-np.inf, 0.0])
def test_a_row_of_minus_infinities_gives_zeros(ceiling, backend):
    def call(*inputs):
        return attention_with_hiding(*inputs, mask=[False], hiding=filled(-np.inf, ceiling))

    assert not any(np.any(x) for x in checks.run(call, operands(), None))


@both_backends
def test_the_ceiling_takes_no_gradient(backend):
    fill, ceiling = tf.constant(-3.0), tf.constant(-2.0)
    with tf.GradientTape() as tape:
        tape.watch([fill, ceiling])
        output = attention_with_hiding(*operands(), causal=True, hiding=Hiding(ceiling, [fill]))
    dfill, dceiling = tape.gradient(output, [fill, ceiling])
    assert dfill != 0 and dceiling is None


@pytest.mark.parametrize(("queries", "keys"), [(100, 100), (1, 2000)], ids=["packed", "split"])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -2e38, -np.inf])
def test_ordinary_rows_do_what_a_mask_does(fill, queries, keys):
    inputs, mask = operands(queries, keys), np.arange(keys) < keys // 2
    bias = tf.where(mask, 0.0, fill)
    calls = [
        lambda *xs: tf_fused.attention(*xs, mask=mask),
        lambda *xs: attention_with_hiding(*xs, mask=mask, hiding=filled(fill)),
        lambda *xs: attention_with_hiding(
            *xs, bias, hiding=Hiding(tf.constant(fill / 2), faint=~mask)
        ),
    ]
    # A key that is read at all would spoil the results.
    inputs[1:] = [tf.where(mask[:, None, None], x, np.nan) for x in inputs[1:]]
    masked = checks.run(calls[0], inputs, None)
    for call in calls[1:]:
        assert EXACT not in routes_of(call, inputs)
        assert checks.same_bits(checks.run(call, inputs, None), masked)


@pytest.mark.parametrize(
    ("hiding", "options", "expected"),
    [
        ({}, {}, {EXACT}),
        ({"adds": True}, {}, {EXACT, PRODUCTS}),
        ({"zeroes": True}, {}, set()),
        ({"query_mask": np.arange(96) >= 18}, {}, set()),
        ({"zeroes": True, "faint": np.zeros(96, bool)}, {}, set()),
        ({"zeroes": True}, {"sinks": np.full(3, -2e4, np.float32)}, set()),
        ({"zeroes": True}, {"return_logsumexp": True}, {EXACT}),
    ],
)
def test_rows_that_see_no_key_cost_only_what_they_must(hiding, options, expected):
    """Their neighbours in the strip see keys, so a shared tile would need products."""

    def call(*inputs):
        mask, how = np.arange(96) >= 18, filled(-1e4, **hiding)
        return attention_with_hiding(*inputs, mask=mask, causal=True, hiding=how, **options)

    assert routes_of(call, operands(96, 96)) & {EXACT, PRODUCTS} == expected


@both_backends
@pytest.mark.parametrize("queries", [2, 20], ids=["decoding", "packed"])
@pytest.mark.parametrize("order", ["ab", "ba", "abc", "bac"])
def test_biases_are_summed_in_order_before_the_product(order, queries, backend):
    t = 2**23 + np.arange(20, dtype=np.float32)
    named = {"a": t[None, :], "b": -t[:queries, None], "c": np.sin(t)}
    biases, inputs = [named[letter] for letter in order], operands(queries)
    actual = checks.run(lambda *xs: tf_fused.attention(*xs, biases), inputs, None)
    exact = checks.run(lambda *xs: tf_fused.attention(*xs, sum(biases)), inputs, None)
    assert checks.same_bits(actual, exact)


ZERO, FLAGS = tf.constant(0.0), tf.constant([True] * 20)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"hidden_biases": [ZERO], "ceiling": []}, "ceiling is missing"),
        ({"faint": [FLAGS], "ceiling": []}, "ceiling is missing"),
        ({"ceiling": [ZERO[None]]}, r"ceiling has shape \[1\], but must have shape \[\]"),
        ({"ceiling": [ZERO, ZERO]}, "ceiling must be one tensor"),
        ({"ceiling": [tf.cast(ZERO, tf.float64)]}, "ceiling has type float64, but must be float32"),
        ({"hidden_biases": [tf.zeros(19)]}, r"hidden_biases\[0\] has shape \[19\], but must broad"),
        ({"hidden_biases": [tf.cast(ZERO, tf.half)]}, r"hidden_biases\[0\] has type float16"),
        ({"hidden_biases": [ZERO] * 32}, "hold 33 tensors, but the limit is 32"),
        (
            {"query_mask": [FLAGS[1:]]},
            r"query_mask has shape \[19\], but must have shape \[2, 20\]",
        ),
        ({"faint": [FLAGS[1:]]}, r"faint has shape \[19\], but must broadcast"),
        ({"faint": [FLAGS[None, None]]}, "but must have rank 1, 2 or that of the logits"),
    ],
)
def test_bad_input_to_the_raw_op_is_refused(given, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        raw_ops.tf_fused_attention(*operands(), [ZERO], [], [], [], **{"ceiling": [ZERO]} | given)
