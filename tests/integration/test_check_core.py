"""That the core's checks can fail."""

import checks
import pytest


@pytest.mark.parametrize(
    ("report", "complaint"),
    [
        ("Einsum ran 900 times\nBlockEinsum ran 0 times\n", "validation of BlockEinsum."),
        ("Einsum ran 6 times\n", "validation of Einsum."),
        ("", "did not say"),
        ("Einsum ran 900 times\n", None),
    ],
)
def test_fuzzing_fails_unless_every_op_is_reached(report, complaint):
    program = f"from tools.check_core import *; require_every_op_reached({report!r})"
    done = checks.run_python("-c", program)
    assert complaint in done.stderr if complaint else done.returncode == 0
