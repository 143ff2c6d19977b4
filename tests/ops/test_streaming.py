"""Results too large for the cache, which kernels write with streaming stores."""

import checks
import op_table
import pytest
import tensorflow as tf

pytestmark = pytest.mark.kernels


def test_a_streamed_gradient_includes_the_residuals():
    # 16 MB, which is half of the largest cache that the kernels reckon with.
    case = op_table.qkv_projection((1 << 16, 64), (1, 2), with_residual=True)
    inputs = checks.inputs_of(case, tf.float32)
    upstreams = checks.upstreams_for(case.fused(*inputs), tf.float32)
    ours, stock = (checks.run(f, inputs, upstreams, inputs[:1]) for f in (case.fused, case.stock))
    assert checks.largest_error(ours[-1], checks.as_float64(stock[-1])) < 1e-5
