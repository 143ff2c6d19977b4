"""Draws a training step's time and memory against the length. It needs matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.report import Row

# The label, the colour and the line of each version.
_STYLES = {
    "stock": ("stock", "#6b7280", "o-"),
    "xla": ("stock, XLA", "#6b7280", "o--"),
    "fused": ("after fuse", "#0b69c7", "o-"),
    "fused_xla": ("after fuse, XLA", "#0b69c7", "o--"),
}
# The field of each panel, its title, and its unit, which is a thousand of the field's.
_PANELS = [("both_ms", "Time of a training step", "s"), ("peak_mb", "Its peak memory", "GB")]


def draw(rows: Sequence[Row], path: str | Path) -> None:
    """Each row's workload is its length."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    rows = sorted(rows, key=lambda row: int(row.workload))
    lengths = list(dict.fromkeys(int(row.workload) for row in rows))
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, (field, title, unit) in zip(figure.subplots(1, 2), _PANELS, strict=True):
        for version, (label, color, line) in _STYLES.items():
            if values := [getattr(row, field) / 1e3 for row in rows if row.contender == version]:
                axes.plot(lengths, values, line, color=color, label=label, linewidth=2, ms=5)
                end, offset = (lengths[-1], values[-1]), {"textcoords": "offset points"}
                axes.annotate(f"{values[-1]:.1f} {unit}", end, (7, -3), color=color, **offset)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set(xlabel="tokens in the sequence", xticks=lengths, xlim=(0, 1.2 * lengths[-1]))
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(StrMethodFormatter(f"{{x:g}} {unit}"))
        axes.grid(axis="y", color="#e5e7eb")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=160)
