"""Results too large for the cache, which kernels write with streaming stores."""

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused

pytestmark = pytest.mark.kernels


def test_a_streamed_gradient_includes_the_residuals():
    # 16 MB, which is half of the largest cache that the kernels reckon with.
    case = op_table.qkv_projection((1 << 16, 64), (1, 2), with_residual=True)
    inputs = checks.inputs_of(case, tf.float32)
    upstreams = checks.upstreams_for(case.fused(*inputs), tf.float32)
    ours, stock = (checks.run(f, inputs, upstreams, inputs[:1]) for f in (case.fused, case.stock))
    assert checks.largest_error(ours[-1], checks.as_float64(stock[-1])) < 1e-5


@checks.every_type
@pytest.mark.parametrize("head_size", [64, 40, 7], ids=["lines", "part_lines", "part_vectors"])
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_streamed_projection_has_the_bits_of_a_small_one(heads_first, head_size, dtype):
    length, heads = 50, 3
    shapes = (1, length, 8), (8, 3 * heads * head_size), (3 * heads * head_size,)
    x, kernel, bias = (checks.random_tensor(s, dtype, seed) for seed, s in enumerate(shapes))
    copies = (16 << 20) // (length * heads * head_size * dtype.size) + 1
    small, large = (
        tf_fused.qkv_projection(tokens, kernel, bias, num_heads=heads, heads_first=heads_first)
        for tokens in (x, tf.tile(x, [copies, 1, 1]))
    )
    for one, many in zip(small, large, strict=True):
        assert np.all(many.numpy().view(np.uint8) == one.numpy().view(np.uint8))
