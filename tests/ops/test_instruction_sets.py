"""The kernels of every instruction set. One that this machine lacks shows as skipped."""

import ctypes
import os
import platform
import subprocess
from pathlib import Path

import checks
import numpy as np
import pytest
import tensorflow as tf

import tf_fused

INFO = tf_fused.build_info()
# What Linux calls the features that each one needs.
NEEDS = {
    "baseline": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avx512_bf16": {"avx512_bf16"},
    "amx_bf16": {"avx512_bf16", "amx_tile", "amx_bf16"},
}
KERNEL_TESTS = ["-m", "pytest", "-q", "-x", "-n0", "-m", "kernels", "-p", "no:cacheprovider"]
# Stock ops do not depend on our instruction set.
OF_KERNELS = "not reference"
OF_BFLOAT16_KERNELS = "not reference and not (-float or [float)"


@pytest.mark.kernels
def test_the_cap_decides_the_instruction_set():
    cap = os.environ.get("TF_FUSED_MAX_ISA")
    unasked = [isa for isa in INFO["available_isas"] if isa != "amx_bf16"]
    assert INFO["isa"] == (cap if cap in INFO["available_isas"] else unasked[-1])


def test_the_instruction_sets_are_those_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA), which a sandbox may refuse.
    if "amx_tile" in flags and ctypes.CDLL(None).syscall(158, 0x1023, 18):
        flags.remove("amx_tile")
    assert INFO["available_isas"] == [isa for isa in NEEDS if NEEDS[isa] <= flags]


@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa for isa in NEEDS if isa != INFO["isa"]])
def test_the_kernel_tests_pass_under(isa):
    if isa not in INFO["available_isas"]:
        pytest.skip(f"this processor lacks {isa}")
    # If both give the other types to the kernels of avx512, those have just been tested.
    chosen = OF_KERNELS if {isa, INFO["isa"]} & {"baseline", "avx2"} else OF_BFLOAT16_KERNELS
    assert " passed" in checks.output_of(*KERNEL_TESTS, "-k", chosen, TF_FUSED_MAX_ISA=isa)


@pytest.mark.release
@pytest.mark.skipif(INFO["available_isas"][-1] != "avx512_bf16", reason="AMX alone is emulated")
def test_the_kernel_tests_pass_on_emulated_amx(tmp_path):
    build = (
        "import sys, pathlib; from build_support import native; "
        "b = native.Build(pathlib.Path(sys.argv[1])); b.amx_emulator_library(); b.run()"
    )
    checks.output_of("-c", build, tmp_path)
    emulated = {"LD_PRELOAD": str(tmp_path / "amx_emulator.so"), "TF_FUSED_MAX_ISA": "amx_bf16"}
    ask = "import tf_fused; print(tf_fused.build_info()['isa'])"
    assert checks.output_of("-c", ask, **emulated).split() == ["amx_bf16"]
    # The emulator needs SIGILL for itself.
    arguments = [*KERNEL_TESTS, "-k", OF_BFLOAT16_KERNELS, "-p", "no:faulthandler"]
    assert " passed" in checks.output_of(*arguments, **emulated)


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [20, 300], ids=["one thread", "several threads"])
def test_our_products_can_alternate_with_stock_ones(rows):
    """With AMX both configure the tiles of the same threads, and oneDNN has shapes of its own."""
    random = np.random.default_rng(0)
    # Their products are small integers, which bfloat16 holds exactly.
    a, b = random.integers(-1, 2, (rows, 200)), random.integers(-1, 2, (200, 41))
    x, y = checks.as_tensor(a, tf.bfloat16), checks.as_tensor(b, tf.bfloat16)
    for _ in range(5):
        for result in (tf.matmul(x, y), tf_fused.einsum("ij,jk->ik", x, y)):
            np.testing.assert_array_equal(checks.as_float64(result), a @ b)


@pytest.mark.slow
def test_an_unknown_cap_is_refused():
    done = checks.run_python("-c", "import tf_fused", TF_FUSED_MAX_ISA="sse9")
    assert "TF_FUSED_MAX_ISA is 'sse9', but must be baseline, avx2, avx512" in done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_the_bytes_of_amx_disassemble_as_the_instructions_that_they_stand_for(tmp_path):
    """The emulator decodes the same bytes, so it could share a mistake that binutils would not."""
    calls = {
        "Configure(kWholeTiles)": "ldtilecfg (%rax)",
        "PresentConfiguration()": "sttilecfg (%rax)",
        "Release()": "tilerelease",
        "Clear<3>()": "tilezero %tmm3",
        "LoadTile<4>(p, 9)": "tileloadd (%rax,%rdx,4),%tmm4",
        "StreamTile<7>(p, 9)": "tileloaddt1 (%rax,%rdx,4),%tmm7",
        "SaveTile<1>(p, 9)": "tilestored %tmm1,(%rax,%rdx,4)",
        "AddProduct<2, 5, 6>()": "tdpbf16ps %tmm6,%tmm5,%tmm2",
    }
    source = f"""#include "cc/core/cpu/extensions/amx/instructions.h"
        using namespace tf_fused::cpu::amx;
        void All(void* p) {{ {"; ".join(calls)}; }}"""
    command = ["g++", "-std=c++17", "-O2", f"-I{checks.ROOT}", "-xc++", "-c", "-", "-o", "all.o"]
    subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    listing = subprocess.check_output(["objdump", "-d", "all.o"], text=True, cwd=tmp_path)
    instructions = [" ".join(line.split("\t")[-1].split()) for line in listing.splitlines()]
    assert [x for x in instructions if "tile" in x or "tmm" in x] == list(calls.values())
