"""Every process of the job lands in the one profile, however it starts and ends."""

import shlex
import signal
import sys

import pytest
from helpers import SPIN, cpu, script


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_pool_workers_are_profiled(profile_source, method):
    run = profile_source(
        script(
            SPIN,
            f"""
            import multiprocessing
            if __name__ == "__main__":
                with multiprocessing.get_context("{method}").Pool(2) as pool:
                    pool.map(spin, [0.2] * 4)
                    time.sleep(0.5)  # workers idle
            """,
        )
    )
    profile = run.profile
    assert cpu(run.line("# spinning")) == pytest.approx(0.8, abs=0.1)
    assert profile["cpu_s"] > 0.8
    pids = [process["pid"] for process in profile["processes"]]
    assert sum(process["profiled"] for process in profile["processes"]) >= 3
    assert all(process["parent_pid"] in pids for process in profile["processes"][1:])
    waiting = [row for row in profile["lines"] if row["wait_s"] - row["import_wait_s"] > 0.4]
    assert "<string>" not in [row["file"] for row in waiting]  # its imports may wait for a core
    assert sum(row["parked_s"] for row in profile["lines"]) > 1.0


def test_python_under_a_shell_is_profiled_and_the_shell_is_listed(scaleprof, write_script):
    write_script(SPIN + "spin(0.2)")
    python = shlex.quote(sys.executable)
    run = scaleprof("--", "sh", "-c", f"{python} script.py; {python} script.py; exit 3")
    assert (run.returncode, run.profile["exit_code"], run.profile["warnings"]) == (3, 3, [])
    assert cpu(run.line("# spinning")) == pytest.approx(0.4, abs=0.05)
    assert [process["profiled"] for process in run.profile["processes"]] == [False, True, True]


def test_an_isolated_child_runs_and_is_listed_as_not_profiled(profile_source, write_script):
    write_script(SPIN + "spin(0.6); print('ran')", "child.py")
    run = profile_source(
        "import subprocess, sys; subprocess.run([sys.executable, '-I', 'child.py'])"
    )
    child = run.profile["processes"][1]
    assert (run.stdout, child["profiled"], child["command"][1:]) == (
        "ran\n",
        False,
        ["-I", "child.py"],
    )
    assert run.profile["unattributed_cpu_s"] > 0.6
    assert f"Process {child['pid']} " in run.profile["warnings"][0]


def test_a_python_that_the_sampler_was_not_built_for_runs_undisturbed(profile_source):
    run = profile_source(
        """
        import os, subprocess, sys
        os.environ["SCALEPROF_LAUNCHER"] += ".for-another-version"
        code = "import sys, time; time.sleep(0.5); print('bootstrap' in str(sys.path))"
        subprocess.run([sys.executable, "-c", code])
    """,
        "--quiet",
    )
    assert (run.stdout, run.stderr) == ("False\n", "")
    assert [process["profiled"] for process in run.profile["processes"]] == [True, False]


def test_a_command_with_no_python_says_so(scaleprof):
    run = scaleprof("--", "true")
    assert (run.returncode, run.profile["lines"]) == (0, [])
    assert "no Python process" in run.profile["warnings"][0]


def test_exec_continues_the_same_process(profile_source):
    run = profile_source(
        script(
            SPIN,
            """
            import os, sys
            spin(0.2)
            if len(sys.argv) == 1: os.execv(sys.executable, [sys.executable, __file__, "again"])
            """,
        )
    )
    assert cpu(run.line("# spinning")) == pytest.approx(0.4, abs=0.05)
    assert [process["command"][-1] for process in run.profile["processes"]] == ["again"]


@pytest.mark.timing
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise ValueError", 1),
        ("sys.exit(42)", 42),
        ("os._exit(9)", 9),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import ctypes; ctypes.string_at(0)", -signal.SIGSEGV),
    ],
)
def test_any_ending_keeps_the_status_and_the_profile(profile_source, ending, status):
    run = profile_source(
        script(SPIN, "import os, signal, sys\nspin(0.2)\ntime.sleep(0.3)  # last wait", ending)
    )
    assert (run.returncode, run.profile["exit_code"]) == (status, status)
    assert cpu(run.line("# spinning")) == pytest.approx(0.2, abs=0.03)
    assert run.line("# last wait")["wait_s"] == pytest.approx(0.3, abs=0.1)
    assert (run.folder / "scaleprof.html").stat().st_size > 0


@pytest.mark.parametrize(("source", "status"), [("", 0), ("def broken(", 1)])
def test_a_program_that_ends_at_once_gets_a_profile(profile_source, source, status):
    run = profile_source(source)
    assert (run.returncode, run.profile["complete"], run.profile["warnings"]) == (status, True, [])
    assert run.profile["cpu_s"] > 0
    assert [process["profiled"] for process in run.profile["processes"]] == [True]


def test_peak_memory_is_the_programs_own(profile_source):
    run = profile_source("block = b'x' * (200 << 20); del block")
    assert 200 << 20 < run.profile["processes"][0]["peak_rss_bytes"] < 260 << 20


def test_a_child_that_outlives_the_program_does_not_hold_up_the_report(profile_source):
    run = profile_source("""
        import os, time
        if os.fork() == 0:
            os.closerange(0, 3)
            deadline = time.monotonic() + 30
            while not os.path.exists("release") and time.monotonic() < deadline: time.sleep(0.05)
    """)
    (run.folder / "release").touch()
    assert run.returncode == 0
    assert run.profile["elapsed_s"] < 10
