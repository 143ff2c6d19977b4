"""Measures the tables of docs/performance.md, and rewrites them and the picture in place.

The raw rows stay in --folder. What is already there is not measured again, so a run that was
interrupted goes on where it stopped. A table that lacks a measurement is left as it is.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from benchmarks import ROOT
from benchmarks.tables import page
from benchmarks.tables.measurement import Folder, Measurement, Setup
from benchmarks.tables.table_list import TABLES

_ONLY = flags.DEFINE_list("only", list(TABLES), "The names of the tables.")
_FOLDER = flags.DEFINE_string("folder", str(ROOT / "build/tables"), "Where the raw rows are kept.")
_PAGE = flags.DEFINE_string("page", str(ROOT / "docs/performance.md"), "The page to rewrite.")
_MEASURE = flags.DEFINE_bool("measure", True, "With --nomeasure, only write what --folder holds.")
_AGAIN = flags.DEFINE_bool("again", False, "First delete these tables' rows from --folder.")
_PROCESSOR = flags.DEFINE_string("processor", None, "Its name, in place of /proc/cpuinfo's.")
_LIST = flags.DEFINE_bool("list", False, "Print each table's commands and stop.")
flags.register_validator(
    _ONLY, lambda names: set(names) <= set(TABLES), f"must be among {', '.join(TABLES)}"
)


def _print_commands() -> None:
    for name in _ONLY.value:
        print(f"{name}:")
        for measurement in TABLES[name].measurements:
            print("  python -m benchmarks", *measurement.arguments(measurement.workloads))


def _measure(folder: Folder, measurements: Sequence[Measurement]) -> None:
    needed = dict.fromkeys(module for each in measurements for module in each.needs)
    if absent := [module for module in needed if not importlib.util.find_spec(module)]:
        sys.exit(f"These tables need {', '.join(absent)}. See Commands in docs/performance.md.")
    setup = Setup.here()
    if folder.setup() not in (None, setup):
        sys.exit(f"{_FOLDER.value} holds figures of {folder.setup()}, but this is {setup}.")
    folder.start(setup)
    for measurement in measurements if _AGAIN.value else []:
        folder.forget(measurement)
    pending = [each for each in measurements if not folder.is_complete(each)]
    start = time.monotonic()
    for number, measurement in enumerate(pending, 1):
        folder.complete(measurement)
        minutes = (time.monotonic() - start) / 60
        print(f"\n{number} of {len(pending)} have run, in {minutes:.1f} minutes.", flush=True)


def _write(folder: Folder, path: Path) -> None:
    setup = folder.setup()
    if not setup:
        sys.exit(f"{_FOLDER.value} holds no measurement.")
    setup = dataclasses.replace(setup, processor=_PROCESSOR.value or setup.processor)
    incomplete = []
    for name in _ONLY.value:
        table = TABLES[name]
        if all(map(folder.is_complete, table.measurements)):
            rows = [row for each in table.measurements for row in folder.rows(each)]
            page.write(path, name, table, rows, setup)
        else:
            incomplete.append(name)
    print(f"Wrote {len(_ONLY.value) - len(incomplete)} tables into {path}.")
    if incomplete:
        sys.exit(f"These lack a measurement, and were left as they are: {', '.join(incomplete)}.")


def main(arguments: Sequence[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError("takes only flags")
    if _AGAIN.value and not _MEASURE.value:
        raise app.UsageError("--again cannot go with --nomeasure")
    if _LIST.value:
        return _print_commands()
    path = Path(_PAGE.value)
    marked = page.table_names(path) if path.is_file() else []
    if unmarked := [name for name in _ONLY.value if name not in marked]:
        raise app.UsageError(f"{path} has no place marked for {', '.join(unmarked)}")
    folder = Folder(Path(_FOLDER.value).resolve())
    if _MEASURE.value:
        _measure(folder, [each for name in _ONLY.value for each in TABLES[name].measurements])
    _write(folder, path)


if __name__ == "__main__":
    app.run(main)
