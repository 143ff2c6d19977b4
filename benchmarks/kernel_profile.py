"""Shows which part of the attention kernels takes the time. It needs Linux's `perf`.

Each pass of each workload runs in a process of its own, and its samples are sorted by the names of
the functions that they fall in.
"""

from __future__ import annotations

import collections
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

import core_calls
from absl import app, flags

_WORKLOADS = flags.DEFINE_list("workloads", core_calls.TUNED, "Names, or shell patterns.")
_SECONDS = flags.DEFINE_float("seconds", 1, "How long each pass is sampled.", lower_bound=0)
_THREADS = flags.DEFINE_integer("threads", 2, "Threads of each call.", 1, 1024)
_REPEAT = flags.DEFINE_enum("repeat", None, ["forward", "backward"], "Only run it, for `perf`.")

# A function belongs to the first part whose pattern its name matches.
_PARTS = {
    "Products": "MultiplyTiles|TileProduct|Decoding",
    "Softmax": "Softmax|Dropped|VisibleKeys",
    "Biases": "Bias|LogitTerms|TransposedTerms|TableGradient|SumCopies",
    "Packing": "Pack|Copy|KeysAs|QueryLanes|::Write|KeyGradient|memset|memmove",
    "Prefetching": "Lookahead",
    "Waiting": "yield|futex|schedule|Turns",
    "Other": "",
}


def _repeat(name: str, direction: str) -> None:
    """Prints when the calls began and ended, by the clock that `perf` is told to use."""
    (job,) = core_calls.chosen_jobs([name])
    core = core_calls.load_core(core_calls.THIS_BUILD, "this")
    core_calls.keep_freed_memory()
    call = core_calls.calls_of(job, core, threads=_THREADS.value)[direction]
    call()
    start = time.monotonic()
    while call() and time.monotonic() < start + _SECONDS.value:
        pass
    print(f"{start:.6f},{time.monotonic():.6f}")


def _output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} {command[1]} failed:\n{done.stderr}")
    return done.stdout


def _shares(name: str, direction: str) -> dict[str, float]:
    options = f"--seconds={_SECONDS.value}", f"--threads={_THREADS.value}", f"--repeat={direction}"
    program = sys.executable, __file__, f"--workloads={name}", *options
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/perf.data"
        span = _output_of("perf", "record", "-e", "cpu-clock", "-k", "mono", "-o", data, *program)
        listing = "-F", "ip,sym", "--time", span.strip()
        symbols = _output_of("perf", "script", "-i", data, *listing).splitlines()
    counts = collections.Counter(
        next(part for part, pattern in _PARTS.items() if re.search(pattern, x)) for x in symbols
    )
    return {part: counts[part] / len(symbols) for part in _PARTS}


def main(arguments: Sequence[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError("takes only flags")
    jobs = core_calls.chosen_jobs(_WORKLOADS.value)
    if _REPEAT.value:
        return _repeat(jobs[0].name, _REPEAT.value)
    if not shutil.which("perf"):
        sys.exit("This needs perf (Debian: apt install linux-perf).")
    print("Shares of the threads' time, forward / backward.\n")
    print("| Workload |", " | ".join(_PARTS), "|\n" + "|---" * (1 + len(_PARTS)) + "|")
    for job in jobs:
        forward, backward = (_shares(job.name, x) for x in ("forward", "backward"))
        cells = (f"{forward[part]:.0%} / {backward[part]:.0%}" for part in _PARTS)
        print(f"| {job.name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    app.run(main)
