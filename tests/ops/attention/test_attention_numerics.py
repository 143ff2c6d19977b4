"""Attention where rounding, overflow or cancellation would show."""

import checks
import ml_dtypes
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused

pytestmark = pytest.mark.kernels

# One for each way in which the backward pass can find the softmax's means in a half type.
SHAPES = {
    "kept": ((1, 300, 1, 16), (1, 700, 1, 16)),
    "recomputed": ((1, 96, 1, 8), (1, 11_000, 1, 8)),
    "split keys": ((1, 20, 1, 16), (1, 2100, 1, 16)),
}


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "query_offset": 500}], ids=["all", "causal"]
)
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_a_shared_mean_cancels_at_any_length(shapes, options, dtype):
    case = op_table.attention(*shapes, transform=lambda q, k, v: (q, k + 10, v + 10), **options)
    checks.assert_matches_oracle(case, dtype)


@pytest.mark.parametrize(
    "dtype", [tf.float64, tf.float32, tf.bfloat16], ids=lambda dtype: dtype.name
)
@pytest.mark.parametrize(("queries", "keys"), [(20, 200), (1, 200), (20, 3000), (1, 3000)])
def test_values_near_the_largest_number_do_not_overflow(queries, keys, dtype, backend):
    precision = ml_dtypes.finfo(dtype.as_numpy_dtype)
    large = float(precision.max) / 32
    query, key = (checks.random_tensor((n, 2, 8), dtype, n, 0.1) for n in (queries, keys))
    # The second feature is ordinary, and must stay so.
    value = checks.as_tensor(np.broadcast_to([large, 1, -large], (keys, 2, 3)), dtype)
    output = checks.as_float64(tf_fused.attention(query, key, value))
    expected = np.broadcast_to(checks.as_float64(value[0]), output.shape)
    np.testing.assert_allclose(
        output, expected, rtol=(32 if dtype.size > 2 else 1) * float(precision.eps)
    )


def test_tiny_values_do_not_underflow(backend):
    bias = np.where(np.arange(3000) == 7, 0, -200).astype(np.float32)
    zeros = tf.zeros([3000, 1, 4])
    output = tf_fused.attention(zeros[:20], zeros, zeros + 1e-37, bias)
    np.testing.assert_allclose(output, 1e-37, rtol=1e-6)
