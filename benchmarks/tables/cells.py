"""Turns measured rows into the cells of each kind of table. A table's first line is its header."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

from benchmarks.harness.report import Row
from benchmarks.workloads import workload_list
from benchmarks.workloads.jobs import Attention

Cells = list[list[str]]

_BASELINES = "stock", "xla"
_PEERS = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
_MODES = "forward", "both"
_Figures = list[float | None]


class _Entry:
    """The rows of one workload in one type. A contender that was left out has no figures."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.workload, self.dtype = rows[0].workload, rows[0].dtype
        self._rows = {row.contender: row for row in rows}

    def __getitem__(self, contender: str) -> Row:
        return self._rows.get(contender) or Row(self.workload, self.dtype, contender)

    def ours(self, figure: str) -> _Figures:
        return [getattr(self["fused"], f"{mode}_{figure}") for mode in _MODES]

    def fastest(self, contenders: Iterable[str], mode: str) -> Row:
        rows = map(self.__getitem__, contenders)
        return min(rows, key=lambda row: getattr(row, f"{mode}_ms") or math.inf)

    def over_ours(self, contenders: Iterable[str], mode: str) -> float | None:
        """The time of the fastest of these contenders over ours."""
        rows = self.fastest(contenders, mode), self["fused"]
        return _quotient(*(getattr(row, f"{mode}_ms") for row in rows))

    def torch_over_ours(self) -> _Figures:
        return [self.over_ours(["torch"], mode) for mode in _MODES]


def _entries(rows: Sequence[Row]) -> list[_Entry]:
    """The types of a workload are kept together."""
    groups: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        groups.setdefault(row.workload, {}).setdefault(row.dtype, []).append(row)
    return [_Entry(group) for by_type in groups.values() for group in by_type.values()]


