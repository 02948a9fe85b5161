"""Signals reach the program exactly once, and the profile survives them."""

import json
import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import SCALEPROF
from helpers import SPIN, script, wait_until

COUNTER = """
    import os, signal, sys, time
    number = int(sys.argv[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    with open("pid", "w") as file: file.write(str(os.getpid()))
    count = bool(signal.sigtimedwait([number], 20))
    while signal.sigtimedwait([number], 0.5): count += 1
    sys.exit(10 + count)
"""


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


@pytest.fixture
def start(tmp_path, write_script):
    """Starts the launcher as a shell would, and returns once the program has written its pid."""
    launchers = []

    def start(source, *arguments, terminal=None):
        def become_a_job():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            if terminal is None:
                os.setpgid(0, 0)
            else:
                os.setsid()
                os.close(os.open(os.ttyname(terminal), os.O_RDWR))  # makes it the controlling one

        write_script(source)
        command = [*SCALEPROF, "--quiet", "script.py", *map(str, arguments)]
        launchers.append(subprocess.Popen(command, cwd=tmp_path, preexec_fn=become_a_job))
        pid_file = tmp_path / "pid"
        return launchers[-1], int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))

    yield start
    for launcher in launchers:
        launcher.kill()
        launcher.wait()


@pytest.fixture
def terminal():
    keyboard, device = pty.openpty()
    yield keyboard, device
    os.close(keyboard)
    os.close(device)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_a_signal_arrives_once(start, send, name):
    number = int(signal.Signals[name])
    launcher, _ = start(COUNTER, number)
    send(launcher.pid, number)
    assert launcher.wait(30) == 11


def test_ctrl_c_arrives_once(start, terminal):
    launcher, _ = start(COUNTER, int(signal.SIGINT), terminal=terminal[1])
    os.write(terminal[0], b"\x03")
    assert launcher.wait(30) == 11


SLEEPER = script(
    SPIN,
    """
    import os
    spin(0.2)
    with open("pid", "w") as file: file.write(str(os.getpid()))
    time.sleep(60)
    """,
)


def test_ctrl_c_again_and_again_keeps_the_profile_and_the_status(start, terminal, tmp_path):
    launcher, _ = start(SLEEPER, terminal=terminal[1])
    for _ in range(1000):
        if launcher.poll() is not None:
            break
        os.write(terminal[0], b"\x03")
        time.sleep(0.03)
    assert launcher.returncode == -signal.SIGINT
    profile = json.loads((tmp_path / "scaleprof.json").read_text())
    assert profile["exit_code"] == -signal.SIGINT
    assert any("# spinning" in (row["source"] or "") for row in profile["lines"])
    assert (tmp_path / "scaleprof.html").exists()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_job_stops_and_continues_as_one(start, send):
    launcher, program = start(SLEEPER)
    send(launcher.pid, signal.SIGTSTP)
    wait_until(lambda: (state_of(launcher.pid), state_of(program)) == ("T", "T"))
    send(launcher.pid, signal.SIGCONT)
    wait_until(lambda: "T" not in (state_of(launcher.pid), state_of(program)))
    launcher.terminate()
    assert launcher.wait(30) == -signal.SIGTERM


def test_killing_the_launcher_kills_the_program(start):
    launcher, program = start(SLEEPER)
    assert state_of(program) in ("R", "S", "D")
    launcher.kill()
    assert wait_until(lambda: state_of(program) in ("gone", "Z"))
