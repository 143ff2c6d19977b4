"""Says how the C++ and CUDA code is compiled and linked."""

from __future__ import annotations

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from build_support import cuda, steps
from build_support.tensorflow_installation import TensorFlow

ROOT = Path(__file__).resolve().parent.parent
CUDA_MODULE = "cuda_core.so"

_FLAGS = runpy.run_path(str(ROOT / "build_support/flags.bzl"))
_STANDARD, *_COMMON_FLAGS = _FLAGS["COMMON_FLAGS"]

# These files of cc/tf spend nearly all their time on the same headers of TensorFlow, so they are
# compiled as one. Their private names must therefore differ.
_COMPILED_TOGETHER = ("auto_clustering.cc", "cpu_kernels.cc", "op_definitions.cc", "xla_kernels.cc")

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


def sources(folder: str, pattern: str = "**/*.cc") -> list[Path]:
    return sorted((ROOT / folder).glob(pattern))


def _matching(patterns: Sequence[str]) -> list[Path]:
    return sorted(file for pattern in patterns for file in ROOT.glob(pattern))


def _kernel_sources(isa: str) -> list[Path]:
    host = _matching(_FLAGS["CPU_HOST_SOURCES"])
    patterns = _FLAGS["EXTENSION_SOURCES"].get(isa, _FLAGS["CPU_KERNEL_SOURCES"])
    return [file for file in _matching(patterns) if file not in host]


def cuda_sources() -> list[Path]:
    return _matching(_FLAGS["CUDA_SOURCES"])


def count_runnable_isas() -> int:
    """With the tile instructions emulated, amx_bf16 runs wherever avx512_bf16 does."""
    # Linux names a processor's features as the compiler's flags do, but for underscores.
    features = {f"-m{word}" for word in Path("/proc/cpuinfo").read_text().replace("_", "").split()}
    return sum(
        all(flag in features for flag in flags if flag.startswith("-m"))
        for flags in _FLAGS["X86_INSTRUCTION_SETS"].values()
    )


def _emulation_flags(isa: str) -> list[str]:
    shim = ["-include", str(ROOT / "cc/tests/emulated_avx512.h"), "-Wno-psabi", "-O1"]
    bf16 = ["-DTF_FUSED_EMULATE_BF16"] * isa.endswith("bf16")
    defines = [flag for flag in _FLAGS["X86_INSTRUCTION_SETS"][isa] if flag.startswith("-D")]
    return [*_FLAGS["X86_INSTRUCTION_SETS"]["avx2"], *shim, *bf16, *defines]


def python_flags() -> list[str]:
    import pybind11

    return ["-O1", f"-isystem{pybind11.get_include()}", f"-isystem{_python_headers()}"]


