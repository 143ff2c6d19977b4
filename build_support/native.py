"""Compiles the C++ code with ninja, which runs in parallel and rebuilds only what changed."""

from __future__ import annotations

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from build_support.tensorflow_installation import TensorFlow

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "cc/core/cpu/kernels"

_FLAGS = runpy.run_path(str(ROOT / "build_support/flags.bzl"))
_COMMON_FLAGS = [*_FLAGS["COMMON_FLAGS"], f"-I{ROOT}"]

_COMPILER_CHECK = """
#include <charconv>
int main() { double x; return std::from_chars("1", "1" + 0, x).ptr == nullptr; }
"""
_HOW_TO_INSTALL = (
    "Install g++ 11 or newer (Debian and Ubuntu: apt install g++; Fedora: dnf install gcc-c++; "
    "conda: conda install cxx-compiler), or name a compiler in the CXX environment variable."
)


def find_compiler(given: Sequence[str] = ()) -> list[str]:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise SystemExit("tf_fused runs on Linux only, on x86-64 or aarch64.")
    named = list(given) or shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["g++"], ["c++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        tried = ", ".join(command[0] for command in candidates)
        raise SystemExit(
            f"tf_fused needs a C++ compiler and found none ({tried}). {_HOW_TO_INSTALL}"
        )
    check = [*compiler, "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    if subprocess.run(check, input=_COMPILER_CHECK, text=True, capture_output=True).returncode:
        raise SystemExit(f"{compiler[0]} cannot compile tf_fused's C++17. {_HOW_TO_INSTALL}")
    return compiler


def _python_headers() -> str:
    folder = sysconfig.get_path("include")
    if not Path(folder, "Python.h").exists():
        raise SystemExit(
            "tf_fused needs Python's C headers. Install them (Debian and Ubuntu: apt install "
            "python3-dev; Fedora: dnf install python3-devel)."
        )
    return folder


def _sources(folder: str) -> list[Path]:
    return sorted((ROOT / folder).rglob("*.cc"))


def _escape(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class Build:
    """Collects targets for one build folder, then runs them."""

    def __init__(
        self, folder: Path, extra_flags: Sequence[str] = (), compiler: Sequence[str] = ()
    ) -> None:
        self._folder = folder.resolve()
        self._compiler = find_compiler(compiler)
        strict = ["-Werror"] if os.environ.get("TF_FUSED_WERROR") == "1" else []
        self._extra_flags = [*strict, *extra_flags]
        self._statements: list[str] = []
        self._core = self._compile_core()

    def op_library(self, tensorflow: TensorFlow) -> Path:
        flags = [
            "-O2",
            *(f"-isystem{tensorflow.root / folder}" for folder in _FLAGS["TENSORFLOW_HEADERS"]),
            *(f"-D{define}" for define in _FLAGS["TENSORFLOW_DEFINES"]),
            # A new TensorFlow in the same place must cause a rebuild.
            f"-DTF_FUSED_BUILT_FOR={tensorflow.distribution}-{tensorflow.version}",
        ]
        # The linker takes half a minute to read a real library, only to record its name. An empty
        # one of that name does the same, and the symbols are found when TensorFlow loads us.
        for name in _FLAGS["TENSORFLOW_LIBRARIES"]:
            self._link(name, [], ["-shared", f"-Wl,-soname,{name}", "-xc", "/dev/null"])
        stubs = map(Path, _FLAGS["TENSORFLOW_LIBRARIES"])
        objects = [*self._compile(_sources("cc/tf"), flags), *self._core, *stubs]
        return self._link("ops.so", objects, ["-shared"])

    def python_module(self) -> Path:
        import pybind11

        flags = ["-O1", f"-isystem{pybind11.get_include()}", f"-isystem{_python_headers()}"]
        objects = self._compile(_sources("cc/python"), flags)
        return self._link("core.so", objects + self._core, ["-shared"])

    def core_tests(self) -> Path:
        return self._link("core_test", self._compile(_sources("cc/tests"), []) + self._core, [])

    def fuzzers(self) -> list[Path]:
        return [
            self._link(own.stem, [own, *self._core], ["-fsanitize=fuzzer"])
            for own in self._compile(_sources("cc/fuzz"), [])
        ]

    def run(self) -> None:
        import ninja

        rules = [
            "rule compile",
            "  command = $compiler -MMD -MF $out.d -c $in -o $out",
            "  description = $in $variant",
            "  depfile = $out.d",
            "  deps = gcc",
            "rule link",
            "  command = $compiler $in $libraries -o $out",
            "  description = $out",
        ]
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "build.ninja").write_text("\n".join([*rules, *self._statements, ""]))
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        if subprocess.run([program, "-C", str(self._folder), "-j", jobs]).returncode:
            raise SystemExit("tf_fused failed to compile; the compiler's messages are above.")

    def _compile_core(self) -> list[Path]:
        shared = [source for source in _sources("cc/core") if source.parent != KERNELS]
        objects = self._compile(shared, ["-O2"])
        x86 = subprocess.check_output([*self._compiler, "-dumpmachine"]).startswith(b"x86_64")
        for name, flags in (_FLAGS["X86_INSTRUCTION_SETS"] if x86 else {"baseline": []}).items():
            kernel_flags = ["-O2", f"-DTF_FUSED_ISA={name}", *flags]
            objects += self._compile(sorted(KERNELS.glob("*.cc")), kernel_flags, variant=name)
        return objects

    def _command(self, flags: Iterable[str]) -> str:
        return shlex.join([*self._compiler, *flags, *self._extra_flags]).replace("$", "$$")

    def _compile(self, sources: list[Path], flags: list[str], variant: str = "") -> list[Path]:
        objects = [Path(variant, source.relative_to(ROOT).with_suffix(".o")) for source in sources]
        for source, target in zip(sources, objects, strict=True):
            self._statements += [
                f"build {_escape(target)}: compile {_escape(source)}",
                f"  compiler = {self._command([*_COMMON_FLAGS, *flags])}",
                f"  variant = {variant}",
            ]
        return objects

    def _link(self, name: str, objects: list[Path], libraries: list[str]) -> Path:
        self._statements += [
            f"build {name}: link {' '.join(map(_escape, objects))}",
            f"  compiler = {self._command(['-pthread', '-Wl,--no-as-needed'])}",
            f"  libraries = {shlex.join(libraries).replace('$', '$$')}",
        ]
        return self._folder / name
