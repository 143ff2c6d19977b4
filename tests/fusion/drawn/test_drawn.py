"""The promises of `fuse`, on 300 programs of attention, 100 of the head and 60 of experts."""

import pytest

from . import check

CHUNKS = [(0, 100), (100, 100), (200, 100), (check.SEEDS_EACH, 100), (2 * check.SEEDS_EACH, 60)]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "count"), CHUNKS)
def test_drawn_programs_keep_their_results_and_are_fused(first, count):
    verdicts = [check.check(seed) for seed in range(first, first + count)]
    counts = check.counts(verdicts)
    failures = [x.describe() for x in verdicts if x.failure]
    assert not failures, "\n".join([*failures, counts])
    assert check.listed_share(verdicts) >= check.LEAST_SHARE, counts
    # A grammar whose programs did not run, or were not listed, would pass both checks above.
    assert sum(bool(x.skipped) for x in verdicts) <= count // 10, counts
    assert sum(x.listed for x in verdicts) >= count // 3, counts
