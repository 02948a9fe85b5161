"""The profile outlasts any ending, and leaves nothing behind that could harm the machine."""

import os
import sys

import pytest
from conftest import SCALEPROF
from helpers import BYTES_WRITTEN, SPIN, cpu, script, wait_until

ENDINGS = {
    "SIGKILL": "os.kill(os.getpid(), signal.SIGKILL)",
    "segfault": "ctypes.string_at(0)",
    "abort": "os.abort()",
    "_exit": "os._exit(0)",
    "exec": "os.execvp('sleep', ['sleep', '0.5'])",
}


@pytest.mark.timing
@pytest.mark.parametrize("in_child", [False, True], ids=["program", "child"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_sudden_end_loses_less_than_a_tenth_of_a_second(profile_source, ending, in_child):
    """The main thread is still waiting, and another still running, when the end comes."""
    body = f"""
        import ctypes, os, resource, signal, threading
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def work():
            spin(0.7)
            print(time.monotonic() - began, flush=True)
            {ENDINGS[ending]}
        if {in_child} and os.fork(): raise SystemExit(os.wait() and 0)
        began = time.monotonic()
        threading.Thread(target=work).start()
        time.sleep(60)  # cut short
    """
    run = profile_source(script(SPIN, body))
    assert cpu(run.line("# spinning")) == pytest.approx(0.7, abs=0.1)
    assert run.line("# cut short")["wait_s"] == pytest.approx(float(run.stdout), abs=0.1)


@pytest.mark.timing
def test_workers_that_live_for_a_moment_have_their_cpu_counted(profile_source):
    body = """
        import os
        for _ in range(40):
            if os.fork() == 0: spin(0.006); os._exit(0)
            os.wait()
    """
    run = profile_source(script(SPIN, body))
    workers = run.profile["processes"][1:]
    assert sum(worker.get("count", 1) for worker in workers) == 40
    assert sum(worker["cpu_s"] for worker in workers) >= 40 * 0.006
    assert cpu(run.line("# spinning")) > 0.7 * 40 * 0.006


def test_a_crowd_of_workers_needs_few_descriptors_of_the_launcher(run_in_folder, write_script):
    write_script("""
        import os, signal
        os.kill(os.getppid(), signal.SIGSTOP)
        for _ in range(100):
            if os.fork() == 0: os._exit(0)
            os.wait()
        os.kill(os.getppid(), signal.SIGCONT)
    """)
    run = run_in_folder("sh", "-c", 'ulimit -n 32; exec "$@"', "sh", *SCALEPROF, "script.py")
    sampled = [process for process in run.profile["processes"] if process["profiled"]]
    assert sum(process.get("count", 1) for process in sampled) == 101


SPOOL_SIZE = """
    def spool():
        mapping = open("/proc/self/smaps").read().partition("memfd:scaleprof")[2]
        return int(mapping.partition("Rss:")[2].split()[0]) * 1024
"""


def test_the_spool_holds_only_what_has_not_been_read(profile_source):
    """Each new, deep stack writes about 14 kB."""
    body = """
        def descend(depth): return descend(depth - 1) if depth else spin(0.012)
        while bytes_written() < 800_000:
            exec(compile("descend(900)", f"<{time.monotonic_ns()}>", "exec"))
        deadline = time.monotonic() + 20
        while spool() > 200_000 and time.monotonic() < deadline: time.sleep(0.1)
        print(spool())
    """
    run = profile_source(script(SPIN, SPOOL_SIZE, BYTES_WRITTEN, body))
    assert 0 < int(run.stdout) <= 200_000


def test_a_daemon_is_left_running_and_is_no_longer_sampled(profile_source, tmp_path):
    body = """
        import os
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                os.closerange(0, 3)
                deadline = time.monotonic() + 60
                while not os.path.exists("reported") and time.monotonic() < deadline: spin(0.01)
                time.sleep(0.2)
                before = spool()
                spin(0.5)
                threads = len(os.listdir("/proc/self/task"))
                with open("draft", "w") as file: print(threads, spool() - before, file=file)
                os.rename("draft", "answer")
            os._exit(0)
        time.sleep(0.5)
    """
    run = profile_source(script(SPIN, SPOOL_SIZE, body))
    (tmp_path / "reported").touch()
    assert run.profile["elapsed_s"] < 30
    assert cpu(run.line("# spinning")) > 0
    wait_until((tmp_path / "answer").exists)
    assert (tmp_path / "answer").read_text() == "1 0\n"


def test_spools_have_no_name_in_any_folder(profile_source, tmp_path):
    (tmp_path / "temporary").mkdir()
    source = """
        import os
        shared = [row for row in open("/proc/self/maps") if row.split()[1] == "rw-s"]
        print([row.split(maxsplit=5)[5].strip() for row in shared], os.listdir("temporary"))
    """
    run = profile_source(source, env={"TMPDIR": str(tmp_path / "temporary")})
    assert run.stdout == "['/memfd:scaleprof (deleted)'] []\n"
    assert os.listdir(tmp_path / "temporary") == []


PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
SMALL_DISKS = "for folder in disk /dev/shm; do mount -t tmpfs -o size=256k small $folder; done"


def test_a_full_disk_and_a_full_dev_shm_harm_nothing(run_in_folder, write_script, tmp_path):
    (tmp_path / "disk").mkdir()
    if run_in_folder("sh", "-c", '"$@"', "sh", *PRIVATE_MOUNTS, SMALL_DISKS).returncode:
        pytest.skip("no private mounts here")
    body = """
        import os, shutil
        for folder in ("disk", "/dev/shm"):
            assert shutil.disk_usage(folder).total == 256 << 10
            with open(f"{folder}/filler", "wb", buffering=0) as file:
                print(file.write(bytes(1 << 20)) >> 10, flush=True)
        if os.fork() == 0: spin(0.3); os._exit(0)
        print(os.wait()[1])
        raise SystemExit(7)
    """
    write_script(script(SPIN, body))
    commands = f'{SMALL_DISKS}; "$@" || echo $?; ls -A disk'
    profiler = [*SCALEPROF, "--quiet", "-o", "disk/out.json", "script.py"]
    run = run_in_folder(*PRIVATE_MOUNTS, commands, "sh", *profiler, env={"TMPDIR": str(tmp_path)})
    assert run.stdout.split() == ["256", "256", "0", "7", "filler"]
    assert "No space left" in run.stderr
    (rescued,) = tmp_path.glob("scaleprof-*/scaleprof.json")
    assert str(rescued) in run.stderr
    assert rescued.parent.stat().st_mode & 0o077 == 0
    rescued.rename(tmp_path / "scaleprof.json")
    assert cpu(run.line("# spinning")) == pytest.approx(0.3, abs=0.05)


def test_a_fault_in_the_findings_costs_only_the_findings(run_in_folder, write_script):
    write_script(SPIN + "spin(0.2)")
    broken = "import scaleprof._findings.search as module; module.search = None"
    launcher = f"{broken}; from scaleprof.__main__ import main; main()"
    run = run_in_folder(sys.executable, "-c", launcher, "script.py")
    assert cpu(run.line("# spinning")) > 0.1
    assert "Findings are missing" in run.profile["warnings"][-1]
