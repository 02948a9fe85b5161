"""A program does under the profiler just what it does without it."""

import sys

import pytest
from helpers import SPIN, cpu, script

PROGRAMS = {
    "interpreter state": """
        import os, sys
        print(sys.argv, sys.path, sorted(sys.modules), sorted(sys.path_importer_cache), sys.flags)
        print(sorted(os.listdir("/proc/self/fd")))
    """,
    "signal state": """
        import signal
        print([signal.getsignal(n) for n in signal.valid_signals()])
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """,
    "traceback": """
        import threading
        def fail(): raise LookupError("here")
        worker = threading.Thread(target=fail)
        worker.start()
        worker.join()
        fail()
    """,
    "wrapped functions": """
        import _signal, _thread, os, pickle
        for function in (os.fork, _thread.start_new, _signal.signal, _signal.pthread_sigmask):
            print(function, function.__doc__, pickle.loads(pickle.dumps(function)) is function)
            try: function(1, 2, 3, 4)
            except TypeError as error: print(error)
    """,
    "raw thread that raises": """
        import _thread, time
        calls = []
        class Job:
            def __call__(self): calls.append(self); raise LookupError
            def __repr__(self): return "the job"
        _thread.start_new_thread(Job(), ())
        while not calls or _thread._count(): time.sleep(0.01)
    """,
    "recursion depth": """
        import threading
        def deepest(depth=0):
            try: return deepest(depth + 1)
            except RecursionError: return depth
        threading.Thread(target=lambda: print(deepest())).start()
    """,
    "fork gives no warning about threads": """
        import os, warnings
        warnings.simplefilter("always")
        for _ in range(30):
            if os.fork() == 0: os._exit(0)
            print(os.wait()[1])
    """,
    "child forked by a thread ends with it": """
        import os, threading, warnings
        warnings.simplefilter("ignore")
        threading.Thread(target=lambda: os.fork() and print(os.wait()[1])).start()
    """,
    "preexec_fn has one thread": """
        import os, subprocess
        count = lambda: os.write(1, b"%d" % len(os.listdir("/proc/self/task")))
        subprocess.run(["true"], preexec_fn=count)
    """,
    "every signal blocked": script(
        SPIN,
        """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        spin(0.1)
        print(signal.sigpending(), signal.sigtimedwait(signal.valid_signals(), 0.05))
        """,
    ),
    "native waits are not interrupted": script(
        SPIN,
        """
        import ctypes, threading
        threading.Thread(target=spin, args=[0.3]).start()
        print([ctypes.CDLL(None).usleep(20_000) for _ in range(10)])
        """,
    ),
    "busy daemons at exit": """
        import hashlib, threading, time
        def churn():
            while True: hashlib.sha256(bytes(1 << 22))
        for _ in range(3): threading.Thread(target=churn, daemon=True).start()
        time.sleep(0.1)
        print("leaving")
    """,
}


def assert_same(run_in_folder, scaleprof, **keywords):
    arguments = ["script.py", "--json", "-o", "x", "--", "-m"]
    plain = run_in_folder(sys.executable, *arguments, **keywords)
    profiled = scaleprof("--quiet", *arguments, **keywords)
    assert plain.stdout or plain.stderr
    assert (profiled.stdout, profiled.stderr) == (plain.stdout, plain.stderr)
    assert profiled.returncode == plain.returncode
    return profiled


@pytest.mark.parametrize("name", PROGRAMS)
def test_output_and_status_are_the_same(run_in_folder, scaleprof, write_script, name):
    write_script(PROGRAMS[name])
    assert assert_same(run_in_folder, scaleprof).profile["processes"][0]["profiled"]


