"""What the build decides and says before it compiles anything."""

import json
import shutil
import subprocess
import sys

import checks
import pytest


@pytest.fixture(autouse=True)
def _without_the_users_build_settings(monkeypatch):
    for name in ("TF_FUSED_CUDA", "TF_FUSED_CUDA_ARCHS", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)


def ask_backend(expression, python=sys.executable, **environment):
    imports = "from build_support import cuda, native, tensorflow_installation as t"
    done = checks.run_python("-c", f"{imports}; print({expression})", python=python, **environment)
    return done.stdout.strip() + done.stderr


def test_a_missing_compiler_says_what_to_install(tmp_path):
    message = ask_backend("native.find_compiler()", PATH=str(tmp_path), CXX="")
    assert "needs a C++ compiler and found none" in message
    assert "apt install g++" in message


def test_a_compiler_that_does_not_work_is_named():
    assert "false cannot compile" in ask_backend("native.find_compiler()", CXX="false")


FIND_TOOLKIT = "cuda.find_toolkit(['g++'])"


def on_machine(expression, cards=(), has_packages=False):
    """`cards` holds compute capabilities, or is None without a driver."""
    return (
        f"setattr(cuda, 'visible_capabilities', lambda: {cards}) or "
        f"setattr(t, 'has_cuda_packages', lambda: {has_packages}) or {expression}"
    )


def toolkit_with(folder, release, compiles=True, knows="sm_75 sm_80 sm_86 sm_90"):
    """An nvcc that only says what it is."""
    nvcc = folder / "bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(
        f"#!/bin/sh\necho 'release {release} {knows}'\n"
        f"echo 'unsupported GNU version' >&2\nexit {int(not compiles)}\n"
    )
    nvcc.chmod(0o755)
    return str(folder)


@pytest.mark.parametrize(
    ("cards", "has_packages", "switch", "answer"),
    [
        (None, False, "", "neither NVIDIA's driver nor TensorFlow's CUDA packages"),
        ([(7, 5)], True, "", "need a later card than any that is visible"),
        (None, True, "", "architectures=('sm_80', 'sm_90')"),
        ([], False, "", "architectures=('sm_80', 'sm_90')"),
        ([(8, 6), (7, 5), (8, 6)], False, "", "architectures=['sm_86']"),
        ([(12, 0)], False, "", "architectures=('sm_80',)"),
        ([(8, 6)], False, "1", "architectures=('sm_80', 'sm_90')"),
        (None, False, "1", "architectures=('sm_80', 'sm_90')"),
    ],
)
def test_cuda_is_built_only_where_it_is_wanted(cards, has_packages, switch, answer, tmp_path):
    expression = on_machine(FIND_TOOLKIT, cards, has_packages)
    home = toolkit_with(tmp_path, "12.5")
    assert answer in ask_backend(expression, CUDA_HOME=home, TF_FUSED_CUDA=switch)


@pytest.mark.parametrize(
    ("nvcc", "reason"),
    [
        (None, "No such file"),
        (("11.8",), "not CUDA 12 or newer"),
        (("12.4", False), "unsupported GNU version"),
    ],
)
def test_without_a_usable_nvcc_the_build_is_for_the_cpu_unless_forced(nvcc, reason, tmp_path):
    home = toolkit_with(tmp_path, *nvcc) if nvcc else str(tmp_path)
    automatic = ask_backend(on_machine(FIND_TOOLKIT), CUDA_HOME=home, TF_FUSED_CUDA="")
    assert reason in automatic and automatic.endswith("for the CPU alone.\nNone")
    forced = ask_backend(FIND_TOOLKIT, CUDA_HOME=home, TF_FUSED_CUDA="1")
    assert reason in forced and "name its folder in CUDA_HOME" in forced


def test_the_cuda_switch(tmp_path):
    home = toolkit_with(tmp_path, "13.0")
    assert ask_backend(FIND_TOOLKIT, CUDA_HOME=home, TF_FUSED_CUDA="0") == "None"
    assert "must be 1, 0 or unset" in ask_backend(FIND_TOOLKIT, TF_FUSED_CUDA="yes")


def test_cuda_12_is_preferred(tmp_path):
    found = [
        toolkit_with(tmp_path / release, release) + "/bin/nvcc" for release in ("13.0", "12.9")
    ]
    expression = f"setattr(cuda, '_candidates', lambda: {found}) or {FIND_TOOLKIT}.version"
    assert ask_backend(expression, TF_FUSED_CUDA="1") == "(12, 9)"


