"""No fault of the launcher's costs more than the profile."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest
from conftest import SCALEPROF
from helpers import is_running, script, wait_until

from scaleprof._cli import unprofiled

# It counts SIGUSR1 until SIGTERM comes, and then ends with 40 more than that, or by the signal.
JOB = """
    import os, signal, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM, signal.SIGABRT])
    print(os.getpid(), flush=True)
    count = 0
    while signal.sigwait([signal.SIGUSR1, signal.SIGTERM, signal.SIGABRT]) != signal.SIGTERM:
        count += 1
        print("got", flush=True)
    if sys.argv[1:]: os.kill(os.getpid(), signal.SIGHUP)
    sys.exit(40 + count)
"""

PRELUDE = """
    import ctypes, os, sys, threading, time
    from scaleprof import _threads
    from scaleprof._record import checkpoints, launcher, program, recording
    libc = ctypes.CDLL(None)

    def fail(*arguments, **keywords): raise MemoryError
    def refuse(thread): raise RuntimeError("can't start new thread")
    def overflow():
        sys.setrecursionlimit(10**8)
        def descend(depth): return list(map(descend, [depth + 1]))
        descend(0)
    def before_waiting(fault):
        wait = program.Program.wait
        program.Program.wait = lambda self: (fault(), wait(self))[1]
    def on_a_thread(fault):
        before_waiting(lambda: _threads.start_thread(fault, "faulty").join())
