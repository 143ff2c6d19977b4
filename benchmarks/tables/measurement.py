"""Runs a benchmark program in a process of its own, and keeps its rows in a folder."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import itertools
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import ROOT
from benchmarks.harness import report
from benchmarks.tuning import core_calls

# Those whose versions are recorded, by their names for `import` and for people.
LIBRARIES = {
    "tensorflow": "TensorFlow",
    "keras": "Keras",
    "keras_hub": "KerasHub",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}


@dataclasses.dataclass(frozen=True)
class Measurement:
    # The start of its files' names.
    name: str
    # What follows `python -m benchmarks`.
    command: str
    # For --workloads. A program without that flag saves all of its rows at once, at its end.
    workloads: Sequence[str] = ()
    # The modules that it imports, beyond tf_fused's own requirements.
    needs: Sequence[str] = ()

    def arguments(self, workloads: Sequence[str]) -> list[str]:
        return [*self.command.split(), *[f"--workloads={','.join(workloads)}"] * bool(workloads)]


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the figures in a folder were measured on."""

    processor: str
    isa: str
    cores: int
    versions: dict[str, str]

    @classmethod
    def here(cls) -> Setup:
        model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
        versions: dict[str, str] = {}
        for found in importlib.metadata.distributions():
            name = found.name.lower().replace("-", "_").removesuffix("_cpu")
            if name in LIBRARIES:
                versions.setdefault(name, found.version.partition("+")[0])
        isa = core_calls.load_core(core_calls.this_build(), "this").active_isa()
        processor = model[1] if model else platform.machine()
        return cls(processor, isa, len(os.sched_getaffinity(0)), versions)


class Folder:
    """Holds `setup.json`, and a CSV file for each process that has run."""

    def __init__(self, path: Path) -> None:
        self._path, self._setup_file = path, path / "setup.json"

    def setup(self) -> Setup | None:
        exists = self._setup_file.exists()
        return Setup(**json.loads(self._setup_file.read_text())) if exists else None

    def start(self, setup: Setup) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        self._setup_file.write_text(json.dumps(dataclasses.asdict(setup), indent=2))

    def forget(self, measurement: Measurement) -> None:
        for file in self._files(measurement):
            file.unlink()

    def rows(self, measurement: Measurement) -> list[report.Row]:
        """In the order of the measurement's workloads."""
        rows = [row for file in self._files(measurement) for row in report.read_csv(file)]
        if not measurement.workloads:
            return rows
        return [row for name in measurement.workloads for row in rows if row.workload == name]

    def is_complete(self, measurement: Measurement) -> bool:
        return bool(self.rows(measurement)) and not self._missing(measurement)

    def complete(self, measurement: Measurement) -> None:
        """Measures what is missing. A workload that fails does not keep the others from running."""
        first = self._missing(measurement)
        self._run(measurement, first)
        if len(first) > 1:
            for workload in self._missing(measurement):
                self._run(measurement, [workload])

    def _files(self, measurement: Measurement) -> list[Path]:
        return sorted(self._path.glob(f"{measurement.name}.*.csv"))

    def _missing(self, measurement: Measurement) -> list[str]:
        done = {row.workload for row in self.rows(measurement)}
        return [name for name in measurement.workloads if name not in done]

    def _run(self, measurement: Measurement, workloads: Sequence[str]) -> None:
        files = (self._path / f"{measurement.name}.{i}.csv" for i in itertools.count(1))
        file = next(file for file in files if not file.exists())
        arguments = ["-m", "benchmarks", *measurement.arguments(workloads), f"--csv={file}"]
        print(f"\npython {shlex.join(arguments)}", flush=True)
        subprocess.run([sys.executable, *arguments], cwd=ROOT)
