"""As a container's first process, or a subreaper, the launcher reaps what it is given."""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import SCALEPROF
from helpers import SPIN, script, wait_until

CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
THEN_EXEC = "import ctypes, os, sys; {}; os.execv(sys.argv[1], sys.argv[1:])"
SUBREAPER = [sys.executable, "-c", THEN_EXEC.format("ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)")]

AWAIT_REAPING = """
    import os, subprocess, sys, time

    def are_reaped(pids):
        deadline = time.monotonic() + 20
        while any(os.path.exists(f"/proc/{pid}") for pid in pids):
            if time.monotonic() > deadline: return False
            time.sleep(0.01)
        return True

    def orphan(command):
        return int(subprocess.check_output(f"{command} >/dev/null & echo $!", shell=True))
"""


@functools.cache
def has_containers():
    return subprocess.run(["sh", "-c", '"$@"', "sh", *CONTAINER, "true"]).returncode == 0


needs_container = pytest.mark.skipif("not has_containers()", reason="no pid namespaces here")


@pytest.mark.parametrize(
    ("place", "form"),
    [
        pytest.param(CONTAINER, [], marks=needs_container, id="first"),
        pytest.param(CONTAINER, ["monitor"], marks=needs_container, id="first monitor"),
        pytest.param(SUBREAPER, [], id="subreaper"),
    ],
)
def test_orphans_are_reaped(run_in_folder, write_script, place, form):
    body = "print(are_reaped([orphan('sleep 0.1') for _ in range(30)])); sys.exit(7)"
    write_script(script(AWAIT_REAPING, body))
    run = run_in_folder(*place, *SCALEPROF, *form, "-q", "--", sys.executable, "script.py")
    assert (run.returncode, run.stdout, run.stderr) == (7, "True\n", "")


def test_a_child_from_before_the_exec_is_reaped(run_in_folder, write_script):
    write_script(script(AWAIT_REAPING, "print(are_reaped(sys.argv[1:]))"))
    shell = ["sh", "-c", 'sleep 0.5 & exec "$@" $!', "sh"]
    assert run_in_folder(*shell, *SCALEPROF, "-q", "script.py").stdout == "True\n"


def test_an_orphans_cpu_time_is_not_the_programs(run_in_folder, write_script):
    write_script(SPIN + "spin(1)", "busy.py")
    body = """
        assert are_reaped([orphan(f"{sys.executable} -I busy.py")])
        print(sum(os.times()[:4]))
    """
    write_script(script(AWAIT_REAPING, body))
    run = run_in_folder(*SUBREAPER, *SCALEPROF, "-q", "script.py")
    assert run.profile["cpu_s"] < float(run.stdout) + 0.5


def test_orphans_are_reaped_during_the_delivery_and_helpers_keep_their_status(
    run_in_folder, write_script, tmp_path
):
    write_script(script(AWAIT_REAPING, "open('pid', 'w').write(str(orphan('cat fifo')))"))
    os.mkfifo(tmp_path / "fifo")
    launcher = """
        from scaleprof._cli import finish
        from scaleprof._own_children import reaped_exit_code

        def deliver(*arguments):
            open("fifo", "w").close()
            helper = subprocess.Popen(["sh", "-c", "kill -9 $$"])
            have_gone = are_reaped([open("pid").read(), helper.pid])
            print(have_gone, reaped_exit_code(helper.pid), reaped_exit_code(1), file=sys.stderr)
            return []

        finish.deliver = deliver
        from scaleprof.__main__ import main_then_exit; main_then_exit()
    """
    command = [sys.executable, "-c", script(AWAIT_REAPING, launcher), "-q", "script.py"]
    assert run_in_folder(*SUBREAPER, *command).stderr == "True -9 None\n"


@needs_container
def test_stopping_the_container_reaches_the_program_and_keeps_the_profile(tmp_path, write_script):
    write_script("import time; open('ready', 'w').close(); time.sleep(60)")
    with subprocess.Popen([*CONTAINER, *SCALEPROF, "-q", "script.py"], cwd=tmp_path) as outside:
        wait_until((tmp_path / "ready").exists)
        first = Path(f"/proc/{outside.pid}/task/{outside.pid}/children").read_text()
        os.kill(int(first), signal.SIGTERM)
    assert outside.returncode == 128 + signal.SIGTERM
    assert (tmp_path / "scaleprof.json").exists()
