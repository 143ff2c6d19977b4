"""An infinity or a NaN reaches only the queries that see it, and the keys that those see."""

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused

pytestmark = pytest.mark.kernels

QUERY, KEY, VALUE, UPSTREAM = range(4)
every_operand = pytest.mark.parametrize(
    "operand", range(4), ids=["query", "key", "value", "upstream"]
)
every_poison = pytest.mark.parametrize("poison", [np.nan, np.inf])


def clean_and_spoiled(length, dtype, operand, position, poison, **options):
    """Each is the output, dquery, dkey and dvalue. One feature of one token is spoiled."""
    case = op_table.attention((length, 2, 20), (length, 1, 20), **options)
    inputs = checks.inputs_of(case, dtype)
    tensors = [*inputs, *checks.upstreams_for([inputs[QUERY]], dtype)]
    clean = checks.run(case.fused, tensors[:3], tensors[3:])
    values = tensors[operand].numpy()
    values[position, :, 3] = poison
    tensors[operand] = tf.constant(values)
    spoiled = checks.run(case.fused, tensors[:3], tensors[3:])
    return (list(map(checks.as_float64, results)) for results in (clean, spoiled))


@pytest.mark.sweep
@checks.every_type
@every_poison
@every_operand
@pytest.mark.parametrize(("first", "length"), [(20, 32), (2, 4), (333, 400)])
@pytest.mark.parametrize("by", ["mask", "ids"])
def test_nothing_crosses_between_packed_sequences(
    by, first, length, operand, poison, dtype, backend
):
    ids = np.arange(length) < first
    options = {"mask": ids == ids[:, None]} if by == "mask" else {"segment_ids": ids.astype(int)}
    clean, spoiled = clean_and_spoiled(length, dtype, operand, length - 1, poison, **options)
    for expected, actual in zip(clean, spoiled, strict=True):
        np.testing.assert_array_equal(actual[:first], expected[:first])
    _, _, dkey, _ = spoiled
    # An infinite query or key may also give logits of -inf, which are no fault.
    if np.isnan(poison):
        assert np.isnan(dkey[first:, :, 4:]).all()


@pytest.mark.sweep
@checks.every_type
@every_poison
@pytest.mark.parametrize("operand", [KEY, VALUE], ids=["key", "value"])
@pytest.mark.parametrize(("position", "length"), [(25, 32), (2, 4), (301, 600)])
def test_nothing_reaches_earlier_queries(position, length, operand, poison, dtype, backend):
    clean, spoiled = clean_and_spoiled(length, dtype, operand, position, poison, causal=True)
    for expected, actual in zip(clean[:2], spoiled[:2], strict=True):
        np.testing.assert_array_equal(actual[:position], expected[:position])
    if operand == VALUE:
        np.testing.assert_array_equal(spoiled[0][position:, :, 3], poison)
        np.testing.assert_array_equal(spoiled[0][..., 4:], clean[0][..., 4:])


@checks.every_type
@every_poison
@pytest.mark.parametrize("operand", [QUERY, UPSTREAM], ids=["query", "upstream"])
def test_nothing_reaches_later_keys(operand, poison, dtype, backend):
    clean, spoiled = clean_and_spoiled(70, dtype, operand, 25, poison, causal=True)
    reached = np.arange(70) <= 25
    if operand == QUERY and poison == np.inf and backend == "reference":
        # Beside logits of inf, oneDNN's softmax still gives those of -inf a weight of zero.
        key = checks.prepare(op_table.attention((70, 2, 20), (70, 1, 20)), dtype)[0][KEY]
        reached &= checks.as_float64(key)[:, 0, 3] > 0
    for expected, actual in zip(clean[2:], spoiled[2:], strict=True):
        np.testing.assert_array_equal(actual[26:], expected[26:])
        assert not np.isfinite(actual[reached, :, 3]).any()
    if operand == UPSTREAM:
        np.testing.assert_array_equal(spoiled[3][..., 4:], clean[3][..., 4:])


@checks.every_type
@pytest.mark.parametrize("used", [1, 130, 1000])
def test_the_unused_part_of_a_cache_may_hold_anything(used, dtype, backend):
    query, key, value = checks.inputs_of(op_table.attention((2, 1, 4, 16), (2, 1500, 2, 16)), dtype)
    is_used = (np.arange(1500) < used)[:, None, None]
    spoiled = [tf.where(is_used, x, tf.constant(np.nan, dtype)) for x in (key, value)]
    outputs = [
        tf_fused.attention(query, *cache, causal=True, query_offset=used - 1)
        for cache in ((key, value), spoiled)
    ]
    assert checks.same_bits(outputs[:1], outputs[1:])


@pytest.mark.sweep
@checks.every_type
@every_operand
@pytest.mark.parametrize("cap", [None, 2.0])
def test_a_nan_stays_within_its_window(cap, operand, dtype, backend):
    options = {"window": (5, 2), "soft_cap": cap}
    clean, spoiled = clean_and_spoiled(90, dtype, operand, 40, np.nan, **options)
    # A query passes it on to the keys that it sees.
    beyond = np.abs(np.arange(90) - 40) > 7
    for expected, actual in zip(clean, spoiled, strict=True):
        np.testing.assert_array_equal(actual[beyond], expected[beyond])
    assert np.isnan(spoiled[2][40]).any()


def test_the_gradient_of_an_infinite_value_is_that_of_any_value(backend):
    clean, spoiled = clean_and_spoiled(32, tf.float32, VALUE, 3, np.inf, causal=True)
    np.testing.assert_array_equal(spoiled[3], clean[3])


def test_a_hidden_nan_does_not_flush_tiny_values():
    value = np.full((200, 1, 8), 1e-36, "f")
    value[-1] = np.nan
    zeros = np.zeros_like(value)
    output = tf_fused.attention(zeros, zeros, value, causal=True)
    np.testing.assert_allclose(output[:-1], 1e-36, rtol=1e-5)
