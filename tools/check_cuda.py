"""Builds the CUDA kernels without TensorFlow, checks them against float64, and times them.

Every stage builds first, unless an earlier build will do. The exit status is 0 if every case
passed, 1 if any failed, and 3 if none failed but the deadline left some unfinished.
"""

from __future__ import annotations

import argparse
import math
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from build_support import cuda, native
from tools import cuda_module, emulated, stand_in_driver, supervisor
from tools.results import FAILURES, FILE_NAME, UNFINISHED, Results
from tools.supervisor import Stage

_STAGES = ("build", "check", "time", "sanitize", "toolchain", "glue", "table")
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_CHECKS = native.ROOT / "tests/cuda"
_KERNEL_CHECKS = ("check_values.py", "check_edge_cases.py")
_TOOLCHAIN_CHECKS = ("check_emulator.py", "check_command.py", "check_registers.py")
# The cards that the stand-in driver poses as.
_GLUE_CHECKS = {
    "check_glue.py": "NVIDIA A100:8.0,NVIDIA H100:9.0",
    "check_command_buffers.py": "NVIDIA A100:8.0",
    "check_unfit_card.py": "Tesla T4:7.5",
}
_TABLE_CARDS = "NVIDIA A100:8.0"

_DEADLINE_SECONDS = 540
# Inductor and the sanitizers are slow, and the emulator far slower.
_CASE_SECONDS = {"check": 45, "time": 120, "sanitize": 90}
_EMULATED_CASE_SECONDS = 1200
# Any line of compute-sanitizer's but its title and a clean summary. Pytest's rules end in "=".
SANITIZER_COMPLAINT = re.compile(r"={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )\w.*[^=\n]$", re.M)


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.check_cuda", description=__doc__)
    add = parser.add_argument
    add(
        "stages",
        nargs="*",
        metavar="STAGE",
        help=f"any of {', '.join(_STAGES)}; by default check and time, and toolchain if emulating",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--emulate", action="store_true", help="use the emulator and no GPU")
    where.add_argument(
        "--sanitizer",
        choices=_SANITIZERS,
        help="sanitize with this tool of compute-sanitizer alone; with no STAGE, do nothing else",
    )
    add(
        "--results",
        type=Path,
        default=native.ROOT / "build/check_cuda",
        metavar="FOLDER",
        help=f"where to add to {FILE_NAME} and to each stage's log (default: build/check_cuda)",
    )
    add(
        "--deadline",
        type=_seconds,
        metavar="SECONDS",
        help=f"for the whole command (default: {_DEADLINE_SECONDS}, or none if emulating)",
    )
    add("--case-timeout", type=_seconds, metavar="SECONDS", help="after which a case has hung")
    add("--architecture", metavar="sm_NN", help="build for this, and not for the visible card")
    add(
        "--checks",
        action="append",
        type=os.path.abspath,
        metavar="PATH",
        help="check and sanitize only this pytest file or FILE::TEST; may be repeated",
    )
    add("--workloads", metavar="NAMES", help="time only these: names or patterns, with commas")
    add("--dtype", choices=("float16", "bfloat16", "float32"), default="float16", help="to time")
    return parser


def _parse_arguments() -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.stages) - set(_STAGES):
        parser.error(f"there is no stage {min(unknown)!r}; there are {', '.join(_STAGES)}")
    if arguments.sanitizer:
        arguments.stages = [*arguments.stages, "sanitize"]
    if not arguments.stages:
        arguments.stages = ["check", "time", *["toolchain"] * arguments.emulate]
    if arguments.emulate and ("sanitize" in arguments.stages or arguments.architecture):
        parser.error("sanitize and --architecture are for a GPU; the emulator always has ASan")
    if (stages := {"toolchain", "glue", "table"} & set(arguments.stages)) and not arguments.emulate:
        parser.error(f"the {min(stages)} stage needs --emulate")
    return arguments


def _target(arguments: argparse.Namespace) -> str:
    if arguments.emulate:
        return cuda_module.EMULATOR
    visible = cuda.visible_architecture()
    if not visible and not (arguments.architecture and set(arguments.stages) == {"build"}):
        raise SystemExit("This machine has no usable GPU. --emulate runs the checks without one.")
    architecture: str = arguments.architecture or visible or ""
    if not re.fullmatch(r"sm_([89]\d|1\d\d)", architecture):
        raise SystemExit(f"The kernels need sm_80 or a later architecture, not {architecture}.")
    return architecture


def _find_sanitizer() -> str:
    toolkit = cuda.find_toolkit(native.find_compiler(), required=True)
    assert toolkit
    folders = os.pathsep.join([str(Path(toolkit.nvcc).parent), *os.get_exec_path()])
    program = shutil.which("compute-sanitizer", path=folders)
    if program is None:
        raise SystemExit("compute-sanitizer is neither beside nvcc nor on the PATH.")
    return program


