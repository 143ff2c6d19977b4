"""Builds the core without TensorFlow, in some special way, and runs its C++ tests."""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from build_support import native

_CLANG = ["clang++"]
# Scope checks would keep every vector of every inlined function in memory, and compile for long.
_SANITIZERS = [
    "-g1",
    "-DTF_FUSED_TRAP_ON_OVERFLOW",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-fno-sanitize-address-use-after-scope",
]
_SEEDS_PER_OP = 6
_MAX_FUZZ_BYTES = 512


def _run(*command: object) -> str:
    """Shows and returns what the program printed."""
    done = subprocess.run([str(part) for part in command], stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="", flush=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed; its messages are above.")
    return done.stdout


def _test(build: native.Build, rounds: int, launcher: Sequence[str] = ()) -> None:
    program = build.core_tests()
    build.run()
    _run(*launcher, program, rounds)


def _instrumented(name: str, flags: Sequence[str]) -> native.Build:
    """Such a build is slow, so it leaves out the kernels that could not run here."""
    return native.Build(native.ROOT / "build" / name, flags, isa_count=native.count_runnable_isas())


def plain(effort: int) -> None:
    """The released objects, which an install has already compiled."""
    _test(native.Build(native.ROOT / "build/native"), 40 * effort)


def amx(effort: int) -> None:
    """AMX's traps and values, with whatever this processor lacks emulated."""
    build = native.Build(native.ROOT / "build/native")
    program = build.amx_tests(on_avx2="avx512_bf16" not in Path("/proc/cpuinfo").read_text())
    build.run()
    _run(program, 10 * effort)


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
    equations, calls = build.fuzzer("equation_fuzzer"), build.fuzzer("call_fuzzer")
    seed_writer = build.seed_writer()
    build.run()
    options = ["-seed=1", f"-max_len={_MAX_FUZZ_BYTES}", "-len_control=0", "-timeout=60"]
    options += [
        f"-runs={200_000 * effort}",
        "-verbosity=0",
        "-print_funcs=0",
        "-print_final_stats=1",
    ]
    _run(equations, *options, f"-artifact_prefix={equations}-")
    with tempfile.TemporaryDirectory() as corpus:
        _run(seed_writer, corpus, _SEEDS_PER_OP, _MAX_FUZZ_BYTES)
        require_every_op_reached(_run(calls, *options, f"-artifact_prefix={calls}-", corpus))


def require_every_op_reached(report: str) -> None:
    """More often than its seeds alone explain."""
    counts = re.findall(r"^(\w+) ran (\d+) times$", report, re.MULTILINE)
    if not counts:
        raise SystemExit("The fuzzer did not say which ops it ran.")
    if missed := [op for op, count in counts if int(count) <= _SEEDS_PER_OP]:
        raise SystemExit(f"The fuzzer hardly ever got past the validation of {', '.join(missed)}.")


def threads(effort: int) -> None:
    """Under TSan."""
    _test(_instrumented("threads", ["-O1", "-g1", "-fsanitize=thread"]), 12 * effort)


def clang(effort: int) -> None:
    """Built with Clang."""
    _test(native.Build(native.ROOT / "build/clang", [], _CLANG), 40 * effort)


def avx512(effort: int) -> None:
    """With AVX-512's intrinsics emulated, so that all kernels run on a processor with AVX2."""
    _test(native.Build(native.ROOT / "build/avx512", [], _CLANG, emulate_avx512=True), 20 * effort)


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
    check.__name__: check
    for check in (plain, amx, sanitize, fuzz, threads, clang, avx512, without_avx, aarch64)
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
