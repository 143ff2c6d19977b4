"""That the emulator can fail, and that it reads the matrix instructions as NVIDIA's CuTe does."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

from build_support import cuda, native
from tools import emulated

HERE = Path(__file__).resolve().parent

FAULTS = [
    emulated.Mutation(
        "missing_barrier",
        "product_tiles.cu",
        "pipeline.cuh",
        "  WaitForCopies();\n  SyncBlock();\n",
        "  WaitForCopies();\n",
    ),
    emulated.Mutation(
        "swapped_lanes",
        "product_tiles.cu",
        "tile.cuh",
        "tile.At(row + Lane() % 8, column)",
        "tile.At(row + (Lane() < 2 ? 1 - Lane() : Lane() % 8), column)",
    ),
]


def run_with(folder, program):
    path = os.pathsep.join(map(str, (folder, HERE, HERE.with_name("support"))))
    environment = {**os.environ, **emulated.environment(), "PYTHONPATH": path}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_fails_a_test(fault):
    program = """
import cases, row_makers
cases.assert_matches_oracle(row_makers.einsum("ik,kj->ij", (40, 200), (200, 40)), "float16")
"""
    assert run_with(emulated.build(), program).returncode == 0
    last_line = run_with(emulated.build(fault), program).stderr.splitlines()[-1]
    assert last_line.startswith("AssertionError") and last_line.endswith(("a race", "is wrong"))


@pytest.mark.parametrize("depth", [16, 15], ids=["asynchronous", "plain"])
def test_a_read_out_of_bounds_is_caught(depth):
    program = f"""
import device
short = device.Array("float16", (15, {depth}))
short.shape = (16, {depth})
device.run("Einsum", {{"a": short, "b": short, "equation": "ik,jk->ij"}})
"""
    assert "heap-buffer-overflow" in run_with(emulated.build(), program).stderr


def test_the_fragment_layouts_are_those_of_cute(tmp_path):
    cutlass = importlib.metadata.distribution("nvidia-cutlass")
    headers = cutlass.locate_file("cutlass_library/source/include")
    compiler = native.find_compiler()
    toolkit = cuda.find_toolkit(compiler, required=True)
    # CUDA 13 moved the headers of its C++ library into a folder of their own.
    includes = [flag + folder for flag in toolkit.include_flags for folder in ("", "/cccl")]
    flags = ["-std=c++17", f"-I{native.ROOT}", f"-isystem{headers}", *includes]
    program = tmp_path / "check_layouts"
    subprocess.run([*compiler, *flags, HERE / "check_layouts.cc", "-o", program], check=True)
    assert subprocess.check_output([program], text=True) == "1536 agree, 0 differ\n"
