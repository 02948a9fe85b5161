"""The statuses of `diff --fail-above`: 0 only for a job that is within the limit."""

import json
import signal
from dataclasses import replace

import pytest
from diff_profiles import compared, job, traced
from helpers import SPIN, assert_refused, script
from profiles import TRAIN, make_line, make_profile

from scaleprof._diff.change import UNQUEUED
from scaleprof._diff.inputs import check_is_latest
from scaleprof._diff.run import Run
from scaleprof._diff.verdict import judge
from scaleprof._errors import UsageError
from scaleprof._model import Process
from scaleprof._profile_json import load_profile, to_json


def importing(wait_s, cpu_s=5.0):
    """A job that first imports for 1 s on a CPU and `wait_s` off it."""
    profile = job(cpu_s)
    times = {"python_s": 1.0, "import_cpu_s": 1.0, "wait_s": wait_s, "import_wait_s": wait_s}
    profile.lines.append(make_line(50, "import torch", samples=250, **times))
    return replace(profile, cpu_s=cpu_s + 1, elapsed_s=cpu_s + 1 + wait_s)


def with_slow_steps(every):
    profile = traced(0.01, 40)
    for step in profile.steps[1::every]:
        step.duration_s *= 10
    return profile


def ranks(*numbers, **fields):
    return job(5, processes=[Process(pid=10 + each, rank=each) for each in numbers], **fields)


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        pytest.param(job(5, 5), job(5.5, 5.5), 0, id="just at the limit"),
        pytest.param(job(5, 5), job(6, 6), 3, id="every line a fifth slower"),
        pytest.param(job(5, 5), job(7, 7), 1, id="more than a machine varies"),
        pytest.param(job(*[0.02] * 500), job(*[0.025] * 500), 3, id="many small lines"),
        pytest.param(job(5), job(5, elapsed_s=6.0, cpu_s=6.0), 3, id="some time on no line"),
        pytest.param(job(5), job(1, elapsed_s=9.0, cpu_s=9.0), 1, id="to an unprofiled child"),
        pytest.param(job(5), job(5, elapsed_s=6.0), 3, id="a wait on no line"),
        pytest.param(job(5, 5, workers=2), job(6, 6, workers=2.4), 3, id="only more CPU time"),
        pytest.param(job(5, 5), job(5, 5, core_s=20), 0, id="one thread on a busy machine"),
        pytest.param(job(5, 5), job(6, 6, core_s=20), 3, id="and a fifth slower"),
        pytest.param(job(10, core_s=20), job(10, sleep_s=9), 1, id="a sleep after a busy machine"),
        pytest.param(
            job(5, 5, workers=2), job(5, 5, core_s=10, workers=2), 3, id="threads on one core"
        ),
        pytest.param(
            job(5, 5, core_s=10, workers=2), job(5, 5, sleep_s=5, workers=2), 3, id="a hidden sleep"
        ),
        pytest.param(job(5, 5, core_s=10, workers=2), job(5, 5, workers=2), 0, id="no longer busy"),
        pytest.param(importing(0), importing(3), 3, id="an import that sleeps"),
        pytest.param(importing(3), importing(0), 0, id="a cold disk cache before"),
        pytest.param(importing(3), importing(0, cpu_s=8), 1, id="that hides more work"),
        pytest.param(traced(0.01, 40), with_slow_steps(10), 3, id="a few slow steps"),
        pytest.param(traced(0.01, 40), with_slow_steps(3), 1, id="a third of the steps"),
        pytest.param(job(5, exit_code=None), job(5, exit_code=None), 0, id="two blocks"),
        pytest.param(ranks(0, 1), ranks(0, 1, 2), 0, id="more ranks"),
        pytest.param(ranks(0, 1), ranks(0, command=["torchrun", "-n1"]), 0, id="fewer, as asked"),
        pytest.param(
            make_profile(sampled_lines=False),
            make_profile(sampled_lines=False, elapsed_s=20.0),
            1,
            id="monitor around a command",
        ),
    ],
)
def test_the_status(old, new, status):
    verdict = judge(compared(old, new), 10)
    assert verdict.status == status
    assert verdict.text.startswith({0: "Passed", 1: "Failed", 3: "Undecided"}[status])
    assert (round(verdict.rise_pct, 6) > 10) == (status != 0)


