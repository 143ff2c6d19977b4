"""The kernels of every instruction set. One that this machine lacks shows as skipped."""

import os
from pathlib import Path

import checks
import pytest

import tf_fused

INFO = tf_fused.build_info()
# What Linux calls the features that each one needs.
NEEDS = {
    "baseline": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avx512_bf16": {"avx512_bf16"},
}


@pytest.mark.kernels
def test_the_cap_decides_the_instruction_set():
    cap = os.environ.get("TF_FUSED_MAX_ISA")
    assert INFO["isa"] == (cap if cap in INFO["available_isas"] else INFO["available_isas"][-1])


def test_the_instruction_sets_are_those_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert INFO["available_isas"] == [isa for isa in NEEDS if NEEDS[isa] <= flags]


@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa for isa in NEEDS if isa != INFO["isa"]])
def test_the_kernel_tests_pass_under(isa):
    if isa not in INFO["available_isas"]:
        pytest.skip(f"this processor lacks {isa}")
    arguments = ["-m", "pytest", "-q", "-x", "-n0", "-m", "kernels", "-p", "no:cacheprovider"]
    # Stock ops do not depend on our instruction set.
    chosen = "not reference"
    if not {isa, INFO["isa"]} & {"baseline", "avx2"}:
        # Both give the other types to the kernels of avx512, so those have just been tested.
        chosen += " and not (-float or [float)"
    arguments += ["-k", chosen]
    assert " passed" in checks.output_of(*arguments, TF_FUSED_MAX_ISA=isa)


@pytest.mark.slow
def test_an_unknown_cap_is_refused():
    done = checks.run_python("-c", "import tf_fused", TF_FUSED_MAX_ISA="sse9")
    assert "TF_FUSED_MAX_ISA is 'sse9', but must be baseline, avx2, avx512" in done.stderr
