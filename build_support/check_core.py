"""Builds the core without TensorFlow, in some special way, and runs its C++ tests."""

from __future__ import annotations

import argparse
import subprocess
from collections.abc import Callable, Sequence

from build_support import native

_CLANG = ["clang++"]
# Scope checks would keep every vector of every inlined function in memory, and compile for long.
_SANITIZERS = [
    "-g1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-fno-sanitize-address-use-after-scope",
]


def _run(*command: object) -> None:
    if subprocess.run([str(part) for part in command]).returncode:
        raise SystemExit(f"{command[0]} failed; its messages are above.")


def _test(build: native.Build, rounds: int, launcher: Sequence[str] = ()) -> None:
    program = build.core_tests()
    build.run()
    _run(*launcher, program, rounds)


def _instrumented(name: str, flags: Sequence[str]) -> native.Build:
    """Such a build is slow, so it leaves out the kernels that could not run here."""
    return native.Build(native.ROOT / "build" / name, flags, isa_count=native.count_runnable_isas())


def sanitize(effort: int) -> None:
    """Under ASan and UBSan."""
    _test(_instrumented("sanitized", ["-O1", *_SANITIZERS]), 40 * effort)


def fuzz(effort: int) -> None:
    """libFuzzer on the equation parser, on every op's validation, and on the calls that pass it."""
    # Clang would take many minutes to optimise the kernels with all this instrumentation.
    flags = ["-O0", "-fsanitize=fuzzer-no-link", *_SANITIZERS]
    flags.append(f"-fsanitize-coverage-ignorelist={native.ROOT}/cc/fuzz/unguided.txt")
    isa_count = native.count_runnable_isas() if effort > 1 else 1
    build = native.Build(native.ROOT / "build/fuzz", flags, _CLANG, isa_count)
    fuzzers = build.fuzzers()
    build.run()
    options = ["-seed=1", "-max_len=256", "-len_control=0", "-verbosity=0", "-print_funcs=0"]
    limits = [f"-runs={200_000 * effort}", f"-max_total_time={60 * effort}", "-timeout=60"]
    for fuzzer in fuzzers:
        _run(fuzzer, *options, *limits, "-print_final_stats=1", f"-artifact_prefix={fuzzer}-")


def threads(effort: int) -> None:
    """Under TSan."""
    _test(_instrumented("threads", ["-O1", "-g1", "-fsanitize=thread"]), 12 * effort)


def clang(effort: int) -> None:
    """Built with Clang."""
    _test(native.Build(native.ROOT / "build/clang", [], _CLANG), 40 * effort)


def without_avx(effort: int) -> None:
    """The released objects, on an emulated x86-64 processor that has no AVX."""
    _test(
        native.Build(native.ROOT / "build/native"), 6 * effort, ["qemu-x86_64", "-cpu", "Nehalem"]
    )


def aarch64(effort: int) -> None:
    """Cross-compiled, on an emulated aarch64 processor."""
    build = native.Build(native.ROOT / "build/aarch64", [], ["aarch64-linux-gnu-g++"])
    _test(build, 6 * effort, ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"])


_CHECKS: dict[str, Callable[[int], None]] = {
    check.__name__: check for check in (sanitize, fuzz, threads, clang, without_avx, aarch64)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    described = " ".join(f"{name}: {check.__doc__}" for name, check in _CHECKS.items())
    parser.add_argument("checks", nargs="+", choices=_CHECKS, help=described)
    parser.add_argument("--effort", type=int, default=1, help="Multiplies the number of cases.")
    arguments = parser.parse_args()
    for name in arguments.checks:
        _CHECKS[name](arguments.effort)


if __name__ == "__main__":
    main()
