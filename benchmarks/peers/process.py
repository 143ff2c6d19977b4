"""The process of one peer, which answers the requests of `Peer`.

The module `<name>_peer` has a function from a `Task` to the ways in which that peer can do it.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import importlib
import os
import pickle
import signal
import sys
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.workloads.jobs import Job

_PR_SET_PDEATHSIG = 1


@dataclasses.dataclass(frozen=True)
class Task:
    job: Job
    inputs: Sequence[np.ndarray]
    upstreams: Sequence[np.ndarray]
    trained: Sequence[int]
    threads: int


@dataclasses.dataclass(frozen=True)
class Form:
    name: str
    # "forward" or "both".
    mode: str
    # What is timed, on tensors that are already in the layout that suits it.
    run: Callable[[], Any]
    # The results and then any gradients, in the job's own layout.
    results: Callable[[], list[np.ndarray]]


class _Server:
    def __init__(self, name: str) -> None:
        self._module = importlib.import_module(f"benchmarks.peers.{name}_peer")
        self._fastest: dict[str, Form] = {}

    def prepare(self, task: Task) -> dict[str, str]:
        best: dict[str, float] = {}
        self._fastest.clear()
        for form in self._module.forms(task):
            seconds = min(timeit.repeat(form.run, number=1, repeat=4))
            if seconds < best.setdefault(form.mode, seconds + 1):
                best[form.mode], self._fastest[form.mode] = seconds, form
        return {mode: form.name for mode, form in self._fastest.items()}

    def results(self, mode: str) -> list[np.ndarray]:
        return self._fastest[mode].results()

    def seconds(self, mode: str, repeats: int) -> float:
        return timeit.timeit(self._fastest[mode].run, number=repeats) / repeats


def main() -> None:
    # Between its turns this process is stopped, and would not notice that its parent has died.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Whatever a library prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # The folder of another build supplies tf_fused. The benchmarks are already imported from here.
    sys.path[:0] = sys.argv[2:]
    server = _Server(sys.argv[1])
    for method, *arguments in iter(functools.partial(pickle.load, sys.stdin.buffer), None):
        pickle.dump(getattr(server, method)(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    main()
