"""Makes pytest a worker of `tools.supervisor`, with each test as a case."""

import pytest

from tools.journal import Journal, device_is_lost

_DETAIL_CHARACTERS = 3000
_journal = Journal.of_this_worker()
_reports = []


def _name(item):
    return f"{item.path.name}::{item.name}"


def pytest_runtest_logreport(report):
    _reports.append(report)


def pytest_runtestloop(session):
    if session.testsfailed or not session.items:
        raise session.Interrupted("the checks could not be collected")
    by_name = {_name(item): item for item in session.items}
    items = [by_name[name] for name in _journal.plan(list(by_name))]
    for item, following in zip(items, [*items[1:], None], strict=False):
        _reports.clear()
        _journal.start(_name(item))
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        if failed := [report.longreprtext for report in _reports if report.failed]:
            _journal.finish("failed", detail=failed[0][-_DETAIL_CHARACTERS:])
            if device_is_lost():
                break
        else:
            _journal.finish("skipped" if any(report.skipped for report in _reports) else "passed")
    # The journal holds the failures. A status other than 0 is for a fault of the worker itself.
    pytest.exit("", returncode=0)
