"""Attention across tile edges and broadcast patterns, and on inputs that broke other libraries."""

import itertools

import checks
import hypothesis
import hypothesis.strategies as st
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused

pytestmark = pytest.mark.kernels

# Around 8 rows of decoding, tiles of 6 and 12, strips of 64, vectors, and blocks of keys.
LENGTHS = [
    1,
    2,
    5,
    6,
    7,
    8,
    9,
    11,
    12,
    13,
    16,
    17,
    33,
    47,
    48,
    49,
    63,
    64,
    65,
    77,
    97,
    128,
    129,
    256,
    257,
    289,
    385,
]
HEAD_SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 20, 31, 32, 33, 40, 48, 49, 64, 65, 128, 160]
SWEEP_TYPES = pytest.mark.parametrize(
    "dtype", [tf.float64, tf.float32, tf.bfloat16], ids=lambda dtype: dtype.name
)


@SWEEP_TYPES
@pytest.mark.parametrize("length", LENGTHS)
def test_lengths_across_tile_edges(length, dtype):
    for queries, keys in ((length, 19), (19, length)):
        case = op_table.attention((2, queries, 2, 8), (2, keys, 2, 8), biases=[(2, queries, keys)])
        checks.assert_matches_oracle(case, dtype)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("keys", [2, 5, 64])
def test_the_rounding_of_the_output_stays_out_of_the_gradients_over_few_keys(keys, dtype):
    case = op_table.attention((2, 9, 2, 8), (2, keys, 2, 8))
    query, key, value = checks.inputs_of(case, dtype)
    # A shared offset coarsens the output, and cancels in the gradients.
    inputs, upstreams, exact = checks.prepare(case, dtype, [query, key, value + 64])
    rounding = 2**-10 if dtype == tf.float16 else 2**-7
    for actual, expected in zip(checks.run(case.fused, inputs, upstreams), exact, strict=True):
        assert checks.largest_error(actual, expected) <= 2 * rounding * np.abs(expected).max()


@SWEEP_TYPES
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_head_sizes_across_tile_edges(size, dtype):
    checks.assert_matches_oracle(op_table.attention((2, 21, 2, size), value_size=6), dtype)
    checks.assert_matches_oracle(op_table.attention((2, 21, 2, 6), value_size=size), dtype)


@SWEEP_TYPES
@pytest.mark.parametrize("size", [1, 8, 20, 33, 64, 130])
@pytest.mark.parametrize(("queries", "group"), [(1, 1), (1, 2), (3, 1), (1, 4), (1, 5), (4, 2)])
def test_decoding_across_its_edges(queries, group, size, dtype):
    heads = 3 * group
    options = {"biases": [(heads, 1, 531)], "causal": True, "query_offset": [531, 260]}
    case = op_table.attention((2, queries, heads, size), (2, 531, 3, size), **options)
    checks.assert_matches_oracle(case, dtype)


@pytest.mark.parametrize("kept", list(itertools.product((0, 1), repeat=5)), ids=str)
def test_every_pattern_of_bias_broadcast(kept):
    logits = (2, 9, 4, 7, 19)
    bias = tuple(size if keep else 1 for size, keep in zip(logits, kept, strict=True))
    shortest = tuple(itertools.dropwhile(lambda size: size == 1, bias))
    for biases in ([bias], [shortest, (2, 1, 4, 7, 19)]):
        case = op_table.attention((2, 9, 7, 4, 3), (2, 9, 19, 2, 3), biases)
        checks.assert_matches_oracle(case, tf.float64)


