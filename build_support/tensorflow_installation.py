"""Finds the TensorFlow to build against: the user's own, even from an isolated build."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

SUPPORTED_MINORS = ("2.20", "2.21", "2.22")
DEFAULT_REQUIREMENT = "tensorflow>=2.20,<2.23"

# Reads metadata only: importing TensorFlow takes seconds, and pip asks several times.
_PROBE = """
import importlib.metadata, importlib.util, json
spec = importlib.util.find_spec("tensorflow")
for name in ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu") if spec else ():
    try:
        print(json.dumps([name, importlib.metadata.version(name), spec.origin]))
        break
    except importlib.metadata.PackageNotFoundError:
        pass
"""
# PyTorch's wheels bring the same runtime, but not ptxas.
_CUDA_PROBE = """
from importlib.metadata import version
version("nvidia-cuda-runtime-cu12"), version("nvidia-cuda-nvcc-cu12")
"""


@dataclasses.dataclass(frozen=True)
class TensorFlow:
    distribution: str
    version: str
    root: Path

    @property
    def minor(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def requirement(self) -> str:
        """A C++ op library loads only in the minor version that it was built against."""
        return f"{self.distribution}=={self.minor}.*"


def _probe(environment: dict[str, str]) -> TensorFlow | None:
    answer = subprocess.run(
        [sys.executable, "-c", _PROBE], env=environment, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    if not answer:
        return None
    distribution, version, origin = json.loads(answer[-1])
    return TensorFlow(distribution, version, Path(origin).parent)


def _users_environment() -> dict[str, str]:
    # pip hides the user's packages from a build with these two variables.
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    return {name: value for name, value in os.environ.items() if name not in hiding}


def has_cuda_packages() -> bool:
    """Whether the user has what `tensorflow[and-cuda]` installs."""
    command = [sys.executable, "-c", _CUDA_PROBE]
    return not subprocess.run(command, env=_users_environment(), capture_output=True).returncode


def find() -> TensorFlow | None:
    """The user's TensorFlow, or else the one in the build environment."""
    found = _probe(_users_environment()) or _probe(dict(os.environ))
    if found and found.minor not in SUPPORTED_MINORS:
        raise SystemExit(
            f"tf_fused supports TensorFlow {SUPPORTED_MINORS[0]} to {SUPPORTED_MINORS[-1]}, but "
            f"{found.distribution} {found.version} is installed. To change it, run: "
            f"pip install '{DEFAULT_REQUIREMENT}'"
        )
    return found


def require() -> TensorFlow:
    found = find()
    if found is None:
        raise SystemExit(
            "tf_fused is compiled against TensorFlow, and none is installed. Run: "
            f"pip install '{DEFAULT_REQUIREMENT}'"
        )
    return found
