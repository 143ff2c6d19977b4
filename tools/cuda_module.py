"""The worker of check_cuda's build stage: builds `cuda_core` for one card, or for the emulator.

Usage: python -m tools.cuda_module (sm_NN | emulator)
"""

from __future__ import annotations

import hashlib
import sys
import sysconfig
from pathlib import Path

from build_support import cuda, native
from tools import emulated
from tools.journal import Journal

EMULATOR = "emulator"

_SOURCE_FOLDERS = ("cc/core", "cc/host", "cc/python")
_RECIPES = ("build_support/cuda.py", "build_support/native.py", "build_support/flags.bzl")


def folder_for(target: str) -> Path:
    return emulated.FOLDER if target == EMULATOR else native.ROOT / "build/gpu"


def _fingerprint(toolkit: cuda.Toolkit, architecture: str) -> str:
    """By content: copying the tree to a GPU machine changes the dates that ninja goes by."""
    digest = hashlib.sha256(
        repr((toolkit.version, architecture, sysconfig.get_config_var("SOABI"))).encode()
    )
    sources = [file for folder in _SOURCE_FOLDERS for file in native.sources(folder, "**/*.*")]
    for file in [*sources, *(native.ROOT / recipe for recipe in _RECIPES)]:
        digest.update(bytes(file.relative_to(native.ROOT)) + file.read_bytes())
    return digest.hexdigest()


def _build_for_card(architecture: str) -> bool:
    """Returns whether an earlier build would do."""
    toolkit = cuda.find_toolkit(native.find_compiler(), required=True)
    assert toolkit
    build = native.Build(folder_for(architecture))
    module = build.cuda_module(toolkit, architecture)
    stamp, fingerprint = module.with_suffix(".sha256"), _fingerprint(toolkit, architecture)
    if module.exists() and stamp.exists() and stamp.read_text() == fingerprint:
        return True
    stamp.unlink(missing_ok=True)
    build.run()
    stamp.write_text(fingerprint)
    return False


def main(target: str) -> None:
    journal = Journal.of_this_worker()
    journal.plan([target])
    journal.start(target)
    if target == EMULATOR:
        emulated.build()
        journal.finish("passed")
    else:
        journal.finish("passed", reused=_build_for_card(target))


if __name__ == "__main__":
    main(*sys.argv[1:])
