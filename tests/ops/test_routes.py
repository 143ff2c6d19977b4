"""Every route of the CPU kernels has a row of the op table that provably takes it."""

import os

import checks
import numpy as np
import op_table
import pytest
import routes
import tensorflow as tf

import tf_fused

pytestmark = pytest.mark.kernels


def with_hidden_nan(query, key, value):
    query[5] = value[5] = np.nan
    return query, key, value


SEES = (np.arange(20) != 5) & (np.arange(20) != 5)[:, None]
# No oracle takes a NaN, so attention/test_attention_isolation.py checks the results of such calls.
CASES = {
    **op_table.ALL,
    "attention_hidden_nan": op_table.attention((20, 2, 8), mask=SEES, transform=with_hidden_nan),
}

ROW_OF = {
    "packed": "einsum_blocks",
    "packed: split sum": "einsum_split_sum",
    "packed: several blocks of depth": "qkv_blocks",
    "packed: a in place": "einsum_blocks",
    "packed: b in place": "einsum_in_place",
    "packed: from registers": "einsum_blocks",
    "batch lanes": "einsum_triangle",
    "batch lanes: from registers": "einsum_triangle",
    "dot tiles": "einsum_vocabulary",
    "streaming": "einsum_few_rows",
    "dots": "einsum_long_dot",
    "dots: transposed": "einsum_trace_of_product",
    "row updates": "einsum_outer",
    "row updates: no sum": "einsum_elementwise",
    "row updates: transposed": "einsum_transposed_product",
    "row updates: scaled rows": "einsum_vector_matrix",
    "row updates: products of rows": "einsum_narrow_dots",
    "dots and row updates: split sum": "einsum_long_dot",
    "block einsum: dense result": "block_scores_wide",
    "block einsum: transposed result": "block_weights_wide",
    "block einsum: blocks widened once": "block_weights_wide",
    "block einsum: blocks widened on use": "block_weights",
    "block einsum: packed result": "block_scores_wide",
    "scatter: repeated rows": "scaled_index_add_wide",
    "additive scores: direct": "additive_scores_decoder",
    "additive scores: factored": "additive_scores_many_queries",
    "attention: decoding": "attention_long_cache",
    "attention: split keys": "attention_long_cache",
    "attention: partial tiles": "attention_partly_hidden",
    "attention: a mask with holes": "attention_holes",
    "attention: a bias read in place": "attention_shared_bias",
    "attention: a bias copied first": "attention_every_option",
    "attention: queries along the lanes": "attention_of_windows",
    "attention: partial tiles in that layout": "attention_of_windows",
    "attention: transposed biases": "attention_of_windows",
    "attention: segments": "attention_packed",
    "attention: an id in several runs": "attention_scattered_ids",
    "attention: soft cap": "attention_window",
    "attention: relative bias": "attention_relative_bias",
    "attention: faint keys": "attention_left_padded",
    "attention: rows that weigh hidden or faint keys": "attention_left_padded",
    "attention: products in such rows": "attention_left_padded",
    "attention backward: sinks, and biases of whole rows": "attention_sinks",
    "attention: doubled features": "attention_narrow_heads",
    "attention: values that are not finite": "attention_hidden_nan",
    "attention backward: rows that are not finite": "attention_hidden_nan",
    "attention backward: means from kept weights": "attention_holes",
    "attention backward: means from recomputed weights": "attention_few_queries",
    "attention backward: means from the output": "attention_long_causal",
    "attention backward: several bands": "attention_long_causal",
    "attention backward: steps side by side": "attention_partly_hidden",
    "attention backward: split keys": "attention_few_queries",
    "attention backward: copies of a bias": "attention_shared_bias",
    "attention backward: a bias of the keys": "attention_holes",
    "cross entropy backward: scales": "cross_entropy_chunks",
    "cross entropy backward: logits made again": "cross_entropy_tied",
    "experts: packed": "experts_uneven",
    "experts: several blocks of depth": "experts_deep",
    "experts: streamed": "experts_decoding",
    "experts backward: a row that several read": "experts_uneven",
}

FULL_TYPES, HALF_TYPES = checks.FLOAT_TYPES[:2], checks.FLOAT_TYPES[2:]
# Where the processor multiplies bfloat16 in pairs, the keys stay along the lanes.
UNPAIRED_TYPES = [x for x in checks.FLOAT_TYPES if x != tf.bfloat16]
# Every other route is taken in every type.
TYPES_OF = {
    "packed: a in place": FULL_TYPES,
    "packed: b in place": FULL_TYPES,
    "block einsum: blocks widened once": HALF_TYPES,
    "block einsum: blocks widened on use": HALF_TYPES,
    "attention: a bias read in place": FULL_TYPES,
    "attention: queries along the lanes": UNPAIRED_TYPES,
    "attention: partial tiles in that layout": UNPAIRED_TYPES,
    "attention: transposed biases": UNPAIRED_TYPES,
    "attention backward: means from the output": FULL_TYPES,
}
if tf_fused.build_info()["isa"] == "amx_bf16":
    TYPES_OF["attention: doubled features"] = UNPAIRED_TYPES


def routes_due(row, dtype):
    if row == ROW_OF["attention backward: steps side by side"] and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("this needs two threads")
    return {r for r in ROW_OF if ROW_OF[r] == row and dtype in TYPES_OF.get(r, [dtype])}


every_row = pytest.mark.parametrize("row", sorted(set(ROW_OF.values())))


def test_every_route_has_a_row():
    assert sorted(ROW_OF) == sorted(routes.ALL)


@checks.every_type
@every_row
def test_a_row_takes_its_routes(row, dtype):
    """test_values.py holds the same calls against NumPy."""
    case = CASES[row]
    with routes.recorded() as taken:
        checks.run(case.fused, checks.inputs_of(case, dtype), None)
    assert routes_due(row, dtype) <= taken


def test_a_route_that_did_not_run_is_not_reported():
    case = CASES["einsum_triangle"]
    with routes.recorded() as taken:
        case.fused(*checks.inputs_of(case, tf.float32))
    assert taken == {"batch lanes", "batch lanes: from registers"}


@every_row
def test_gradients_match_finite_differences_on_its_routes(row):
    """These rows are too large for whole Jacobians, so each input moves along one direction."""
    case = CASES[row]
    inputs = checks.inputs_of(case, tf.float64)
    directions = [checks.random_tensor(x.shape, x.dtype, 50 + i) for i, x in enumerate(inputs)]
    upstreams = checks.upstreams_for(tf.nest.flatten(case.fused(*inputs)), tf.float64)

    def loss(steps):
        moved = [x + steps[i] * directions[i] for i, x in enumerate(inputs)]
        results = tf.nest.flatten(case.fused(*moved))
        return sum(tf.reduce_sum(y * u) for y, u in zip(results, upstreams, strict=True))

    with routes.recorded() as taken:
        (ours,), (numerical,) = tf.test.compute_gradient(
            loss, [tf.zeros(len(inputs), tf.float64)], delta=1e-5
        )
    assert routes_due(row, tf.float64) <= taken
    np.testing.assert_allclose(ours, numerical, rtol=1e-6, atol=1e-8)
