"""Builds the CUDA kernels for the host, against the emulator in tests/cuda/emulator, under ASan."""

from __future__ import annotations

import dataclasses
import os
import subprocess
from pathlib import Path

from build_support import native

FOLDER = native.ROOT / "build/emulated"
_EMULATOR = "tests/cuda/emulator"
_RUNTIME = native.ROOT / _EMULATOR / "runtime.cc"
_EMULATOR_FLAGS = ["-O3", "-fcf-protection=none"]
SANITIZERS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]
_KERNEL_FLAGS = [
    *("-xc++", "-O1", "-g1", "-fno-strict-aliasing"),
    *SANITIZERS,
    # A kernel's locals stand for registers. Guarding them would keep them all in memory.
    *("--param=asan-stack=0", "-fno-sanitize-address-use-after-scope"),
]


@dataclasses.dataclass(frozen=True)
class Mutation:
    """A fault to plant: one piece of a header is replaced while one source is compiled."""

    name: str
    source: str
    header: str
    old: str
    new: str


def build(mutation: Mutation | None = None) -> Path:
    """Returns the folder that holds the Python module."""
    build = native.Build(FOLDER)
    objects = kernel_objects(build, mutation) + build.compile([_RUNTIME], _EMULATOR_FLAGS)
    runtime = f"-I{native.ROOT / _EMULATOR}"
    objects += build.compile(native.sources("cc/python/cuda"), [*native.python_flags(), runtime])
    name = Path(mutation.name if mutation else "", native.CUDA_MODULE)
    module = build.link(str(name), objects + build.descriptions(), ["-shared", *SANITIZERS])
    build.run()
    return module.parent


def kernel_objects(build: native.Build, mutation: Mutation | None = None) -> list[Path]:
    """The kernels and the emulator, but for its runtime."""
    stand_in = {"hardware.cuh": f'#include "{_EMULATOR}/hardware.h"\n'}
    flags = [_overlay("emulator", stand_in), *_KERNEL_FLAGS]
    kernels = native.cuda_sources()
    objects = []
    if mutation:
        source = native.ROOT / "cc/core/cuda" / mutation.source
        text = source.with_name(mutation.header).read_text()
        if text.count(mutation.old) != 1:
            raise ValueError(f"{mutation.header} must hold {mutation.old!r} exactly once")
        faulty = {mutation.header: text.replace(mutation.old, mutation.new)}
        # First, so that the linker keeps its copies of inline functions.
        objects += build.compile([source], [_overlay(mutation.name, faulty), *flags], mutation.name)
        kernels.remove(source)
    objects += build.compile(kernels, flags)
    emulator = [file for file in native.sources(_EMULATOR) if file != _RUNTIME]
    return objects + build.compile(emulator, _EMULATOR_FLAGS)


def environment() -> dict[str, str]:
    """What a Python process needs in order to load the module."""

    def path_of(library: str) -> str:
        command = [*native.find_compiler(), f"-print-file-name={library}"]
        return subprocess.check_output(command, text=True).strip()

    return {
        # ASan looks up the C++ library's exception functions as it starts.
        "LD_PRELOAD": os.pathsep.join(map(path_of, ("libasan.so", "libstdc++.so"))),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TF_FUSED_EMULATOR_ORDER": "forward",
    }


def _overlay(name: str, headers: dict[str, str]) -> str:
    """The flag that makes these texts stand in for headers of cc/core/cuda."""
    root = FOLDER / "overlays" / name
    for header, text in headers.items():
        path = root / "cc/core/cuda" / header
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    return f"-I{root}"