@pytest.mark.parametrize(
    ("listed", "code"),
    [
        ("80,89,90", "sm_80,sm_89,sm_90"),
        (" 120, 9.0;sm_89  90,12.0,", "sm_89,sm_90,sm_120"),
        # A blank list is no list, so the visible card decides.
        (" ", "sm_86"),
    ],
)
def test_the_listed_architectures_are_built_whatever_the_card(listed, code, tmp_path):
    home = toolkit_with(tmp_path, "12.9", knows="sm_80 sm_86 sm_89 sm_90 sm_120")
    expression = on_machine(f"{FIND_TOOLKIT}.command(['g++'], [], False)", [(8, 6)])
    answer = ask_backend(expression, CUDA_HOME=home, TF_FUSED_CUDA_ARCHS=listed)
    assert f"'-gencode=arch=compute_80,code=[{code},compute_80]'" in answer


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("80,ampere", "holds 'ampere', which is no compute capability"),
        ("8", "holds '8', which is no compute capability"),
        ("sm_90a", "holds 'sm_90a', which is no compute capability"),
        (",", "holds ',', which is no compute capability"),
        ("7.5,80", "holds '7.5', but the CUDA kernels need sm_80 or later"),
        ("80,89,120", "(CUDA 12.4) does not know sm_89, sm_120, only sm_75, sm_80, sm_86, sm_90"),
    ],
)
def test_a_bad_list_of_architectures_is_explained(listed, message, tmp_path):
    home = toolkit_with(tmp_path, "12.4")
    answer = ask_backend(FIND_TOOLKIT, CUDA_HOME=home, TF_FUSED_CUDA_ARCHS=listed)
    assert message in answer and "TF_FUSED_CUDA_ARCHS" in answer and "Traceback" not in answer


def test_a_list_of_architectures_demands_cuda_unless_it_is_switched_off(tmp_path):
    settings = {"CUDA_HOME": str(tmp_path), "TF_FUSED_CUDA_ARCHS": "80"}
    expression = on_machine(FIND_TOOLKIT, cards=None)
    assert "name its folder in CUDA_HOME" in ask_backend(expression, **settings)
    assert ask_backend(expression, **settings, TF_FUSED_CUDA="0") == "None"


@pytest.mark.parametrize(("listed", "version"), [("90", "(12, 4)"), ("90,120", "(13, 0)")])
def test_cuda_12_gives_way_to_a_toolkit_that_knows_the_list(listed, version, tmp_path):
    found = [
        toolkit_with(tmp_path / release, release, knows=knows) + "/bin/nvcc"
        for release, knows in (("13.0", "sm_90 sm_120"), ("12.4", "sm_90"))
    ]
    expression = f"setattr(cuda, '_candidates', lambda: {found}) or {FIND_TOOLKIT}.version"
    assert ask_backend(expression, TF_FUSED_CUDA_ARCHS=listed).startswith(version)


def test_steps_run_in_order_without_ninja(tmp_path):
    program = """
import sys
from pathlib import Path
from build_support import steps
steps._find_ninja = lambda: None
first = steps.Step(Path("in/first"), [], sys.argv[2])
second = steps.Step(Path("second"), [first.output], "cp in/first second")
print(steps.run([first, second], Path(sys.argv[1])))
"""
    assert checks.output_of("-c", program, tmp_path, "false").endswith("in/first\nFalse\n")
    assert checks.output_of("-c", program, tmp_path, "sleep 0.2; echo 7 >in/first").endswith(
        "True\n"
    )
    assert (tmp_path / "second").read_text() == "7\n"


def check_cuda(*arguments, **environment):
    return checks.run_python("-m", "tools.check_cuda", *arguments, **environment)


@pytest.mark.slow
def test_the_gpu_tests_say_why_they_are_skipped():
    arguments = ["-m", "gpu", "-n0", "-k", "bad_shape", "tests/integration/test_gpu.py"]
    output = checks.output_of("-m", "pytest", *arguments, CUDA_VISIBLE_DEVICES="-1")
    assert "2 skipped" in output
    assert "CUDA_VISIBLE_DEVICES is '-1'" in output or "built without CUDA" in output


