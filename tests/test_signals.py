"""Signals reach the program exactly once, and the profile survives them."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
from conftest import SCALEPROF
from helpers import SPIN, script, state_of, wait_until

COUNTER = """
    import os, signal, sys, time
    number = int(sys.argv[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    with open("pid", "w") as file: file.write(str(os.getpid()))
    count = bool(signal.sigtimedwait([number], 20))
    while signal.sigtimedwait([number], 0.5): count += 1
    sys.exit(10 + count)
"""


@pytest.fixture
def start(tmp_path, write_script):
    """Starts the launcher as a shell would, and returns once the program has written its pid."""
    launchers = []

    def start(source, *arguments, terminal=None):
        def become_a_job():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            signal.signal(signal.SIGQUIT, signal.SIG_DFL)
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


@pytest.mark.parametrize(("key", "name"), [(b"\x03", "SIGINT"), (b"\x1c", "SIGQUIT")])
def test_a_typed_signal_arrives_once(start, terminal, key, name):
    launcher, _ = start(COUNTER, int(signal.Signals[name]), terminal=terminal[1])
    os.write(terminal[0], key)
    assert launcher.wait(30) == 11


def test_a_hang_up_of_the_terminal_arrives_once(start, tmp_path):
    keyboard, device = pty.openpty()
    launcher, _ = start(COUNTER, int(signal.SIGHUP), terminal=device)
    os.close(device)
    os.close(keyboard)
    assert launcher.wait(30) == 11
    assert (tmp_path / "scaleprof.json").exists()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_a_signal_for_the_terminals_foreground_arrives_once(start, terminal, name):
    number = int(signal.Signals[name])
    launcher, _ = start(COUNTER, number, terminal=terminal[1])
    os.killpg(os.tcgetpgrp(terminal[0]), number)
    assert launcher.wait(30) == 11


def test_signals_by_mixed_routes_all_arrive(start):
    """These queue, so that the count cannot depend on how soon the program takes them."""
    launcher, _ = start(COUNTER, int(signal.SIGRTMIN))
    for send in [os.kill, os.kill, os.killpg, os.kill, os.killpg, os.killpg] * 4:
        send(launcher.pid, signal.SIGRTMIN)
        time.sleep(0.01)
    assert launcher.wait(30) == 10 + 24


def test_a_signal_that_the_program_sends_its_group_arrives_once(start):
    source = COUNTER.replace("    count = bool", "    os.killpg(0, number)\n    count = bool")
    launcher, _ = start(source, int(signal.SIGUSR1))
    assert launcher.wait(30) == 11


def test_signals_arrive_after_the_group_was_stopped_and_the_launcher_alone_continued(start):
    launcher, program = start(COUNTER, int(signal.SIGUSR1))
    os.killpg(launcher.pid, signal.SIGSTOP)
    wait_until(lambda: (state_of(launcher.pid), state_of(program)) == ("T", "T"))
    time.sleep(0.3)  # for the witness to stop too
    launcher.send_signal(signal.SIGCONT)
    launcher.send_signal(signal.SIGUSR1)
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


def test_without_a_terminal_the_program_can_be_stopped_and_continued_alone(tmp_path, write_script):
    write_script("""
        import os, signal, sys
        print(os.getpid(), flush=True)
        signal.raise_signal(signal.SIGTSTP)
        sys.exit(7)
    """)
    # A group that has no parent in its session ignores SIGTSTP.
    scheduler = """
        import os, subprocess, sys
        with subprocess.Popen(sys.argv[1:], preexec_fn=os.setpgrp) as job:
            try: sys.exit(job.wait(30))
            finally: job.kill()
    """
    command = [sys.executable, "-c", script(scheduler), *SCALEPROF, "-q", "script.py"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True
    ) as parent:
        program = int(parent.stdout.readline())
        wait_until(lambda: state_of(program) == "T")
        time.sleep(0.2)  # for the launcher to learn of it
        os.kill(program, signal.SIGCONT)
        assert parent.wait(60) == 7


def test_ctrl_z_that_a_program_sends_itself_reaches_the_shell(tmp_path, write_script, terminal):
    write_script("import signal; signal.raise_signal(signal.SIGTSTP); raise SystemExit(7)")
    shell = """
        import os, signal, subprocess, sys
        os.open(sys.argv[1], os.O_RDWR)
        job = subprocess.Popen(sys.argv[2:], preexec_fn=os.setpgrp)
        signal.alarm(30)
        assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1])
        os.killpg(job.pid, signal.SIGCONT)
        sys.exit(job.wait())
    """
    command = [sys.executable, "-c", script(shell), os.ttyname(terminal[1]), *SCALEPROF]
    run = subprocess.run([*command, "-q", "script.py"], cwd=tmp_path, start_new_session=True)
    assert run.returncode == 7


# The kernel forgets the parent-death signal in the same way when a program changes its user.
@pytest.mark.parametrize("first", ["", "import ctypes; ctypes.CDLL(None).prctl(1, 0, 0, 0, 0)"])
def test_killing_the_launcher_kills_the_program(start, first):
    launcher, program = start(script(first, SLEEPER))
    assert state_of(program) in ("R", "S", "D")
    launcher.kill()
    assert wait_until(lambda: state_of(program) in ("gone", "Z"))
