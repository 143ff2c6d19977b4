"""Runs the steps of a build in parallel: with ninja, which skips what is up to date, or without."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Step:
    output: Path
    inputs: Sequence[Path]
    # For the shell, in the build folder.
    command: str
    # Whether the command writes the headers that it read to `<output>.d`.
    lists_headers: bool = False


def run(steps: Sequence[Step], folder: Path) -> bool:
    """Returns whether all succeeded. A step comes after those that make its inputs."""
    folder.mkdir(parents=True, exist_ok=True)
    jobs = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
    program = _find_ninja()
    if program is None:
        return _run_all(steps, folder, jobs)
    (folder / "build.ninja").write_text(_ninja_file(steps))
    return subprocess.run([program, "-C", str(folder), "-j", str(jobs)]).returncode == 0


def _find_ninja() -> str | None:
    try:
        import ninja
    except ImportError:
        return shutil.which("ninja")
    return shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja")


def _ninja_file(steps: Sequence[Step]) -> str:
    def escape(path: Path) -> str:
        return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    lines = ["rule step", "  command = $text", "  description = $out"]
    for step in steps:
        lines.append(f"build {escape(step.output)}: step {' '.join(map(escape, step.inputs))}")
        lines.append(f"  text = {step.command.replace('$', '$$')}")
        if step.lists_headers:
            lines += [f"  depfile = {escape(step.output)}.d", "  deps = gcc"]
    return "\n".join([*lines, ""])


def _run_all(steps: Sequence[Step], folder: Path, jobs: int) -> bool:
    started: dict[Path, concurrent.futures.Future[bool]] = {}

    def perform(step: Step) -> bool:
        if not all(started[path].result() for path in step.inputs if path in started):
            return False
        print(step.output, flush=True)
        (folder / step.output).parent.mkdir(parents=True, exist_ok=True)
        return subprocess.run(step.command, shell=True, cwd=folder).returncode == 0

    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        for step in steps:
            started[step.output] = pool.submit(perform, step)
    return all(future.result() for future in started.values())
