"""Results and gradients of every row of the op table."""

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf


@pytest.mark.kernels
@checks.every_type
@checks.every_case(op_table.ALL)
def test_kernels_match_numpy(case, dtype):
    checks.assert_matches_oracle(case, dtype)


@pytest.mark.sweep(at_most=60)
@pytest.mark.parametrize("backend", ["reference"], indirect=True)
@pytest.mark.parametrize("dtype", [tf.float64, tf.bfloat16], ids=["float64", "bfloat16"])
@checks.every_case(op_table.ALL)
def test_reference_matches_numpy(case, dtype, backend):
    checks.assert_matches_oracle(case, dtype)


def test_a_row_can_shape_its_inputs():
    shape = (2, 3, 2, 4)
    q, _, v = map(checks.as_float64, checks.inputs_of(op_table.attention(shape), tf.float64))
    case = op_table.attention(shape, scales=(8, 1, 1), transform=lambda q, k, v: (q, q, v + 64))
    np.testing.assert_array_equal(checks.inputs_of(case, tf.float64), [8 * q, 8 * q, v + 64])
    with pytest.raises(ValueError, match="a transform must return inputs of the shapes"):
        checks.inputs_of(op_table.attention(shape, transform=lambda q, k, v: (q, k)), tf.float64)


@pytest.mark.sweep(at_most=12)
@checks.every_case(op_table.SMALL)
def test_gradients_match_finite_differences(case):
    inputs = checks.inputs_of(case, tf.float64)
    checks.assert_matches_finite_differences(case.fused, inputs, tolerance=1e-8, delta=1e-5)


@pytest.mark.sweep(at_most=30)
@checks.every_case({**op_table.SMALL, **op_table.LARGE})
def test_each_gradient_is_right_when_it_alone_is_asked_for(case):
    inputs, upstreams, exact = checks.prepare(case, tf.float64)
    for source, expected in zip(inputs, exact[len(upstreams) :], strict=True):
        gradient = checks.run(case.fused, inputs, upstreams, [source])[-1]
        np.testing.assert_allclose(gradient, expected, atol=1e-10)


@checks.every_case(op_table.SMALL)
def test_inputs_are_left_alone(case):
    inputs, upstreams, _ = checks.prepare(case, tf.float32)
    variables = [tf.Variable(x) for x in inputs + upstreams]
    copies = [x.numpy() for x in variables]

    def step():
        values = [tf.convert_to_tensor(variable) for variable in variables]
        return checks.run(case.fused, values[: len(inputs)], values[len(inputs) :])

    step()
    tf.function(step, autograph=False)()
    checks.run(case.fused, inputs, upstreams)
    assert checks.same_bits(variables, copies)
    assert checks.same_bits(inputs + upstreams, copies)
