"""Runs the timing tests that have just failed once more, alone, and lists them.

    python -m pytest || python tests/reruns.py

Any other failure stands, since a second try would hide a rare fault. So does that of a timing
test which ended in anything but an assertion, or whose program crashed.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CRASHED = ("crashed", True)  # among a test's user_properties
_MAY_RERUN = ("may_rerun", True)
_FAILURES = Path(".pytest_cache/failures.json")


class FailureLog:
    """A plugin. With pytest-xdist, the workers judge each failure and the controller saves them."""

    def __init__(self):
        self._may_rerun = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        missed_a_bound = call.excinfo and call.excinfo.errisinstance(AssertionError)
        if missed_a_bound and item.get_closest_marker("timing"):
            report.user_properties.append(_MAY_RERUN)
        return report

    def pytest_runtest_logreport(self, report):
        if report.failed:
            properties = set(map(tuple, getattr(report, "user_properties", ())))
            may_rerun = _MAY_RERUN in properties and CRASHED not in properties
            self._may_rerun[report.nodeid] = may_rerun and self._may_rerun.get(report.nodeid, True)

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session, exitstatus):
        if exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            self._may_rerun["(the run was cut short)"] = False
        if not hasattr(session.config, "workerinput"):
            path = session.config.rootpath / _FAILURES
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(self._may_rerun))


def main():
    failures = json.loads(_FAILURES.read_text())
    _FAILURES.unlink()  # so that a run which dies before it saves its own cannot pass on these
    final = [name for name, may_rerun in failures.items() if not may_rerun]
    if final or not failures:
        print("Failures that get no second try:", *final, sep="\n  ")
        return 1
    status = subprocess.run([sys.executable, "-m", "pytest", "-q", *failures]).returncode
    _FAILURES.unlink()
    print("Timing tests that were run again:", *failures, sep="\n  ")
    return status


if __name__ == "__main__":
    sys.exit(main())
