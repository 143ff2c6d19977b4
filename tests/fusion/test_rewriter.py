"""The rewriter serves any pattern, and survives a faulty one."""

import dataclasses
import re
from pathlib import Path

import pytest
import tensorflow as tf
from fusion_checks import live_ops

from tf_fused import fusion
from tf_fused.fusion.pattern import Pattern, Plan

# log(exp(x)) = x, with a snapshot standing for the fused op.
INVERSE = Pattern(
    kind="inverse",
    skipped_tensors="the powers",
    fused_op="Snapshot",
    anchors=["Log"],
    core="Exp",
    find=lambda log: log.inputs[0].op if log.inputs[0].op.type == "Exp" else None,
    match=lambda log, facts: Plan([log.inputs[0]], None, log.inputs[0].op.inputs[0]),
    emit=lambda x, seed: tf.raw_ops.Snapshot(input=x),
)


def run(function, pattern):
    reports = []

    @tf.function(autograph=False)
    def traced(x):
        with fusion.Region([pattern], reports.append) as region:
            return region.finish(function(x))

    concrete = traced.get_concrete_function(tf.TensorSpec([]))
    return concrete(tf.constant(2.0)), reports[0], {op.type for op in live_ops(concrete.graph)}


def there_and_back(x):
    return 3 * tf.math.log(tf.exp(x))


@pytest.mark.parametrize("function", [there_and_back, tf.function(there_and_back)])
def test_a_new_pattern_needs_no_change_to_the_rewriter(function):
    result, report, types = run(function, INVERSE)
    assert result == 6 and "Exp" not in types
    assert [(x.kind, x.fused) for x in report] == [("inverse", True)]


def test_the_rewriter_sees_to_it_that_nothing_uses_a_skipped_tensor():
    _, report, _ = run(lambda x: [power := tf.exp(x), tf.math.log(power)], INVERSE)
    assert [x.reason for x in report] == ["the powers are returned or kept"]


@pytest.mark.parametrize("part", ["find", "match", "emit"])
def test_a_fault_in_a_pattern_leaves_the_site_stock_and_says_so(part):
    result, report, types = run(
        there_and_back, dataclasses.replace(INVERSE, **{part: lambda *_: 1 // 0})
    )
    assert float(result) == pytest.approx(6) and "Exp" in types
    assert not report[0].fused and "ZeroDivisionError" in report[0].reason


def test_no_file_outside_the_patterns_names_one():
    folder = Path(fusion.__file__).parent
    files = [x for x in folder.rglob("*.py") if "patterns" not in x.relative_to(folder).parts]
    names = "|".join(pattern.kind for pattern in fusion.PATTERNS)
    assert len(files) > 10
    assert [x.name for x in files if re.search(names, x.read_text(), re.IGNORECASE)] == []
