"""Runs the Python that tf_fused is being installed for, which an isolated build hides.

pip isolates a build in one of two ways. The older one keeps the user's Python, and hides its
packages through PYTHONPATH. The newer one, which `python -m build` also takes, makes a virtual
environment. Neither has an interface for this, so they are known by their temporary folders.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

_BUILD_FOLDER = r"/(pip-)?build-env-\w{8}"


def _is_isolated_by_path() -> bool:
    return bool(re.search(f"{_BUILD_FOLDER}/site$", os.environ.get("PYTHONPATH", "")))


def _maker_of_build_environment() -> str | None:
    """The Python that made the virtual environment of this build. Python 3.10 leaves no record."""
    if not re.search(f"{_BUILD_FOLDER}$", sys.prefix):
        return None
    settings = Path(sys.prefix, "pyvenv.cfg").read_text()
    command = re.search(r"^command = (.+?) -m venv ", settings, re.MULTILINE)
    return command[1] if command else None


def is_known() -> bool:
    """Whether this build is isolated in a way that `run` sees through."""
    return _is_isolated_by_path() or _maker_of_build_environment() is not None


def run(program: str) -> subprocess.CompletedProcess[str]:
    """Runs `program` in the user's Python if that is known, and otherwise in this one."""
    if not is_known():
        return run_here(program)
    # The installer started this process, and still shows the variables that it has since replaced.
    installer = Path("/proc", str(os.getppid()))
    entries = os.fsdecode((installer / "environ").read_bytes()).split("\0")
    variables = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    command = [_maker_of_build_environment() or sys.executable, "-c", program]
    return subprocess.run(
        command, env=variables, cwd=installer / "cwd", capture_output=True, text=True
    )


def run_here(program: str) -> subprocess.CompletedProcess[str]:
    """Runs `program` in the build's own Python."""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
