"""Finds the TensorFlow to build against: the user's own, even from an isolated build."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import subprocess
from pathlib import Path

from build_support import users_python

SUPPORTED_MINORS = ("2.20", "2.21", "2.22")
DEFAULT_REQUIREMENT = "tensorflow>=2.20,<2.23"

_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu")
# It only looks: importing TensorFlow takes seconds, and pip asks several times.
_PROBE = """
import importlib.util, sys
sys.path = [folder for folder in sys.path if folder]  # All but the current folder, as in pip.
spec = importlib.util.find_spec("tensorflow")
print(spec.origin or "" if spec else "")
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

    @property
    def label(self) -> str:
        """Names that requirement in a version of tf_fused, as "tf2.22" and "tf2.20.cpu" do."""
        return ".".join([f"tf{self.minor}", *self.distribution.split("-")[1:]])


def _found_by(probe: subprocess.CompletedProcess[str]) -> TensorFlow | None:
    if probe.returncode:
        raise SystemExit(f"{probe.args[0]} failed to look for TensorFlow:\n{probe.stderr}")
    origin = probe.stdout.splitlines()[-1]
    if not origin:
        return None
    root = Path(origin).parent
    for name in _DISTRIBUTIONS:
        for found in importlib.metadata.distributions(name=name, path=[str(root.parent)]):
            return TensorFlow(name, found.version, root)
    raise SystemExit(
        f"The TensorFlow in {root} comes from none of the packages that tf_fused supports: "
        f"{', '.join(_DISTRIBUTIONS)}."
    )


def has_cuda_packages() -> bool:
    """Whether the user has what `tensorflow[and-cuda]` installs."""
    return not users_python.run(_CUDA_PROBE).returncode


def find() -> TensorFlow | None:
    """The user's TensorFlow, or else the one in the build environment."""
    found = _found_by(users_python.run(_PROBE)) or _found_by(users_python.run_here(_PROBE))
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


def build_requirements() -> list[str]:
    """What an isolated build must fetch: a TensorFlow, only if the user is seen to have none."""
    if find():
        return []
    if not users_python.is_known():
        raise SystemExit(
            "tf_fused is compiled against your own TensorFlow, and this build sees none. If the "
            "installer hides your packages from builds, as uv does, turn that off. Install "
            f"'{DEFAULT_REQUIREMENT}', 'setuptools>=77', pybind11 and ninja, and then install "
            "tf_fused with --no-build-isolation."
        )
    return [DEFAULT_REQUIREMENT]
