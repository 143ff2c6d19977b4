"""The backend that the user has asked for."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_NAMES = ("auto", "native", "reference")
_VARIABLE = "TF_FUSED_BACKEND"

# The open `backend` blocks of all threads, oldest first. Threads may leave theirs in any order.
_open_blocks: dict[object, str] = {}


def _checked(name: str, source: str) -> str:
    if name not in _NAMES:
        raise ValueError(f"{source} is {name!r}, but must be one of {', '.join(_NAMES)}")
    return name


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Chooses, for the whole process, what ops that are called or traced in this block run.

    Args:
      name: "native" uses the kernels or raises. "reference" uses stock TensorFlow ops only.
        "auto" is "native", except where the device has no kernel for a call or the kernel failed
        its check on first use, and where stock ops should be faster, as with a GPU's tensor cores
        or a processor's AMX. Outside any block, the environment variable `TF_FUSED_BACKEND`
        decides, and its default is "auto".
    """
    block = object()
    _open_blocks[block] = _checked(name, "backend name")
    try:
        yield
    finally:
        del _open_blocks[block]


def current_name() -> str:
    blocks = list(_open_blocks.values())
    return blocks[-1] if blocks else _checked(os.environ.get(_VARIABLE) or "auto", _VARIABLE)


def is_native() -> bool:
    return current_name() == "native"


def is_reference() -> bool:
    return current_name() == "reference"
