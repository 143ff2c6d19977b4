"""Times the versions of a model's step in turns."""

from __future__ import annotations

from collections.abc import Mapping

import keras

from benchmarks.harness import contenders, measure
from benchmarks.harness.report import Row
from benchmarks.models.examples import Step


def rows_of(workload: str, steps: Mapping[str, Step], rounds: int) -> dict[str, Row]:
    """A row for each version."""
    timers = {(version, "both"): measure.timer_of(step) for version, step in steps.items()}
    seconds = measure.median_seconds(timers, rounds)
    baselines = [seconds[version, "both"] for version in contenders.BASELINES if version in steps]
    return {
        version: Row(
            workload,
            keras.config.dtype_policy().name,
            version,
            both_ms=1e3 * seconds[version, "both"],
            both_ratio=min(baselines) / seconds[version, "both"] if baselines else None,
            peak_mb=step.peak_megabytes,
            first_s=step.first_seconds,
        )
        for version, step in steps.items()
    }
