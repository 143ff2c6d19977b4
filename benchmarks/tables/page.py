"""Writes a table into the page, between the comments `<!-- table NAME -->` and `<!-- end -->`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import report
from benchmarks.tables.measurement import LIBRARIES, Setup
from benchmarks.tables.table_list import Table

_BLOCK = re.compile(r"^<!-- table (\w+) -->\n(?:(?!<!--).)*<!-- end -->$", re.M | re.S)


def table_names(page: Path) -> list[str]:
    return _BLOCK.findall(page.read_text())


def _caption(name: str, table: Table, setup: Setup) -> str:
    used = {"tensorflow", *(x for each in table.measurements for x in each.needs)}
    versions = [f"{label} {setup.versions[x]}" for x, label in LIBRARIES.items() if x in used]
    machine = f"{setup.processor}, `{setup.isa}`, {setup.cores} cores"
    return f"<sub>`{name}`: {machine}; {', '.join(versions)}.</sub>"


def write(page: Path, name: str, table: Table, rows: Sequence[report.Row], setup: Setup) -> None:
    header, *lines = table.cells(rows)
    parts = ["\n".join([report.header(header), *map(report.line, lines)])]
    if picture := table.picture:
        picture.draw(rows, page.with_name(picture.file))
        parts.insert(0, f"![{picture.description}]({picture.file})")
    parts = [f"<!-- table {name} -->", *parts, _caption(name, table, setup), "<!-- end -->"]
    block = "\n\n".join(parts)
    page.write_text(_BLOCK.sub(lambda old: block if old[1] == name else old[0], page.read_text()))
