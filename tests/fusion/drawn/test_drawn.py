"""The promises of `fuse`, on the programs of 300 seeds of attention and 100 of the head."""

import pytest

from . import check

_CHUNK = 100


@pytest.mark.slow
@pytest.mark.parametrize("first", [*range(0, 300, _CHUNK), check.SEEDS_EACH])
def test_drawn_programs_keep_their_results_and_are_fused(first):
    verdicts = [check.check(seed) for seed in range(first, first + _CHUNK)]
    counts = check.counts(verdicts)
    failures = [x.describe() for x in verdicts if x.failure]
    assert not failures, "\n".join([*failures, counts])
    assert check.listed_share(verdicts) >= check.LEAST_SHARE, counts
    # A grammar whose programs did not run, or were not listed, would pass both checks above.
    assert sum(bool(x.skipped) for x in verdicts) <= _CHUNK // 10, counts
    assert sum(x.listed for x in verdicts) >= _CHUNK // 3, counts
