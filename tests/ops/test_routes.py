"""Every route of the CPU kernels has a row of the op table that provably takes it."""

import checks
import numpy as np
import op_table
import pytest
import routes
import tensorflow as tf

pytestmark = pytest.mark.kernels

ROW_OF = {
    "packed": "einsum_blocks",
    "packed: split sum": "einsum_split_sum",
    "packed: several blocks of depth": "qkv_blocks",
    "packed: a in place": "einsum_blocks",
    "packed: result in place": "einsum_blocks",
    "batch lanes": "einsum_triangle",
    "dot tiles": "einsum_vocabulary",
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
    "attention: split keys": "attention_long_cache",
    "attention: one leading bias": "attention_long_causal",
    "attention: two leading biases": "attention_shared_bias",
    "attention: doubled features": "attention_every_option",
    "attention: means from weights": "attention_every_option",
    "attention: copies of a bias's gradient": "attention_shared_bias",
    "attention: copies of the keys' gradient": "attention_few_keys",
    "attention: two sweeps": "attention_partly_hidden",
}

FULL_TYPES, HALF_TYPES = checks.FLOAT_TYPES[:2], checks.FLOAT_TYPES[2:]
# Every other route is taken in every type.
TYPES_OF = {
    "packed: a in place": FULL_TYPES,
    "packed: result in place": FULL_TYPES,
    "block einsum: blocks widened once": HALF_TYPES,
    "block einsum: blocks widened on use": HALF_TYPES,
    "attention: one leading bias": checks.FLOAT_TYPES[1:],
    "attention: two leading biases": checks.FLOAT_TYPES[1:],
    "attention: doubled features": checks.FLOAT_TYPES[1:],
    "attention: means from weights": HALF_TYPES,
}


def routes_due(row, dtype):
    return {r for r in ROW_OF if ROW_OF[r] == row and dtype in TYPES_OF.get(r, [dtype])}


every_row = pytest.mark.parametrize("row", sorted(set(ROW_OF.values())))


def test_every_route_has_a_row():
    assert sorted(ROW_OF) == sorted(routes.ALL)


@checks.every_type
@every_row
def test_a_row_takes_its_routes(row, dtype):
    """test_values.py holds the same calls against NumPy."""
    case = op_table.ALL[row]
    with routes.recorded() as taken:
        checks.run(case.fused, checks.inputs_of(case, dtype), None)
    assert routes_due(row, dtype) <= taken


def test_a_route_that_did_not_run_is_not_reported():
    case = op_table.ALL["einsum_triangle"]
    with routes.recorded() as taken:
        case.fused(*checks.inputs_of(case, tf.float32))
    assert taken == {"batch lanes"}


@every_row
def test_gradients_match_finite_differences_on_its_routes(row):
    """These rows are too large for whole Jacobians, so each input moves along one direction."""
    case = op_table.ALL[row]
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
