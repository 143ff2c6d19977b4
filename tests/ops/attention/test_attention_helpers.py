"""`merge_attention`, and the tables of T5 and ALiBi."""

import itertools
import re

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf

from tf_fused import alibi_relative_bias, attention, merge_attention, t5_relative_bias

OPTIONS = {"causal": True, "window": (30, 0), "soft_cap": 3.0, "return_logsumexp": True}
WHOLE = op_table.attention(
    (2, 50, 4, 8), (2, 50, 2, 8), relative_bias=(4, 21), sinks=True, **OPTIONS
)


def in_parts(q, k, v, table, sinks):
    """One part is empty, and most queries see nothing of the last."""
    parts = [
        attention(
            q,
            k[:, start:end],
            v[:, start:end],
            query_offset=-start,
            relative_bias=table,
            sinks=sinks if start == 0 else None,
            **OPTIONS,
        )
        for start, end in itertools.pairwise([0, 7, 7, 45, 50])
    ]
    return merge_attention(*zip(*parts, strict=True))


@pytest.mark.parametrize(
    "backend", ["native", pytest.param("reference", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize("mode", ["eager", "unknown sizes", "xla"])
def test_merged_parts_equal_one_call(mode, backend):
    inputs, upstreams, exact = checks.prepare(WHOLE, tf.float64)
    specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in inputs]
    function = {
        "eager": in_parts,
        "unknown sizes": tf.function(in_parts, specs, autograph=False),
        "xla": tf.function(in_parts, jit_compile=True, autograph=False),
    }[mode]
    for actual, expected in zip(checks.run(function, inputs, upstreams), exact, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@checks.every_type
def test_a_part_without_keys_adds_nothing_and_gets_no_gradient(dtype):
    wide = tf.float64 if dtype == tf.float64 else tf.float32
    outputs = [
        checks.as_tensor(np.reshape(x, (2, 1, 1)), dtype) for x in ([3, np.nan], [np.nan] * 2)
    ]
    sums = [tf.constant(x, wide) for x in ([[1000], [-np.inf]], [[-np.inf], [-np.inf]])]
    upstreams = [tf.ones([2, 1, 1], dtype), tf.ones([2, 1], wide)]
    results = checks.run(lambda *x: merge_attention(x[:2], x[2:]), outputs + sums, upstreams)
    assert [x.dtype for x in results[:2]] == [dtype, wide]
    expected = [[3, 0], [1000, -np.inf], [1, 0], [0, 0], [1, 0], [0, 0]]
    np.testing.assert_array_equal([checks.as_float64(x).ravel() for x in results], expected)


def test_t5s_buckets():
    later = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]
    table = t5_relative_bias(np.arange(32, dtype="f")[:, None] * [1, -1]).numpy()
    buckets = np.searchsorted(later, np.arange(129), "right") - 1
    np.testing.assert_array_equal(table[0], [*buckets[::-1], *(16 + buckets[1:])])
    np.testing.assert_array_equal(table[1], -table[0])


@pytest.mark.parametrize(("count", "reach"), [(32, 128), (16, 1000), (64, 256), (7, 81), (2, 2)])
def test_a_decoders_buckets_open_exactly_where_the_formula_says(count, reach):
    exact, steps = count // 2, count - count // 2

    def bucket(distance):
        opened = (distance**steps * exact**k >= reach**k * exact**steps for k in range(1, steps))
        return distance if distance < exact else exact + sum(opened)

    table = t5_relative_bias(np.arange(count, dtype="f")[:, None], reach, bidirectional=False)
    np.testing.assert_array_equal(table[0], [*map(bucket, range(reach, -1, -1)), *[0] * reach])


@checks.every_type
def test_a_buckets_gradient_sums_its_distances(dtype):
    weights = tf.Variable(tf.zeros([32, 1], dtype))
    with tf.GradientTape() as tape:
        table = t5_relative_bias(weights, 512, bidirectional=False)
    gradient = tape.gradient(table, weights)
    assert table.dtype == gradient.dtype == dtype
    np.testing.assert_allclose(checks.as_float64(gradient)[:3, 0], [513, 1, 1], rtol=4e-3)


@pytest.mark.parametrize(
    ("heads", "exponents"),
    [(1, [8]), (8, range(1, 9)), (6, [2, 4, 6, 8, 1, 3]), (12, [*range(1, 9), 0.5, 1.5, 2.5, 3.5])],
)
def test_alibis_slopes(heads, exponents):
    expected = -np.outer(0.5 ** np.array(exponents), [2, 1, 0, 1, 2])
    np.testing.assert_allclose(alibi_relative_bias(heads, 2), expected, rtol=1e-7)


OUTPUT, SUMS = tf.zeros([3, 2, 4]), tf.zeros([3, 2])
REFUSED = tf.errors.InvalidArgumentError


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: merge_attention([], []), ValueError, "at least one"),
        (lambda: merge_attention([OUTPUT], [SUMS] * 2), ValueError, "the same number"),
        (lambda: merge_attention(OUTPUT, SUMS), TypeError, "must be a list of tensors"),
        (lambda: merge_attention([SUMS], [OUTPUT]), REFUSED, "must be [..., Lq, H, Dv]"),
        (lambda: merge_attention([OUTPUT, OUTPUT[:1]], [SUMS] * 2), REFUSED, "outputs[1] has"),
        (lambda: merge_attention([OUTPUT], [SUMS[:, :1]]), REFUSED, "logsumexps[0] has shape"),
        (lambda: merge_attention([OUTPUT], [tf.cast(SUMS, "half")]), TypeError, "be float32"),
        (lambda: t5_relative_bias(SUMS), ValueError, "buckets that is 4 or more"),
        (lambda: t5_relative_bias(tf.zeros([32, 2]), 8), ValueError, "must be over 8"),
        (lambda: t5_relative_bias(tf.zeros([32, 2]), 2**40), ValueError, "from 1 to 16777216"),
        (lambda: alibi_relative_bias(0, 5), ValueError, "num_heads is 0"),
        (lambda: alibi_relative_bias(2, 5.0), TypeError, "max_distance is a float"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_parts_that_differ_only_at_run_time_are_refused():
    specs = [tf.TensorSpec([None] * rank) for rank in (3, 2)]
    merge = tf.function(lambda x, sums: merge_attention([x], [sums]), specs, autograph=False)
    with pytest.raises(REFUSED, match=re.escape("logsumexps[0] has shape")):
        merge(OUTPUT, SUMS[:1])
