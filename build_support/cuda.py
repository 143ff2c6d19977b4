"""Finds a CUDA toolkit, and says how to compile and link with it."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from build_support import tensorflow_installation

ARCHITECTURES = ("sm_80", "sm_90")

_SWITCH = "TF_FUSED_CUDA"
_ARCHITECTURE_LIST = "TF_FUSED_CUDA_ARCHS"
_OLDEST_MAJOR = 12
_OLDEST_CAPABILITY = (8, 0)
# TensorFlow's wheels are built with this one, so a driver that runs them runs it too.
_PREFERRED_MAJOR = 12
# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY_ATTRIBUTES = (75, 76)


class _UnusableError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: tuple[int, int]
    include_flags: Sequence[str]
    link_flags: Sequence[str]
    architectures: Sequence[str] = ARCHITECTURES

    def command(
        self, host: Sequence[str], host_flags: Sequence[str], strict: bool, only: str | None = None
    ) -> list[str]:
        """`only` names one architecture to build for, in place of all."""
        # Other cards compile the PTX when they load it.
        code = [only] if only else [*self.architectures, "compute_80"]
        return [
            self.nvcc,
            f"-ccbin={host[-1]}",
            "-std=c++17",
            "-O2",
            "--expt-relaxed-constexpr",
            "--extended-lambda",
            # Only the FMAs that are written out, so that every kernel gets the same logits.
            "-fmad=false",
            f"-gencode=arch=compute_80,code=[{','.join(code)}]",
            "-Xfatbin=-compress-all",
            "-Xptxas=-v",
            f"-Xcompiler={','.join([*host_flags, *['-Werror'] * strict])}",
            *["-Werror=all-warnings"] * strict,
        ]


def find_toolkit(host: Sequence[str], required: bool = False) -> Toolkit | None:
    """The toolkit to build with, given the C++ compiler. None means a build for the CPU alone."""
    switch = "1" if required else os.environ.get(_SWITCH, "")
    if switch not in ("", "0", "1"):
        raise SystemExit(f"{_SWITCH} is {switch!r}, but must be 1, 0 or unset.")
    if switch == "0":
        return None
    requested = _requested_architectures()
    is_forced = switch == "1" or bool(requested)
    cards = [] if is_forced else visible_capabilities()
    if not is_forced and (why := _why_not_wanted(cards)):
        print(f"{why}, so tf_fused is built for the CPU alone. {_SWITCH}=1 overrides that.")
        return None
    toolkits, reasons = [], []
    for nvcc in _candidates():
        try:
            toolkits.append(_probe(nvcc, host))
        except (_UnusableError, OSError) as error:
            reasons.append(f"{nvcc} cannot be used: {error}")
    if toolkits:
        toolkits.sort(key=lambda toolkit: toolkit.version[0] != _PREFERRED_MAJOR)
        return _for_request(toolkits, requested) if requested else _for_cards(toolkits[0], cards)
    why = "\n".join(reasons) or "No nvcc was found on the PATH or in /usr/local/cuda*."
    if is_forced:
        raise SystemExit(
            f"{why}\nThe CUDA kernels need CUDA {_OLDEST_MAJOR} or newer. Install it, or name its "
            "folder in CUDA_HOME."
        )
    print(f"{why}\nBuilding tf_fused for the CPU alone.")
    return None


def visible_capabilities() -> list[tuple[int, int]] | None:
    """The compute capability of each visible card. None if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, card, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    capabilities = []
    for number in range(count.value):
        failures = [driver.cuDeviceGet(ctypes.byref(card), number)] + [
            driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, card)
            for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True)
        ]
        if not any(failures):
            capabilities.append((major.value, minor.value))
    return capabilities


def visible_architecture() -> str | None:
    """That of the first visible card, such as "sm_90". None if there is no usable one."""
    return next(map(_architecture, visible_capabilities() or ()), None)


def _architecture(capability: tuple[int, int]) -> str:
    return "sm_{}{}".format(*capability)


