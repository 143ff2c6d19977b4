"""Runs a worker's cases up to a deadline, and starts a new worker when a case ends or hangs one.

A worker is a program that reports through `journal.py`. A CUDA context that has met an error is of
no more use, and a kernel that hangs cannot be stopped, so only a new process can carry on.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from build_support import native
from tools import journal
from tools.results import FAILURES, UNFINISHED, Results

# What a worker may take outside any case: to import, to collect and to exit.
_IDLE_SECONDS = 180
_POLL_SECONDS = 0.05
_SECONDS_TO_END = 2
_DETAIL_CHARACTERS = 3000
_PR_SET_PDEATHSIG = 1
# What is recorded in place of a case, for a fault that belongs to none.
_WORKER = "(worker)"


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    # A case that takes longer has hung.
    case_seconds: float
    # Output that fails the stage, even if every case passes.
    complaint: re.Pattern[str] | None = None


def run(stage: Stage, deadline: float, results: Results) -> bool:
    """Returns whether every case ran and none failed. `deadline` is by `time.monotonic`."""
    with tempfile.NamedTemporaryFile() as file:
        return _Supervisor(stage, deadline, results, Path(file.name)).run()


class _Supervisor:
    def __init__(self, stage: Stage, deadline: float, results: Results, path: Path) -> None:
        self._stage, self._deadline, self._results = stage, deadline, results
        self._environment = {**stage.environment, journal.VARIABLE: str(path)}
        self._journal = journal.Journal(path)
        self._log = results.folder / f"{stage.name}.log"
        self._planned: list[str] = []
        self._outcomes: dict[str, str] = {}
        self._running: str | None = None
        self._last_news = time.monotonic()

    def run(self) -> bool:
        while time.monotonic() < self._deadline:
            finished_before = len(self._outcomes)
            self._run_one_worker()
            stuck = len(self._outcomes) == finished_before or _WORKER in self._outcomes
            if stuck or not self._remaining():
                break
        for case in self._remaining() if self._planned or self._outcomes else [_WORKER]:
            self._record(case, UNFINISHED)
        return not {*FAILURES, UNFINISHED} & set(self._outcomes.values())

    def _remaining(self) -> list[str]:
        return [case for case in self._planned if case not in self._outcomes]

    def _run_one_worker(self) -> None:
        self._log.touch()
        log_start = self._log.stat().st_size
        with _worker(self._stage.command, self._environment, self._log) as process:
            stopped_as = self._follow(process)
        self._read_journal()
        with self._log.open(errors="replace") as log:
            log.seek(log_start)
            output = log.read()
        ending = f"{output[-_DETAIL_CHARACTERS:]}\nThe exit status was {process.returncode}."
        if self._running:
            self._record(self._running, stopped_as or "crashed", detail=ending)
        elif stopped_as == "hung":
            self._record(_WORKER, "hung", detail=ending)
        elif not stopped_as and (process.returncode or not self._planned):
            self._record(_WORKER, "crashed", detail=ending)
        if self._stage.complaint and (found := self._stage.complaint.search(output)):
            self._record("(output)", "failed", detail=output[found.start() :][:_DETAIL_CHARACTERS])

    def _follow(self, process: subprocess.Popen[bytes]) -> str | None:
        """Waits until the worker ends, or returns why it must be stopped."""
        self._last_news = time.monotonic()
        while process.poll() is None:
            self._read_journal()
            patience = self._stage.case_seconds if self._running else _IDLE_SECONDS
            if time.monotonic() >= self._deadline:
                return UNFINISHED
            if time.monotonic() >= self._last_news + patience:
                return "hung"
            time.sleep(_POLL_SECONDS)
        return None

    def _read_journal(self) -> None:
        for entry in self._journal.new_entries():
            if "planned" in entry:
                self._planned = entry["planned"]
            elif "started" in entry:
                self._running = entry["started"]
            elif self._running:
                self._record(self._running, **entry)
            self._last_news = time.monotonic()

    def _record(self, case: str, outcome: str, **facts: object) -> None:
        if case == self._running:
            facts["seconds"] = round(time.monotonic() - self._last_news, 1)
            self._running = None
        self._outcomes[case] = outcome
        self._results.add(self._stage.name, case, outcome, **facts)


@contextlib.contextmanager
def _worker(
    command: Sequence[str], environment: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """A process that ends, with its children, when the context or this process does."""
    prctl = ctypes.CDLL(None).prctl
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            env=environment,
            cwd=native.ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    try:
        yield process
    finally:
        # Gently at first: ninja has to pass the signal on to its compilers.
        for request in (signal.SIGTERM, signal.SIGKILL):
            _signal_and_wait(process, request)


def _signal_and_wait(process: subprocess.Popen[bytes], request: signal.Signals) -> None:
    give_up = time.monotonic() + _SECONDS_TO_END
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, request)
        while time.monotonic() < give_up:
            process.poll()
            os.killpg(process.pid, 0)
            time.sleep(_POLL_SECONDS)
