"""Compares the kernels of two builds finely enough to judge one step of tuning.

Both are called directly, in many short alternating rounds. A cell is the median of the rounds'
ratios, with its 95% confidence interval. Over 1, this build is the faster.

Any workload of the ops' commands can be named, and so can triangle_outgoing, triangle_incoming and
outer_product_mean.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.harness import report
from benchmarks.tuning import core_calls
from benchmarks.workloads.jobs import Job

_OTHER = flags.DEFINE_string("other_build", None, "The built clone to compare with.", required=True)
_WORKLOADS = flags.DEFINE_list("workloads", core_calls.TUNED, "Names, or shell patterns.")
_DTYPE = flags.DEFINE_enum("dtype", "float32", list(core_calls.DTYPES), "The operands' type.")
_WHOLE = flags.DEFINE_bool("whole_batch", False, "Do not shorten the batch of a long workload.")
_ROUNDS = flags.DEFINE_integer("rounds", 31, "Pairs of calls for each cell.", lower_bound=6)
_THREADS = flags.DEFINE_integer("threads", 2, "Threads of each call.", 1, 1024)
_ISA = flags.DEFINE_string("isa", None, "The instruction set. Defaults to the newest.")


def median_and_interval(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The interval is that of the sign test, which assumes nothing about the noise."""
    ordered, count = sorted(ratios), len(ratios)
    tails = np.cumsum([math.comb(count, i) / 2**count for i in range(count)])
    outside = int(np.searchsorted(tails, 0.025, side="right")) - 1
    return float(np.median(ordered)), ordered[outside], ordered[-1 - outside]


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _paired_seconds(calls: Sequence[Callable[[], Any]]) -> np.ndarray:
    """`[rounds, 2]`. The two take turns to go first, after a call that warms each up."""
    if len({tuple(result.shape for result in call()) for call in calls}) > 1:
        raise app.UsageError("the two builds give different results, so they do different work")
    seconds = np.empty((_ROUNDS.value, 2))
    for i, pair in enumerate(seconds):
        for side in (i % 2, 1 - i % 2):
            pair[side] = _seconds(calls[side])
    return seconds


def _cell(seconds: np.ndarray) -> str:
    return "{:.3f} ({:.2f} to {:.2f})".format(*median_and_interval(seconds[:, 0] / seconds[:, 1]))


def _row(job: Job, cores: Sequence[Any]) -> list[str]:
    options = {"isa": _ISA.value, "threads": _THREADS.value}
    # The same arrays for both, since where they lie in memory changes the time by some percent.
    seconds = {
        name: _paired_seconds([functools.partial(each.run, core, **options) for core in cores])
        for name, each in core_calls.passes_of(job, _DTYPE.value, cores[1], **options).items()
    }
    own = np.array([np.median(x[:, 1]) for x in seconds.values()])
    total = np.sum(list(seconds.values()), axis=0)
    forward = seconds.pop("forward")
    flops = [job.forward().flops, *[job.backward().flops / len(seconds)] * len(seconds)]
    labels = [f"{name} " * (len(seconds) > 1) for name in seconds]
    return [
        job.name,
        " / ".join(f"{x:.1f}" for x in 1e3 * own),
        " / ".join(f"{x:.0f}" for x in flops / own / 1e9),
        _cell(forward),
        ", ".join(label + _cell(x) for label, x in zip(labels, seconds.values(), strict=True)),
        _cell(total),
    ]


def main(arguments: Sequence[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError("takes only flags")
    jobs = core_calls.chosen_jobs(_WORKLOADS.value, _WHOLE.value)
    clones = {"other": _OTHER.value, "this": core_calls.this_build()}
    cores = [core_calls.load_core(clone, label) for label, clone in clones.items()]
    core_calls.keep_freed_memory()
    isa = _ISA.value or cores[1].active_isa()
    print(f"The other build's time over this one's, in {_DTYPE.value} with {isa}.\n")
    print(report.header(["Workload", "This build, ms", "GFLOP/s", "Forward", "Backward", "All"]))
    for job in jobs:
        print(report.line(_row(job, cores)), flush=True)


if __name__ == "__main__":
    app.run(main)
