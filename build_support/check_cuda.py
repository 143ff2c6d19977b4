"""Builds the CUDA kernels without TensorFlow, checks them against float64, and times them.

Usage: python -m build_support.check_cuda [--emulate | --sanitizer TOOL]
"""

from __future__ import annotations

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from build_support import cuda, emulated, native

_CHECKS = native.ROOT / "tests/cuda"
_KERNEL_CHECKS = ("check_values.py", "check_edge_cases.py")
_TOOLCHAIN_CHECKS = ("check_emulator.py", "check_registers.py")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--emulate",
        action="store_true",
        help="use the emulator and no GPU, and also check the emulator and the kernels' registers",
    )
    where.add_argument(
        "--sanitizer",
        choices=("memcheck", "racecheck", "synccheck"),
        help="run the checks under this tool of compute-sanitizer, and time nothing",
    )
    return parser.parse_args()


def _require_gpu() -> None:
    try:
        usable = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        usable = False
    if not usable:
        raise SystemExit("This machine has no usable GPU. --emulate runs the checks without one.")


def _sanitizer(tool: str) -> list[str]:
    toolkit = cuda.find_toolkit(native.find_compiler(), required=True)
    assert toolkit
    folders = os.pathsep.join([str(Path(toolkit.nvcc).parent), *os.get_exec_path()])
    program = shutil.which("compute-sanitizer", path=folders)
    if program is None:
        raise SystemExit("compute-sanitizer is neither beside nvcc nor on the PATH.")
    return [program, "--tool", tool, "--error-exitcode", "1"]


def _build_for_gpu() -> Path:
    toolkit = cuda.find_toolkit(native.find_compiler(), required=True)
    assert toolkit
    build = native.Build(native.ROOT / "build/native")
    module = build.cuda_module(toolkit)
    build.run()
    return module.parent


def _pytest(files: tuple[str, ...]) -> list[str]:
    # tests/conftest.py needs TensorFlow. Capturing less keeps a sanitizer's last words.
    options = [
        "-q",
        "--override-ini=addopts=",
        "--tb=short",
        f"--confcutdir={_CHECKS}",
        "--capture=sys",
    ]
    return [sys.executable, "-m", "pytest", *options, *(str(_CHECKS / file) for file in files)]


def main() -> int:
    arguments = _parse_arguments()
    prefix = _sanitizer(arguments.sanitizer) if arguments.sanitizer else []
    if not arguments.emulate:
        _require_gpu()
    folder = emulated.build() if arguments.emulate else _build_for_gpu()
    path = os.pathsep.join(map(str, (folder, native.ROOT, _CHECKS.with_name("support"))))
    on_host = {**os.environ, "PYTHONPATH": path}
    on_device = {**on_host, **(emulated.environment() if arguments.emulate else {})}

    stages = [([*prefix, *_pytest(_KERNEL_CHECKS)], on_device)]
    if not arguments.sanitizer:
        benchmark = [sys.executable, str(native.ROOT / "benchmarks/gpu.py")]
        options = ["--emulated", "--repeats=1"] if arguments.emulate else []
        stages.append((benchmark + options, on_device))
    if arguments.emulate:
        stages.append((_pytest(_TOOLCHAIN_CHECKS), on_host))
    for command, environment in stages:
        if subprocess.run(command, env=environment, cwd=native.ROOT).returncode:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
