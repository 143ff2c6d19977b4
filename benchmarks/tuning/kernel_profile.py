"""Shows which part of a kernel takes the time. It needs Linux's `perf`.

Each pass of each workload runs in a process of its own, and its samples are sorted by the names of
the functions that they fall in. Code that the compiler has inlined counts for its caller.
"""

from __future__ import annotations

import collections
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from absl import app, flags

from benchmarks import ROOT
from benchmarks.harness import report
from benchmarks.tuning import core_calls
from benchmarks.workloads.jobs import Attention, Job

_WORKLOADS = flags.DEFINE_list("workloads", core_calls.TUNED, "Names, or shell patterns.")
_DTYPE = flags.DEFINE_enum("dtype", "float32", list(core_calls.DTYPES), "The operands' type.")
_WHOLE = flags.DEFINE_bool("whole_batch", False, "Do not shorten the batch of a long workload.")
_BUILD = flags.DEFINE_string("build", core_calls.this_build(), "The built clone to profile.")
_SECONDS = flags.DEFINE_float("seconds", 1, "How long each pass is sampled.", lower_bound=0.01)
_THREADS = flags.DEFINE_integer("threads", 2, "Threads of each call.", 1, 1024)
_FUNCTIONS = flags.DEFINE_integer("functions", 0, "Also list this many functions of a pass.", 0)
_REPEAT = flags.DEFINE_string("repeat", None, "Only run the pass of this name, for `perf`.")

# A function belongs to the first part whose pattern its name matches.
_COMMON_PARTS = {"Prefetching": "Lookahead|Want", "Waiting": "yield|futex|schedule|Turns"}
_ATTENTION_PARTS = {
    "Products": "MultiplyTiles|TileProduct|Decoding",
    "Softmax": "Softmax|Dropped|VisibleKeys",
    "Biases": "Bias|LogitTerms|TransposedTerms|TableGradient|SumCopies",
    "Packing": "Pack|Copy|KeysAs|QueryLanes|::Write|KeyGradient|memset|memmove",
    **_COMMON_PARTS,
    "Other": "",
}
_ENGINE_PARTS = {
    "Norms and gates": "TokenSteps|Layer",
    "Products": "(?<!>::)MultiplyTile|MultiplyBlocks|Dot|Stream|RowUpdates|AlongBatch",
    "Writing": "Write|SplitSum|SumCopies",
    "Packing": r"(?<!By)Pack(?!ed)|Copy|Widen|memset|memmove",
    "Loops over tiles": "Multiply|Worker|Tiles",
    **_COMMON_PARTS,
    "Other": "",
}


def _repeat(job: Job, name: str) -> None:
    """Prints when the calls began and ended, by the clock that `perf` is told to use."""
    core = core_calls.load_core(_BUILD.value, "profiled")
    core_calls.keep_freed_memory()
    passes = core_calls.passes_of(job, _DTYPE.value, core, threads=_THREADS.value)
    if name not in passes:
        raise app.UsageError(f"--repeat must be one of {', '.join(passes)}")
    passes[name].run(core, threads=_THREADS.value)
    start = time.monotonic()
    while time.monotonic() < start + _SECONDS.value:
        passes[name].run(core, threads=_THREADS.value)
    print(f"{start:.6f},{time.monotonic():.6f}")


def _output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        sys.exit(f"{command[0]} {command[1]} failed:\n{done.stderr}")
    return done.stdout


def _samples(job: Job, name: str) -> collections.Counter[str]:
    """How many samples of one pass fell in each function."""
    program = [sys.executable, "-m", "benchmarks", "kernel_profile", f"--workloads={job.name}"]
    program += [f"--{flag.name}={flag.value}" for flag in (_DTYPE, _WHOLE, _SECONDS, _THREADS)]
    program += [f"--build={os.path.abspath(_BUILD.value)}", f"--repeat={name}"]
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/perf.data"
        span = _output_of("perf", "record", "-e", "cpu-clock", "-k", "mono", "-o", data, *program)
        listing = _output_of("perf", "script", "-i", data, "-F", "ip,sym", "--time", span.strip())
    if not listing.strip():
        sys.exit(f"perf took no sample of {job.name}, {name}, between the times {span}")
    return collections.Counter(line.split(maxsplit=1)[-1] for line in listing.splitlines())


def _shares(samples: collections.Counter[str], parts: dict[str, str]) -> dict[str, float]:
    shares = dict.fromkeys(parts, 0.0)
    for function, count in samples.items():
        part = next(part for part, pattern in parts.items() if re.search(pattern, function))
        shares[part] += count / samples.total()
    return shares


def _print_table(jobs: Sequence[Job], parts: dict[str, str]) -> None:
    print(f"\n{report.header(['Workload', 'Passes', *parts])}")
    functions = []
    for job in jobs:
        passes = {name: _samples(job, name) for name in ("forward", *core_calls.gradients_of(job))}
        shares = [_shares(samples, parts) for samples in passes.values()]
        cells = [" / ".join(f"{each[part]:.0%}" for each in shares) for part in parts]
        print(report.line([job.name, " / ".join(passes), *cells]), flush=True)
        functions += [
            f"{job.name}, {name}: {count / samples.total():4.0%} {function}"
            for name, samples in passes.items()
            for function, count in samples.most_common(_FUNCTIONS.value)
        ]
    if functions:
        print("", *functions, sep="\n")


def main(arguments: Sequence[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError("takes only flags")
    jobs = core_calls.chosen_jobs(_WORKLOADS.value, _WHOLE.value)
    if _REPEAT.value:
        return _repeat(jobs[0], _REPEAT.value)
    if not shutil.which("perf"):
        sys.exit("This needs perf (Debian: apt install linux-perf).")
    print(f"Shares of the threads' time, in {_DTYPE.value}.")
    if attention := [job for job in jobs if isinstance(job, Attention)]:
        _print_table(attention, _ATTENTION_PARTS)
    if others := [job for job in jobs if not isinstance(job, Attention)]:
        _print_table(others, _ENGINE_PARTS)


if __name__ == "__main__":
    app.run(main)
