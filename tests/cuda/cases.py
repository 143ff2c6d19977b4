"""Runs a row of `op_rows` on the device, and compares it with its oracle."""

import functools

import comparison
import device
import numpy as np
from device import Array


def _on_device(value):
    if isinstance(value, list):
        return list(map(_on_device, value))
    return Array.of(value) if isinstance(value, np.ndarray) else value


def _gradients(op, arguments, outputs, upstreams, skip):
    """The usual gradient op takes the op's arguments, `upstream`, and perhaps its outputs."""
    saved = dict(zip(("output", "statistics"), outputs, strict=False))
    return device.run(op + "Grad", {**arguments, **saved, "upstream": upstreams[0]}, skip)


def _qkv_gradients(op, arguments, outputs, upstreams, skip):
    named = dict(zip(("dquery", "dkey", "dvalue", "dresidual"), upstreams, strict=False))
    return device.run(op + "Grad", {**arguments, **named}, skip)


def _scatter_gradients(op, arguments, outputs, upstreams, skip):
    """The first input's gradient is the upstream one, which the op does not return."""
    return [*upstreams, *_gradients(op, arguments, outputs, upstreams, [i - 1 for i in skip if i])]


def _undone_by(inverse, operand):
    def gradients(op, arguments, outputs, upstreams, skip):
        return device.run(inverse, {**arguments, operand: upstreams[0]})

    return gradients


_UNUSUAL_GRADIENTS = {
    "QkvProjection": _qkv_gradients,
    "ScaledIndexAdd": _scatter_gradients,
    "BlockPack": _undone_by("BlockUnpack", "blocks"),
    "BlockUnpack": _undone_by("BlockPack", "dense"),
}


def evaluate(row, dtype, inputs, upstreams=None, skip=()):
    """The results and then the gradients. Upstream gradients default to ones."""
    inputs = list(map(Array.of, inputs, comparison.input_types(row, dtype)))
    arguments = {name: _on_device(value) for name, value in row.operands(*inputs).items()}
    outputs = device.run(row.op, arguments)
    # Attention's second output is for its gradient alone, and Python adds QKV's residual.
    results = outputs[:1] if row.op == "Attention" else outputs
    results = results + inputs[:1] * row.options.get("with_residual", False)
    upstreams = upstreams or [np.ones(result.shape) for result in results]
    gradients = _UNUSUAL_GRADIENTS.get(row.op, _gradients)(
        row.op, arguments, outputs, [Array.of(x, dtype) for x in upstreams], skip
    )
    assert all(x is not None or i in skip for i, x in enumerate(gradients))
    return [None if x is None else x.values() for x in results + gradients]


def assert_matches_oracle(row, dtype, inputs=None, skip=()):
    """By the rule of `comparison`, with the row's plain version as the yardstick."""
    in_type = functools.partial(comparison.rounded, dtype=dtype)
    types = comparison.input_types(row, dtype)
    inputs = list(map(comparison.rounded, inputs or comparison.random_inputs(row), types))
    results, backward = row.oracle(*inputs)
    upstreams = list(map(in_type, comparison.random_upstreams(results)))
    comparison.assert_within_tolerance(
        evaluate(row, dtype, inputs, upstreams, skip),
        results + backward(*upstreams),
        len(results),
        dtype,
        yardstick=row.plain and (lambda: row.plain(in_type, *upstreams, *inputs)),
    )