@st.composite
def attention_cases(draw):
    leading = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    queries, keys = draw(st.sampled_from(LENGTHS)), draw(st.sampled_from([*LENGTHS, 600]))
    key_heads = draw(st.integers(1, 2))
    heads = key_heads * draw(st.integers(1, 3))
    size = draw(st.sampled_from(HEAD_SIZES[:12]))
    logits = (*leading, heads, queries, keys)

    def broadcast_shape(rank):
        return tuple(draw(st.sampled_from([size, 1])) for size in logits[len(logits) - rank :])

    options = {}
    if draw(st.booleans()):
        shape = broadcast_shape(draw(st.sampled_from([1, 2, len(logits)])))
        tiles = op_table.random_mask(10, 0.6)[np.arange(shape[-1]) // 64]
        options["mask"] = op_table.random_mask(shape, draw(st.sampled_from([0.1, 0.8]))) & tiles
    if draw(st.booleans()):
        offsets = np.random.default_rng(keys).integers(-queries, keys + 1, leading)
        options.update(causal=True, query_offset=draw(st.sampled_from([0, 3, offsets])))
    if draw(st.booleans()):
        options.update(dropout_rate=0.3, seed=[draw(st.integers(-(2**63), 2**63 - 1)), 1])
    return op_table.attention(
        (*leading, queries, heads, size),
        (*leading, keys, key_heads, size),
        [broadcast_shape(rank) for rank in draw(st.lists(st.integers(0, len(logits)), max_size=3))],
        draw(st.sampled_from(HEAD_SIZES[:12])),
        **options,
    )


@hypothesis.settings(max_examples=150)
@hypothesis.given(attention_cases())
@hypothesis.example(op_table.attention((1, 1, 1), (2, 1, 1), [(2,)], 2))  # One key dominates.
def test_options_in_any_combination(case):
    checks.assert_matches_oracle(case, tf.float64)


@pytest.mark.parametrize("dtype", [tf.float64, tf.float32, tf.float16], ids=lambda x: x.name)
@pytest.mark.parametrize(("queries", "keys"), [(17, 1), (33, 64), (65, 63), (70, 130), (130, 450)])
def test_a_bias_that_many_entries_share_across_tile_edges(queries, keys, dtype):
    """Such a bias is transposed once for a run of entries, and each of two runs has its own."""
    case = op_table.attention(
        (2, 4, queries, 4, 5),
        (2, 4, keys, 2, 5),
        [(2, 4, 1, 1, keys), (2, 1, 4, queries, keys), (queries, 1)],
        causal=True,
        query_offset=np.arange(8).reshape(2, 4) * keys // 6 - 3,
        dropout_rate=0.2,
        seed=[3, 4],
    )
    checks.assert_matches_oracle(case, dtype)


@pytest.mark.parametrize("dtype", [tf.float64, tf.float32], ids=lambda x: x.name)
def test_both_passes_round_huge_logits_alike(dtype):
    """One rounding of a difference would leave a row's one weight at 0 or infinity, and not 1."""
    case = op_table.attention((4, 40, 2, 20), biases=[(4, 1, 1, 40), (2, 40, 40), (40, 40)])
    query, key, value, *biases = checks.inputs_of(case, dtype)
    inputs = [query * 1e9, key * 1e9, value, *(x * 1e18 for x in biases)]
    dvalue = checks.run(case.fused, inputs, [tf.ones_like(value)])[3].numpy()
    np.testing.assert_array_equal(dvalue.sum(1), 40)


def test_a_batch_of_65536():
    case = op_table.attention((65536, 2, 1, 2), biases=[(2, 2)])
    checks.assert_matches_oracle(case, tf.float32)


def test_many_biases_and_leading_dimensions(backend):
    query = (2, 1, 2, 1, 2, 3, 2, 4)
    case = op_table.attention(query, biases=[(2, 1, 1, 1, 1, 1, 3, 3), *[(2, 3, 3)] * 31])
    checks.assert_matches_oracle(case, tf.float64)


def base(dtype=tf.float32, keys=4, random=False):
    """Query and key are zero, so that the weights are even, and value j is j + 1."""
    shapes = [(1, 1, 4, 1, 8), (1, 1, keys, 1, 8)]
    query, key = (checks.random_tensor(s, dtype, i, scale=random) for i, s in enumerate(shapes))
    value = np.broadcast_to(np.arange(1.0, keys + 1)[:, None, None], shapes[1])
    return [query, key, tf.constant(value, dtype)]


def run(inputs, **options):
    """The output and the gradients, under an upstream of ones, each without its axes of size 1."""
    tensors = checks.run(
        lambda q, k, v, *b: tf_fused.attention(q, k, v, b, **options), inputs, None
    )
    return [np.squeeze(checks.as_float64(tensor)) for tensor in tensors]


def assert_rows(actual, rows):
    np.testing.assert_allclose(actual, np.broadcast_to(np.c_[rows], actual.shape), rtol=1e-6)


def assert_right_with_random_inputs(bias, keys=4, **options):
    """Zero queries and keys have zero gradients, which would hide a fault."""
    case = op_table.attention((1, 1, 4, 1, 8), (1, 1, keys, 1, 8), [bias.shape], **options)
    inputs = [*checks.inputs_of(case, tf.float32)[:3], tf.constant(bias, tf.float32)]
    checks.assert_matches_oracle(case, tf.float32, inputs)


@pytest.mark.parametrize("bias", [-1e9, tf.float32.min])
def test_a_large_finite_bias_is_just_a_number(bias, backend):
    # In float32 such a bias swallows the product, so random queries too give even weights.
    for random in (False, True):
        output, _, _, dvalue, _ = run([*base(random=random), tf.fill([4, 4], float(bias))])
        assert_rows(output, 2.5)
        assert_rows(dvalue, 1)
    assert_right_with_random_inputs(np.where(np.eye(4), bias, 0))


def test_a_query_that_sees_nothing(backend):
    bias = np.zeros((4, 4), np.float32)
    bias[-1] = -np.inf
    output, *gradients = run([*base(), tf.constant(bias)])
    assert_rows(output, [2.5, 2.5, 2.5, 0])
    assert_rows(gradients[2], 0.75)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert_right_with_random_inputs(bias)


@pytest.mark.parametrize(("keys", "hidden"), [(256, 128), (600, 512), (3000, 2048)])
def test_the_first_keys_are_hidden(keys, hidden, backend):
    bias = np.where(np.arange(keys) < hidden, -np.inf, 0).astype(np.float32)
    query, key, value = base(keys=keys)
    assert_rows(run([query, key, value - 1, tf.constant(bias)])[0], (hidden + keys - 1) / 2)
    assert_right_with_random_inputs(bias, keys)


@pytest.mark.parametrize("mask", [None, np.ones((4, 4), bool)], ids=["", "mask"])
@pytest.mark.parametrize("biases", [0, 1])
def test_causal_holds_beside_a_mask_or_bias(mask, biases, backend):
    output, *_ = run(base() + [tf.zeros([4, 4])] * biases, causal=True, mask=mask)
    assert_rows(output, [1, 1.5, 2, 2.5])
    assert_right_with_random_inputs(np.eye(4) * biases, causal=True, mask=mask)


def test_half_biases_do_not_overflow_when_added(backend):
    biases = [tf.constant(value, tf.float16, [4, 4]) for value in (-32, -65504)]
    assert_rows(run(base(tf.float16) + biases)[0], 2.5)
    # Float32 resolves the logits to 2^-7 beside 65536.
    shifted, plain = (run(base(tf.float16, random=True) + extra) for extra in (biases, []))
    for actual, expected in zip(shifted, plain, strict=False):
        np.testing.assert_allclose(actual, expected, atol=2**-6 * np.abs(expected).max())


@checks.every_type
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    "hiding", [{"mask": [True, True, True, False]}, {"causal": True, "query_offset": -1}], ids=str
)
def test_a_hidden_key_affects_nothing(hiding, poison, dtype, backend):
    def spoil(tensor, axis):
        values = tensor.numpy()
        values.swapaxes(axis, 0)[-1] = poison
        return tf.constant(values)

    for random in (True, False):
        query, key, value, bias = *base(dtype, random=random), tf.zeros([4, 4], dtype)
        spoiled = run([query, spoil(key, 2), spoil(value, 2), spoil(bias, 1)], **hiding)
        for actual, expected in zip(spoiled, run([query, key, value, bias], **hiding), strict=True):
            np.testing.assert_array_equal(actual, expected)
            assert np.isfinite(actual).all()
    assert_rows(spoiled[0][-1:], 2)


