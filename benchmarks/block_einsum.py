"""Benchmarks tf_fused.block_einsum in its three modes, against the dense product.

--shape=N,T,S runs an N by N layout with blocks of size S against T dense rows.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence

import harness
import numpy as np
import tensorflow as tf
from absl import flags
from report import Row
from workload import Cost, Input, Workload

import tf_fused

_DENSITIES = flags.DEFINE_list("densities", "10", "The percentages of blocks to keep.")
_PLOT = flags.DEFINE_string("plot", None, "Draw forward time against density into this file.")
flags.register_validator(
    _DENSITIES,
    lambda values: all(value.isdigit() and 0 < int(value) <= 100 for value in values),
    "must be whole numbers from 1 to 100",
)
flags.register_validator(
    _PLOT, lambda path: not path or importlib.util.find_spec("matplotlib"), "needs matplotlib"
)

_EQUATIONS = {"a": "rc,ct->rt", "b": "tr,rc->tc", "out": "rt,ct->rc"}


def _workload(packed: str, percent: int, edge: int, length: int, size: int) -> Workload:
    count = -(-edge // size)
    order = np.random.default_rng(0).permutation(count**2).reshape(count, count)
    layout = tf_fused.BlockLayout(order < count**2 * percent / 100, size)
    equation = _EQUATIONS[packed]
    sizes = {"r": count * size, "c": count * size, "t": length}
    terms = dict(zip("ab", equation.split("->")[0].split(","), strict=True))
    dense = {name: Input(tuple(sizes[c] for c in term), scale=0.2) for name, term in terms.items()}
    blocks = Input((layout.num_blocks, size, size), scale=0.2)
    kept = layout.num_blocks * size**2
    forward = Cost(2 * kept * length, kept + 2 * count * size * length)
    options = {f"{packed}_layout": layout}
    return Workload(
        f"block_{packed}_{percent}",
        [blocks if name == packed else dense[name] for name in "ab"],
        functools.partial(tf_fused.block_einsum, equation, **options),
        functools.partial(tf.einsum, equation),
        forward,
        backward=forward + forward,
        exact=functools.partial(tf_fused.reference.block_einsum, equation, **options),
        stock_inputs=list(dense.values()),
    )


def workloads() -> list[Workload]:
    shape = harness.custom_shape("N,T,S") or [4096, 1024, 32]
    return [_workload(packed, int(p), *shape) for p in _DENSITIES.value for packed in _EQUATIONS]


def _plot(rows: Sequence[Row]) -> None:
    if not _PLOT.value:
        return
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.dtype == rows[0].dtype and row.forward_ms]
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for packed, equation in _EQUATIONS.items():
        own = [r for r in rows if r.contender == "fused" and r.workload.split("_")[1] == packed]
        percents = [int(row.workload.split("_")[2]) for row in own]
        times = [row.forward_ms or 0 for row in own]
        axes.plot(percents, times, "o-", label=f"{packed}_layout: {equation}")
    if dense := [row.forward_ms or 0 for row in rows if row.contender in ("stock", "xla")]:
        axes.axhline(min(dense), color="gray", linestyle="--", label="fastest dense baseline")
    axes.set(xlabel="blocks kept (%)", ylabel=f"forward, {rows[0].dtype} (ms)", xlim=0, ylim=0)
    axes.legend()
    figure.savefig(_PLOT.value)


if __name__ == "__main__":
    harness.main(workloads, _plot)
