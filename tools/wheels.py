"""Builds the source distribution, and from it a wheel for each supported TensorFlow.

The wheels are for the Python that runs this. Each TensorFlow is fetched into a temporary folder.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from build_support.native import ROOT
from build_support.tensorflow_installation import SUPPORTED_MINORS

# Each by the name that ends its wheel's version.
_REQUIREMENTS = {
    **{minor: f"tensorflow=={minor}.*" for minor in SUPPORTED_MINORS},
    **{f"{minor}.cpu": f"tensorflow-cpu=={minor}.*" for minor in SUPPORTED_MINORS},
}


def _run(*arguments: object) -> None:
    command = [str(argument) for argument in arguments]
    # A TensorFlow on that path would be built against, in place of the one that was asked for.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if subprocess.run(command, env=variables).returncode:
        raise SystemExit(f"This failed, and its messages are above: {shlex.join(command)}")


def _new_environment(folder: Path, *install_arguments: str) -> Path:
    """Makes one in `folder`, in place of any that was there, and returns its Python."""
    _run(sys.executable, "-m", "venv", "--clear", folder)
    python = folder / "bin/python"
    _run(python, "-m", "pip", "install", "--quiet", "--no-compile", *install_arguments)
    return python


def build(tensorflows: Sequence[str], output: Path, scratch: Path) -> None:
    environment = scratch / "environment"
    _run(_new_environment(environment, "build"), "-m", "build", "--sdist", "-o", scratch, ROOT)
    (sdist,) = scratch.glob("*.tar.gz")
    shutil.copy(sdist, output)

    # All wheels are built in one folder, so the core, which needs no TensorFlow, compiles once.
    # If its name held a version, pip would cache the first wheel, and give that for all the others.
    source = scratch / "source"
    source.mkdir()
    _run("tar", "-xf", sdist, "-C", source, "--strip-components=1")
    # With this file, a wheel would keep the sdist's version, which names no TensorFlow.
    (source / "PKG-INFO").unlink()
    for name in tensorflows:
        print(f"Building against {_REQUIREMENTS[name]}", flush=True)
        # The build reads TensorFlow's headers, and never imports it.
        python = _new_environment(environment, "--no-deps", _REQUIREMENTS[name])
        _run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", output, source)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.wheels", description=__doc__)
    parser.add_argument(
        "tensorflows",
        nargs="*",
        metavar="TENSORFLOW",
        help=f"any of {', '.join(_REQUIREMENTS)}, where .cpu means the package tensorflow-cpu "
        f"(default: {' '.join(SUPPORTED_MINORS)})",
    )
    parser.add_argument(
        "--output", type=Path, default=ROOT / "dist", metavar="FOLDER", help="default: dist"
    )
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.tensorflows) - set(_REQUIREMENTS):
        parser.error(f"TensorFlow {min(unknown)} is not one of {', '.join(_REQUIREMENTS)}")
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write into --output: {error}")
    with tempfile.TemporaryDirectory() as scratch:
        build(arguments.tensorflows or SUPPORTED_MINORS, arguments.output, Path(scratch))


if __name__ == "__main__":
    main()
