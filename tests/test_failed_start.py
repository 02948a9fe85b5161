"""A run that fails as it starts leaves a good profile under the default name alone."""

import json
import sys

import pytest
from helpers import SPIN, script
from profiles import make_profile

from scaleprof._cli.failed_start import is_failed_start
from scaleprof._model import Frame, Process, Stack, StackCost, ThreadGroup
from scaleprof._profile_json import to_json


def worked_for(work_s, **rest):
    return make_profile(
        processes=[Process(pid=1)],
        threads=[ThreadGroup(process=0, name="MainThread", is_main=True)],
        frames=[Frame(file="train.py", line=1, function="main")],
        stacks=[Stack(frame=0)],
        stack_costs=[StackCost(thread=0, stack=0, python_s=work_s)],
        **rest,
    )


GOOD, BRIEF = (to_json(worked_for(work_s, exit_code=0)) for work_s in (600.0, 0.5))
IMPORTS = {"python_s": 3.0, "import_cpu_s": 3.0, "wait_s": 9.0, "import_wait_s": 9.0}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scaleprof.json").write_text(GOOD)
    (tmp_path / "scaleprof.html").write_text("good")
    (tmp_path / "library").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("exit_code", "thread", "cost", "expected"),
    [
        (2, 1, {"python_s": 0.05}, True),
        (-2, 1, {}, True),
        (1, 1, {"wait_s": 1.0, "waits_s": {"core": 1.0}}, True),
        (1, 0, {"wait_s": 12.0}, True),  # the wrapper's wait for the imports
        (1, 2, {"wait_s": 12.0}, True),  # a library's thread
        (0, 1, {}, False),
        (1, 1, {"python_s": 0.2}, False),
        (1, 2, {"native_s": 0.2}, False),
        (-9, 1, {"wait_s": 0.5}, False),
    ],
)
def test_only_time_outside_imports_is_work(exit_code, thread, cost, expected):
    profile = make_profile(
        exit_code=exit_code,
        processes=[Process(pid=1), Process(pid=2, parent_pid=1)],
        threads=[
            ThreadGroup(process=0, name="MainThread", is_main=True),
            ThreadGroup(process=1, name="MainThread", is_main=True),
            ThreadGroup(process=1, name="monitor"),
        ],
        stack_costs=[
            StackCost(thread=1, stack=0, **IMPORTS),
            StackCost(thread=thread, stack=0, **cost),
        ],
    )
    assert is_failed_start(profile) == expected


@pytest.mark.parametrize(
    ("exit_code", "work_s", "earlier_work_s", "expected"),
    [
        (2, 1.5, 0.1, True),
        (2, 2.5, 600, False),
        (1, 0.5, 600, True),
        (1, 0.5, 4, False),
        (1, 2.5, 600, False),
        (None, 1.5, 0, True),  # a checkpoint
        (None, 2.5, 600, False),
    ],
)
def test_a_script_may_set_itself_up_before_it_fails(exit_code, work_s, earlier_work_s, expected):
    profile = worked_for(work_s, exit_code=exit_code, complete=exit_code is not None)
    assert is_failed_start(profile, earlier_work_s) == expected


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("import argparse, numpy; argparse.ArgumentParser().parse_args()", 2),
        (script(SPIN, "import argparse; spin(0.1); argparse.ArgumentParser().parse_args()"), 2),
        (script(SPIN, "spin(0.1); raise ValueError('no such option')"), 1),
        ("def (", 1),
        (None, 2),
    ],
    ids=[
        "mistyped option",
        "after some set-up",
        "far sooner than before",
        "syntax error",
        "missing script",
    ],
)
def test_the_good_profile_stays_and_the_failed_run_is_saved_beside_it(
    scaleprof, write_script, folder, source, status
):
    if source:
        write_script(source)
    run = scaleprof("-q", "--", sys.executable, "script.py", "--typo")
    assert run.returncode == status
    assert (folder / "scaleprof.json").read_text() == GOOD
    assert (folder / "scaleprof.html").read_text() == "good"
    assert json.loads((folder / "scaleprof-failed.json").read_text())["exit_code"] == status
    assert "kept the earlier scaleprof.json and scaleprof.html" in run.stderr
    assert "this run is in scaleprof-failed.json" in run.stderr


@pytest.mark.parametrize(
    ("source", "options", "status"),
    [(script(SPIN, "spin(0.1); 1 / 0"), [], 1), ("", [], 0), ("1 / 0", ["-oscaleprof.json"], 1)],
    ids=["crash after work", "empty success", "named by the user"],
)
def test_other_runs_replace_it(profile_source, folder, source, options, status):
    (folder / "scaleprof.json").write_text(BRIEF)
    assert profile_source(source, "-q", *options).profile["exit_code"] == status
    assert list(folder.glob("*failed*")) == []


def test_a_short_duration_is_saved_under_the_default_name_at_once(profile_source, folder):
    source = f"""
        import time
        for _ in range(2000):
            time.sleep(0.01)
            if open("scaleprof.json").read() != {GOOD!r}:
                raise SystemExit(2)
    """
    assert profile_source(source, "-q", "--duration", "0.2").profile["exit_code"] == 2
    assert list(folder.glob("*failed*")) == []


def test_with_no_good_profile_to_keep_it_has_the_default_name(profile_source, tmp_path):
    for status in (3, 4):
        assert profile_source(f"raise SystemExit({status})", "-q").profile["exit_code"] == status
    assert list(tmp_path.glob("*failed*")) == []


@pytest.mark.parametrize("works", [False, True])
def test_checkpoints_during_slow_imports_leave_it_too(run_in_folder, write_script, folder, works):
    (folder / "scaleprof.json").write_text(BRIEF)
    slow = "import os, time\nwhile not os.path.exists('scaleprof-failed.html'): time.sleep(0.01)"
    write_script(slow, "library/slow.py")
    write_script(script(SPIN, f"import library.slow; spin({0.1 * works}); 1 / 0"))
    soon = (
        "import scaleprof._record.checkpoints as c; c.Checkpoints.__init__.__defaults__ = 0.1, 0.1"
    )
    launcher = f"{soon}; from scaleprof.__main__ import main; main()"
    run_in_folder(sys.executable, "-c", launcher, "-q", "--exclude", "library", "script.py")
    assert ((folder / "scaleprof.json").read_text() == BRIEF) == (not works)
    assert len(list(folder.glob("*failed*"))) == (0 if works else 2)