def _pytest(files: Sequence[str]) -> list[str]:
    options = [
        *("-q", "--tb=short", "-p", "journal_plugin", "-p", "no:cacheprovider"),
        *(f"--rootdir={_CHECKS}", "--override-ini=addopts=", "--override-ini=pythonpath="),
        # tests/conftest.py needs TensorFlow. Capturing less keeps a sanitizer's last words.
        *("--noconftest", "--capture=sys"),
    ]
    return [sys.executable, "-m", "pytest", *options, *(str(_CHECKS / file) for file in files)]


def _stages_after_build(arguments: argparse.Namespace, target: str) -> list[Stage]:
    folders = (cuda_module.folder_for(target), native.ROOT, _CHECKS, _CHECKS.with_name("support"))
    on_host = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")]),
        "PYTHONUNBUFFERED": "1",
        # Every new worker would pay for importing whatever plugins the machine has.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    on_device: Mapping[str, str] = on_host | (emulated.environment() if arguments.emulate else {})

    def patience(stage: str) -> float:
        usual = _EMULATED_CASE_SECONDS if arguments.emulate else _CASE_SECONDS[stage]
        return arguments.case_timeout or usual

    checks = _pytest(arguments.checks or _KERNEL_CHECKS)
    stages = []
    if "check" in arguments.stages:
        stages.append(Stage("check", checks, on_device, patience("check")))
    if "time" in arguments.stages:
        timing = [sys.executable, "benchmarks/gpu.py", f"--dtype={arguments.dtype}"]
        timing += [f"--only={arguments.workloads}"] if arguments.workloads else []
        timing += ["--emulated", "--repeats=1"] if arguments.emulate else []
        stages.append(Stage("time", timing, on_device, patience("time")))
    if "sanitize" in arguments.stages:
        program = _find_sanitizer()
        for tool in [arguments.sanitizer] if arguments.sanitizer else _SANITIZERS:
            command = [program, "--tool", tool, *checks]
            stages.append(
                Stage(tool, command, on_device, patience("sanitize"), SANITIZER_COMPLAINT)
            )
    if "toolchain" in arguments.stages:
        stages.append(Stage("toolchain", _pytest(_TOOLCHAIN_CHECKS), on_host, math.inf))
    if {"glue", "table"} & set(arguments.stages):
        driver = [sys.executable, "-m", stand_in_driver.__name__]
        stages.append(Stage("driver", driver, on_host, math.inf))
    if "glue" in arguments.stages:
        for file, cards in _GLUE_CHECKS.items():
            environment = stand_in_driver.environment(on_host, cards)
            name = Path(file).stem.removeprefix("check_")
            stages.append(Stage(name, _pytest([file]), environment, patience("check")))
    if "table" in arguments.stages:
        # What a user with a card runs, with the project's own settings for pytest.
        table = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-n0"]
        table += ["-p", "xdist", "-p", "journal_plugin", "-p", "stock_kernels_plugin"]
        environment = stand_in_driver.environment(on_host, _TABLE_CARDS)
        stages.append(Stage("table", table, environment, patience("check")))
    return stages


def main() -> int:
    began = time.monotonic()
    arguments = _parse_arguments()
    deadline = began + (
        arguments.deadline or (math.inf if arguments.emulate else _DEADLINE_SECONDS)
    )
    target = _target(arguments)
    stages = _stages_after_build(arguments, target)
    try:
        results = Results(arguments.results)
        results.write(command=sys.argv[1:], target=target, date=time.strftime("%Y-%m-%dT%H:%M:%S"))
    except OSError as error:
        raise SystemExit(f"Cannot write into --results: {error}") from error
    # As an exception, it stops the worker too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    def run(stage: Stage, share: float) -> bool:
        now = time.monotonic()
        print(f"-- {stage.name} (at {now - began:.0f} s)", flush=True)
        return supervisor.run(stage, now + (deadline - now) * share, results)

    build = [sys.executable, "-m", cuda_module.__name__, target]
    if run(Stage("build", build, os.environ, math.inf), share=1):
        # An equal share of what is left, so that no stage can starve those after it.
        for done, stage in enumerate(stages):
            run(stage, share=1 / (len(stages) - done))
    print(f"-- done (at {time.monotonic() - began:.0f} s); see {results.folder / FILE_NAME}")
    print(results.summary())
    return 1 if results.any_of(*FAILURES) else 3 if results.any_of(UNFINISHED) else 0


if __name__ == "__main__":
    sys.exit(main())
