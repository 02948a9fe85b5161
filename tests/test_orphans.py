"""A launcher that is killed outright takes the job with it, and nothing else."""

import contextlib
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
from conftest import SCALEPROF
from helpers import is_running, script, wait_until
from test_torchrun import ON_LOOPBACK, TORCHRUN

# Each process writes its pid under its name, and leaves by itself once that file is removed.
MEMBER = """
    import os, signal, subprocess, sys, time

    def stay(name):
        with open(f"{name}.draft", "w") as file: file.write(str(os.getpid()))
        os.rename(f"{name}.draft", f"{name}.pid")
        for _ in range(1200):
            if os.path.exists(f"{name}.pid"): time.sleep(0.05)
        os._exit(0)

    def start(name, *wrapper, **options):
        return subprocess.Popen([*wrapper, sys.executable, "-S", "member.py", name], **options)

    if __name__ == "__main__": stay(sys.argv[1])
"""
LONGER_THAN_A_POLL_S = 0.6


@pytest.fixture
def start(tmp_path, write_script):
    """Returns the first process, and the pids of the named ones once they all run."""
    started = []

    def start(source, names, command=(*SCALEPROF, "--quiet", "script.py")):
        write_script(MEMBER, "member.py")
        write_script(script("from member import *", source))
        started.append(subprocess.Popen(command, cwd=tmp_path, start_new_session=True))
        files = [tmp_path / f"{name}.pid" for name in names.split()]
        wait_until(lambda: all(file.exists() for file in files), timeout_s=90)
        return started[-1], {file.stem: int(file.read_text()) for file in files}

    yield start
    for file in tmp_path.glob("*.pid"):
        file.unlink()
    for process in started:
        process.kill()
        process.wait()


def assert_only_these_survive(pids, names):
    def survivors():
        return {name for name, pid in pids.items() if is_running(pid)}

    with contextlib.suppress(AssertionError):
        wait_until(lambda: survivors() <= set(names.split()), timeout_s=10)
    time.sleep(LONGER_THAN_A_POLL_S)
    assert survivors() == set(names.split())


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("form", [["--quiet"], ["monitor", "--quiet", "--", sys.executable]])
def test_the_job_dies_and_its_daemons_live(start, send, form):
    source = """
        start("bare", env={})
        start("wrapped", "sh", "-c", '"$@"; true', "sh")
        start("grouped", preexec_fn=os.setpgrp)
        start("rank", start_new_session=True, env={"LOCAL_RANK": "0"})
        start("server", start_new_session=True)
        start("nohup", "nohup", preexec_fn=os.setpgrp, stdout=subprocess.DEVNULL)
        if os.fork() == 0:
            for number in (signal.SIGHUP, signal.SIGTERM): signal.signal(number, signal.SIG_IGN)
            stay("stubborn")
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                start("daemons_child")
                stay("daemon")
            time.sleep(0.4)
            os._exit(0)
        stay("program")
    """
    daemons = "server nohup daemon daemons_child"
    names = f"program bare wrapped grouped rank stubborn {daemons}"
    launcher, pids = start(source, names, [*SCALEPROF, *form, "script.py"])
    time.sleep(LONGER_THAN_A_POLL_S)
    send(launcher.pid, signal.SIGKILL)
    assert_only_these_survive(pids, daemons)


def test_a_worker_that_has_only_just_started_dies(start):
    source = """
        launcher = os.getppid()
        time.sleep(0.5)
        if os.fork() == 0: stay("worker")
        while not os.path.exists("worker.pid"): pass
        os.kill(launcher, signal.SIGKILL)
        time.sleep(60)
    """
    assert_only_these_survive(start(source, "worker")[1], "")


def test_the_shell_and_the_rest_of_the_pipeline_live(start):
    member = shlex.join([sys.executable, "member.py"])
    line = f"{member} before | {shlex.join(SCALEPROF)} -q script.py | {member} after; true"
    source = """
        with open("launcher.pid", "w") as file: file.write(str(os.getppid()))
        start("worker")
        stay("program")
    """
    shell, pids = start(source, "before after launcher program worker", ["sh", "-c", line])
    os.kill(pids["launcher"], signal.SIGKILL)
    assert_only_these_survive({**pids, "shell": shell.pid}, "shell before after")


def test_a_normal_end_kills_nothing(start, tmp_path):
    launcher, pids = start("start('worker'); stay('program')", "program worker")
    time.sleep(LONGER_THAN_A_POLL_S)
    (tmp_path / "program.pid").unlink()
    assert launcher.wait(60) == 0
    assert_only_these_survive(pids, "worker")


def test_a_normal_end_that_the_launcher_never_saw_kills_nothing(start, tmp_path):
    launcher, pids = start("start('worker'); stay('program')", "program worker")
    time.sleep(LONGER_THAN_A_POLL_S)
    launcher.send_signal(signal.SIGSTOP)
    (tmp_path / "program.pid").unlink()
    wait_until(lambda: not is_running(pids["program"]))
    time.sleep(LONGER_THAN_A_POLL_S)
    launcher.kill()
    assert_only_these_survive(pids, "worker")


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_torchruns_ranks_and_workers_die_and_their_daemons_live(start, monkeypatch, tmp_path):
    source = """
        rank = os.environ["RANK"]
        start(f"worker{rank}")
        start(f"daemon{rank}", start_new_session=True)
        stay(f"rank{rank}")
    """
    for name, value in {**ON_LOOPBACK, "TMPDIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    names = "rank0 rank1 worker0 worker1 daemon0 daemon1"
    launcher, pids = start(source, names, [*SCALEPROF, "-q", "--", *TORCHRUN, "script.py"])
    launcher.kill()
    assert_only_these_survive(pids, "daemon0 daemon1")
