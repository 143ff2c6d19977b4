"""Keeps the outcome of each case as soon as it is known, in a file and on the terminal."""

from __future__ import annotations

import collections
import json
import textwrap
from pathlib import Path
from typing import Any

FILE_NAME = "results.jsonl"
FAILURES = ("failed", "crashed", "hung")
UNFINISHED = "unfinished"

# Of each stage. One fault often fails hundreds of cases, and the file has them all.
_FAILURES_SHOWN = 20
_DETAILS_SHOWN = 3


class Results:
    """Adds to what the folder holds, so that stages which run apart can share one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._counts: dict[str, collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, **line: Any) -> None:
        with (self.folder / FILE_NAME).open("a") as file:
            file.write(json.dumps(line) + "\n")

    def add(self, stage: str, case: str, outcome: str, **facts: Any) -> None:
        self.write(stage=stage, case=case, outcome=outcome, **facts)
        self._counts[stage][outcome] += 1
        failures = sum(self._counts[stage][kind] for kind in FAILURES)
        if summary := facts.get("summary"):
            print(summary, flush=True)
        if outcome in FAILURES and failures <= _FAILURES_SHOWN:
            print(f"{outcome.upper()}: {case}", flush=True)
            if failures <= _DETAILS_SHOWN:
                print(textwrap.indent(facts.get("detail", ""), "    "), flush=True)

    def any_of(self, *outcomes: str) -> bool:
        return any(counts[outcome] for counts in self._counts.values() for outcome in outcomes)

    def summary(self) -> str:
        return "\n".join(
            f"{stage}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}"
            for stage, counts in self._counts.items()
        )
