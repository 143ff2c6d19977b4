"""Inputs that have broken other libraries' kernels, and calls that a device cannot refuse."""

import cases
import comparison
import cuda_core
import device
import numpy as np
import pytest
import row_makers
from device import Array
from numpy.testing import assert_allclose, assert_array_equal

every_type = pytest.mark.parametrize("dtype", device.FLOAT_TYPES)

SHAPE = (1, 1, 4, 1, 8)
VALUES = np.broadcast_to(np.arange(1.0, 5)[:, None, None], SHAPE)
LAST_ROW_HIDDEN = np.where(np.arange(4)[:, None] == 3, -np.inf, np.zeros((4, 4)))


def attend(biases=(), dtype="float32", query_and_key=0.0, skip=(), **options):
    """Even weights over the values 1 to 4, and an upstream gradient of ones."""
    case = row_makers.attention(SHAPE, biases=[np.shape(bias) for bias in biases], **options)
    operand = np.full(SHAPE, query_and_key)
    return cases.evaluate(case, dtype, [operand, operand, VALUES, *biases], skip=skip)


def assert_rows(tensor, rows):
    assert_allclose(tensor, np.broadcast_to(np.reshape(rows, (-1, 1, 1)), tensor.shape), rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"biases": [np.full((4, 4), -1e9)]},
        {"biases": [np.full((4, 4), np.finfo(np.float32).min)]},
        {"biases": [np.full(4, -1e9)], "dtype": "float16", "float32_biases": True},
        {"biases": [np.full(4, -32.0), np.full(4, -65504.0)], "dtype": "float16"},
        {"query_and_key": 1e4},
        {"query_and_key": 1e4, "dtype": "float16"},
    ],
)
def test_huge_logits_are_just_numbers(options):
    output, _, _, dvalue, *_ = attend(**options)
    assert_rows(output, 2.5)
    assert_rows(dvalue, 1)


@every_type
def test_a_query_that_sees_nothing(dtype):
    output, dquery, dkey, dvalue, dbias = attend([LAST_ROW_HIDDEN], dtype)
    assert_rows(output, [2.5, 2.5, 2.5, 0])
    assert_rows(dvalue, 0.75)
    assert all(np.isfinite(x).all() for x in (dquery, dkey, dbias))
    case = row_makers.attention(SHAPE, biases=[(4, 4)])
    cases.assert_matches_oracle(case, dtype, [*comparison.random_inputs(case)[:3], LAST_ROW_HIDDEN])


@every_type
def test_the_first_key_tiles_are_hidden_by_a_bias(dtype):
    case = row_makers.attention((1, 1, 8), (256, 1, 8), biases=[(256,)])
    bias = np.where(np.arange(256) < 128, -np.inf, 0)
    values = np.broadcast_to(np.arange(256.0)[:, None, None], (256, 1, 8))
    output, *_ = cases.evaluate(case, dtype, [np.zeros((1, 1, 8)), 0 * values, values, bias])
    assert_rows(output, comparison.rounded(191.5, dtype))
    cases.assert_matches_oracle(case, dtype, [*comparison.random_inputs(case)[:3], bias])


@pytest.mark.parametrize("beside", [{}, {"mask": np.ones(4, bool)}, {"biases": [np.zeros(4)]}])
def test_causal_holds_on_every_path(beside):
    assert_rows(attend(causal=True, **beside)[0], [1, 1.5, 2, 2.5])


@every_type
@pytest.mark.parametrize(
    "hiding",
    [
        {"mask": np.arange(70) < 69},
        {"mask": row_makers.random_mask((40, 70)) & (np.arange(70) < 69)},
        {"causal": True, "query_offset": 29},
    ],
)
def test_a_hidden_key_may_hold_anything(hiding, dtype):
    case = row_makers.attention((40, 1, 8), (70, 1, 8), biases=[(40, 70)], **hiding)
    query, key, value, bias = inputs = comparison.random_inputs(case)
    clean = cases.evaluate(case, dtype, inputs)
    key[-1] = value[-1] = bias[:, -1] = np.nan
    for actual, expected in zip(
        cases.evaluate(case, dtype, [query, key, value, bias]), clean, strict=True
    ):
        assert np.isfinite(actual).all()
        assert_array_equal(actual, expected)


