"""Compares each op's results and gradients with the reference in float64."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

import tf_fused
from tf_fused.dispatch._first_use import TOLERANCES
from tf_fused.self_check import calls
from tf_fused.self_check.table import ROWS, Row

# Each column of the printed table has a type, and a flag for whether XLA compiles the call.
_COLUMNS = [*((dtype, False) for dtype in TOLERANCES), (tf.float32, True)]
_WIDTH = 15


def print_table(device: str) -> int:
    """Checks every op on `device`, prints the errors, and returns how many checks failed."""
    print(f"\n{device}: largest relative error of results and gradients")
    titles = (dtype.name + ", XLA" * xla for dtype, xla in _COLUMNS)
    print(" " * 22 + "".join(title.rjust(_WIDTH) for title in titles))
    failures = 0
    notes: dict[str, str] = {}
    for row in ROWS:
        cells = []
        for dtype, xla in _COLUMNS:
            try:
                with tf.device(device):
                    error, has_kernels = _error(row, dtype, xla)
            except tf.errors.OpError as fault:
                failures += 1
                cells.append("FAILED")
                notes.setdefault(row.name, f"{row.name}: {type(fault).__name__}: {fault.message}")
                continue
            passed = error <= TOLERANCES[dtype]
            failures += not passed
            cells.append(f"{'' if has_kernels else '*'}{error:.0e} {'ok' if passed else 'WRONG'}")
            if not has_kernels:
                notes["*"] = "* Stock ops ran, because there is no kernel for this device and type."
        print(row.name.ljust(22) + "".join(cell.rjust(_WIDTH) for cell in cells), flush=True)
    for note in notes.values():
        print(note)
    return failures


def _error(row: Row, dtype: tf.DType, xla: bool) -> tuple[float, bool]:
    """Returns the largest relative error of results and gradients, and whether kernels ran.

    The op runs under "native" wherever it has a kernel. On a GPU, "auto" would leave most calls of
    this size to stock ops, and would replace a wrong kernel by the reference.
    """
    inputs = calls.random_tensors(row.checked_shapes, dtype, seed=0)
    has_kernels = calls.runs_kernels(row, inputs, "native")
    ours = functools.partial(row.call, tf_fused)
    step = functools.partial(calls.results_and_gradients, ours)
    with tf_fused.backend("native" if has_kernels else "auto"):
        upstreams = calls.upstreams_for(ours, inputs)
        run = tf.function(step, jit_compile=True, autograph=False) if xla else step
        actual = [np.asarray(x, np.float64) for x in run(inputs, upstreams)]
    # A bare "CPU" would inherit the number of the enclosing GPU, and could be placed on that GPU.
    with tf.device("CPU:0"):
        wide = ([tf.cast(x, tf.float64) for x in group] for group in (inputs, upstreams))
        reference = functools.partial(row.call, tf_fused.reference)
        expected = calls.results_and_gradients(reference, *wide)
    pairs = zip(actual, map(np.asarray, expected), strict=True)
    return float(np.max([np.abs(a - e).max() / np.abs(e).max() for a, e in pairs])), has_kernels