@checks.every_type
def test_a_padded_query_passes_no_gradient_whatever_it_holds(dtype, backend):
    query, key, value = base(dtype, random=True)
    mask = np.array([[True], [True], [True], [False]])
    spoiled = tf.where(mask[..., None], query, tf.constant(np.nan, dtype))
    results = [run([q, key, value], mask=mask) for q in (spoiled, query)]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert not results[0][0][-1].any()


def test_a_hidden_key_gets_no_gradient_beside_a_nan_query(backend):
    query, key, value = base(random=True)
    _, _, dkey, dvalue = run([query * np.nan, key, value], mask=[True, True, True, False])
    assert not dkey[-1].any()
    assert not dvalue[-1].any()


def test_a_visible_nan_is_not_swallowed(backend):
    bias = np.zeros((4, 4), np.float32)
    bias[1, 2] = bias[2] = np.nan
    output, *_ = run([*base(), tf.constant(bias)])
    assert np.isnan(output).all(-1).tolist() == [False, True, True, False]


def test_a_bias_shared_by_1024_rows_is_summed_in_float32():
    case = op_table.attention((1024, 4, 1, 8), biases=[(1, 1, 4, 4)])
    inputs, upstreams, exact = checks.prepare(case, tf.bfloat16)
    dbias = checks.run(case.fused, inputs, upstreams)[-1]
    assert checks.largest_error(dbias, exact[-1]) <= 2**-7 * np.abs(exact[-1]).max()