def _quotient(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _text(figures: Iterable[float | None], spec: str = ".2f") -> str:
    return " / ".join(format(x, spec) for x in figures if x is not None)


def _milliseconds(figures: Iterable[float | None]) -> str:
    return " / ".join(
        format(x, ".0f" if x >= 100 else ".1f" if x >= 2 else ".2f") for x in figures if x
    )


def _with_note(text: str, note: str) -> str:
    return f"{text} ({note})" if text and note else text


def _time_and_memory(row: Row) -> str:
    return _with_note(_milliseconds([row.both_ms]), _text([row.peak_mb], ".0f"))


def _geometric_means(lines: Iterable[_Figures]) -> _Figures:
    """Of each position. A mean that lacks a workload would mislead, so it is left out."""
    columns = zip(*lines, strict=True)
    return [statistics.geometric_mean(x) if all(x) else None for x in columns]


def _peak(entry: _Entry) -> str:
    least = min(filter(None, (entry[name].peak_mb for name in _BASELINES)), default=None)
    return _with_note(_text([entry["fused"].peak_mb], ".0f"), _text([least], ".0f"))


def _shape(entry: _Entry) -> str:
    (job,) = (job for job in workload_list.of_kind(Attention) if job.name == entry.workload)
    traits = {
        f"{job.keys} keys": job.keys,
        f"{job.key_shape[-2]} key heads": job.group > 1,
        f"{len(job.biases)} biases" if len(job.biases) > 1 else "a bias": job.biases,
        "padded": job.shortest,
        "causal": job.causal,
        "dropout": job.dropout_rate,
    }
    return ", ".join([f"`{list(job.shape)}`", *(text for text, has in traits.items() if has)])


def _fastest_peer(entry: _Entry) -> str:
    name = _PEERS[entry.fastest(_PEERS, "forward").contender]
    return _with_note(_text([entry.over_ours(_PEERS, "forward")]), name)


def _gains(entry: _Entry) -> list[str]:
    """The ratio, and the share of the memory, of the faster fused step to the faster baseline."""
    ours, theirs = (entry.fastest(x, "both") for x in (("fused", "fused_xla"), _BASELINES))
    ratio, memory = _quotient(theirs.both_ms, ours.both_ms), _quotient(ours.peak_mb, theirs.peak_mb)
    return [_text([ratio]), _text([memory])]


_COLUMNS: dict[str, Callable[[_Entry], str]] = {
    "Workload": lambda entry: f"`{entry.workload}`",
    "Experts": lambda entry: entry.workload,
    "Type": lambda entry: entry.dtype,
    "Queries": _shape,
    "ms": lambda entry: _milliseconds(entry.ours("ms")),
    "Ratio": lambda entry: _text(entry.ours("ratio")),
    "Of ceiling": lambda entry: _text(entry.ours("share"), ".0%"),
    "Peak MB": _peak,
    "Error": lambda entry: _text([entry["fused"].error], ".0e"),
    "PyTorch": lambda entry: _text(entry.torch_over_ours()),
    "Fastest peer, forward": _fastest_peer,
    "PyTorch, both": lambda entry: _text([entry.over_ours(["torch"], "both")]),
}


def columns(*titles: str) -> Callable[[Sequence[Row]], Cells]:
    """A table with a line for each workload and type."""
    return lambda rows: [
        [*titles],
        *([_COLUMNS[x](entry) for x in titles] for entry in _entries(rows)),
    ]


def models(rows: Sequence[Row]) -> Cells:
    versions = {"stock": "Stock", "xla": "XLA", "fused": "Fused", "fused_xla": "Fused, XLA"}
    lines = [
        [f"`{entry.workload}`", *(_time_and_memory(entry[x]) for x in versions), *_gains(entry)]
        for entry in _entries(rows)
    ]
    return [["Workload", *versions.values(), "Ratio", "Memory"], *lines]


def lengths(rows: Sequence[Row]) -> Cells:
    lines = [
        [entry.workload, *(_time_and_memory(entry[x]) for x in ("stock", "fused")), *_gains(entry)]
        for entry in sorted(_entries(rows), key=lambda entry: int(entry.workload))
    ]
    return [["Length", "Stock", "Fused", "Ratio", "Memory"], *lines]


def attention(rows: Sequence[Row]) -> Cells:
    titles = ["Workload", "Queries", "ms", "Of ceiling", "Ratio", "Peak MB"]
    table = columns(*titles, "Fastest peer, forward", "PyTorch, both")(rows)
    entries = _entries(rows)
    ratios = _geometric_means(entry.ours("ratio") for entry in entries)
    forward = _geometric_means([entry.over_ours(_PEERS, "forward")] for entry in entries)
    # Nobody trains through a step of decoding.
    trained = [entry for entry in entries if entry.workload != "decoding"]
    both = _geometric_means([entry.over_ours(["torch"], "both")] for entry in trained)
    return [*table, ["Geometric mean", "", "", "", _text(ratios), "", _text(forward), _text(both)]]


def attention_options(rows: Sequence[Row]) -> Cells:
    """The first row is the plain call."""
    lines = [
        [
            row.workload,
            _milliseconds([row.both_ms]),
            _text([_quotient(row.both_ms, rows[0].both_ms)]),
        ]
        for row in rows
    ]
    return [["Option", "ms", "Share of the plain call"], *lines]


def attention_memory(rows: Sequence[Row]) -> Cells:
    (entry,) = _entries(rows)
    sizes = [_text([_quotient(entry[x].peak_mb, 1e3)]) + " GB" for x in ("tensors", "process")]
    header = ["Queries", "Inputs, result and gradients", "The process's peak"]
    return [header, [f"`{entry.workload}`", *sizes]]


def cross_entropy(rows: Sequence[Row]) -> Cells:
    contenders = list(dict.fromkeys(row.contender for row in rows))
    lines = [
        [f"`{entry.workload}`", *(_time_and_memory(entry[x]) for x in contenders)]
        for entry in _entries(rows)
    ]
    return [["Kernel", *(f"`{x}`" for x in contenders)], *lines]


def einsum_sweep(rows: Sequence[Row]) -> Cells:
    """In two halves, side by side."""
    entries = _entries(rows)
    figures = {
        entry.workload.removeprefix("sweep_"): (entry.ours("ratio"), entry.torch_over_ours())
        for entry in entries
    }
    lines = [[name, *map(_text, pair)] for name, pair in figures.items()]
    means = [_text(_geometric_means(x)) for x in zip(*figures.values(), strict=True)]
    lines += [["", "", ""]] * (len(lines) % 2 == 0) + [["**Geometric mean**", *means]]
    half = len(lines) // 2
    pairs = zip(lines[:half], lines[half:], strict=True)
    return [["Contraction", "Ratio", "PyTorch"] * 2, *(left + right for left, right in pairs)]
