"""Compares the attention kernels of two builds finely enough to judge one step of tuning.

Both are called directly, in many short alternating rounds. A cell is the median of the rounds'
ratios, with its 95% confidence interval. Over 1, this build is the faster.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import core_calls
import numpy as np
from absl import app, flags
from jobs import Attention

_OTHER = flags.DEFINE_string("other_build", None, "The built clone to compare with.", required=True)
_WORKLOADS = flags.DEFINE_list("workloads", core_calls.TUNED, "Names, or shell patterns.")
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
    """`[rounds, 2]`. The two take turns to go first, and a first round warms both up."""
    seconds = np.empty((1 + _ROUNDS.value, 2))
    for i, pair in enumerate(seconds):
        for side in (i % 2, 1 - i % 2):
            pair[side] = _seconds(calls[side])
    return seconds[1:]


def _row(job: Attention, cores: Sequence[Any]) -> list[str]:
    own = core_calls.calls_of(job, cores[1], isa=_ISA.value, threads=_THREADS.value)
    # The same arrays for both, since where they lie in memory changes the time by some percent.
    forward, backward = (
        _paired_seconds([functools.partial(x.run, *call.args, **call.keywords) for x in cores])
        for call in own.values()
    )
    cells = [
        "{:.3f} ({:.2f} to {:.2f})".format(*median_and_interval(x[:, 0] / x[:, 1]))
        for x in (forward, backward, forward + backward)
    ]
    milliseconds = " / ".join(f"{1e3 * np.median(x[:, 1]):.1f}" for x in (forward, backward))
    return [job.name, milliseconds, *cells]


def main(arguments: Sequence[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError("takes only flags")
    jobs = core_calls.chosen_jobs(_WORKLOADS.value)
    clones = {"other": _OTHER.value, "this": core_calls.THIS_BUILD}
    cores = [core_calls.load_core(clone, label) for label, clone in clones.items()]
    core_calls.keep_freed_memory()
    print(f"The other build's time over this one's, with {_ISA.value or cores[1].active_isa()}.\n")
    print("| Workload | This build, ms | Forward | Backward | Both |\n|---|---|---|---|---|")
    for job in jobs:
        print("|", " | ".join(_row(job, cores)), "|", flush=True)


if __name__ == "__main__":
    app.run(main)