def _requested_architectures() -> list[str]:
    """Those that the environment lists, oldest first and each once."""
    text = os.environ.get(_ARCHITECTURE_LIST, "").strip()
    if not text:
        return []
    capabilities = set()
    for entry in re.findall(r"[^,;\s]+", text) or [text]:
        digits = re.fullmatch(r"(?:sm_)?([1-9][0-9]?)\.?([0-9])", entry)
        if not digits:
            raise SystemExit(
                f"{_ARCHITECTURE_LIST} holds {entry!r}, which is no compute capability. It must be "
                "a list such as 80,89,90, and 8.0 or sm_80 may stand for 80."
            )
        capability = int(digits[1]), int(digits[2])
        if capability < _OLDEST_CAPABILITY:
            raise SystemExit(
                f"{_ARCHITECTURE_LIST} holds {entry!r}, but the CUDA kernels need "
                f"{_architecture(_OLDEST_CAPABILITY)} or later. Leave it out: on an older card "
                "tf_fused runs stock TensorFlow."
            )
        capabilities.add(capability)
    return list(map(_architecture, sorted(capabilities)))


def _known_architectures(toolkit: Toolkit) -> list[str]:
    listing = subprocess.check_output([toolkit.nvcc, "--list-gpu-code"], text=True)
    return re.findall(r"\bsm_\d+\b", listing)


def _for_request(toolkits: Sequence[Toolkit], requested: Sequence[str]) -> Toolkit:
    """The first toolkit that knows all the requested architectures."""
    reasons = []
    for toolkit in toolkits:
        known = _known_architectures(toolkit)
        if not (unknown := [name for name in requested if name not in known]):
            return dataclasses.replace(toolkit, architectures=requested)
        release = "{}.{}".format(*toolkit.version)
        reasons.append(
            f"{toolkit.nvcc} (CUDA {release}) does not know {', '.join(unknown)}, only "
            f"{', '.join(known)}."
        )
    raise SystemExit(
        "\n".join(reasons) + f"\nChange {_ARCHITECTURE_LIST}, or name a later toolkit's folder in "
        "CUDA_HOME. A later card that is left out compiles the library's PTX when it loads it."
    )


def _why_not_wanted(cards: list[tuple[int, int]] | None) -> str | None:
    if cards is None and not tensorflow_installation.has_cuda_packages():
        return "This machine has neither NVIDIA's driver nor TensorFlow's CUDA packages"
    if cards and max(cards) < _OLDEST_CAPABILITY:
        return "The CUDA kernels need a later card than any that is visible"
    return None


def _for_cards(toolkit: Toolkit, cards: list[tuple[int, int]] | None) -> Toolkit:
    """A card that is newer than the toolkit gets no code of its own."""
    if not cards:
        return toolkit
    known = _known_architectures(toolkit)
    fit = (_architecture(card) for card in sorted(set(cards)) if card >= _OLDEST_CAPABILITY)
    own = [name for name in fit if name in known]
    return dataclasses.replace(toolkit, architectures=own or ARCHITECTURES[:1])


def _candidates() -> list[str]:
    if home := os.environ.get("CUDA_HOME"):
        return [str(Path(home, "bin/nvcc"))]
    found = [shutil.which("nvcc"), *sorted(Path("/usr/local").glob("cuda*/bin/nvcc"), reverse=True)]
    return list(dict.fromkeys(os.path.realpath(path) for path in found if path))


def _probe(nvcc: str, host: Sequence[str]) -> Toolkit:
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.(\d+)", banner)
    if not release or int(release[1]) < _OLDEST_MAJOR:
        raise _UnusableError(f"it is not CUDA {_OLDEST_MAJOR} or newer")
    # Each release accepts only some host compilers. Its verbose output names its own folders.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text("#include <cmath>\nint main() {}\n")
        command = [nvcc, "-v", f"-ccbin={host[-1]}", "-std=c++17", "-arch=sm_80", "probe.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if not line.startswith("#$")]
        raise _UnusableError("\n".join(lines[-5:]))

    def folders(variable: str, flag: str) -> list[str]:
        words = shlex.split(" ".join(re.findall(rf"^#\$ {variable}=(.*)", done.stderr, re.M)))
        return [word.removeprefix(flag) for word in words if word.startswith(flag)]

    return Toolkit(
        nvcc,
        (int(release[1]), int(release[2])),
        [f"-isystem{folder}" for folder in folders("INCLUDES", "-I")],
        # A runtime of our own, hidden from TensorFlow's, lets the library load without a driver.
        [
            *(f"-L{folder}" for folder in folders("LIBRARIES", "-L")),
            *("-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"),
        ],
    )