"""
FORMS = {
    "run": ["-q", "script.py"],
    "monitor": ["monitor", "-q", "--", sys.executable, "script.py"],
}


def with_fault(fault):
    main = "from scaleprof.__main__ import main_then_exit; main_then_exit()"
    return [sys.executable, "-c", script(PRELUDE, fault, main)]


class Job:
    def __init__(self, launcher):
        self.launcher = launcher
        self.pid = int(launcher.stdout.readline())

    def takes(self, number, send=os.kill):
        send(self.launcher.pid, number)
        return self.launcher.stdout.readline() == "got\n"

    def end(self):
        """Returns the status, and the rest of stderr."""
        self.launcher.terminate()
        status = self.launcher.wait(60)
        return status, self.launcher.stderr.read() if self.launcher.stderr else ""


@pytest.fixture
def start(tmp_path, write_script):
    launchers = []

    def start(command, stderr=subprocess.PIPE):
        write_script(JOB)
        options = {"stdout": subprocess.PIPE, "stderr": stderr, "start_new_session": True}
        launchers.append(subprocess.Popen(command, cwd=tmp_path, text=True, **options))
        return Job(launchers[-1])

    yield start
    for launcher in launchers:
        with launcher:
            launcher.kill()


FATAL = {
    "error": ("before_waiting(fail)", "MemoryError"),
    "segfault": ("before_waiting(lambda: ctypes.string_at(0))", "SIGSEGV"),
    "thread's segfault": ("on_a_thread(lambda: ctypes.string_at(0))", "SIGSEGV"),
    "thread's abort": ("on_a_thread(os.abort)", "SIGABRT"),
    "thread's exit": ("on_a_thread(lambda: libc.exit(1))", "exit"),
    # From Python 3.12 on, the interpreter notices that itself.
    **({"overflow": ("on_a_thread(overflow)", "SIGSEGV")} if sys.version_info < (3, 12) else {}),
}


@pytest.mark.parametrize(
    ("form", "name"), [*(("run", name) for name in FATAL), ("monitor", "thread's segfault")]
)
def test_the_job_outlives_a_launcher_that_cannot_go_on(start, form, name):
    fault, cause = FATAL[name]
    job = start([*with_fault(fault), *FORMS[form]])
    message = job.launcher.stderr.readline()
    assert message.startswith("scaleprof: gave up after")
    assert cause in message
    assert job.takes(signal.SIGUSR1)
    assert job.takes(signal.SIGUSR1, os.killpg)
    assert job.end() == (42, "")


def test_a_death_by_signal_is_passed_on_after_a_crash(start):
    job = start([*with_fault(FATAL["segfault"][0]), *FORMS["run"], "by signal"])
    assert "SIGSEGV" in job.launcher.stderr.readline()
    assert job.end() == (-signal.SIGHUP, "")


def test_killing_the_launcher_kills_the_job_after_a_crash_too(start):
    job = start([*with_fault(FATAL["thread's segfault"][0]), *FORMS["run"]])
    assert "SIGSEGV" in job.launcher.stderr.readline()
    assert is_running(job.pid)
    job.launcher.kill()
    wait_until(lambda: not is_running(job.pid))


def test_the_last_checkpoint_outlasts_a_crash_at_the_end(start, tmp_path):
    fault = """
        checkpoints.Checkpoints.__init__.__defaults__ = (0.1, 0.1)
        recording.Recording.finish = lambda *arguments: ctypes.string_at(0)
    """
    job = start([*with_fault(fault), *FORMS["run"]])
    wait_until((tmp_path / "scaleprof.json").exists)
    status, message = job.end()
    assert (status, message.count("\n")) == (40, 1)
    assert json.loads((tmp_path / "scaleprof.json").read_text())["complete"] is False


@pytest.mark.parametrize(
    "fault",
    [
        "recording.Recording.finish = fail",
        "on_a_thread(fail)",
        "checkpoints.Checkpoints.start = fail; threading.Thread.start = refuse",
    ],
    ids=["finishing", "a thread", "no threads"],
)
def test_a_fault_that_leaves_a_profile_is_told_once(start, tmp_path, fault):
    status, message = start([*with_fault(fault), *FORMS["run"]]).end()
    assert (status, message.count("\n")) == (40, 1)
    assert "scaleprof failed with" in message
    assert json.loads((tmp_path / "scaleprof.json").read_text())["exit_code"] == 40


def test_a_fault_in_a_thread_of_the_monitor_is_told_once(start):
    status, message = start([*with_fault("on_a_thread(fail)"), *FORMS["monitor"]]).end()
    assert (status, message.count("\n")) == (40, 1)
    assert "scaleprof failed with MemoryError" in message


def test_a_signal_that_a_library_raises_in_the_launcher_is_not_the_jobs(start):
    job = start([*with_fault("on_a_thread(lambda: os.kill(os.getpid(), 10))"), *FORMS["run"]])
    assert job.takes(signal.SIGABRT)  # from outside, it is no crash of the launcher's
    assert job.end() == (41, "")


def test_a_signal_for_the_group_just_before_the_programs_start_reaches_it(tmp_path):
    fault = """
        import subprocess
        paths = program._paths_to_try
        def signal_the_group(*arguments):
            subprocess.run(["sh", "-c", "kill -TERM 0"])
            return paths(*arguments)
        program._paths_to_try = signal_the_group
    """
    command = [*with_fault(fault), "-q", "--", "sleep", "20"]
    run = subprocess.run(command, cwd=tmp_path, start_new_session=True)
    assert run.returncode == -signal.SIGTERM


@pytest.mark.parametrize("form", FORMS)
def test_a_launcher_that_never_gets_memory_again(start, form):
    job = start([*SCALEPROF, *FORMS[form]])
    resource.prlimit(job.launcher.pid, resource.RLIMIT_AS, (1, 1))
    assert job.takes(signal.SIGUSR1)
    status, message = job.end()
    assert status == 41
    assert "Traceback" not in message


def test_a_launcher_that_hangs_for_lack_of_memory_still_ends(start):
    fault = """
        import resource
        stuck = threading.Lock()
        stuck.acquire()
        before_waiting(lambda: (resource.setrlimit(resource.RLIMIT_AS, (1, 1)), stuck.acquire()))
    """
    status, message = start([*with_fault(fault), *FORMS["run"]]).end()
    assert status == 40
    assert "a lack of memory" in message


def test_the_launchers_own_cpu_limit_is_not_the_jobs(start):
    fault = """
        import resource
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 3,) * 2)
        def spin():
            while True: pass
        on_a_thread(spin)
    """
    job = start([*with_fault(fault), *FORMS["run"]])
    assert "ulimit -t" in job.launcher.stderr.readline()
    assert job.takes(signal.SIGUSR1)
    assert job.end() == (41, "")


def test_a_full_stderr_holds_up_neither_signals_nor_the_status(start):
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as full:
        os.set_blocking(writer, False)
        while full.write(bytes(4096)):
            pass
        os.set_blocking(writer, True)
        job = start([*with_fault(FATAL["segfault"][0]), *FORMS["run"]], stderr=full)
        assert job.takes(signal.SIGUSR1)
        assert job.end() == (41, "")


@pytest.mark.parametrize(
    ("form", "fault"),
    [
        ("run", "sys.modules['argparse'] = None"),
        ("run", "recording.Recording.__init__ = fail"),
        ("monitor", "program._paths_to_try = fail"),
    ],
)
def test_after_a_fault_before_its_start_the_job_runs_unprofiled(
    run_in_folder, write_script, form, fault
):
    write_script("""
        import os, resource, signal, sys
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), os.listdir("/proc/self/fd"))
        print(list(map(resource.getrlimit, range(16))), sorted(os.environ), sys.argv)
        try: os.wait()
        except ChildProcessError: sys.exit(7)
    """)
    shell = ["sh", "-c", 'ulimit -S -n 100; exec "$@"', "sh"]
    alone = run_in_folder(*shell, sys.executable, "script.py", "-q")
    run = run_in_folder(*shell, *with_fault(fault), *FORMS[form], "-q")
    assert (run.returncode, run.stdout) == (7, alone.stdout)
    assert run.stderr.startswith(
        "scaleprof: running the program unprofiled, since scaleprof failed"
    )
    assert run.stderr.count("\n") == 1


def test_the_options_are_known_without_argparse(monkeypatch):
    from scaleprof._cli import monitor, options, run

    takes_a_value = {}

    def note(parser, arguments):
        for action in parser._actions:
            takes_a_value.update(dict.fromkeys(action.option_strings, action.nargs != 0))
        raise LookupError

    monkeypatch.setattr(options.Parser, "parse_known_args", note)
    for command in (run.run, monitor.monitor):
        with pytest.raises(LookupError):
            command([])
    assert unprofiled.DEFAULT_OUTPUTS == run.DEFAULT_OUTPUTS
    assert takes_a_value == {
        **dict.fromkeys([*unprofiled.FLAGS, "-h", "--help", "--version"], False),
        **dict.fromkeys(unprofiled.OPTIONS_WITH_VALUE, True),
    }


@pytest.mark.parametrize(
    ("line", "job"),
    [
        ("-qo a.json --rate=5 --top 3 a.py -o b", "a.py -o b"),
        ("-oa.json --memory -mpkg --json", "-mpkg --json"),
        ("--include -- -- ls -l", "-- ls -l"),
        ("-q - x", "- x"),
        ("--help a.py", ""),
        ("--jsn a.py", ""),
        ("-o", ""),
    ],
)
def test_the_job_is_found_without_argparse(line, job):
    assert unprofiled._split(line.split())[1] == job.split()
