"""The table of rules, as the docs show it."""

import checks
import pytest
import tensorflow as tf

from tf_fused.dispatch import Caller, Implementation, _rules, choose

GROUPS = {_rules.EVERY_OP: "All", _rules.WITH_CUDA: "All with CUDA kernels"}


def row_of(rule):
    ops = GROUPS.get(tuple(rule.ops)) or ", ".join(f"`{op}`" for op in rule.ops)
    answers = (getattr(rule, caller.value) for caller in Caller)
    cells = [rule.kind.value, ops, rule.reason, *(x.value if x else "" for x in answers)]
    return f"| {' | '.join(cells)} |".replace("  ", " ")


def test_the_docs_show_the_table():
    lines = (checks.ROOT / "docs/api.md").read_text().splitlines()
    start = lines.index("| Kind | Ops | When | The op | A stand-in | Under `fuse` |") + 2
    expected = list(map(row_of, _rules.RULES))
    assert lines[start : lines.index("", start)] == expected, "\n".join(["Write:", *expected])


def test_a_choice_has_an_implementation_and_a_reason(with_amx):
    def ask(caller):
        operands = [tf.TensorSpec([64], tf.bfloat16)]
        return choose("attention", operands, caller=caller, logits=[None, 12, 512, 512])

    assert ask(Caller.OP).implementation is Implementation.KERNEL
    assert ask(Caller.FUSE).implementation is Implementation.STOCK
    assert "AMX" in ask(Caller.FUSE).reason


def test_an_op_that_the_table_lacks_is_refused():
    with pytest.raises(ValueError, match="op is 'softmax', but must be one of attention, "):
        choose("softmax", [])
