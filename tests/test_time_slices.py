"""What ran when, and recording only a part of the run."""

import json
import subprocess
import time

import pytest
from conftest import SCALEPROF
from helpers import SPIN, assert_refused, cpu, script, wait_until

from scaleprof._record.checkpoints import FIRST_AFTER_S
from scaleprof._record.history import MOST_SLICES, History


@pytest.mark.timing
def test_moments_and_the_timeline_follow_the_run(profile_source):
    run = profile_source(script(SPIN, "spin(0.6)\nprint(time.time())\ntime.sleep(1.5)  # nap"))
    profile, timeline = run.profile, run.profile["processes"][0]["timeline"]

    def line_at(time_s):
        moment = next(m for m in profile["moments"] if m["start_s"] <= time_s <= m["end_s"])
        return profile["frames"][profile["stacks"][moment["stack"]]["frame"]]["line"]

    spun_s = float(run.stdout) - profile["started_unix_s"]
    nap_s = spun_s + 0.8
    assert line_at(nap_s) == run.line("# nap")["line"]
    assert run.line("# spinning")["line"] in {line_at(spun_s - back_s) for back_s in (0.2, 0.4)}
    width_s = timeline["time_s"][1] - timeline["time_s"][0]
    used_s = sum(pct or 0 for pct in timeline["cpu_pct"]) * width_s / 100
    assert used_s == pytest.approx(profile["cpu_s"], rel=0.25)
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


# It goes by the process's age, as --delay does, since start-up is slow on a busy machine.
PHASES = script(
    SPIN,
    """
    import os, sys
    ticks = int(open("/proc/self/stat").read().rpartition(")")[2].split()[19])
    def until(age_s):
        now_s = time.clock_gettime(time.CLOCK_BOOTTIME)
        return max(0, ticks / os.sysconf("SC_CLK_TCK") + age_s - now_s)
    while until(1.2): sum(range(999))  # warm-up
    time.sleep(until(3.5))  # pause
    spin(0.1)
    while not os.path.exists("scaleprof.json") and until(60): time.sleep(0.02)
    end_s = time.thread_time() + 0.1
    while time.thread_time() < end_s: sum(range(999))  # cool-down
    sys.exit(3)
    """,
)


def sources(profile):
    return " ".join(row["source"] or "" for row in profile["lines"])


@pytest.mark.timing
def test_delay_and_duration_leave_out_the_rest_and_the_program_runs_on(scaleprof, write_script):
    write_script(PHASES)
    run = scaleprof("--delay", "2", "--duration=3.5", "script.py")
    assert run.returncode == run.profile["exit_code"] == 3
    assert "# warm-up" not in sources(run.profile)
    assert "# cool-down" not in sources(run.profile)
    assert cpu(run.line("# spinning")) == pytest.approx(0.1, abs=0.04)
    assert 0.2 < run.line("# pause")["wait_s"] < 2
    assert 3.4 < run.profile["elapsed_s"] < 5.4  # 5.5 with the delay
    assert run.profile["cpu_s"] < 0.35
    assert run.profile["warnings"] == [
        "This profile leaves out the first 2 s (--delay) "
        "and what came after 3.5 s more (--duration)."
    ]


@pytest.mark.timing
def test_files_appear_when_the_duration_is_over(write_script, tmp_path):
    write_script("import os\nwhile not os.path.exists('leave'): sum(range(999))  # busy")
    command = [*SCALEPROF, "-q", "--duration", "2", "script.py"]
    with subprocess.Popen(command, cwd=tmp_path):
        try:
            wait_until((tmp_path / "scaleprof.json").exists)
            profile = json.loads((tmp_path / "scaleprof.json").read_text())
            age_s = time.time() - profile["started_unix_s"]
        finally:
            (tmp_path / "leave").touch()
    assert (profile["complete"], profile["exit_code"]) == (False, None)
    assert age_s < FIRST_AFTER_S - 0.5  # so it is no ordinary checkpoint
    assert "what came after 2 s (--duration)" in " ".join(profile["warnings"])
    assert "# busy" in sources(profile)


@pytest.mark.timing
def test_a_program_that_ends_within_the_delay_keeps_its_profile(profile_source):
    run = profile_source(script(SPIN, "spin(0.2)"), "--delay", "100")
    assert cpu(run.line("# spinning")) > 0.15
    assert "ended within the --delay of 100 s" in run.profile["warnings"][0]


@pytest.mark.parametrize("option", ["--delay=-1", "--delay=nan", "--duration=0", "--duration=1m"])
def test_a_bad_time_is_refused(profile_source, option):
    assert_refused(profile_source("print('ran')", option), option.partition("=")[0])
