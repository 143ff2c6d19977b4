"""That the command carries on after any failure, and keeps its deadline and its results."""

import json
import subprocess
import sys
import time
from pathlib import Path

FAULTS = Path(__file__).resolve().with_name("planted_faults.py")


def start(folder, *arguments):
    command = [sys.executable, "-m", "tools.check_cuda", "--emulate", f"--results={folder}"]
    return subprocess.Popen([*command, *arguments])


def lines_of(folder, stage):
    """By the name of each case, without that of its file."""
    results = folder / "results.jsonl"
    whole_lines = results.read_text().split("\n")[:-1] if results.exists() else []
    lines = [line for line in map(json.loads, whole_lines) if line.get("stage") == stage]
    return {line["case"].split("::")[-1]: line for line in lines}


def outcomes_of(folder, stage):
    return {case: line["outcome"] for case, line in lines_of(folder, stage).items()}


def test_it_carries_on_after_every_kind_of_failure(tmp_path):
    assert start(tmp_path, "check", f"--checks={FAULTS}", "--case-timeout=5").wait() == 1
    assert outcomes_of(tmp_path, "check") == {
        "test_first": "passed",
        "test_a_wrong_result": "failed",
        "test_a_read_out_of_bounds": "crashed",
        "test_a_kernel_that_takes_hours": "hung",
        "test_a_sticky_error": "failed",
        "test_last": "passed",
        "test_skipped": "skipped",
    }
    lines = lines_of(tmp_path, "check")
    assert "gradients is wrong" in lines["test_a_wrong_result"]["detail"]
    assert "heap-buffer-overflow" in lines["test_a_read_out_of_bounds"]["detail"]


def test_a_failed_check_does_not_stop_the_timing(tmp_path):
    choice = f"--checks={FAULTS}::test_a_wrong_result", "--workloads=index_select_cat"
    assert start(tmp_path, "check", "time", *choice).wait() == 1
    assert outcomes_of(tmp_path, "check") == {"test_a_wrong_result": "failed"}
    milliseconds = lines_of(tmp_path, "time")["index_select_cat"]["both_ms"]
    assert milliseconds["fused"] > 0 and milliseconds["eager"] > 0


def test_the_deadline_stops_a_kernel_and_loses_nothing(tmp_path):
    deadline, began = 12, time.monotonic()
    names = "test_first", "test_a_kernel_that_takes_hours", "test_last"
    checks = [f"--checks={FAULTS}::{name}" for name in names]
    with start(tmp_path, "check", f"--deadline={deadline}", *checks) as command:
        while not (early := outcomes_of(tmp_path, "check")) and command.poll() is None:
            time.sleep(0.1)
    assert early == {"test_first": "passed"}
    assert deadline <= time.monotonic() - began < deadline + 6
    assert command.returncode == 3
    assert list(outcomes_of(tmp_path, "check").values()) == ["passed", "unfinished", "unfinished"]