def test_the_gpu_check_says_so_if_there_is_no_gpu():
    done = check_cuda(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "no usable GPU" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chekc"], "there is no stage 'chekc'"),
        (["--deadline=0"], "not a positive number of seconds"),
        (["--emulate", "sanitize"], "are for a GPU"),
        (["toolchain"], "needs --emulate"),
        (["build", "--architecture=sm_75"], "need sm_80 or a later"),
        (["--emulate", "--results=README.md"], "Cannot write into --results"),
    ],
)
def test_the_gpu_check_refuses_bad_arguments(arguments, message):
    done = check_cuda(*arguments)
    assert done.returncode and message in done.stderr


@pytest.fixture
def gpu_machine(tmp_path):
    """A copy of the sources, a driver that shows an sm_89 card, and tools that only take notes."""
    for folder in ("build_support", "cc", "tools"):
        shutil.copytree(checks.ROOT / folder, tmp_path / folder)
    driver = """
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* card, int number) { return *card = 0; }
int cuDeviceGetAttribute(int* value, int which, int card) { *value = which - 67; return 0; }
"""
    link = ["g++", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(link, input=driver, text=True, check=True)
    compiler = f"""#!/bin/sh
echo 'release 13.0'
while [ $# -gt 1 ]; do
  case $1 in -o) touch "$2";; -gencode*) echo "$1" >>{tmp_path}/compiled;; esac
  shift
done
"""
    # It is a worker whose one case passes, and racecheck complains all the same.
    sanitizer = f"""#!{sys.executable}
import sys
from tools.journal import Journal
journal = Journal.of_this_worker()
print("========= COMPUTE-SANITIZER")
journal.start(*journal.plan(["only"]))
journal.finish("passed")
print("========= 1 passed =========")
print("=========", "Error: Race reported" if "racecheck" in sys.argv else "ERROR SUMMARY: 0 errors")
"""
    (tmp_path / "bin").mkdir()
    for name, text in {"nvcc": compiler, "compute-sanitizer": sanitizer}.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)

    def run(*arguments):
        """The exit status, and the lines of results."""
        tools = {"CUDA_HOME": str(tmp_path), "CXX": str(tmp_path / "bin/nvcc")}
        done = check_cuda(
            *arguments, "--results=out", cwd=tmp_path, LD_LIBRARY_PATH=str(tmp_path), **tools
        )
        lines = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
        return done.returncode, [line for line in lines if "case" in line]

    pytest.importorskip("pybind11")
    return run


def test_the_gpu_check_builds_for_its_card_and_only_after_a_change(gpu_machine, tmp_path):
    source = tmp_path / "cc/core/cuda/product.cu"
    gpu_machine("build")
    compiled = (tmp_path / "compiled").read_text()
    assert set(compiled.split()) == {"-gencode=arch=compute_80,code=[sm_89]"}
    source.touch()
    gpu_machine("build")
    assert (tmp_path / "compiled").read_text() == compiled
    source.write_text(source.read_text() + "\n")
    status, lines = gpu_machine("build")
    assert (tmp_path / "compiled").read_text() != compiled
    assert status == 0 and [line["reused"] for line in lines] == [False, True, False]


def test_a_sanitizers_complaint_fails_its_stage(gpu_machine):
    status, lines = gpu_machine("sanitize")
    assert status == 1
    assert [(line["stage"], line["outcome"]) for line in lines] == [
        ("build", "passed"),
        ("memcheck", "passed"),
        ("racecheck", "passed"),
        ("racecheck", "failed"),
        ("synccheck", "passed"),
    ]
    assert "Race reported" in lines[3]["detail"]
    status, more_lines = gpu_machine("--sanitizer", "memcheck")
    assert status == 0
    assert [line["stage"] for line in more_lines[len(lines) :]] == ["build", "memcheck"]


def test_a_stage_that_never_starts_leaves_time_for_the_next(gpu_machine, tmp_path):
    program = tmp_path / "bin/compute-sanitizer"
    program.write_text('#!/bin/sh\n[ "$2" = memcheck ] && exec sleep 600\necho "No device"\n')
    gpu_machine("build")
    status, lines = gpu_machine("sanitize", "--deadline=6")
    assert status == 1
    assert [line["outcome"] for line in lines[2:]] == ["unfinished", "crashed", "crashed"]
    assert "No device" in lines[-1]["detail"]