CUT = "This profile leaves out what came after 2 s (--duration)."
UNTIMED = "Some events have no times, or times far from the rest, and are left out: 2 operators."
DELAYED = "This profile leaves out the first 3 s (--delay)."


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (job(5), job(1, exit_code=1), "failed with exit status 1"),
        (job(5), job(1, exit_code=-signal.SIGKILL), "failed with signal 9"),
        (job(5), job(1, exit_code=None, complete=False), "before its job ended"),
        (job(5), job(2, warnings=[CUT]), "cut short by --duration"),
        (job(5), job(2, warnings=[DELAYED]), "the same --delay"),
        (job(5), job(1, processes=[Process(pid=1, profiled=False)]), "no Python process"),
        (job(5), make_profile(elapsed_s=0.02, cpu_s=0.02), "no samples"),
        (job(5), job(1, elapsed_s=None), "an elapsed time"),
        (job(5), job(1, exit_code=None), "the Python API"),
        (job(5), make_profile(sampled_lines=False), "`monitor`"),
        (job(5), make_profile(sampled_lines=False, command=[]), "watched no job"),
        (traced(1, 5), replace(traced(1, 5), steps=[]), "without steps"),
        (traced(1, 5), replace(traced(1, 5), warnings=["The trace is cut off, so"]), "cut off"),
        (job(5, from_trace=True), job(2, from_trace=True, warnings=[UNTIMED]), "has no times"),
    ],
)
def test_a_run_that_cannot_be_judged_is_refused_on_either_side(good, bad, cause):
    for sides in ((good, bad), (bad, good), (good, [good, bad, good]), ([bad, good], good)):
        comparison = compared(*sides)
        with pytest.raises(UsageError, match=cause):
            judge(comparison, 10)
        verdict = judge(comparison, None)
        assert (verdict.status, verdict.rise_pct) == (0, None)
        assert verdict.text.startswith("The profiles do not tell")


def test_a_rank_that_left_no_profile_is_refused():
    with pytest.raises(UsageError, match=r"new\.json lacks rank 2"):
        judge(compared(ranks(0, 1, 2), ranks(0, 1)), 10)


def test_work_that_vanished_under_a_good_status_is_noted():
    old, new = job(2, 8), job(2)
    old.sources = new.sources = {TRAIN: "work_1()\nwork_2()"}
    (note,) = compared(old, new).notes
    assert note.startswith(
        "Lines that took 80% of the time of old.json are unchanged but take none"
    )
    new.sources = {TRAIN: "work_1()\nwork_2(cached=True)"}
    assert compared(old, new).notes == []


def test_an_undecided_gate_exits_3_and_says_why(scaleprof, tmp_path):
    for name, profile in {"old": job(5, 5), "new": job(6, 6)}.items():
        (tmp_path / f"{name}.json").write_text(to_json(profile))
    run = scaleprof("diff", "old.json", "new.json", "--fail-above", "10", "--json")
    document = json.loads(run.stdout)
    assert (run.returncode, run.stderr) == (3, f"scaleprof: {document['verdict']}\n")
    keys = "status", "failed", "limit_pct", "rise_pct", "slowdown_pct"
    assert [document[key] for key in keys] == [3, False, 10, 20, 0]


def test_a_profile_that_a_failed_start_left_in_place_is_refused(tmp_path):
    (tmp_path / "scaleprof-failed.json").write_text(to_json(job(1, exit_code=2, started_unix_s=50)))
    check_is_latest(Run(str(tmp_path / "scaleprof.json"), job(5, started_unix_s=60)))
    with pytest.raises(UsageError, match=r"scaleprof-failed\.json shows"):
        check_is_latest(Run(str(tmp_path / "scaleprof.json"), job(5, started_unix_s=40)))


def test_real_runs_that_did_not_do_their_work(scaleprof, write_script, tmp_path):
    body = "import sys\nspin(0.1)\nif sys.argv[1:]:\n    raise KeyError\ntime.sleep(1)\n"
    write_script(script(SPIN, body), "job.py")
    scaleprof("-q", "-o", "good.json", "job.py")
    scaleprof("-q", "-o", "crash.json", "job.py", "crash")
    run = scaleprof("diff", "good.json", "crash.json", "--fail-above", "10")
    assert_refused(run, "crash.json failed with exit status 1")
    for arguments, cause in (
        (["--", "true"], "not profiled"),
        (["--duration", "0.3", "job.py"], "cut short by --duration"),
        (["--delay", "0.3", "job.py"], "the same --delay"),
    ):
        scaleprof("-q", "-o", "other.json", *arguments)
        good, other = (load_profile(str(tmp_path / f"{name}.json")) for name in ("good", "other"))
        with pytest.raises(UsageError, match=cause):
            judge(compared(good, other), 10)


def test_a_very_busy_machine_does_not_hide_more_work():
    """From real runs, twelve at once on one core. The start-up's queueing is on no line."""

    def crowded(steady_s, core_s, import_wait_s, elapsed_s):
        imports = {"python_s": 0.65, "import_cpu_s": 0.65}
        imports |= {"wait_s": import_wait_s, "import_wait_s": import_wait_s}
        profile = job(steady_s, core_s=core_s)
        profile.lines.append(make_line(50, "import pandas", samples=160, **imports))
        return replace(profile, cpu_s=steady_s + 1.27, unattributed_cpu_s=0.62, elapsed_s=elapsed_s)

    old, new = crowded(2.46, 34.1, 12.3, 53.3), crowded(2.99, 38.3, 11.9, 55.8)
    verdict = judge(compared(old, new), 10)
    assert verdict.status in (1, 3)
    assert verdict.rise_pct == pytest.approx(14, abs=3)
    assert compared(old, new).totals[UNQUEUED].amount > 0
    assert judge(compared(old, old), 10).status == 0
