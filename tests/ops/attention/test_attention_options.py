"""Windows, packed sequences, relative bias, soft cap, sinks and the log-sum-exp."""

import itertools

import checks
import numpy as np
import op_table
import pytest
import row_makers
import tensorflow as tf

from tf_fused import attention

pytestmark = pytest.mark.kernels


def options_for(queries, keys):
    """Each option for `[2, queries, 4, D]` against `keys`, of which the queries are the last."""
    ids = np.stack([row_makers.runs(keys, 5, keys // 2), row_makers.random_ids(keys, 2)])
    return {
        "biases": {"biases": [(4, queries, keys), (2, 1, 1, keys), (queries, 1)]},
        "mask": {"mask": row_makers.random_mask((2, 1, queries, keys))},
        "causal": {"causal": True},
        "offset": {"query_offset": [keys - queries, 3]},
        "dropout": {"dropout_rate": 0.2, "seed": [3, 4]},
        "scale": {"scale": -0.7},
        "window": {"window": (keys // 3, 7)},
        "segments": {"segment_ids": (ids[:, -queries:], ids)},
        "relative": {"relative_bias": (4, 61)},
        "cap": {"soft_cap": 1.5},
        "sinks": {"sinks": True},
        "logsumexp": {"return_logsumexp": True},
    }


NAMES = list(options_for(1, 10))
SIZES = {"tiles": (70, 130), "decoding": (1, 600)}


def case_with(names, queries, keys):
    options = {k: x for name in names for k, x in options_for(queries, keys)[name].items()}
    return op_table.attention((2, queries, 4, 12), (2, keys, 2, 12), value_size=9, **options)


@pytest.mark.sweep(at_most=12)
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("names", list(itertools.combinations(NAMES, 2)), ids="-".join)
def test_every_pair_of_options(names, sizes, backend):
    checks.assert_matches_oracle(case_with(names, *sizes), tf.float64)
    if backend == "native":
        checks.assert_matches_oracle(case_with(names, *sizes), tf.float32)


@pytest.mark.sweep
@checks.every_type
@pytest.mark.parametrize("sizes", [*SIZES.values(), (420, 900)], ids=[*SIZES, "bands"])
def test_all_options_at_once(sizes, dtype, backend):
    checks.assert_matches_oracle(case_with(NAMES, *sizes), dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("result", [0, 1], ids=["output", "logsumexp"])
def test_gradients_match_finite_differences(result, backend):
    def attend(q, k, v, table, sinks):
        options = {"window": (2, 1), "soft_cap": 2, "return_logsumexp": True}
        return attention(q, k, v, relative_bias=table, sinks=sinks, **options)[result]

    shapes = [(3, 2, 2), (4, 1, 2), (4, 1, 2), (2, 3), (2,)]
    inputs = [checks.random_tensor(shape, tf.float64, i) for i, shape in enumerate(shapes)]
    checks.assert_matches_finite_differences(attend, inputs, tolerance=1e-6)


def positions_as_values(length):
    zeros = tf.zeros([length, 1, 4])
    return zeros, zeros, zeros + np.arange(length, dtype="f")[:, None, None]


@pytest.mark.parametrize(
    "other",
    [{}, {"causal": True}, {"mask": np.ones(9, bool)}, {"biases": np.zeros((9, 9), "f")}],
    ids=["alone", "causal", "mask", "bias"],
)
def test_a_window_includes_both_of_its_bounds(other, backend):
    output = attention(*positions_as_values(9), window=(2, 0), **other)
    np.testing.assert_allclose(output[:, 0, 0], [0, 0.5, 1, 2, 3, 4, 5, 6, 7], atol=1e-6)


@pytest.mark.parametrize(
    ("window", "offset", "mean"),
    [
        ((None, 1), 0, 3),
        ((0, None), 0, 6.5),
        ((None, None), 0, 4),
        ((0, 0), -3, 2),
        ((10**30, 2**63 - 1), 2**62, 4),
        ((2**63 - 1, 2**63 - 1), -(2**63), 2),
        ((2**63 - 1, 0), 2**63 - 1, 6.5),
        ((1, 1), 2**40, 0),
    ],
)
def test_open_and_vast_bounds(window, offset, mean, backend):
    output = attention(*positions_as_values(9), window=window, query_offset=offset)
    assert float(output[5, 0, 0]) == pytest.approx(mean)


@pytest.mark.parametrize("offset", [-(2**63), -50, 50, 2**63 - 1])
def test_a_far_query_gets_the_end_of_the_table(offset, backend):
    table = np.array([1, 2, 3], "f")
    options = {"relative_bias": table, "query_offset": offset, "return_logsumexp": True}
    _, sums = attention(*positions_as_values(9), **options)
    np.testing.assert_allclose(sums, np.log(9) + (1 if offset > 0 else 3), rtol=1e-6)


@pytest.mark.parametrize("option", [{"window": (40, 0)}, {"relative_bias": np.arange(41) / 9}])
def test_decoding_gives_the_rows_of_the_full_pass(option, backend):
    q, k, v = checks.inputs_of(op_table.attention((300, 4, 16), (300, 2, 16)), tf.float64)
    full = attention(q, k, v, causal=True, **option)
    for t in (0, 39, 41, 299):
        row = attention(q[t : t + 1], k, v, causal=True, query_offset=t, **option)
        np.testing.assert_allclose(row[0], full[t], atol=1e-13)


@checks.every_type
def test_queries_whose_id_no_key_has_give_zeros(dtype, backend):
    # The last of these equals a key's id in its low 32 bits.
    query_ids = np.array([0] * 30 + [-1] * 9 + [2**32])
    key_ids = (np.arange(40) % 3 == 0).astype(np.int32)
    q, k, v = checks.inputs_of(op_table.attention((40, 2, 8)), dtype)
    q = tf.where(query_ids[:, None, None] == 0, q, tf.constant(np.nan, dtype))

    def attend(*inputs):
        return attention(*inputs, segment_ids=(query_ids, key_ids), return_logsumexp=True)

    upstreams = [q, tf.cast(q[..., 0], attend(q, k, v)[1].dtype)]
    output, sums, dq, dk, dv = map(checks.as_float64, checks.run(attend, [q, k, v], upstreams))
    assert not output[30:].any()
    assert not dq[30:].any()
    assert (sums[30:] == -np.inf).all()
    assert all(np.isfinite(x).all() for x in (output, sums[:30], dq, dk, dv))


@pytest.mark.parametrize(
    "ids",
    [
        [5, 5, -1, 5],
        (5, 5, -1, 5),
        [[5, 5, -1, 5]] * 2,
        np.array([2**63, 2**63, 0, 2**63], np.uint64),
        tf.constant([[1, 1, 0, 1]], tf.uint8),
        ([1, 1, 0, 1], [1, 1, 0, 1]),
        [np.array([1, 1, 0, 1]), np.array([0, 0, 1, 0])],
        [tf.constant([1, 1, 0, 1]), tf.constant([0, 0, 1, 0])],
    ],
)
def test_ids_in_any_form(ids, backend):
    output = attention(*(tf.stack([x, x]) for x in positions_as_values(4)), segment_ids=ids)
    np.testing.assert_allclose(output[..., 0, 0], [[4 / 3, 4 / 3, 2, 4 / 3]] * 2, rtol=1e-6)


def test_the_cap_does_not_lift_a_hidden_key(backend):
    bias = np.array([0, 0, -np.inf], "f")
    output = attention(*positions_as_values(3), bias, soft_cap=0.1)
    np.testing.assert_array_equal(output, 0.5)


@pytest.mark.parametrize("cap", [1e-30, 1e-3, 50, 1e4, 1e30])
def test_caps_of_any_size(cap, backend):
    # The products shrink with a small cap, which would otherwise magnify their own rounding.
    case = op_table.attention((40, 2, 16), soft_cap=cap, scale=0.25 if cap != 1e-3 else cap / 4)
    checks.assert_matches_oracle(case, tf.float32)


def with_sinks(q, k, v, sinks, **options):
    return attention(q, k, v, sinks=sinks, return_logsumexp=True, **options)


@checks.every_type
def test_a_large_sink_does_not_overflow(dtype, backend):
    inputs = [tf.cast(x, dtype) for x in (*positions_as_values(9), [100.0])]
    upstreams = list(map(tf.ones_like, with_sinks(*inputs)))
    _, sums, *gradients = map(checks.as_float64, checks.run(with_sinks, inputs, upstreams))
    np.testing.assert_array_equal(sums, 100)
    assert all(np.isfinite(x).all() for x in gradients)
    np.testing.assert_allclose(gradients[-1], [9])


def test_a_sink_counts_once_when_the_keys_are_split(backend):
    q, k, v = positions_as_values(8192)
    output, sums = with_sinks(q[:1], k, tf.ones_like(v), np.log([8192]))
    np.testing.assert_allclose(output, 0.5, rtol=1e-6)
    np.testing.assert_allclose(sums, np.log(2 * 8192), rtol=1e-6)


@pytest.mark.parametrize("keys", [0, 9])
@pytest.mark.parametrize("sink", [-2.5, -np.inf])
def test_a_sink_and_no_key(sink, keys, backend):
    q, k, v = positions_as_values(9)
    inputs, mask = [q, k[:keys], v[:keys], tf.constant([sink])], np.zeros(keys, bool)
    upstreams = [tf.ones([9, 1, 4]), tf.ones([9, 1])]
    output, sums, *_, dsinks = checks.run(lambda *x: with_sinks(*x, mask=mask), inputs, upstreams)
    np.testing.assert_array_equal(output, 0)
    np.testing.assert_array_equal(sums, sink)
    np.testing.assert_array_equal(dsinks, 9 * np.isfinite(sink))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=["float16", "bfloat16"])
def test_the_logsumexp_of_half_inputs_is_not_rounded_to_their_type(dtype, backend):
    case = op_table.attention((70, 2, 16), return_logsumexp=True)
    inputs, _, (_, exact, *_) = checks.prepare(case, dtype)
    _, sums = attention(*inputs, return_logsumexp=True)
    assert sums.dtype == tf.float32
    np.testing.assert_allclose(sums, exact, atol=2e-4)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_a_loss_on_the_logsumexp_alone(mode, backend):
    case = op_table.attention((40, 2, 8), biases=[(40, 1)], causal=True, return_logsumexp=True)
    inputs, upstreams, _ = checks.prepare(case, tf.float64)
    _, backward = case.oracle(*map(checks.as_float64, inputs))

    def step():
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            sums = case.fused(*inputs)[1]
        return tape.gradient(sums, inputs, upstreams[1], tf.UnconnectedGradients.ZERO)

    gradients = (step if mode == "eager" else tf.function(step, jit_compile=mode == "xla"))()
    exact = backward(np.zeros(upstreams[0].shape), upstreams[1].numpy())
    for actual, expected in zip(gradients, exact, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-13)
