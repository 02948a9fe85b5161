"""A profile is on disk before the run ends, and taking it changes nothing."""

import gc
import json
import os
import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
from conftest import SCALEPROF
from helpers import SPIN, cpu, is_running, script, wait_until

from scaleprof._model import Profile
from scaleprof._profile_json import load_profile
from scaleprof._record.checkpoints import Checkpoints


def empty_profile():
    return Profile(command=[], elapsed_s=1.0, lines=[])


@pytest.mark.timing
def test_killing_the_launcher_leaves_a_profile_and_nothing_else(tmp_path, write_script):
    body = """
        import os
        spin(0.3)
        print(os.getpid(), flush=True)
        time.sleep(100)  # still waiting
    """
    write_script(script(SPIN, body))
    command = [*SCALEPROF, "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as launcher:
        try:
            program = int(launcher.stdout.readline())
            wait_until((tmp_path / "scaleprof.html").exists, timeout_s=60)
        finally:
            launcher.kill()
        assert launcher.stdout.read() == b""
    wait_until(lambda: not is_running(program))
    assert sorted(os.listdir(tmp_path)) == ["scaleprof.html", "scaleprof.json", "script.py"]
    profile = load_profile(str(tmp_path / "scaleprof.json"))
    assert (profile.complete, profile.exit_code) == (False, None)
    assert sum(line.cpu_s for line in profile.lines) == pytest.approx(0.3, abs=0.1)
    (waiting,) = [line for line in profile.lines if "still waiting" in (line.source or "")]
    assert profile.elapsed_s / 2 < waiting.wait_s < profile.elapsed_s


SNAPSHOTS = """
    import json, os, sys, threading, time
    from scaleprof._profile_json import to_json
    from scaleprof._record.border import Border
    from scaleprof._record.launcher import Launcher
    from scaleprof._record.settings import Settings

    command, settings = [sys.executable, "script.py"], Settings(device_ids=[])
    launcher = Launcher(command, dict(os.environ), Border([], [], None), settings)
    profiles, ended = [launcher.snapshot()], threading.Event()

    def take_snapshots():
        while not ended.wait(0.02):
            profiles.append(launcher.snapshot())

    thread = threading.Thread(target=take_snapshots)
    final = launcher.run(False, thread.start)
    ended.set()
    thread.join()
    json.dump([json.loads(to_json(profile)) for profile in [*profiles, final]], sys.stdout)
"""


@pytest.mark.timing
def test_snapshots_grow_and_leave_the_final_figures_alone(write_script, run_in_folder):
    body = """
        import sys
        spin(0.4)
        began = time.monotonic(); time.sleep(1.5); print(time.monotonic() - began, file=sys.stderr)
    """
    write_script(script(SPIN, body))
    run = run_in_folder(sys.executable, write_script(SNAPSHOTS, "snapshots.py"))
    *snapshots, final = json.loads(run.stdout)

    def slept_s(profile):
        return sum(row["wait_s"] for row in profile["lines"] if "sleep" in (row["source"] or ""))

    assert {(profile["complete"], profile["exit_code"]) for profile in snapshots} == {(False, None)}
    assert (final["complete"], final["exit_code"], final["warnings"]) == (True, 0, [])
    assert sum(map(cpu, final["lines"])) == pytest.approx(0.4, abs=0.1)
    assert slept_s(final) == pytest.approx(float(run.stderr), abs=0.15)
    waits = list(map(slept_s, snapshots))
    assert waits == sorted(waits)
    # Unasked, the sampler would report the wait only at its start and once a second.
    assert len({round(wait_s, 1) for wait_s in waits}) > 5


def test_a_failed_checkpoint_stops_neither_other_files_nor_later_ones():
    def fail(*_):
        raise OSError

    saved, attempts = [], iter([fail, empty_profile, empty_profile])
    outputs = [SimpleNamespace(save=fail), SimpleNamespace(save=saved.append)]
    checkpoints = Checkpoints(lambda: next(attempts)(), outputs, 0.0, 0.01)
    checkpoints.start()
    wait_until(lambda: len(saved) == 2)
    checkpoints.stop()


def test_no_checkpoint_is_written_after_the_stop():
    events, is_writing = [], threading.Event()

    def save_slowly(_):
        is_writing.set()
        time.sleep(0.3)
        events.append("saved")

    checkpoints = Checkpoints(empty_profile, [SimpleNamespace(save=save_slowly)], 0.0, 10.0)
    checkpoints.start()
    is_writing.wait(20)
    checkpoints.stop()
    assert events == ["saved"]


@pytest.mark.timing
def test_costly_checkpoints_are_spaced_out():
    times_s = []

    def save_at_a_cost(_):
        times_s.append(time.monotonic())
        until_s = time.thread_time() + 0.01
        while time.thread_time() < until_s:
            pass

    checkpoints = Checkpoints(empty_profile, [SimpleNamespace(save=save_at_a_cost)], 0.0, 0.01)
    checkpoints.start()
    wait_until(lambda: len(times_s) >= 3)
    checkpoints.stop()
    assert times_s[2] - times_s[1] > 0.8


def test_what_a_checkpoint_leaves_in_a_cycle_is_freed_before_the_next():
    class Cycle:
        pass

    made, survivors = [], []

    def save(_):
        survivors.append(sum(each() is not None for each in made))
        cycle = Cycle()
        cycle.itself = cycle
        made.append(weakref.ref(cycle))

    checkpoints = Checkpoints(empty_profile, [SimpleNamespace(save=save)], 0.0, 60.0)
    gc.disable()
    try:
        checkpoints.start()
        wait_until(lambda: checkpoints.save_now() or len(survivors) >= 3)
        checkpoints.stop()
    finally:
        gc.enable()
    assert survivors[:3] == [0, 0, 0]