def test_only_the_bias_is_trained(backend):
    bias = tf.zeros([4, 4])
    _, dbias = checks.run(tf_fused.attention, [*base(), bias], None, [bias])
    np.testing.assert_allclose(dbias, [[-3, -1, 1, 3]] * 4, rtol=1e-6)


def test_huge_logits(backend):
    query, key, value = base()
    output, _, _, dvalue = run([query + 1e4, key + 1e4, value])
    assert_rows(output, 2.5)
    assert_rows(dvalue, 1)


@checks.every_type
@pytest.mark.parametrize("queries", [70, 3])
def test_the_backward_pass_recomputes_huge_logits_exactly(queries, dtype):
    # One rounding of difference would turn a weight of 1 into 0 or infinity.
    query, key = (checks.random_tensor((n, 1, 33), dtype, n, 3e3) for n in (queries, 71))
    dvalue = run([query, key, tf.ones_like(key)])[-1]
    products = np.einsum("qhd,khd->qk", checks.as_float64(query), checks.as_float64(key))
    assert_rows(dvalue, np.bincount(products.argmax(-1), minlength=71))


def test_extreme_offsets(backend):
    for offset, rows in ((2**63 - 1, 2.5), (-(2**63), 0)):
        assert_rows(run(base(), causal=True, query_offset=offset)[0], rows)


def dropped_pattern(rate, seed):
    identity = tf.eye(200)[:, None]
    zeros = tf.zeros([300, 3, 1])
    return tf_fused.attention(zeros, zeros[:200, :1], identity, dropout_rate=rate, seed=seed) == 0


def test_both_backends_drop_the_same_weights():
    seed = tf.constant([-5, 2**31 - 1])
    with tf_fused.backend("reference"):
        expected = dropped_pattern(0.3, seed)
    np.testing.assert_array_equal(dropped_pattern(0.3, seed), expected)
    np.testing.assert_array_equal(dropped_pattern(0.3, tf.cast(seed, tf.int64)), expected)


def test_dropout_is_even_and_independent():
    dropped = dropped_pattern(0.25, [0, 0]).numpy()
    assert dropped.mean() == pytest.approx(0.25, abs=0.005)
    neighbours = [np.roll(dropped, 1, axis) for axis in range(3)]
    for other in [*neighbours, *(dropped_pattern(0.25, s).numpy() for s in ([0, 1], [1, 0]))]:
        assert (dropped & other).mean() == pytest.approx(0.25**2, abs=0.003)


def test_without_a_seed_every_call_draws_anew(backend):
    draw = tf.function(lambda: dropped_pattern(0.5, None), autograph=False)
    assert np.mean(draw() != draw()) > 0.4
