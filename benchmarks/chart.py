"""Draws our ratios and PyTorch's in a benchmark's --csv file as bars. It needs matplotlib."""

from __future__ import annotations

import csv

from absl import app, flags

_CSV = flags.DEFINE_string("csv", None, "What a benchmark wrote.", required=True)
_PLOT = flags.DEFINE_string("plot", None, "The picture to write.", required=True)

_LABELS = {"fused": "tf_fused", "torch": "PyTorch"}


def _series_of(row: dict[str, str]) -> str:
    return f"{_LABELS[row['contender']]}, {row['dtype']}"


def _label_of(workload: str) -> str:
    return f"{workload}\n(against dense)" if workload.startswith("block_") else workload


def main(_: list[str]) -> None:
    from matplotlib.figure import Figure

    with open(_CSV.value) as file:
        rows = [r for r in csv.DictReader(file) if r["contender"] in _LABELS and r["both_ratio"]]
    if not any(row["contender"] == "fused" for row in rows):
        raise app.UsageError(f"{_CSV.value} holds no ratio of the fused contender")
    rows.sort(key=lambda r: (r["contender"], r["dtype"] != "float32", -float(r["both_ratio"])))
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    series = list(dict.fromkeys(map(_series_of, rows)))
    figure = Figure(figsize=(7, 1 + 0.4 * len(workloads)), layout="constrained")
    axes = figure.subplots()
    height = 0.84 / len(series)
    for i, label in enumerate(series):
        own = [row for row in rows if _series_of(row) == label]
        places = [workloads.index(row["workload"]) + (i + 0.5) * height - 0.42 for row in own]
        bars = axes.barh(places, [float(row["both_ratio"]) for row in own], height, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axes.axvline(1, color="gray", linestyle="--")
    axes.set_yticks(range(len(workloads)), list(map(_label_of, workloads)))
    axes.set_xlabel("times faster than the better of tf.function and XLA, forward and backward")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(_PLOT.value, dpi=110)


if __name__ == "__main__":
    app.run(main)
