"""Under low limits the job runs as it would alone."""

import os
import shutil
import sys

import pytest
from conftest import SCALEPROF
from helpers import SPIN, script

from scaleprof import _limits

MIB = 1 << 20
SHOW_LIMITS = "import resource; print(list(map(resource.getrlimit, range(16))))"

FILL_DESCRIPTORS = """
    import os
    try:
        while True: last = os.open(os.devnull, os.O_RDONLY)
    except OSError: print(last)
"""
MAP = "import mmap; print(len(mmap.mmap(-1, {}, mmap.MAP_PRIVATE)))"
START_THREADS = """
    import threading
    ended = threading.Event()
    try: [threading.Thread(target=ended.wait).start() for _ in range({})]
    finally: ended.set()
"""
QUEUE_SIGNALS = """
    import signal, threading
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
    for _ in range({}): signal.pthread_kill(threading.get_ident(), signal.SIGRTMIN)
"""

pytestmark = pytest.mark.skipif(not shutil.which("prlimit"), reason="needs util-linux")


@pytest.fixture
def as_own_user(tmp_path):
    """Tasks and queued signals are counted for each user, and root may exceed the first limit.

    It keeps the right to read any file, since this Python may lie in root's home.
    """
    if os.geteuid() != 0:
        pytest.skip("only root can become a user that has no other processes")
    tmp_path.chmod(0o777)
    user = 3_000_000 + os.stat(tmp_path).st_ino % 1_000_000
    rights = [f"--{kind}-caps=-all,+dac_read_search" for kind in ("inh", "ambient")]
    return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", *rights]


@pytest.fixture
def both_ways(run_in_folder, write_script):
    def run(limit, source, user=()):
        write_script(script(SHOW_LIMITS, source, "raise SystemExit(7)"))
        alone = run_in_folder(*user, "prlimit", limit, sys.executable, "script.py")
        assert alone.returncode == 7, alone.stderr
        run = run_in_folder(*user, "prlimit", limit, *SCALEPROF, "-q", "script.py")
        assert (run.returncode, run.stdout) == (7, alone.stdout), run.stderr
        return run

    return run


def assert_unprofiled(run, option):
    assert run.stderr.startswith(f"scaleprof: running the program unprofiled, since `{option}`")
    assert run.stderr.count("\n") == 1
    assert not (run.folder / "scaleprof.json").exists()


@pytest.mark.parametrize(
    ("limit", "source", "option"),
    [
        ("--nofile=6", FILL_DESCRIPTORS, "ulimit -Hn"),
        (f"--as={100 * MIB}", MAP.format(70 * MIB), "ulimit -v"),
        (f"--data={40 * MIB}:", MAP.format(25 * MIB), "ulimit -d"),
    ],
    ids=["descriptors", "address space", "data"],
)
def test_a_job_with_no_room_for_a_profiler_runs_without(both_ways, limit, source, option):
    assert_unprofiled(both_ways(limit, source), option)


@pytest.mark.parametrize(
    ("limit", "source"),
    [
        ("--nofile=6:", FILL_DESCRIPTORS),
        ("--nofile=16", FILL_DESCRIPTORS),
        (f"--as={700 * MIB}", script(SPIN, "spin(0.2)", MAP.format(635 * MIB))),
        ("--stack=131072:", ""),
        ("--cpu=60:", ""),
    ],
    ids=["soft descriptors", "descriptors", "address space", "stack", "cpu"],
)
def test_a_job_that_takes_nearly_all_of_a_wider_limit_is_profiled(both_ways, limit, source):
    run = both_ways(limit, source)
    assert run.stderr == ""
    assert run.profile["processes"][0]["profiled"]


def test_the_sampler_takes_under_a_twentieth_of_the_least_address_space(
    run_in_folder, write_script
):
    write_script(SPIN + "spin(0.3); print(open('/proc/self/statm').read().split()[0])")
    limited = ["prlimit", f"--as={4000 * MIB}"]
    alone = run_in_folder(*limited, sys.executable, "script.py")
    run = run_in_folder(*limited, *SCALEPROF, "-q", "--memory", "script.py")
    taken_bytes = (int(run.stdout) - int(alone.stdout)) * os.sysconf("SC_PAGE_SIZE")
    assert 0 < taken_bytes < _limits._LEAST_SAMPLED_MEMORY_BYTES / 20


