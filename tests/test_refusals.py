"""Where the kernel refuses what the sampler would like, it still profiles and says so."""

import ctypes.util
import os
import shutil
import sys
from pathlib import Path

import pytest
import sandbox
from conftest import SCALEPROF
from helpers import SPIN, cpu, script

JOB = script(
    SPIN,
    """
    import os, threading
    def everywhere():
        thread = threading.Thread(target=spin, args=[0.3])
        thread.start(); thread.join()
        os.waitpid(os.fork() or spin(0.3) or os._exit(0), 0)
        spin(0.3)
        time.sleep(0.3)  # nap
        print(os.open(os.devnull, os.O_RDONLY))
    """,
)


@pytest.fixture
def confined(run_in_folder, write_script):
    def run(verdict, calls, *options, source="everywhere()"):
        write_script(script(JOB, source))
        command = [sys.executable, sandbox.__file__, verdict, calls, *SCALEPROF]
        return checked(run_in_folder(*command, *options, "script.py"))

    return run


def checked(run):
    assert (run.returncode, run.stdout) == (0, "3\n"), run.stderr
    assert cpu(run.line("# spinning")) == pytest.approx(0.9, abs=0.15)
    assert run.line("# nap")["wait_s"] > 0.25
    return run


@pytest.mark.parametrize("verdict", ["refuse", "kill"])
def test_without_process_vm_readv_and_perf_events(confined, verdict):
    run = confined(verdict, "process_vm_readv,perf_event_open,close_range", "--rate", "5000")
    reads, rate = run.profile["warnings"]
    assert "process_vm_readv" in reads
    assert f"reached {run.profile['sample_rate_hz']:.0f} Hz, not 5000 Hz" in rate
    assert run.profile["sampled_on_ticks"]


def test_the_descriptor_that_replaces_process_vm_readv_may_be_closed_or_taken(confined):
    source = """
        os.closerange(3, 2000)
        with open("mine", "wb+", buffering=0) as mine:
            os.dup2(mine.fileno(), 1000)
        os.write(1000, b"untouched")
        time.sleep(0.2)
        everywhere()
        assert os.lseek(1000, 0, os.SEEK_CUR) == 9 and os.pread(1000, 99, 0) == b"untouched"
    """
    confined("refuse", "process_vm_readv", source=source)


@pytest.mark.parametrize("way", ["syscall", "prctl", "libseccomp"])
@pytest.mark.parametrize("verdict", ["refuse", "kill"])
def test_a_filter_that_the_program_installs_itself(profile_source, verdict, way):
    if way == "libseccomp" and not ctypes.util.find_library("seccomp"):
        pytest.skip("needs libseccomp")
    source = f"""
        import sandbox
        sandbox.confine({verdict!r}, "process_vm_readv,perf_event_open,close_range", {way!r})
        everywhere()
    """
    checked(profile_source(script(JOB, source), env={"PYTHONPATH": str(Path(__file__).parent)}))


@pytest.mark.parametrize("way", ["syscall", "prctl", "unseen"])
def test_a_program_that_forbids_itself_to_open_files_ends_as_usual(profile_source, way):
    source = f"""
        import sandbox
        sandbox.confine("kill", "openat", {way!r})
        spin(0.3)
    """
    run = profile_source(script(JOB, source), env={"PYTHONPATH": str(Path(__file__).parent)})
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("way", ["syscall", "prctl"])
def test_a_program_whose_filter_kills_for_asking_about_filters_ends_as_usual(profile_source, way):
    source = f"""
        import sandbox
        sandbox.confine("kill", "prctl", {way!r})
        for _ in range(4):
            time.sleep(0.05)
            spin(0.03)
    """
    run = profile_source(script(JOB, source), env={"PYTHONPATH": str(Path(__file__).parent)})
    assert run.returncode == 0, run.stderr


def test_a_filter_that_compiled_code_installs_and_that_refuses(profile_source):
    source = """
        import sandbox
        sandbox.confine("refuse", "process_vm_readv", "unseen")
        sandbox.confine("kill", "perf_event_open", "unseen")
        time.sleep(0.2)
        everywhere()
    """
    checked(profile_source(script(JOB, source), env={"PYTHONPATH": str(Path(__file__).parent)}))


def test_a_filter_that_kills_between_the_launcher_and_the_program(scaleprof, write_script):
    write_script(script(JOB, "everywhere()"))
    calls = "process_vm_readv,perf_event_open,close_range"
    checked(
        scaleprof(
            "--", sys.executable, sandbox.__file__, "kill", calls, sys.executable, "script.py"
        )
    )


def test_a_process_whose_first_thread_exits_still_ends(run_in_folder, write_script):
    write_script("import ctypes; ctypes.CDLL(None).pthread_exit(None)")
    command = [sys.executable, sandbox.__file__, "refuse", "process_vm_readv", *SCALEPROF]
    assert run_in_folder(*command, "script.py").returncode == 0


@pytest.mark.parametrize(("calls", "warnings"), [("close_range", 0), ("process_vm_readv", 1)])
def test_the_python_api_under_a_filter_that_kills(run_in_folder, write_script, calls, warnings):
    block = "import scaleprof\nwith scaleprof.profile(output='scaleprof.json'): spin(0.3)"
    write_script(script(SPIN, block))
    run = run_in_folder(
        sys.executable, sandbox.__file__, "kill", calls, sys.executable, "script.py"
    )
    assert run.returncode == 0, run.stderr
    assert cpu(run.line("# spinning")) == pytest.approx(0.3, abs=0.08)
    assert len(run.profile["warnings"]) == warnings


def test_without_timers(confined):
    run = confined("refuse", "timer_create")
    (warning,) = run.profile["warnings"]
    assert "less exactly, because the kernel refused a timer" in warning


@pytest.mark.skipif(os.geteuid() != 0, reason="all other tests already run without privileges")
def test_without_privileges(run_in_folder, write_script, tmp_path):
    """It keeps the right to read any file, since this Python may lie in root's home."""
    if not shutil.which("setpriv"):
        pytest.skip("needs util-linux's setpriv")
    write_script(script(JOB, "everywhere()"))
    tmp_path.chmod(0o777)
    drop = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    drop += [f"--{kind}-caps=-all,+dac_read_search" for kind in ("inh", "ambient")]
    run = run_in_folder(*drop, *SCALEPROF, "--memory", "script.py")
    assert checked(run).profile["warnings"] == []
    assert (tmp_path / "scaleprof.json").stat().st_uid == 65534
