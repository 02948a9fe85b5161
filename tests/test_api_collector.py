"""The process that collects a block: the program notices nothing of it, and survives its loss."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SPIN, cpu, is_running, script, wait_until

import scaleprof

PRELUDE = script(
    SPIN,
    """
    import gc, os, signal, sys, threading, scaleprof

    def collectors():
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{pid}/cmdline", errors="replace") as stream: words = stream.read()
            except OSError: continue
            found += [int(pid)] * words.endswith(f"_api.collector\\0{os.getpid()}\\0")
        return found

    def collector():
        while not (found := collectors()): time.sleep(0.01)
        return min(found)
    """,
)


@pytest.fixture
def run_program(run_in_folder, write_script):
    def run(source, *, before="", under=(), status=0, env=None):
        write_script(script(before, PRELUDE, source))
        done = run_in_folder(*under, sys.executable, "script.py", env=env)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_green_threads_neither_hang_nor_switch(run_program, library):
    pytest.importorskip(library)
    patch = {"gevent": "import gevent.monkey as m; m.patch_all()"}
    source = f"""
        import greenlet, {library}
        {library}.spawn(time.sleep, 60); time.sleep(0.01)
        switches = []
        greenlet.settrace(lambda *event: switches.append(event))
        with scaleprof.profile(output="scaleprof.json"):
            spin(0.1)
        print(len(switches))
    """
    run = run_program(source, before=patch.get(library, "import eventlet as e; e.monkey_patch()"))
    assert run.stdout == "0\n"
    assert cpu(run.line("# spinning")) > 0
    assert [thread["name"] for thread in run.profile["threads"]] == ["MainThread"]


def test_no_thread_import_or_descriptor_from_entering_until_after_leaving(run_program):
    run = run_program("""
        descriptors = os.listdir("/proc/self/fd")
        @scaleprof.profile()
        def tables(): return set(sys.modules)
        @scaleprof.profile(output="page.html")
        def page():
            assert (len(sys._current_frames()), os.listdir("/proc/self/fd")) == (1, descriptors)
            return set(sys.modules)
        for function in (tables, page):
            print(function() ^ set(sys.modules))
        print({"rich", "jinja2", "numpy", "scaleprof._model"} & set(sys.modules))
    """)
    assert run.stdout == "set()\n" * 3
    assert "elapsed" in run.stderr
    assert (run.folder / "page.html").exists()


@pytest.mark.parametrize("role", ["plain", "subreaper", "init", "ignores SIGCHLD"])
def test_the_collector_is_no_child_and_sends_no_signal(run_program, role):
    under = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if role != "init":
        under = []
    elif not shutil.which("unshare") or subprocess.run([*under, "true"]).returncode:
        pytest.skip("no PID namespace can be made here")
    source = f"""
        import ctypes
        signals, prctl, is_subreaper = [], ctypes.CDLL(None).prctl, ctypes.c_int()
        prctl(36, ctypes.c_ulong({role == "subreaper"}))
        note = signal.SIG_IGN if {role == "ignores SIGCHLD"} else lambda *_: signals.append(1)
        signal.signal(signal.SIGCHLD, note)
        def has_children():
            try: return bool(os.waitpid(-1, os.WNOHANG))
            except ChildProcessError: return False
        def children(): return open(f"/proc/self/task/{{os.getpid()}}/children").read()
        with scaleprof.profile(output="scaleprof.json"):
            spin(0.05)
            print(has_children(), os.getsid(collector()) == os.getsid(0))
            assert os.getpid() == 1 or not children()
        prctl(37, ctypes.byref(is_subreaper))
        print(has_children(), signals, repr(children()), is_subreaper.value)
    """
    run = run_program(source, under=under)
    assert run.stdout == f"False False\nFalse [] '' {int(role == 'subreaper')}\n"
    assert len(run.profile["processes"]) == 1


def test_the_program_may_close_its_descriptors_and_change_its_surroundings(run_program):
    source = """
        for name in ("rich", "jinja2", "json", "socket"):
            open(f"{name}.py", "w").write("raise SystemExit")
        reader, writer = os.pipe()
        os.set_inheritable(writer, True)
        os.environ.update(PYTHONPATH=os.getcwd(), PYTHONINSPECT="1", PYTHONWARNINGS="error")
        with scaleprof.profile(output=["scaleprof.json", "page.html"]):
            os.close(writer)
            assert os.read(reader, 1) == b""  # so the collector does not hold it
            os.closerange(3, 1000); os.chdir("/"); os.umask(0o077); sys.path.clear()
            spin(0.05)
        del os.environ["PYTHONINSPECT"]
    """
    run = run_program(source, before="import _socket, scaleprof._outputs")
    assert (run.stderr, run.profile["warnings"]) == ("", [])
    assert (run.folder / "page.html").stat().st_mode & 0o777 == 0o600


def test_a_generator_that_is_dropped_or_left_open_gives_its_tables(run_program):
    run = run_program("""
        def abandon():
            @scaleprof.profile()
            def batches():
                spin(0.02)
                yield from range(10)
            cycle = [batches()]
            cycle.append(cycle)
            next(cycle[0])
        abandon(); abandon(); gc.collect(); abandon()
        print("finished")
    """)
    assert (run.stdout, run.stderr.count("elapsed")) == ("finished\n", 3)
    assert "empty" not in run.stderr


def test_a_quick_series_of_blocks_shares_a_collector_that_then_ends(run_program):
    run = run_program("""
        pids = []
        for _ in range(20):
            with scaleprof.profile() as run:
                pids.append(collector())
            assert (len(run.profile.processes), run.profile.warnings) == (1, [])
        while collectors(): time.sleep(0.02)
        with scaleprof.profile() as run: pass
        print(len(set(pids)) < 10, run.profile.complete)
    """)
    assert run.stdout == "True True\n"


@pytest.mark.timing
def test_a_block_that_ends_before_its_collector_runs_has_only_its_own_time(run_program):
    run = run_program("""
        def beside():
            while not run._ended: time.sleep(0.001)
            spin(0.5)  # after the block, while the program waits for its profile
            os.kill(pid, signal.SIGCONT)
        run = scaleprof.profile(output="scaleprof.json")
        thread = threading.Thread(target=beside)
        thread.start()
        before_s = time.monotonic(), time.process_time()
        with run:
            os.kill(pid := collector(), signal.SIGSTOP)
            if (child := os.fork()) == 0:
                spin(0.05); os._exit(0)
            os.waitpid(child, 0)
            print(time.monotonic() - before_s[0], time.process_time() - before_s[1])
        thread.join()
    """)
    most_s, most_cpu_s = map(float, run.stdout.split())
    program, child = run.profile["processes"]
    assert run.profile["elapsed_s"] < most_s + 0.4
    assert program["cpu_s"] < most_cpu_s + 0.1
    assert child["cpu_s"] >= 0.05


def test_what_a_child_takes_before_the_collector_runs_is_on_its_lines(run_program):
    run = run_program("""
        with scaleprof.profile(output="scaleprof.json"):
            os.kill(pid := collector(), signal.SIGSTOP)
            if (child := os.fork()) == 0:
                kept = b"x" * (100 << 20)
                spin(0.05); sys.exit()
            os.waitpid(child, 0)
            os.kill(pid, signal.SIGCONT)
    """)
    grown_bytes = sum(row["memory_growth_bytes"] for row in run.profile["lines"])
    assert grown_bytes >> 20 == pytest.approx(100, abs=15)


@pytest.mark.parametrize("fate", ["killed", "stopped", "frozen", "missing"])
def test_a_lost_collector_costs_at_most_the_profile(run_program, fate):
    run = run_program(f"""
        from scaleprof._api import blocks
        real_kill, executable = os.kill, sys.executable
        if {fate == "missing"}: sys.executable = "/nowhere/python"
        if {fate == "frozen"}:
            blocks._IDLE_S = 2
            os.kill = lambda pid, number: number == signal.SIGCONT or real_kill(pid, number)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with scaleprof.profile() as run:
            if {fate != "missing"}:
                real_kill(collector(), signal.SIGKILL if {fate == "killed"} else signal.SIGSTOP)
        print(run.profile.complete, len(run.profile.warnings), "SCALEPROF_LAUNCHER" in os.environ)
        while collectors(): time.sleep(0.02)
    """)
    if fate == "stopped":
        assert (run.stdout, run.stderr) == ("True 0 False\n", "")
    else:
        assert run.stdout == "False 1 False\n"
        assert run.stderr.startswith("scaleprof: there is no profile, since the collector ")


def test_a_program_that_is_killed_in_a_block_leaves_its_files(run_program):
    source = """
        with scaleprof.profile(output="scaleprof.json"):
            spin(0.1)
            print(collector(), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    run = run_program(source, status=-signal.SIGKILL)
    wait_until(lambda: not is_running(int(run.stdout)), timeout_s=60)
    assert run.profile["complete"] is False
    assert cpu(run.line("# spinning")) > 0


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "TimeoutError"])
def test_a_signal_while_it_waits_for_the_profile_is_raised_after_it(run_program, error):
    run = run_program(f"""
        def handle(_, frame):
            if frame.f_code.co_name == "_patiently" and run._ended:
                signal.setitimer(signal.ITIMER_REAL, 0)
                with scaleprof.profile() as inner: pass
                print(inner.profile.complete)
                raise {error}
        signal.signal(signal.SIGALRM, handle)
        try:
            with scaleprof.profile() as run:
                os.kill(collector(), signal.SIGSTOP)
                signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        except {error}:
            print(run.profile.complete)
    """)
    assert (run.stdout, run.stderr) == ("True\nTrue\n", "")