def test_a_limit_that_a_wrapper_sets_is_left_to_its_python(scaleprof, write_script):
    write_script(MAP.format(70 * MIB))
    run = scaleprof("-q", "--", "prlimit", f"--as={100 * MIB}", sys.executable, "script.py")
    assert (run.returncode, run.stderr) == (0, "")


def test_no_file_may_be_written(both_ways):
    assert "File too large" in both_ways("--fsize=0", "").stderr


@pytest.mark.parametrize("count", [1, 20])
def test_a_job_gets_every_one_of_few_tasks(both_ways, as_own_user, count):
    run = both_ways(f"--nproc={count}", START_THREADS.format(count - 1), as_own_user)
    assert_unprofiled(run, "ulimit -u")


def test_the_samplers_threads_end_as_the_job_nears_its_limit_on_tasks(both_ways, as_own_user):
    source = """
        import os, threading, time
        ended = threading.Event()
        def start(count): [threading.Thread(target=ended.wait).start() for _ in range(count)]
        try:
            start(270)
            deadline = time.monotonic() + 30
            while len(os.listdir("/proc/self/task")) > 271 and time.monotonic() < deadline:
                time.sleep(0.01)
            print(len(os.listdir("/proc/self/task")))
            start(15)
        finally: ended.set()
    """
    run = both_ways("--nproc=300", source, as_own_user)
    assert run.stderr.startswith("scaleprof: recording stopped after")
    assert "nearing `ulimit -u`" in run.profile["warnings"][0]


def test_a_job_gets_every_one_of_few_queued_signals(both_ways, as_own_user):
    run = both_ways("--sigpending=5", QUEUE_SIGNALS.format(5), as_own_user)
    assert run.profile["processes"][0]["profiled"]


@pytest.mark.parametrize(
    ("options", "earlier"),
    [([], "scaleprof.json"), (["-o", "a.md", "--output=b.md"], "b.md"), (["--json"], None)],
)
def test_unprofiled_an_earlier_runs_files_are_kept_and_named(
    run_in_folder, tmp_path, options, earlier
):
    files = [tmp_path / "scaleprof.json", tmp_path / "b.md"]
    for file in files:
        file.write_text("earlier")
    run = run_in_folder("prlimit", "--nofile=8", *SCALEPROF, *options, "--", "true")
    note = f"; an earlier run wrote '{earlier}'" if earlier else ""
    assert run.stderr.endswith(f". No profile is saved{note}.\n")
    assert [file.read_text() for file in files] == ["earlier"] * 2


def test_unprofiled_the_programs_output_stays_out_of_the_json(run_in_folder):
    run = run_in_folder("prlimit", "--nofile=8", *SCALEPROF, "--json", "--", "echo", "mine")
    assert (run.returncode, run.stdout, run.stderr.splitlines()[1:]) == (0, "", ["mine"])


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("0::/a/b", {"/a/b": ("max", 3), "/a": (100, 60), "": (1000, 70)}, 40),
        ("4:memory:/x\n8:pids:/docker/id\n0::/", {"pids": (20, 5)}, 15),
        ("0::/", {}, _limits.UNLIMITED),
    ],
    ids=["a group above", "version 1 in a container", "none"],
)
def test_the_tightest_cgroup_counts(monkeypatch, groups, files, free):
    texts = {"/proc/self/cgroup": groups}
    for folder, (most, current) in files.items():
        texts[f"/sys/fs/cgroup/{folder}/pids.max"] = f"{most}\n"
        texts[f"/sys/fs/cgroup/{folder}/pids.current"] = f"{current}\n"
    monkeypatch.setattr(_limits, "_read", lambda path: texts.get(path, "").encode())
    assert _limits._free_in_cgroup() == free
