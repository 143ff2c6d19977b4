"""The flags and the main loop that every benchmark program shares."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import tensorflow as tf
from absl import app, flags

import tf_fused
from benchmarks.harness import accuracy, contenders, recording, report
from benchmarks.harness.measure import Measurement
from benchmarks.peers.peer import REQUIREMENTS, Peer
from benchmarks.workloads import workload_list
from benchmarks.workloads.workload import Workload

_DTYPES = flags.DEFINE_list("dtype", "float32,bfloat16,float16", "The types to measure.")
_WORKLOADS = flags.DEFINE_list("workloads", "*", "Names, or shell patterns, of workloads to run.")
_SHAPE = flags.DEFINE_list("shape", None, "Run this one shape; see the program's description.")
_THREADS = flags.DEFINE_integer(
    "threads", len(os.sched_getaffinity(0)), "Threads for every contender.", lower_bound=1
)
_CONTENDERS = flags.DEFINE_list(
    "contenders", "fused,fused_xla,stock,xla", f"Any of {', '.join(contenders.NAMES)}."
)
_OTHER_BUILD = flags.DEFINE_string(
    "other_build", None, "For the contender of this name: a folder with another built tf_fused."
)
_ROUNDS = flags.DEFINE_integer("rounds", 7, "The least number of timed turns.", lower_bound=1)
_LIST = flags.DEFINE_bool("list", False, "Print the names of the workloads and stop.")

for _flag, _allowed in ((_DTYPES, tuple(accuracy.LIMITS)), (_CONTENDERS, contenders.NAMES)):
    flags.register_validator(
        _flag,
        lambda names, allowed=_allowed: names and set(names) <= set(allowed),
        f"must be among {', '.join(_allowed)}",
    )


def custom_shape(names: str) -> list[int] | None:
    """The sizes in --shape, one for each of the comma-separated `names`."""
    sizes = _SHAPE.value
    if sizes is None:
        return None
    if len(sizes) != len(names.split(",")) or not all(s.isdigit() and int(s) for s in sizes):
        raise app.UsageError(f"--shape must be the positive sizes {names}")
    return [int(size) for size in sizes]


def _select(workloads: Sequence[Workload]) -> list[Workload]:
    try:
        names = workload_list.matching(_WORKLOADS.value, [each.job.name for each in workloads])
    except LookupError as error:
        raise app.UsageError(str(error)) from error
    return [workload for workload in workloads if workload.job.name in names]


def _describe_machine(threads: int) -> str:
    return (
        f"TensorFlow {tf.__version__}, {tf_fused.build_info()['isa']}, {threads} threads.\n"
        "Pairs are forward / both. The ratio is the faster baseline's time over the row's own."
    )


def _measure(workloads: Sequence[Workload]) -> Iterator[list[report.Row]]:
    jobs = [(workload, dtype) for workload in workloads for dtype in _DTYPES.value]
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(contextlib.closing(Peer(name, _OTHER_BUILD.value)))
            for name in contenders.PEERS
            if name in _CONTENDERS.value
        }
        for number, (workload, dtype) in enumerate(jobs, 1):
            print(f"[{number}/{len(jobs)}] {workload.job.name} {dtype}", file=sys.stderr)
            with tf.device("CPU"), tf_fused.backend("native"):
                job = Measurement(workload, tf.as_dtype(dtype), _THREADS.value, _ROUNDS.value)
                rows = job.rows(_CONTENDERS.value, peers)
            # Its tensors go before the next workload's are made.
            del job
            yield rows


def use_threads(count: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(count)
    tf.config.threading.set_inter_op_parallelism_threads(count)
    # XLA sizes its own pool by the processors that it may use, and peers inherit those.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def _check_peers() -> None:
    for name in _CONTENDERS.value:
        needed = REQUIREMENTS.get(name, [])
        if not all(map(importlib.util.find_spec, needed)):
            raise app.UsageError(f"the {name} contender needs: pip install {' '.join(needed)}")
    record = Path(_OTHER_BUILD.value or os.devnull, "tf_fused/_build.json")
    if "other_build" in _CONTENDERS.value and not record.exists():
        raise app.UsageError("--other_build must name a folder that holds a built tf_fused")


def main(
    make_workloads: Callable[[], Sequence[Workload]],
    summarize: Callable[[Sequence[report.Row]], None] = lambda rows: None,
) -> None:
    def run(arguments: list[str]) -> None:
        if len(arguments) > 1:
            raise app.UsageError(f"unexpected argument '{arguments[1]}'")
        _check_peers()
        use_threads(_THREADS.value)
        # Every workload has functions of its own, which TensorFlow takes for retracing.
        tf.get_logger().setLevel("ERROR")
        workloads = _select(make_workloads())
        if _LIST.value:
            print("\n".join(workload.job.name for workload in workloads))
            return
        print(_describe_machine(_THREADS.value), end="\n\n", flush=True)
        summarize(recording.record(_measure(workloads)))

    flags.adopt_module_key_flags(sys.modules[__name__])
    flags.adopt_module_key_flags(recording)
    app.run(run)