class Build:
    """Collects targets for one build folder, then runs them."""

    def __init__(
        self,
        folder: Path,
        extra_flags: Sequence[str] = (),
        compiler: Sequence[str] = (),
        isa_count: int | None = None,
        emulate_avx512: bool = False,
    ) -> None:
        """`isa_count` keeps only that many instruction sets, from the oldest.

        With `emulate_avx512`, which needs Clang, all of them run on a processor with AVX2.
        """
        self._isa_count = isa_count
        self._emulate_avx512 = emulate_avx512
        self.folder = folder.resolve()
        self._compiler = find_compiler(compiler)
        self._strict = os.environ.get("TF_FUSED_WERROR") == "1"
        self._extra_flags = [*["-Werror"] * self._strict, *extra_flags]
        self._steps: dict[Path, steps.Step] = {}

    def op_library(self, tensorflow: TensorFlow, toolkit: cuda.Toolkit | None = None) -> Path:
        objects = self.op_objects(tensorflow, with_cuda=toolkit is not None)
        if toolkit:
            return self.link_ops(objects + self.cuda_kernels(toolkit), toolkit.link_flags)
        return self.link_ops(objects, [])

    def op_objects(self, tensorflow: TensorFlow, with_cuda: bool) -> list[Path]:
        """All of the op library but the CUDA kernels."""
        flags = [
            "-O2",
            *(f"-isystem{tensorflow.root / folder}" for folder in _FLAGS["TENSORFLOW_HEADERS"]),
            *(f"-D{define}" for define in _FLAGS["TENSORFLOW_DEFINES"]),
            # A new TensorFlow in the same place must cause a rebuild.
            f"-DTF_FUSED_BUILT_FOR={tensorflow.distribution}-{tensorflow.version}",
            f"-DTF_FUSED_WITH_CUDA={int(with_cuda)}",
        ]
        *included, last = (ROOT / "cc/tf" / name for name in _COMPILED_TOGETHER)
        apart = [file for file in sources("cc/tf", "*.cc") if file not in (*included, last)]
        includes = [word for file in included for word in ("-include", str(file))]
        # The longest step comes first, so that no processor waits for it at the end.
        objects = self.compile([last], flags + includes)
        objects += self.compile(apart, flags) + self._cpu_core()
        return objects + self.compile(sources("cc/tf/cuda") if with_cuda else [], flags)

    def link_ops(self, objects: list[Path], flags: Sequence[str]) -> Path:
        # The linker takes half a minute to read a real library, only to record its name. An empty
        # one of that name does the same, and the symbols are found when TensorFlow loads us.
        for name in _FLAGS["TENSORFLOW_LIBRARIES"]:
            self.link(name, [], ["-shared", f"-Wl,-soname,{name}", "-xc", "/dev/null"])
            objects = [*objects, Path(name)]
        return self.link("ops.so", objects, ["-shared", *flags])

    def python_module(self) -> Path:
        objects = self.compile(sources("cc/python", "*.cc"), python_flags())
        return self.link("core.so", objects + self._cpu_core(), ["-shared"])

    def cuda_module(self, toolkit: cuda.Toolkit, architecture: str) -> Path:
        """The CUDA kernels for Python, without TensorFlow, and for one kind of card."""
        objects = self.compile(sources("cc/python/cuda"), [*python_flags(), *toolkit.include_flags])
        objects += [*self.descriptions(), *self.cuda_kernels(toolkit, architecture)]
        return self.link(CUDA_MODULE, objects, ["-shared", *toolkit.link_flags])

    def core_tests(self) -> Path:
        own = self.compile(sources("cc/tests", "*.cc"), []) + self._amx_emulator()
        return self.link("core_test", own + self._cpu_core(), [])

    def amx_tests(self, on_avx2: bool = False) -> Path:
        """With `on_avx2`, Clang builds the AMX kernels anew, and they extend those of AVX2."""
        own = self.compile([ROOT / f"cc/tests/{name}.cc" for name in ("examples", "harness")], [])
        objects = [*own, *self._amx_emulator(), *self._cpu_core()]
        test = ROOT / "cc/tests/amx/amx_test.cc"
        if not on_avx2:
            objects += self.compile([test], self._kernel_flags("amx_bf16"), "amx_bf16")
            return self.link("amx_test", objects, [])
        flags = [*_emulation_flags("amx_bf16"), "-UTF_FUSED_EXTENDS", "-DTF_FUSED_EXTENDS=avx2"]
        files = [*_kernel_sources("amx_bf16"), test]
        emulated = self.compile(files, ["-DTF_FUSED_ISA=amx_bf16", *flags], "on_avx2", ["clang++"])
        # They come before all AVX-512 code, of which the linker must not give them a copy.
        older = [path for path in objects if not path.parts[0].startswith(("avx512", "amx"))]
        newer = [path for path in objects if path.parts[0].startswith("avx512")]
        return self.link("amx_test_on_avx2", older + emulated + newer, [])

    def amx_emulator_library(self) -> Path:
        """Preloaded, it lets any program's AMX kernels run on a processor without AMX."""
        return self.link("amx_emulator.so", self._amx_emulator(), ["-shared"])

    def fuzzer(self, name: str) -> Path:
        own = self.compile([ROOT / f"cc/fuzz/{name}.cc"], [])
        return self.link(name, own + self._cpu_core(), ["-fsanitize=fuzzer"])

    def seed_writer(self) -> Path:
        names = "fuzz/write_seeds", "tests/examples", "tests/harness"
        own = self.compile([ROOT / f"cc/{name}.cc" for name in names], [])
        return self.link("write_seeds", own + self._cpu_core(), [])

    def run(self) -> None:
        if not steps.run(list(self._steps.values()), self.folder):
            raise SystemExit("tf_fused failed to compile; the compiler's messages are above.")

    def descriptions(self) -> list[Path]:
        """The part of the core that no device owns."""
        return self.compile(_matching(_FLAGS["DESCRIPTION_SOURCES"]), ["-O2"])

    def cuda_kernels(self, toolkit: cuda.Toolkit, only: str | None = None) -> list[Path]:
        """Beside each object lies a `.log` with its kernels' registers and spills."""
        command = [*toolkit.command(self._compiler, _COMMON_FLAGS, self._strict, only), f"-I{ROOT}"]
        return [self._add_compile(command, file, "cuda", logged=True) for file in cuda_sources()]

    def compile(
        self, files: list[Path], flags: list[str], variant: str = "", compiler: Sequence[str] = ()
    ) -> list[Path]:
        command = [*(compiler or self._compiler), _STANDARD, *flags, *_COMMON_FLAGS, f"-I{ROOT}"]
        return [self._add_compile([*command, *self._extra_flags], file, variant) for file in files]

    def link(self, name: str, objects: list[Path], flags: list[str]) -> Path:
        command = [*self._compiler, "-pthread", "-Wl,--no-as-needed", *self._extra_flags]
        text = shlex.join([*command, *map(str, objects), *flags, "-o", name])
        self._steps[Path(name)] = steps.Step(Path(name), objects, text)
        return self.folder / name

    def _cpu_core(self) -> list[Path]:
        x86 = subprocess.check_output([*self._compiler, "-dumpmachine"]).startswith(b"x86_64")
        isas = list(_FLAGS["X86_INSTRUCTION_SETS"])[: self._isa_count if x86 else 1]
        count = f"-DTF_FUSED_ISA_COUNT={len(isas)}"
        host = _matching(_FLAGS["CPU_HOST_SOURCES"])
        emulates = ["-DTF_FUSED_EMULATE_AVX512"] * self._emulate_avx512
        objects = self.descriptions() + self.compile(host, ["-O2", count, *emulates])
        for isa in isas:
            objects += self.compile(_kernel_sources(isa), self._kernel_flags(isa), variant=isa)
        return objects

    def _kernel_flags(self, isa: str) -> list[str]:
        flags = _FLAGS["X86_INSTRUCTION_SETS"][isa]
        if self._emulate_avx512 and "-mavx512f" in flags:
            flags = _emulation_flags(isa)
        return ["-O2", f"-DTF_FUSED_ISA={isa}", *flags]

    def _amx_emulator(self) -> list[Path]:
        return self.compile([ROOT / "cc/tests/amx/emulator.cc"], ["-O2"])

    def _add_compile(
        self, command: list[str], source: Path, variant: str, logged: bool = False
    ) -> Path:
        target = Path(variant, source.relative_to(ROOT).with_suffix(".o"))
        files = ["-MMD", "-MF", f"{target}.d", "-c", str(source), "-o", str(target)]
        text = shlex.join([*command, *files])
        if logged:
            log = shlex.quote(str(target.with_suffix(".log")))
            text += f" 2>{log} || {{ cat {log}; false; }}"
        self._steps[target] = steps.Step(target, [source], text, lists_headers=True)
        return target
