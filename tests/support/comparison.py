"""The inputs of a case, and the rule by which its results pass, for every device.

A case is a row of `op_rows`, or what `op_table` makes of one. Types are given by name.
"""

import functools

import ml_dtypes
import numpy as np


def rounded(values, dtype):
    """In float64. Importing `ml_dtypes` has taught NumPy the name bfloat16."""
    return np.asarray(values).astype(dtype).astype(np.float64)


def normal(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape)


def random_inputs(case):
    """In float64, and not yet rounded."""
    scales = case.scales or [1] * len(case.shapes)
    pairs = enumerate(zip(case.shapes, scales, strict=True))
    inputs = [scale * normal(shape, seed) for seed, (shape, scale) in pairs]
    if case.transform:
        inputs = list(case.transform(*inputs))
        if list(map(np.shape, inputs)) != list(map(tuple, case.shapes)):
            raise ValueError(f"a transform must return inputs of the shapes {case.shapes}")
    return inputs


def random_upstreams(results):
    return [normal(result.shape, seed=100 + i) for i, result in enumerate(results)]


def input_types(case, dtype):
    return ["float32" if i in case.float32_inputs else dtype for i in range(len(case.shapes))]


def largest_error(values, exact):
    return np.abs(values - exact).max(initial=0)


def assert_within_tolerance(actual, exact, result_count, dtype, yardstick=None):
    """Each tensor may err twice as much as the yardstick does in `dtype`, plus one rounding.

    `actual`, `exact` and `yardstick()` hold the results and then the gradients. A None in `actual`
    was not asked for. With no yardstick, only the roundings are allowed.

    In float32 and float64, a yardstick's own error is a few roundings and too erratic to go by
    alone. There 32 roundings of the tensor's largest value pass as well.
    """
    precision = ml_dtypes.finfo(np.dtype(dtype))
    sizes = [np.abs(x).max(initial=0) for x in exact]
    yardstick = yardstick and functools.cache(yardstick)
    for i, (tensor, expected) in enumerate(zip(actual, exact, strict=True)):
        if tensor is None:
            continue
        assert tensor.shape == expected.shape, f"tensor {i} has the shape {tensor.shape}"
        # A sum that cancels keeps the noise of its terms, which are as large as the other tensors.
        # That is so for a tensor that is zero throughout, and may be for a lone gradient.
        cancels = sizes[i] <= 1e-12 * max(sizes) or (expected.size == 1 and i >= result_count)
        step = float(precision.eps) * (max(sizes) if cancels else sizes[i])
        error = largest_error(tensor, expected)
        bound = (1 if precision.bits == 16 else 32) * step
        if not error <= bound and yardstick:
            bound = 2 * largest_error(yardstick()[i], expected) + step
        assert error <= bound < np.inf, (
            f"with an error of {error:.3g} where {bound:.3g} is allowed, "
            f"tensor {i} of the results and gradients is wrong"
        )
