"""The example, the benchmarks and the code in the docs all run."""

import csv
import importlib.util
import re
from pathlib import Path

import checks
import pytest

import tf_fused


@pytest.mark.slow
def test_the_pretrained_t5_encoder_matches_stock_tensorflow(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The ferry left at dawn, half empty.\n\nIt rained.\n")
    example = checks.ROOT / "examples/t5_encoder.py"
    output = checks.output_of(example, "--text", text, "--rounds=1", cwd=tmp_path)
    assert "2 inputs" in output
    assert "hidden states: match" in output
    assert "bias table's gradient: match" in output
    assert re.search(r"stock +\d+ ms.*tf_fused +\d+ ms", output, re.DOTALL)


@pytest.mark.release
@pytest.mark.parametrize(
    ("program", "shape", "extra_column"),
    [
        ("attention", "2,3,20,2,8", "forward_gflops"),
        ("qkv_projection", "2,9,16,2,8", "forward_gflops"),
        ("einsum", "2,9,16,24", "forward_gflops"),
        ("block_einsum", "64,9,16", "both_ms"),
        ("gather_scatter", "3,5,2,40", "forward_gbs"),
        ("additive_scores", "2,3,5,40", "forward_gbs"),
    ],
)
def test_a_benchmark_fills_its_table(program, shape, extra_column, tmp_path):
    flags = [f"--shape={shape}", "--dtype=float32", "--rounds=1", "--threads=1", "--csv=out.csv"]
    output = checks.output_of(checks.ROOT / f"benchmarks/{program}.py", *flags, cwd=tmp_path)
    assert re.search(r"\| Forward ms .*\| Of ceiling .*\| +Error", output)
    with open(tmp_path / "out.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["contender"] for row in rows[:4]] == ["fused", "fused_xla", "stock", "xla"]
    assert all(float(row["both_ratio"]) > 0 for row in rows[:4])
    assert all(float(rows[0][name]) > 0 for name in ("both_share", extra_column))
    assert float(rows[0]["error"]) < 1e-5


@pytest.mark.release
def test_the_balance_of_tasks_is_shown():
    output = checks.output_of("benchmarks/task_balance.py", "--workloads=plain_b1", "--threads=16")
    counts = re.search(r"\| (\d+) \(\d+%\) / (\d+) \(\d+%\) \|", output)
    assert min(map(int, counts.groups())) >= 16


@pytest.mark.release
def test_the_cost_of_each_option_is_shown():
    flags = ["--length=400", "--long=1000", "--rounds=1"]
    output = checks.output_of("benchmarks/attention_options.py", *flags)
    assert re.search(r"\| `sinks` \| [\d.]+ \| [\d.]+ \|.*\| 1,000 \| \d+ \|", output, re.DOTALL)


@pytest.mark.release
def test_the_cross_entropy_is_timed_beside_its_products():
    flags = ["--tokens=300", "--channels=64", "--words=2000", "--rounds=1"]
    output = checks.output_of("benchmarks/linear_cross_entropy.py", *flags)
    assert re.findall(r"\| float32 \| (\w+) +\| +\d", output) == [
        "fused",
        "products",
        "stock",
        "xla",
    ]


@pytest.mark.release
def test_the_experts_are_timed_beside_a_dense_product_and_the_memory():
    flags = ["--tokens=50", "--kernel=24,40", "--decoding_kernel=32,64", "--rounds=1"]
    has_torch = bool(importlib.util.find_spec("torch"))
    output = checks.output_of("benchmarks/expert_matmul.py", *flags, f"--torch={has_torch}")
    for name in ["fused", "torch"][: 1 + has_torch]:
        assert len(re.findall(rf"^\| \d of \d+, .*\| {name} .* \d+% / \d+% ", output, re.M)) == 4
        assert re.findall(rf", decoding (\d) .*\| {name} .* \d+% ", output) == list("1234")


def test_the_entry_lists_every_program():
    programs = {
        path.stem
        for path in (checks.ROOT / "benchmarks").rglob("*.py")
        if re.search(
            r'"__main__":\n(.*\n)?    (app.run|program.main|step_comparison.run)', path.read_text()
        )
    }
    assert set(re.findall(r"^  (\w+) ", checks.output_of("-m", "benchmarks"), re.M)) == programs
    assert "no command 'atention'" in checks.run_python("-m", "benchmarks", "atention").stderr


def test_tuning_calls_every_kind_of_job_without_a_framework():
    program = """
import sys
from benchmarks.tuning import core_calls
from benchmarks.workloads import workload_list
core = core_calls.load_core(core_calls.this_build(), "this")
for job in core_calls.chosen_jobs(["*"], whole_batch=True):
    forward, *backward = core_calls.passes_of(job.tiny(), "bfloat16", core).values()
    gradients = [x for each in backward for x in each.run(core) if x.size]
    trained = [x.shape for x in job.tiny().inputs() if x.trained]
    # The gradient of a scatter's input is the upstream gradient, which takes no kernel.
    assert [x.shape for x in gradients] == trained[forward.op == "ScaledIndexAdd" :], job
assert set(workload_list.GPU_ORDER) <= {job.name for job in workload_list.ALL}
print(sorted({"tensorflow", "torch"} & sys.modules.keys()))
"""
    assert checks.output_of("-c", program) == "[]\n"


@pytest.mark.slow
def test_every_version_of_grouped_attention_does_the_same_job(tmp_path):
    program = """
from benchmarks import attention
from benchmarks.harness import program
def tiny():
    return [attention._workload(workload.job.tiny()) for workload in attention.workloads()]
program.main(tiny)
"""
    peers = [
        name for name in ("torch", "onnxruntime", "openvino") if importlib.util.find_spec(name)
    ]
    contenders = ["fused", "stock", *peers]
    names = ["prefill", "decoding"]
    flags = [f"--workloads={','.join(names)}", f"--contenders={','.join(contenders)}"]
    flags += ["--dtype=float32", "--rounds=1", "--threads=1", f"--csv={tmp_path}/out.csv"]
    checks.output_of("-c", program, *flags)
    with open(tmp_path / "out.csv") as file:
        errors = [float(row["error"]) for row in csv.DictReader(file) if row["error"]]
    assert len(errors) == len(names) * len(contenders) and max(errors) < 1e-5


@pytest.mark.release
def test_another_build_is_checked_and_timed(tmp_path):
    installed = Path(tf_fused.__file__).parents[1]
    flags = ["--workloads=einsum_small", "--contenders=other_build", f"--other_build={installed}"]
    flags += ["--dtype=float32", "--rounds=1", f"--csv={tmp_path}/out.csv"]
    checks.output_of("benchmarks/einsum.py", *flags)
    with open(tmp_path / "out.csv") as file:
        row = next(csv.DictReader(file))
    assert float(row["both_ms"]) > 0 and float(row["error"]) < 1e-5


@pytest.mark.slow
def test_two_builds_are_compared_in_pairs():
    installed = Path(tf_fused.__file__).parents[1]
    flags = ["--workloads=bert", f"--other_build={installed}", "--rounds=6"]
    output = checks.output_of("-m", "benchmarks", "paired", *flags)
    cells = re.findall(r"([\d.]+) \(([\d.]+) to ([\d.]+)\)", output)
    assert len(cells) == 3
    assert all(float(low) - 0.01 <= float(x) <= float(high) + 0.01 for x, low, high in cells)


@pytest.mark.release
def test_a_kernels_time_is_divided_among_its_parts():
    output = checks.output_of("-m", "benchmarks", "kernel_profile", "--workloads=plain,block_a_10")
    attention = re.search(r"\| plain \| forward / backward \| (\d+)% / (\d+)% ", output)
    engine = re.search(r"\| forward / da / db \|[^|]+\| (\d+)% / (\d+)% / (\d+)% ", output)
    assert min(map(int, attention.groups() + engine.groups())) > 40


# `python -m benchmarks tables`, with made-up rows in place of the processes that it starts.
TABLES_OF_MADE_UP_ROWS = """
import importlib.util, os, runpy, subprocess
from benchmarks.harness.report import Row, write_csv
from benchmarks.tables import measurement

TIMES = dict(stock=8, xla=6, fused=3, fused_xla=2, torch=9, onnxruntime=12, openvino=4.5)
TIMES |= dict(products=3, tensors=1, process=2)

def measure(command, cwd):
    flags = dict(x[2:].split("=") for x in command if "=" in x)
    for name in (names := flags.get("workloads", "512").split(",")):
        print("measured", name)
    rows = [
        Row(name, flags.get("dtype", "float32"), contender, ms, None, 3 * ms, peak_mb=100 * ms)
        for name in names
        for contender, ms in TIMES.items()
    ]
    failing = [i for i, row in enumerate(rows) if row.workload == os.environ["FAILING"]]
    write_csv(rows[: min(failing, default=len(rows))], flags["csv"])

subprocess.run = measure
find_spec = importlib.util.find_spec
importlib.util.find_spec = lambda name: name in VERSIONS or name == "onnx" or find_spec(name)
VERSIONS = dict.fromkeys(measurement.LIBRARIES, "1.0")
measurement.Setup.here = lambda: measurement.Setup("Abacus", "baseline", 2, VERSIONS)
runpy.run_module("benchmarks", run_name="__main__")
"""


def test_the_tables_are_rewritten_in_place_and_a_failed_run_resumes(tmp_path):
    page, before = tmp_path / "page.md", (checks.ROOT / "docs/performance.md").read_text()
    page.write_text(before)
    command = "-c", TABLES_OF_MADE_UP_ROWS, "tables", f"--page={page}", f"--folder={tmp_path}/raw"
    block = re.compile(r"<!-- table (\w+) -->(.*?)<!-- end -->", re.DOTALL)

    assert "left as they are: attention." in checks.run_python(*command, FAILING="vit").stderr
    old, new = (dict(block.findall(text)) for text in (before, page.read_text()))
    assert [name for name in old if old[name] == new[name]] == ["attention"]
    assert re.findall(r"^measured (.*)", checks.output_of(*command, FAILING=""), re.M) == ["vit"]

    new = dict(block.findall(page.read_text()))
    assert block.sub("", page.read_text()) == block.sub("", before)
    assert all("Abacus, `baseline`, 2 cores; TensorFlow 1.0" in table for table in new.values())
    times = "24.0 (800) | 18.0 (600) | 9.0 (300) | 6.0 (200)"
    assert f"| `fit_llama3` | {times} | 3.00 | 0.33 |" in new["language_models"]
    assert "| 300 (600) | 1.50 (OpenVINO) | 3.00 |" in new["attention"]
    assert "(length.png)" in new["lengths"]
    assert (tmp_path / "length.png").read_bytes().startswith(b"\x89PNG")


def test_the_chart_is_drawn_from_a_benchmarks_file(tmp_path):
    table = tmp_path / "out.csv"
    command = checks.ROOT / "benchmarks/chart.py", "--csv=out.csv", "--plot=out.png"
    table.write_text("workload,dtype,contender,both_ratio\nevoformer,float32,xla,1\n")
    assert "holds no ratio" in checks.run_python(*command, cwd=tmp_path).stderr
    table.write_text(table.read_text() + "evoformer,float32,fused,2\n")
    checks.output_of(*command, cwd=tmp_path)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_one_command_runs_every_family():
    names = checks.output_of("benchmarks/run_all.py", "--list").split()
    assert len(names) == len(set(names))
    families = {"evoformer_b16", "qkv_bert_large", "einsum_dense", "index_select_cat"}
    assert {*families, "bahdanau_nvidia"} <= set(names)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/deployment.md", "docs/migration.md"]
)
def test_the_code_in_the_docs_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (checks.ROOT / page).read_text(), re.DOTALL)
    assert blocks
    names = {}
    # The slow tests, which install KerasHub, run the others.
    for block in (x for x in blocks if "keras_hub" not in x):
        exec(block, names)
