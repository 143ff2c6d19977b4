"""`python -m tf_fused`: its table of ops, and what it reports."""

import dataclasses
import functools
import re

import checks
import numpy as np
import pytest
import tensorflow as tf

import tf_fused
from tf_fused.self_check import calls, machine, table, timing, values

ROWS = {row.name: row for row in table.ROWS}
DOT = dataclasses.replace(ROWS["einsum"], timed_shapes=lambda n: ROWS["einsum"].checked_shapes)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(tf.float32, 1e-5), (tf.float16, 2e-2)], ids=["float32", "float16"]
)
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_baseline_does_the_same_job(row, dtype, tolerance):
    inputs = calls.random_tensors(row.checked_shapes, dtype, seed=0)
    ours = functools.partial(row.call, tf_fused)
    upstreams = calls.upstreams_for(ours, inputs)
    expected = calls.results_and_gradients(ours, inputs, upstreams)
    for stock in row.stock:
        actual = calls.results_and_gradients(
            lambda *x, stock=stock: stock(*row.to_stock_inputs(*x)), inputs, upstreams
        )
        for a, e in zip(actual, expected, strict=True):
            np.testing.assert_allclose(a, e, atol=tolerance * np.abs(e).max())
        traced = tf.function(lambda x, stock=stock: stock(*x), autograph=False)
        graph = traced.get_concrete_function(row.to_stock_inputs(*inputs)).graph
        assert "TfFused" not in str(graph.as_graph_def())


def test_a_wrong_op_and_one_that_raises_are_both_reported(monkeypatch, capsys):
    def wrong(ops, a, b):
        return DOT.call(ops, a, b) * (1.1 if ops is tf_fused else 1)

    def raising(ops, x):
        return ops.index_select_cat([x], [[7]])

    rows = [dataclasses.replace(DOT, call=wrong), table.Row("raising", raising, [(2, 3)], None, [])]
    monkeypatch.setattr(values, "ROWS", rows)
    assert values.print_table("CPU:0") == 10
    output = capsys.readouterr().out
    assert output.count("WRONG") == output.count("FAILED") == 5
    assert "raising: InvalidArgumentError" in output


def test_the_check_runs_the_kernels_whatever_the_backend_and_marks_stock_ops(monkeypatch, capsys):
    stock = dataclasses.replace(DOT, name="stock", call=lambda ops, a, b: a * 2 + tf.reduce_max(b))
    monkeypatch.setattr(values, "ROWS", [DOT, stock])
    with tf_fused.backend("reference"):
        values.print_table("CPU:0")
    lines = capsys.readouterr().out.splitlines()
    assert [line.count("*") for line in lines[-3:]] == [0, 5, 1]


def outer(a, b):
    return tf.reduce_sum(tf.tanh(a[:, None] * b), 1)


def dawdling(a, b):
    return outer(a, b) + tf.reduce_sum(tf.sin(tf.tile(a, [10])[:, None] * b))


@pytest.mark.parametrize("xla_fits", [True, False])
def test_the_fastest_baseline_that_fits_counts_and_its_memory_shows(xla_fits, monkeypatch, capsys):
    def run_by_a_false_clock(version, repeats, run=timing.Version._run):
        traced = version.call.func.get_concrete_function(*version.call.args)
        is_xla = traced.function_def.attr["_XlaMustCompile"].b
        if is_xla and not xla_fits:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        run(version, repeats)
        types = {op.type for op in traced.graph.get_operations()}
        return 0.02 if "TfFusedEinsum" in types else 9 if "Sin" in types else 0.1 - 0.04 * is_xla

    shapes = [(1000,)] * 2
    row = table.Row(
        "outer", lambda ops, *x: ops.einsum("i,j->i", *x), [], lambda n: shapes, [dawdling, outer]
    )
    monkeypatch.setattr(timing, "ROWS", [row])
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(timing.Version, "_run", run_by_a_false_clock)
    assert timing.print_table("CPU:0", None) == 0
    forward, both = map(str.split, re.findall(r" (?:forward|both) (.*)", capsys.readouterr().out))
    for cells in (forward, both):
        assert cells[:4] == ["20", "100", *(["60", "3.00"] if xla_fits else ["OOM", "5.00"])]
        # `outer` holds 4 MB a few times over, and `dawdling` holds 40 MB.
        assert 3.9 < float(cells[5]) < 30
    assert forward[7] == "kernels"


def test_the_report_shows_our_settings_and_no_others(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--some_flag")
    monkeypatch.setenv("TF_TOKEN", "secret")
    facts = machine.describe()
    assert facts["XLA_FLAGS"] == "--some_flag" and "secret" not in str(facts)
    assert f"numpy {np.__version__}" in facts["packages"]


@pytest.mark.release
def test_the_timing_covers_every_op(tmp_path):
    output = checks.output_of("-m", "tf_fused", "--time", cwd=tmp_path)
    for name in ROWS:
        assert re.search(rf"^{name} +forward( +[\d.]+){{4}}.*\n +both( +[\d.]+){{4}}", output, re.M)
