"""What ran when, and recording only a part of the run."""

import json
import subprocess

import pytest
from conftest import SCALEPROF
from helpers import SPIN, assert_refused, cpu, script, wait_until

from scaleprof._record.history import MOST_SLICES, History


def test_moments_and_the_timeline_follow_the_run(profile_source):
    run = profile_source(script(SPIN, "spin(0.6)\ntime.sleep(1.0)  # nap"))
    profile, timeline = run.profile, run.profile["processes"][0]["timeline"]

    def line_at(time_s):
        moment = next(m for m in profile["moments"] if m["start_s"] <= time_s <= m["end_s"])
        return profile["frames"][profile["stacks"][moment["stack"]]["frame"]]["line"]

    nap_s = profile["elapsed_s"] - 0.6
    assert line_at(nap_s) == run.line("# nap")["line"]
    assert line_at(nap_s - 0.75) == run.line("# spinning")["line"]
    width_s = timeline["time_s"][1] - timeline["time_s"][0]
    used_s = sum(pct or 0 for pct in timeline["cpu_pct"]) * width_s / 100
    assert used_s == pytest.approx(profile["cpu_s"], rel=0.1)
    by_time = zip(timeline["time_s"], timeline["cpu_pct"], strict=True)
    assert max(pct for time_s, pct in by_time if abs(time_s - nap_s) < 0.2) < 10


def test_a_week_takes_no_more_slices_than_a_minute_and_keeps_its_totals():
    history, week_s = History(0.0), 7 * 86400
    for end_s in range(60, week_s + 1, 60):
        history.add_cpu(end_s - 60, end_s, 30)
        history.add_place("early" if end_s <= week_s / 2 else "late", end_s, 30, 0)
        history.add_place(f"stray {end_s}", end_s, 0.001, 0)
        assert len(history._slices) <= MOST_SLICES
    slices = history.resliced(week_s, 100)
    assert sum(part.cpu_s for part in slices.values()) == pytest.approx(week_s / 2)
    hottest = [max(part.places, key=part.places.get) for part in slices.values()]
    assert hottest[:49] + hottest[51:] == ["early"] * 49 + ["late"] * 49
    assert max(len(part.places) for part in slices.values()) <= 12


PHASES = script(
    SPIN,
    """
    import os, sys
    def until(seconds):
        return max(0, began + seconds - time.monotonic())
    began = time.monotonic()
    while until(0.5): sum(range(999))  # warm-up
    time.sleep(until(1.8))  # pause
    spin(0.2)
    while not os.path.exists("leave") and until(float(sys.argv[1])): time.sleep(0.01)  # rest
    while until(float(sys.argv[1]) + 0.3) and len(sys.argv) > 2: sum(range(999))  # cool-down
    sys.exit(3)
    """,
)


def sources(profile):
    return " ".join(row["source"] or "" for row in profile["lines"])


def test_delay_and_duration_leave_out_the_rest_and_the_program_runs_on(scaleprof, write_script):
    write_script(PHASES)
    run = scaleprof("--delay", "1.3", "--duration=2", "script.py", "4", "and cool down")
    assert run.returncode == run.profile["exit_code"] == 3
    assert "# warm-up" not in sources(run.profile)
    assert "# cool-down" not in sources(run.profile)
    assert cpu(run.line("# spinning")) == pytest.approx(0.2, abs=0.05)
    assert 0.3 < run.line("# pause")["wait_s"] < 1.1
    assert run.profile["elapsed_s"] == pytest.approx(2.15, abs=0.3)
    assert run.profile["cpu_s"] < 0.35
    assert run.profile["warnings"] == [
        "This profile leaves out the first 1.3 s (--delay) "
        "and what came after 2 s more (--duration)."
    ]


def test_files_appear_when_the_duration_is_over(write_script, tmp_path):
    write_script(PHASES)
    command = [*SCALEPROF, "-q", "--duration", "0.5", "script.py", "60"]
    with subprocess.Popen(command, cwd=tmp_path):
        try:
            wait_until((tmp_path / "scaleprof.json").exists, timeout_s=8)
            profile = json.loads((tmp_path / "scaleprof.json").read_text())
        finally:
            (tmp_path / "leave").touch()
    assert (profile["complete"], profile["exit_code"]) == (False, None)
    assert "# warm-up" in sources(profile)


def test_a_program_that_ends_within_the_delay_keeps_its_profile(profile_source):
    run = profile_source(script(SPIN, "spin(0.2)"), "--delay", "100")
    assert cpu(run.line("# spinning")) > 0.15
    assert "ended within the --delay of 100 s" in run.profile["warnings"][0]


@pytest.mark.parametrize("option", ["--delay=-1", "--delay=nan", "--duration=0", "--duration=1m"])
def test_a_bad_time_is_refused(profile_source, option):
    assert_refused(profile_source("print('ran')", option), option.partition("=")[0])
