"""What only some builds of CPython have: no GIL, a JIT compiler, tasks in linked lists."""

import sys

import pytest
from helpers import SPIN, cpu

from scaleprof._record import extension

free_threaded = pytest.mark.skipif("t" not in sys.abiflags, reason="needs a free-threaded build")
HAS_JIT = hasattr(sys, "_jit") and sys._jit.is_available()


@free_threaded
@pytest.mark.parametrize("options", [[], ["--memory"]])
def test_the_gil_stays_off(profile_source, options):
    run = profile_source("import sys; print(sys._is_gil_enabled())", *options)
    assert run.stdout == "False\n"
    assert [process["profiled"] for process in run.profile["processes"]] == [True]


@free_threaded
def test_the_python_api_leaves_the_gil_off(run_in_folder, write_script):
    write_script("""
        import sys, scaleprof
        with scaleprof.profile() as run: sum(range(10**6))
        run.save("scaleprof.json"); run.save("page.html")
        print(sys._is_gil_enabled())
    """)
    run = run_in_folder(sys.executable, "script.py")
    assert (run.stdout, run.stderr) == ("False\n", "")


@pytest.mark.timing
@pytest.mark.parametrize("copies", ["1", "0"] if "t" in sys.abiflags else ["1"])
def test_threads_that_run_one_function_at_once_are_each_on_their_line(profile_source, copies):
    run = profile_source(
        """
        import threading, time
        def work(x=0):
            while time.thread_time() < 0.1:
                for i in range(20_000): x = (x + i) % 7  # first
            time.sleep(0.2)  # nap
            while time.thread_time() < 0.3:
                for i in range(20_000): x = (x + i) % 7  # second
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]; [thread.join() for thread in threads]
        """,
        env={"PYTHON_TLBC": copies},
    )
    for marker, seconds in {"# first": 0.4, "# second": 0.8}.items():
        assert run.line(marker)["python_s"] == pytest.approx(seconds, rel=0.25)
    assert run.line("# nap")["wait_s"] > 0.5


def test_a_block_can_begin_while_threads_call_what_it_hooks(run_in_folder, write_script):
    write_script("""
        import asyncio, ctypes, signal, threading, scaleprof
        libc, calls, stop = ctypes.CDLL(None), [], threading.Event()
        async def nothing(): await asyncio.sleep(0)
        def call():
            while not stop.wait(0.001):
                for _ in range(100): signal.sigpending(), libc.getpid()
                asyncio.run(nothing())
            calls.append("done")
        threads = [threading.Thread(target=call) for _ in range(3)]
        [thread.start() for thread in threads]
        for _ in range(2):
            with scaleprof.profile(): stop.wait(0.05)
        stop.set(); [thread.join() for thread in threads]
        print(len(calls))
    """)
    run = run_in_folder(sys.executable, "script.py")
    assert (run.returncode, run.stdout, run.stderr) == (0, "3\n", "")


@pytest.mark.timing
def test_a_task_that_is_older_than_the_block_is_sampled(run_in_folder, write_script):
    write_script("""
        import asyncio, scaleprof
        class Own(asyncio.Task): pass
        async def older():
            await asyncio.sleep(60)  # older
        async def newer():
            await asyncio.sleep(0.6)  # newer
        async def main():
            task = asyncio.create_task(older())
            await asyncio.sleep(0)
            with scaleprof.profile() as run:
                await Own(newer())
            run.save("scaleprof.json")
        asyncio.run(main())
    """)
    run = run_in_folder(sys.executable, "script.py")
    assert run.line("# older")["await_s"] > 0.3
    assert run.line("# newer")["await_s"] > 0.3


@pytest.mark.timing
@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs concurrent.interpreters")
def test_a_thread_is_followed_into_a_subinterpreter(profile_source, write_script):
    write_script(SPIN + "spin(0.5)", "inner.py")
    run = profile_source("""
        import os
        from concurrent import interpreters
        interpreter = interpreters.create()
        interpreter.exec(f"import runpy; runpy.run_path({os.path.abspath('inner.py')!r})")
        interpreter.close()
    """)
    assert cpu(run.line("# spinning", "inner.py")) == pytest.approx(0.5, abs=0.1)


@pytest.mark.timing
@pytest.mark.skipif(not HAS_JIT, reason="needs the JIT compiler")
def test_what_the_jit_compiler_made_counts_as_python(profile_source):
    run = profile_source(
        """
        import sys, time
        def work(x=0.0):
            while time.thread_time() < 0.6:
                for i in range(100_000): x = 1.5 if i > x else x  # compiled
        work(); print(sys._jit.is_enabled())
        """,
        env={"PYTHON_JIT": "1"},
    )
    assert run.stdout == "True\n"
    line = run.line("# compiled")
    assert line["python_s"] > 0.85 * cpu(line) > 0.3


@pytest.mark.parametrize(
    ("version", "flags", "words"),
    [
        ((3, 13, 0), "t", "free-threaded Python 3.13 cannot be profiled"),
        ((3, 16, 0), "", "CPython 3.10 to 3.15"),
        ((3, 14, 0), "t", "not built for this Python"),
    ],
)
def test_a_python_without_the_sampler_is_told_why(monkeypatch, version, flags, words):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", version)
        patch.setattr(sys, "abiflags", flags)
        reason = extension._why_missing()
    assert words in reason