@pytest.mark.parametrize(
    "source",
    [
        """
        library.start_worker()
        holding_gil.free_workers_state()
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        for size in list(range(200, 520, 8)) * 8: ctypes.memset(libc.malloc(size), 0x58, size)
        time.sleep(0.2)
        print("survived")
        """,
        "print(os.wait()[1] if holding_gil.fork_without_handlers() else 'child', flush=True)",
        """
        def nearly_overflow():
            library.burn_with_stack_left(1500, 100)
            print("survived")
        threading.stack_size(1 << 16)
        threading.Thread(target=nearly_overflow).start()
        """,
    ],
    ids=["state freed from outside", "raw clone", "stack almost full"],
)
def test_unusual_native_code_is_safe(
    run_in_folder, scaleprof, write_script, native_library, source
):
    prelude = """
        import ctypes, os, threading, time
        library, holding_gil = (load(os.environ["LIBRARY"]) for load in (ctypes.CDLL, ctypes.PyDLL))
    """
    write_script(script(prelude, source))
    assert assert_same(run_in_folder, scaleprof, env=native_library).returncode == 0


def test_the_real_sitecustomize_still_runs(run_in_folder, scaleprof, write_script):
    write_script("", "site/sitecustomize.py")
    write_script("import sys; print(sys.modules['sitecustomize'].__file__, sys.path)")
    run = assert_same(run_in_folder, scaleprof, env={"PYTHONPATH": "site"})
    assert "site/sitecustomize.py" in run.stdout


def test_the_c_locale_gives_the_same_encodings(run_in_folder, scaleprof, write_script):
    write_script("import os, sys; print(sys.flags.utf8_mode, os.environ.get('LC_CTYPE'))")
    assert_same(run_in_folder, scaleprof, env={"LANG": "C", "LC_ALL": "", "LC_CTYPE": ""})


def test_slow_samples_leave_the_program_time_to_run(profile_source):
    """Each walk decodes a huge line table, whose cache entry the other frames keep taking."""
    run = profile_source("""
        exec("".join(f"def f{n}(): f{n + 1}()\\n" for n in range(900)) + "f900 = lambda: sum(big)")
        big = range(500_000)
        exec("def huge(a):\\n" + "    a = (a * a + a) % 3\\n" * 100_000 + "    f0()\\n" * 40)
        huge(1)
        print("finished")
    """)
    assert run.stdout == "finished\n"


def test_stdin_reaches_the_program(run_in_folder, scaleprof, write_script):
    write_script("import sys; print(sys.stdin.read())")
    assert assert_same(run_in_folder, scaleprof, input="typed").stdout == "typed\n"


def test_files_beside_the_script_do_not_replace_the_launchers_modules(profile_source, write_script):
    for name in ("json", "rich", "jinja2", "argparse", "socket"):
        write_script("raise SystemExit('the wrong module')", f"{name}.py")
    write_script("raise SystemExit('the wrong module')", "on_path/random.py")
    run = profile_source("print('ran')", env={"PYTHONPATH": "on_path"})
    assert (run.folder / "scaleprof.html").exists()
    assert (run.returncode, run.stdout, run.profile["exit_code"]) == (0, "ran\n", 0)


@pytest.mark.parametrize(
    ("take", "give_back", "cause"),
    [
        (
            "signal.signal(signal.SIGURG, lambda *_: print('signalled'))",
            "signal.signal(signal.SIGURG, signal.SIG_DFL)",
            "took SIGURG",
        ),
        (
            "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])",
            "signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])",
            "blocked SIGURG",
        ),
    ],
)
def test_the_sampler_gives_way_warns_and_comes_back(profile_source, take, give_back, cause):
    run = profile_source(script(SPIN, "import signal", take, "spin(0.4)", give_back, "spin(0.2)"))
    assert run.stdout == ""
    assert cpu(run.line("# spinning")) == pytest.approx(0.2, abs=0.04)
    assert run.profile["unattributed_cpu_s"] > 0.38
    assert [cause in warning for warning in run.profile["warnings"]] == [True]


@pytest.mark.timing
def test_blocking_signals_for_moments_loses_only_those_moments(profile_source):
    run = profile_source("""
        import time
        from _signal import SIG_BLOCK, SIG_SETMASK, SIGURG, pthread_sigmask
        while time.thread_time() < 0.6:
            pthread_sigmask(SIG_SETMASK, pthread_sigmask(SIG_BLOCK, [SIGURG]))
            sum(range(20_000))  # between
    """)
    assert cpu(run.line("# between")) > 0.4
