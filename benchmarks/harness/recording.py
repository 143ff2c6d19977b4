"""The flag --csv, and the printing and saving of a program's rows."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from absl import flags

from benchmarks.harness import report

_CSV = flags.DEFINE_string("csv", None, "Also write the table to this file.")
flags.register_validator(
    _CSV,
    lambda path: not path or (not Path(path).is_dir() and os.access(Path(path).parent, os.W_OK)),
    "must name a file in a folder that can be written",
)


def save(rows: list[report.Row]) -> None:
    if _CSV.value:
        report.write_csv(rows, _CSV.value)


def record(groups: Iterable[list[report.Row]]) -> list[report.Row]:
    """Saves after each group and prints at the end, so an interrupted run keeps what it has."""
    rows: list[report.Row] = []
    try:
        for group in groups:
            rows += group
            save(rows)
    finally:
        print(report.table(rows))
    return rows
