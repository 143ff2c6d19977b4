"""Reads what nvcc has made of the kernels."""

import importlib.metadata
import os
import re
import subprocess

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?([^;]*);", re.M)


def _program(name):
    """Not every toolkit has these two, so they come from NVIDIA's packages for pip."""
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    return next(file.locate() for file in files if file.name == name)


def kernels_in(path, architecture):
    """By mangled name, each kernel's instructions by their addresses."""
    listing = subprocess.check_output(
        [_program("cuobjdump"), "-sass", "-arch", architecture, path],
        env={**os.environ, "NVDISASM_PATH": str(_program("nvdisasm").parent)},
        text=True,
    )
    return {
        text.split()[0]: {int(at, 16): code for at, code in _INSTRUCTION.findall(text)}
        for text in listing.split("Function : ")[1:]
    }


def loops_of(instructions):
    """The opcodes from the target of each backward branch to that branch."""
    for end, code in instructions.items():
        branch = re.match(r"BRA\b.*0x([0-9a-f]+)", code)
        if branch and int(branch[1], 16) < end:
            inside = (x for at, x in instructions.items() if int(branch[1], 16) <= at <= end)
            yield [re.match(r"\w+", x)[0] for x in inside]
