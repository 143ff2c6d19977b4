"""The quick and the slow suite share the cases of a sweep, and lose none."""

import itertools
import re

import checks
import pytest

SWEEP = """
import pytest

@pytest.mark.{marker}
@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("op", ["a", "b", "c", pytest.param("d", marks=pytest.mark.slow)])
def test_it(op, mode):
    pass
"""


@pytest.mark.parametrize(
    ("marker", "quick_count", "value_count"), [("sweep", 3, 5), ("sweep(at_most=2)", 2, 4)]
)
def test_each_case_runs_in_one_suite(marker, quick_count, value_count, tmp_path):
    def cases(suite):
        output = checks.output_of(
            *("-m", "pytest", "-p", "sweeps", "--collect-only", "-q", "-m", suite),
            cwd=tmp_path,
            PYTHONPATH=str(checks.ROOT / "tests/support"),
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        )
        return re.findall(r"test_it\[(\w+)-(\w+)\]", output)

    (tmp_path / "test_it.py").write_text(SWEEP.format(marker=marker))
    quick, slow = cases("not slow"), cases("slow")
    assert sorted(quick + slow) == list(itertools.product("abcd", ["graph", "xla"]))
    values = set(itertools.chain(*quick))
    assert (len(quick), len(values)) == (quick_count, value_count) and "d" not in values
