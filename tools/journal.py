"""The file in which a worker tells its supervisor which cases it has, starts and finishes.

It outlives the worker, so the next worker can carry on after the case that ended the last.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

VARIABLE = "TF_FUSED_JOURNAL"


def device_is_lost() -> bool:
    """If so, the worker must exit: after an illegal access or the like, all its calls fail."""
    try:
        if "cuda_core" in sys.modules:
            sys.modules["cuda_core"].synchronize()
    except RuntimeError:
        return True
    return False


class Journal:
    def __init__(self, path: Path | None) -> None:
        """With no path, nothing is kept."""
        self._path = path
        self._bytes_read = 0

    @classmethod
    def of_this_worker(cls) -> Journal:
        # Not left in the environment, or the worker's own children would write to it.
        path = os.environ.pop(VARIABLE, None)
        return cls(Path(path) if path else None)

    @property
    def is_supervised(self) -> bool:
        return self._path is not None

    def plan(self, cases: Sequence[str]) -> list[str]:
        """Returns those that no earlier worker has started."""
        started = {entry.get("started") for entry in self.new_entries()}
        self._write(planned=cases)
        return [case for case in cases if case not in started]

    def start(self, case: str) -> None:
        self._write(started=case)

    def finish(self, outcome: str, **facts: Any) -> None:
        """`outcome` is "passed", "failed" or "skipped". A `summary` is shown at once."""
        self._write(outcome=outcome, **facts)

    def new_entries(self) -> list[dict[str, Any]]:
        """The whole lines that were written since the last call."""
        if self._path is None:
            return []
        with self._path.open("rb") as file:
            file.seek(self._bytes_read)
            lines = [line for line in file.read().splitlines(True) if line.endswith(b"\n")]
        self._bytes_read += sum(map(len, lines))
        return [json.loads(line) for line in lines]

    def _write(self, **entry: Any) -> None:
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps(entry) + "\n")
