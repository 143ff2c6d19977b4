"""Contenders that run in a process of their own: other libraries, and another build of this one.

Such a process is stopped between its turns, so its idle threads cannot spin into anyone's time.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks import ROOT
from benchmarks.peers.process import Task
from benchmarks.workloads.jobs import Job

# What pip must have installed for each.
REQUIREMENTS = {
    "torch": ["torch"],
    "onnxruntime": ["onnx", "onnxruntime"],
    "openvino": ["openvino"],
    "other_build": [],
}


class Peer:
    """One peer. `forms` names its fastest form, for each mode, of the job that it last prepared."""

    def __init__(self, name: str, build: str | None = None) -> None:
        first_on_path = [os.path.abspath(build)] if name == "other_build" and build else []
        self._name = name
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.peers.process", name, *first_on_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
        )
        self.forms: dict[str, str] = {}

    def prepare(
        self,
        job: Job,
        inputs: Sequence[np.ndarray],
        upstreams: Sequence[np.ndarray],
        trained: Sequence[int],
        threads: int,
    ) -> None:
        self.forms = self._ask("prepare", Task(job, inputs, upstreams, trained, threads))

    def results(self, mode: str) -> list[np.ndarray]:
        """In the job's own layout."""
        return self._ask("results", mode)

    def seconds(self, mode: str, repeats: int) -> float:
        return self._ask("seconds", mode, repeats)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _ask(self, *request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(f"{self._name} failed; its messages are above") from None
        finally:
            self._process.send_signal(signal.SIGSTOP)
