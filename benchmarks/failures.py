"""A pytest plugin that prints each failure at once: a run that is cut short has no summary."""

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        print(f"\n____ {report.nodeid}\n{report.longreprtext}")