def clean_and_spoiled(length, dtype, operand, position, poison, **options):
    """Each is the output, dquery, dkey and dvalue. Operand 3 is the upstream gradient."""
    case = row_makers.attention((length, 2, 20), (length, 1, 20), **options)
    tensors = [*comparison.random_inputs(case), comparison.normal((length, 2, 20), 9)]
    clean = cases.evaluate(case, dtype, tensors[:3], tensors[3:])
    tensors[operand][position, :, 3] = poison
    return clean, cases.evaluate(case, dtype, tensors[:3], tensors[3:])


@every_type
@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize(
    ("hiding", "untouched"),
    [
        ({"mask": np.arange(80) // 20 == np.arange(80)[:, None] // 20}, np.arange(80) // 20 != 1),
        ({"segment_ids": np.arange(80) // 20}, np.arange(80) // 20 != 1),
        ({"window": (5, 2), "soft_cap": 2.0}, abs(np.arange(80) - 25) > 7),
    ],
    ids=["mask", "ids", "window"],
)
def test_a_nan_stays_among_the_tokens_that_see_it(hiding, untouched, operand, dtype):
    clean, spoiled = clean_and_spoiled(80, dtype, operand, 25, np.nan, **hiding)
    for expected, actual in zip(clean, spoiled, strict=True):
        assert_array_equal(actual[untouched], expected[untouched])
    assert np.isnan(spoiled[2][25]).any()


@every_type
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_reaches_only_later_queries_and_its_own_feature(poison, dtype):
    clean, spoiled = clean_and_spoiled(80, dtype, 2, 25, poison, causal=True)
    for expected, actual in zip(clean[:2], spoiled[:2], strict=True):
        assert_array_equal(actual[:25], expected[:25])
    assert_array_equal(spoiled[0][25:, :, 3], poison)
    assert_array_equal(spoiled[0][..., 4:], clean[0][..., 4:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 200), (1, 600)])
def test_huge_values_do_not_overflow_their_sum(queries, keys, dtype):
    query, key, value = (
        Array.of(np.full((length, 1, 32), x), dtype)
        for length, x in ((queries, 0), (keys, 0), (keys, 1e37))
    )
    output, _ = device.run("Attention", {"query": query, "key": key, "value": value})
    exact = np.full(output.shape, comparison.rounded(1e37, dtype))
    comparison.assert_within_tolerance([output.values()], [exact], 1, dtype)


def test_heads_of_size_0_return_at_once():
    """Their logits would take hours to walk."""
    empty = Array("float16", (2**20, 1, 0))
    output, _ = device.run("Attention", {"query": empty, "key": empty, "value": empty})
    assert output.shape == empty.shape


def test_a_shared_bias_sums_its_gradient_in_float32():
    cases.assert_matches_oracle(row_makers.attention((1024, 4, 1, 8), biases=[(4, 4)]), "bfloat16")


def test_only_the_bias_is_trained():
    *_, dbias = attend([np.zeros((4, 4))], skip=[0, 1, 2])
    assert_allclose(dbias, np.tile([-3, -1, 1, 3], (4, 1)), rtol=1e-6)


def test_repeated_indices_add_up_in_float32():
    case = row_makers.scaled_index_add((2, 8), [0] * 4096, scaled=False, alpha=1.0)
    output, *_ = cases.evaluate(case, "float16", [np.zeros((2, 8)), np.ones((4096, 8))])
    assert_array_equal(output, [[4096] * 8, [0] * 8])


@pytest.mark.parametrize("bad", [3, -1, 2**32, -(2**63)])
def test_a_bad_index_gathers_zeros_and_scatters_nothing(bad):
    x = np.arange(24.0).reshape(3, 8)
    scatter = row_makers.scaled_index_add((3, 8), [bad, 1], alpha=1.0)
    output, _, dsource, dscaling = cases.evaluate(scatter, "float32", [x, x[1:], np.ones(8)])
    assert_array_equal(output, [x[0], x[1] + x[2], x[2]])
    assert_array_equal(dsource, [[0] * 8, [1] * 8])
    assert_array_equal(dscaling, x[2])

    gather = row_makers.index_select_cat([(1,), (3, 8)], [[], [bad, 1]])
    output, _, dx = cases.evaluate(gather, "float32", [np.ones(1), x])
    assert_array_equal(output, [*[0] * 8, *x[1]])
    assert_array_equal(dx, [[0] * 8, [1] * 8, [0] * 8])


@pytest.mark.parametrize(
    ("counts", "channels", "shared"),
    [([9, 0, 5], 8, False), ([9, 0, 5], 1030, True), ([700, 0, 400], 8, True)],
    ids=["whole_sums", "split_sums", "long_groups"],
)
def test_a_slot_with_a_bad_index_is_zeros_and_has_no_gradient(counts, channels, shared):
    index = row_makers.routing(counts, 2).astype(np.int64)
    good = row_makers.expert_matmul(index, (3, channels, 40), shared)
    inputs = comparison.random_inputs(good)
    inputs = [comparison.rounded(x, "float32") for x in inputs]
    bad = index.copy()
    bad.flat[::3] = np.resize([3, -1, 2**32, -(2**63)], bad.flat[::3].shape)
    kept = (bad == index)[..., None]
    (y,), backward = good.oracle(*inputs)
    upstream = comparison.rounded(comparison.normal(y.shape, 9), "float32")

    case = row_makers.expert_matmul(bad, (3, channels, 40), shared)
    actual = cases.evaluate(case, "float32", inputs, [np.where(kept, upstream, np.nan)])
    assert_array_equal(actual[0][bad != index], 0)
    exact = [y * kept, *backward(upstream * kept)]
    comparison.assert_within_tolerance(actual, exact, 1, "float32")


@pytest.mark.parametrize(("bad", "experts"), [(-1, 2), (2, 2), (0, 0)])
def test_no_slot_has_an_expert(bad, experts):
    case = row_makers.expert_matmul(np.full((520, 2), bad), (experts, 3, 4))
    for tensor in cases.evaluate(case, "float16", comparison.random_inputs(case)):
        assert_array_equal(tensor, 0)


def test_a_nan_stays_with_its_token_and_its_experts():
    case = row_makers.expert_matmul([[0, 1], [3, 3], [1, 0]], (4, 9, 8))
    x, kernels, biases = inputs = comparison.random_inputs(case)
    y, dx, dkernels, dbiases = cases.evaluate(case, "float16", inputs)
    # No token goes to expert 2, and only token 1 to expert 3.
    x[1] = kernels[2] = biases[2] = y[1] = dkernels[3] = np.nan
    spoiled = cases.evaluate(case, "float16", inputs)
    for actual, expected in zip(spoiled, (y, dx, dkernels, dbiases), strict=True):
        assert_array_equal(actual, expected)


def test_slots_that_share_a_row_take_a_few_columns_at_a_time():
    """Their float32 sums would otherwise have eight times the elements of dx."""
    index = row_makers.routing([30_000, 2_768], 8)
    case = row_makers.expert_matmul(index, (2, 257, 1), biased=False)
    inputs = [comparison.rounded(x, "float16") for x in comparison.random_inputs(case)]
    (y,), backward = case.oracle(*inputs)
    upstream = comparison.rounded(comparison.normal(y.shape, 9), "float16")
    x, kernels, dy = (Array.of(x, "float16") for x in (*inputs, upstream))
    arguments = {"x": x, "kernels": kernels, "index": Array.of(index), "upstream": dy}
    call = cuda_core.Call("ExpertMatmulGrad", arguments, [1])
    assert call.scratch_bytes < 0.6 * 4 * index.size * 257
    dx, _ = device.launch(call, [Array("float16", x.shape), None])
    comparison.assert_within_tolerance([dx.values()], backward(upstream)[:1], 0, "float16")


def test_an_expert_lies_past_32_bits():
    experts, size = 2**11 + 1, 2**10
    kernels = Array("float16", (experts, size, size), poisoned=False)
    diagonal = np.arange(size) % 7
    kernels.write(np.diag(diagonal), first=(experts - 1) * size**2)
    x, index = Array.of(np.ones((1, size)), "float16"), Array.of([experts - 1])
    (y,) = device.run("ExpertMatmul", {"x": x, "kernels": kernels, "index": index})
    assert_array_equal(y.values(), [diagonal])


def test_offsets_pass_32_bits():
    rows, size = 2**21 + 1, 1024
    source = Array("float16", (rows, size), poisoned=False)
    source.write(np.arange(size), first=(rows - 1) * size)
    (row,) = device.run("IndexSelectCat", {"sources": [source], "indices": [Array.of([rows - 1])]})
    assert_array_equal(row.values(), np.arange(size))


def test_a_product_reads_past_32_bits():
    size, depth = 2**10, 2**11 + 8
    a, picked = Array("float16", (size, size, depth), poisoned=False), np.arange(size) % 7
    for i, value in enumerate(picked):
        a.write(np.where(np.arange(depth) == i, value, 0), first=i * (size + 1) * depth)
    b = Array.of(np.ones(depth), "float16")
    (sums,) = device.run("Einsum", {"a": a, "b": b, "equation": "iik,k->i"})
    assert_array_equal(sums.values(), picked)


@every_type
@pytest.mark.parametrize(("key", "expected"), [(0.0, 6.0), (-100.0, 0.0)])
def test_tanh_saturates(key, expected, dtype):
    inputs = [np.full((1, 3), 100.0), np.full((1, 3), key), np.arange(1.0, 4)]
    scores, *gradients = cases.evaluate(
        row_makers.additive_scores((), 1, 1, 3, False), dtype, inputs
    )
    assert scores == expected
    assert all(np.isfinite(x).all() for x in gradients)


def test_an_output_may_take_the_place_of_the_input_that_it_reuses():
    def both_ways(op, arguments, reused):
        expected, *others = device.run(op, arguments)
        device.launch(cuda_core.Call(op, arguments), [arguments[reused], *others])
        assert_array_equal(arguments[reused].bits(), expected.bits())

    def random(*shape):
        return Array.of(np.random.default_rng(shape).standard_normal(shape), "float16")

    scatter = {"input": random(5, 20), "source": random(3, 20), "alpha": Array.of(0.5)}
    both_ways("ScaledIndexAdd", {**scatter, "index": Array.of([4, 1, 4])}, "input")
    heads = {name: random(40, 2, 4) for name in ("dquery", "dkey", "dvalue")}
    qkv = {"x": random(40, 9), "kernels": random(9, 24), "num_heads": 2, "dresidual": random(40, 9)}
    both_ways("QkvProjectionGrad", {**qkv, **heads}, "dresidual")


@pytest.mark.parametrize("claimed", [2, 10])
def test_a_mask_that_disagrees_with_num_blocks_stays_in_bounds(claimed):
    mask = Array.of(np.arange(12).reshape(3, 4) % 2 == 0)
    arguments = {"block_mask": mask, "block_size": 2, "num_blocks": claimed}
    blocks, dense = (Array.of(np.ones(shape), "float32") for shape in ((claimed, 2, 2), (6, 8)))
    product = {"a": blocks, "b": dense, "equation": "rc,tc->rt", "packed": 0}
    for op, tensors in {
        "BlockPack": {"dense": dense},
        "BlockUnpack": {"blocks": blocks},
        "BlockSoftmax": {"blocks": blocks},
        "BlockEinsum": product,
        "BlockEinsumGrad": {**product, "upstream": Array.of(np.ones((6, 6)), "float32")},
    }.items():
        assert all(np.isfinite(x.values()).all() for x in device.run(op, {**arguments, **tensors}))


def test_what_has_no_kernel_is_refused():
    wide = Array("float16", (1, 1, 257))
    with pytest.raises(ValueError, match="head sizes 257 and 257, but on a GPU the limit is 256"):
        cuda_core.Call("Attention", {"query": wide, "key": wide, "value": wide})
    double = Array("float64", (2,))
    with pytest.raises(ValueError, match="a has type float64, but on a GPU must be"):
        cuda_core.Call("Einsum", {"a": double, "b": double, "equation": "i,i"})
