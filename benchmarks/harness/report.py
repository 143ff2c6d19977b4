"""Prints measurements as a Markdown table, and writes them as CSV."""

from __future__ import annotations

import csv
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


@dataclasses.dataclass
class Row:
    """One contender on one workload. None is for what was not measured."""

    workload: str
    dtype: str
    contender: str
    forward_ms: float | None = None
    backward_ms: float | None = None
    both_ms: float | None = None
    forward_ratio: float | None = None
    both_ratio: float | None = None
    forward_share: float | None = None
    both_share: float | None = None
    forward_gflops: float | None = None
    both_gflops: float | None = None
    forward_gbs: float | None = None
    both_gbs: float | None = None
    peak_mb: float | None = None
    first_s: float | None = None
    error: float | None = None
    note: str | None = None


# Title, fields, format. Two fields print as "forward / both".
_COLUMNS = [
    ("Workload", ["workload"], ""),
    ("Type", ["dtype"], ""),
    ("Contender", ["contender"], ""),
    ("Forward ms", ["forward_ms"], ".2f"),
    ("Backward ms", ["backward_ms"], ".2f"),
    ("Both ms", ["both_ms"], ".2f"),
    ("Ratio", ["forward_ratio", "both_ratio"], ".2f"),
    ("Of ceiling", ["forward_share", "both_share"], ".0%"),
    ("GFLOP/s", ["forward_gflops", "both_gflops"], ".0f"),
    ("GB/s", ["forward_gbs", "both_gbs"], ".1f"),
    ("Peak MB", ["peak_mb"], ".0f"),
    ("First call, s", ["first_s"], ".1f"),
    ("Error", ["error"], ".1e"),
    ("Note", ["note"], ""),
]


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def header(titles: Sequence[str]) -> str:
    return f"{line(titles)}\n{'|---' * len(titles)}|"


def table(rows: Sequence[Row]) -> str:
    columns = []
    for title, fields, spec in _COLUMNS:
        values = [[getattr(row, field) for field in fields] for row in rows]
        cells = [" / ".join(format(x, spec) for x in cell if x is not None) for cell in values]
        if any(cells):
            width = max(map(len, [title, *cells]))
            align = str.rjust if spec else str.ljust
            columns.append([align(title, width), "-" * width, *(align(c, width) for c in cells)])
    return "\n".join(map(line, zip(*columns, strict=True)))


def write_csv(rows: Sequence[Row], path: str | Path) -> None:
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, [field.name for field in dataclasses.fields(Row)])
        writer.writeheader()
        writer.writerows(map(dataclasses.asdict, rows))


def read_csv(path: str | Path) -> list[Row]:
    figures = {name for _, fields, spec in _COLUMNS if spec for name in fields}

    def value(name: str, text: str) -> Any:
        return float(text) if text and name in figures else text or None

    with open(path, newline="") as file:
        return [Row(**{k: value(k, x) for k, x in row.items()}) for row in csv.DictReader(file)]
