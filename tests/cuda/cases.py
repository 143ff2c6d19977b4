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
    given = dict(zip(("upstream", "dlogsumexp"), upstreams, strict=False))
    return device.run(op + "Grad", {**arguments, **saved, **given}, skip)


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
    # Python makes attention's log-sum-exp of its second output, and adds QKV's residual.
    results = outputs[:1] if row.op == "Attention" else outputs
    results = results + inputs[:1] * row.options.get("with_residual", False)
    types = [dtype] * len(results)
    if row.options.get("return_logsumexp"):
        largest, total = np.moveaxis(outputs[1].values(), -1, 0)
        results.append(Array.of(largest + np.log(np.where(total == 0, 1, total)), "float32"))
        types.append("float32")
    upstreams = upstreams or [np.ones(result.shape) for result in results]
    gradients = _UNUSUAL_GRADIENTS.get(row.op, _gradients)(
        row.op, arguments, outputs, list(map(Array.of, upstreams, types)), skip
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
        yardstick=row.plain and (lambda: row.plain(in_type, upstreams, *inputs)),
    )
