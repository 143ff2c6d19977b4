"""The `sweep` marker: the quick suite runs some of a test's cases, and `-m slow` runs the others.

With `@pytest.mark.sweep`, the quick cases have each part of the cases' ids at least once. With
`@pytest.mark.sweep(at_most=N)`, they are the N cases that have the most parts between them.
"""

import collections
import zlib

import pytest

_LEFT_OUT = {"slow", "release", "huge", "gpu"}


def _quick_ids(ids, at_most=None):
    """An id such as `causal-float32-xla` has three parts."""
    # Ties go by a hash, since the first rows of a table are often alike.
    unseen = {x: set(x.split("-")) for x in sorted(ids, key=lambda x: zlib.crc32(x.encode()))}
    chosen = set()
    while any(unseen.values()) and len(chosen) != at_most:
        best = max(unseen, key=lambda x: len(unseen[x]))
        chosen.add(best)
        unseen = {x: values - unseen[best] for x, values in unseen.items()}
    return chosen


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses by the marks.
def pytest_collection_modifyitems(items):
    sweeps = collections.defaultdict(list)
    for item in items:
        names = {mark.name for mark in item.iter_markers()}
        if "sweep" in names and not names & _LEFT_OUT:
            sweeps[item.function].append(item)
    for cases in sweeps.values():
        options = cases[0].get_closest_marker("sweep").kwargs
        quick = _quick_ids([case.callspec.id for case in cases], **options)
        for case in cases:
            if case.callspec.id not in quick:
                case.add_marker("slow")
