"""Shows how attention at batch 1 would divide over more threads than the machine has.

It times each task alone, and deals them out in order, as the thread pool does. So it shows the
balance of the work. It cannot show shared caches, memory bandwidth, or waiting for a turn.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import app, flags

if not __package__:
    import _as_file  # noqa: F401

from benchmarks.harness import report
from benchmarks.tuning import core_calls
from benchmarks.workloads import workload_list
from benchmarks.workloads.jobs import Attention

_THREADS = flags.DEFINE_list("threads", "2,16,64", "The thread counts to deal the tasks to.")
_WORKLOADS = flags.DEFINE_list("workloads", "*", "Names, or shell patterns, of workloads to run.")

_JOBS = [
    *(
        j
        for j in workload_list.of_kind(Attention)
        if j.name in ("evoformer", "causal_4096", "prefill")
    ),
    Attention("plain_b1", (1, 512, 12, 64)),
    Attention("one_head", (1, 4096, 1, 64), causal=True),
    Attention("decoding_b1", (1, 1, 32, 128), keys=4096, group=4),
]


def _finishing_time(tasks: Sequence[float], threads: int) -> float:
    free_at = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at)


def _cell(core: Any, call: core_calls.Pass, threads: int) -> str:
    """The tasks of the op's main loop, and the share of that loop's time that threads are busy."""
    runs = [core.time_tasks(call.op, call.arguments, threads=threads) for _ in range(3)]
    tasks = np.min([max(loops, key=sum) for loops in runs], axis=0).tolist()
    return f"{len(tasks)} ({sum(tasks) / threads / _finishing_time(tasks, threads):.0%})"


def _row(core: Any, job: Attention, counts: Sequence[int]) -> list[str]:
    passes = core_calls.passes_of(job, "float32", core).values()
    cells = [" / ".join(_cell(core, call, count) for call in passes) for count in counts]
    return [job.name, str(list(job.shape)), *cells]


def main(arguments: Sequence[str]) -> None:
    if len(arguments) > 1 or not all(n.isdigit() and 2 <= int(n) <= 1024 for n in _THREADS.value):
        raise app.UsageError("takes only flags, and --threads must hold counts from 2 to 1024")
    try:
        names = workload_list.matching(_WORKLOADS.value, [job.name for job in _JOBS])
    except LookupError as error:
        raise app.UsageError(str(error)) from error
    counts = list(map(int, _THREADS.value))
    core = core_calls.load_core(core_calls.this_build(), "this")
    print("Tasks, and in brackets how busy the threads are; forward / backward.\n")
    print(report.header(["Workload", "Queries", *(f"{n} threads" for n in counts)]))
    for job in _JOBS:
        if job.name in names:
            print(report.line(_row(core, job, counts)), flush=True)


if __name__ == "__main__":
    app.run(main)