def test_the_collector_runs_the_copy_that_the_program_has_imported(run_program, tmp_path):
    copy = shutil.copytree(Path(scaleprof.__file__).parent, tmp_path / "vendored" / "scaleprof")
    changed = copy / "_record" / "recording.py"
    changed.write_text(changed.read_text() + "\ngap_warnings = lambda *_: ['from the copy']\n")
    source = """
        with scaleprof.profile() as run: pass
        print(run.profile.warnings)
    """
    before = "import sys; sys.path.insert(0, 'vendored'); import scaleprof; del sys.path[0]"
    assert run_program(source, before=before).stdout == "['from the copy']\n"


def test_a_cell_that_runs_inside_a_block_has_its_name(run_program):
    pytest.importorskip("IPython")
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell, run = InteractiveShell.instance(), scaleprof.profile(output="scaleprof.json")
        with run:
            shell.run_cell("import time\\ntime.sleep(0.2)", store_history=True)
    """
    run = run_program(source, env={"IPYTHONDIR": "ipython"})
    (row,) = (row for row in run.profile["lines"] if row["source"] == "time.sleep(0.2)")
    assert (row["file"], row["line"]) == ("Cell In[1]", 2)


def test_a_program_with_no_descriptor_left_still_gets_its_files(run_program):
    run = run_program("""
        import resource
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        with scaleprof.profile(output="scaleprof.json"):
            spin(0.1)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        while collectors(): time.sleep(0.02)
    """)
    assert "Too many open files" in run.stderr
    assert cpu(run.line("# spinning")) > 0


@pytest.mark.skipif("t" in sys.abiflags, reason="its allocator has reserved more already")
def test_a_tight_limit_leaves_the_block_unprofiled(run_program):
    run = run_program("""
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (300 << 20, 300 << 20))
        with scaleprof.profile() as run:
            print(collectors())
        print(run.profile.lines)
    """)
    assert run.stdout == "[]\n[]\n"
    assert "`ulimit -v` allows 300 MiB" in run.stderr


@pytest.mark.parametrize(
    "change",
    [
        "os.environ['CUDA_VISIBLE_DEVICES'] = ''",
        "resource.setrlimit(resource.RLIMIT_CPU, (99, 99))",
    ],
)
def test_a_collector_that_has_stayed_serves_no_block_in_other_surroundings(run_program, change):
    run = run_program(f"""
        import resource
        from scaleprof._api import blocks, wire
        wire.LINGER_S = 600  # so that every block but the first asks its collector to stay
        for _ in range(2):
            with scaleprof.profile(): pass
        stayed = blocks.Block._staying.pid
        {change}
        with scaleprof.profile(): pass
        print(blocks.Block._staying.pid == stayed)
    """)
    assert run.stdout == "False\n"


@pytest.mark.parametrize("module", ["scaleprof._api.exits", "scaleprof._api.wire", "pickle"])
def test_another_threads_fork_waits_for_the_first_imports(run_program, module):
    run = run_program(f"""
        import importlib, warnings
        warnings.simplefilter("ignore")
        def fork():
            if (child := os.fork()) == 0:
                signal.alarm(10)
                importlib.import_module({module!r}); os._exit(0)
            print(os.waitpid(child, 0)[1])
        thread = threading.Thread(target=fork)
        def hook(event, arguments):
            if event == "exec" and arguments[0].co_filename.endswith(file) and not thread.ident:
                thread.start(); thread.join(0.3)
        file = "/{module.replace(".", "/")}.py"
        sys.modules.pop({module!r}, None)
        sys.addaudithook(hook)
        with scaleprof.profile(output="scaleprof.json"): pass
        thread.join()
    """)
    assert run.stdout == "0\n"
