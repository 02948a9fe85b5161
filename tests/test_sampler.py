"""Time lands on the right line, as the right kind, in every sort of thread."""

import sys

import pytest
from helpers import BYTES_WRITTEN, SPIN, cpu, script


def stacks_of(profile):
    """Each sampled stack as (function names from the outermost, its cost)."""
    for cost in profile["stack_costs"]:
        names, index = [], cost["stack"]
        while index is not None:
            names.append(profile["frames"][profile["stacks"][index]["frame"]]["function"])
            index = profile["stacks"][index]["caller"]
        yield names[::-1], cost


@pytest.mark.timing
def test_cpu_time_is_split_into_python_native_and_system(profile_source):
    run = profile_source("""
        import hashlib, os, random, time
        def until(seconds):
            end = time.thread_time() + seconds
            return iter(lambda: time.thread_time() < end, False)
        def main():
            numbers, block, x = [random.random() for _ in range(50_000)], bytes(4 << 20), 0
            for _ in until(0.5):
                for i in range(100_000): x = (x + i) % 7  # interpreted
            for _ in until(0.5):
                hashlib.sha256(block)  # extension
            for _ in until(0.5):
                sorted(numbers)  # built in
            for _ in until(0.5):
                os.urandom(1 << 20)  # kernel
        main()
    """)
    kinds = {"interpreted": "python", "extension": "native", "built in": "native"}
    for marker, kind in {**kinds, "kernel": "system"}.items():
        row = run.line(f"# {marker}")
        assert cpu(row) == pytest.approx(0.5, abs=0.07)
        assert row[f"{kind}_s"] > 0.8 * cpu(row), marker
        assert row["function"] == "main"
    profile = run.profile
    assert sum(map(cpu, profile["lines"])) + profile["unattributed_cpu_s"] == pytest.approx(
        profile["cpu_s"], abs=1e-3
    )
    assert profile["unattributed_cpu_s"] < 0.15 * profile["cpu_s"]
    assert profile["warnings"] == []


@pytest.mark.timing
def test_the_cost_of_calling_python_functions_is_python_time(profile_source):
    run = profile_source("""
        import time
        class Point:
            def __init__(self, x): self.x = x
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n=n - 2) + Point(0).x  # calls
        while time.thread_time() < 1.5: fib(20)
    """)
    row = run.line("# calls")
    assert row["python_s"] > 0.75 * cpu(row)


@pytest.mark.timing
def test_consecutive_lines_with_no_call_between_them_are_told_apart(profile_source):
    run = profile_source("""
        import time
        data = list(range(5_000))
        while time.thread_time() < 2:
            a = -1 in data  # once
            b = (-2 in data) | (-3 in data) | (-4 in data)  # thrice
    """)
    once, thrice = cpu(run.line("# once")), cpu(run.line("# thrice"))
    assert once / (once + thrice) == pytest.approx(0.25, abs=0.09)


@pytest.mark.timing
def test_lines_are_right_after_long_jumps_in_the_line_table(profile_source):
    hot = "    while time.thread_time() < {}: -1 in data  # {}\n"
    padding = "    x = [n + 1, n * 2]\n" * 1500 + "\n" * 5000
    run = profile_source(
        "import time\ndef main(n, data):\n"
        + hot.format(0.4, "early")
        + padding
        + hot.format(0.7, "late")
        + "main(1, list(range(9000)))"
    )
    assert cpu(run.line("# late")) == pytest.approx(0.3, abs=0.05)
    assert cpu(run.line("# early")) > 0.1


@pytest.mark.timing
@pytest.mark.parametrize("padding", [0, 200], ids=["short loop", "long loop"])
def test_the_jump_that_ends_a_loop_is_not_charged_to_a_line_that_never_ran(profile_source, padding):
    run = profile_source(f"""
        import threading
        def scan(wanted=False):
            for _ in range(8_000_000):
                try:
                    if wanted:
                        {"wanted += 1; " * padding}wanted = 0
                except ValueError:
                    pass
        for _ in range(2): threading.Thread(target=scan).start()
    """)
    seconds = {row["line"]: cpu(row) + row["wait_s"] for row in run.profile["lines"][:9]}
    assert seconds[4] > 0.05
    assert seconds.get(7, 0) < 0.02


@pytest.mark.timing
@pytest.mark.skipif(sys.version_info < (3, 12), reason="the thread's state changes from 3.12")
def test_waits_are_seen_after_a_call_into_a_subinterpreter(profile_source):
    module = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    run = profile_source(f"""
        import time, {module} as interpreters
        other = interpreters.create()
        interpreters.run_string(other, "sum(range(5_000_000))")
        time.sleep(0.4)  # afterwards
        interpreters.destroy(other)
    """)
    assert run.line("# afterwards")["wait_s"] == pytest.approx(0.4, abs=0.06)


@pytest.mark.timing
def test_waits_are_charged_where_they_happen(profile_source):
    run = profile_source(
        script(
            SPIN,
            """
            import select
            totals = [0, 0]
            for _ in range(5):
                start = time.monotonic()
                time.sleep(0.12)  # long
                middle = time.monotonic()
                select.select([], [], [], 0.06)  # short
                totals = totals[0] + middle - start, totals[1] + time.monotonic() - middle
                spin(0.03)
            print(*totals)
            """,
        )
    )
    long, short = map(float, run.stdout.split())
    assert run.line("# long")["wait_s"] == pytest.approx(long, abs=0.07)
    assert run.line("# short")["wait_s"] == pytest.approx(short, abs=0.07)
    assert cpu(run.line("# long")) < 0.04


@pytest.mark.timing
def test_waits_shorter_than_a_sample_add_up(profile_source):
    run = profile_source("""
        import time
        start = time.monotonic() - time.thread_time()
        for _ in range(700):
            time.sleep(0.001)  # brief
            -1 in range(9) or sum(range(30_000))  # busy
        print(time.monotonic() - time.thread_time() - start)
    """)
    brief, busy = run.line("# brief")["wait_s"], run.line("# busy")["wait_s"]
    assert brief + busy == pytest.approx(float(run.stdout), rel=0.1)
    assert brief > 0.55


@pytest.mark.timing
def test_threads_shorter_than_a_sample_are_counted(profile_source):
    run = profile_source(
        script(
            SPIN,
            """
            import threading
            spent = []
            def job():
                start = time.thread_time()
                spin(0.001)
                spent.append(time.thread_time() - start)
            for _ in range(600):
                worker = threading.Thread(target=job)
                worker.start()
                worker.join()
            print(sum(spent))
            """,
        )
    )
    assert cpu(run.line("# spinning")) == pytest.approx(float(run.stdout), rel=0.2)
    groups = {group["name"]: group["count"] for group in run.profile["threads"]}
    assert (groups["MainThread"], groups["Thread-N (job)"]) == (1, 600)


@pytest.mark.timing
def test_parked_threads_wait_but_stay_out_of_the_ranking(profile_source):
    run = profile_source(
        script(
            SPIN,
            """
            import queue, threading
            jobs = queue.Queue()
            def take():
                jobs.get()  # no work
            def doze():
                time.sleep(600)  # forgotten
            def fetch():
                time.sleep(0.2)  # real wait
            workers = [threading.Thread(target=job) for job in (take, take, take, fetch)]
            for worker in [*workers, threading.Thread(target=doze, daemon=True)]: worker.start()
            spin(0.6)
            for worker in workers: jobs.put(None)
            """,
        )
    )
    for marker, least_s in (("# no work", 1.6), ("# forgotten", 0.5)):
        assert run.line(marker)["wait_s"] > least_s
        assert run.line(marker)["parked_s"] == pytest.approx(run.line(marker)["wait_s"], rel=0.02)
    assert run.line("# real wait")["parked_s"] == 0
    assert run.profile["lines"][:2] == [run.line("# spinning"), run.line("# real wait")]


@pytest.mark.timing
def test_native_helper_threads_are_charged_to_the_line_that_called(profile_source, native_library):
    run = profile_source(
        script(
            SPIN,
            """
            import ctypes, os
            library = ctypes.CDLL(os.environ["LIBRARY"])
            library.work_on_helper(400, 0)  # blocked
            spin(0.2)
            library.work_on_helper(300, 300)  # alongside
            """,
        ),
        env=native_library,
    )
    assert run.line("# blocked")["native_s"] == pytest.approx(0.4, abs=0.06)
    assert cpu(run.line("# alongside")) == pytest.approx(0.6, abs=0.08)
    assert cpu(run.line("# spinning")) == pytest.approx(0.2, abs=0.04)


@pytest.mark.timing
@pytest.mark.parametrize("beside", ["hashlib.sha256(blob).digest()", "server.accept()"])
def test_helpers_are_not_charged_to_a_bystander(profile_source, native_library, beside):
    source = f"""
        import ctypes, hashlib, os, socket, threading, time
        library, blob = ctypes.CDLL(os.environ["LIBRARY"]), bytes(10_000_000)
        server = socket.create_server(("127.0.0.1", 0))

        def stand_by():
            time.sleep(0.05)
            sum(range(1_000_000))  # so that it has run later than the caller
            while True: {beside}

        threading.Thread(target=stand_by, daemon=True).start()
        library.work_on_helper(800, 0)  # blocked
    """
    run = profile_source(source, env=native_library)
    assert run.line("# blocked")["native_s"] == pytest.approx(0.8, abs=0.15)


def test_memory_that_helpers_take_is_charged_to_their_caller(profile_source, native_library):
    source = """
        import ctypes, os
        ctypes.CDLL(os.environ["LIBRARY"]).grow_on_helper(100)  # blocked
        for _ in range(10): sum([n * n for n in range(200_000)])
    """
    run = profile_source(source, env=native_library)
    assert run.line("# blocked")["memory_growth_bytes"] == pytest.approx(100 << 20, rel=0.25)


@pytest.mark.timing
def test_python_code_on_a_native_thread_is_sampled(profile_source, native_library):
    run = profile_source(
        script(
            SPIN,
            """
            import ctypes, os
            callback = ctypes.CFUNCTYPE(None)(lambda: spin(0.1))
            ctypes.CDLL(os.environ["LIBRARY"]).call_on_helper(callback, 6)
            """,
        ),
        env=native_library,
    )
    assert cpu(run.line("# spinning")) == pytest.approx(0.6, abs=0.08)
    assert "native thread" in [group["name"] for group in run.profile["threads"]]


def test_whole_stacks_are_kept_through_generators_and_libraries(profile_source):
    run = profile_source(
        script(
            SPIN,
            """
            import contextlib
            @contextlib.contextmanager
            def managed():
                yield spin(0.3)
            def outer():
                with managed(): pass
            outer()
            """,
        )
    )
    names, _ = max(stacks_of(run.profile), key=lambda pair: cpu(pair[1]))
    short_names = [name.rpartition(".")[2] for name in names]
    assert short_names[:5] == ["<module>", "outer", "__enter__", "managed", "spin"]


def test_a_very_deep_stack_keeps_its_innermost_frames(profile_source):
    run = profile_source(
        script(
            SPIN,
            """
            import sys
            sys.setrecursionlimit(4000)
            def descend(depth): return descend(depth - 1) if depth else spin(0.3)
            descend(3000)
            """,
        )
    )
    assert cpu(run.line("# spinning")) == pytest.approx(0.3, abs=0.05)
    names, _ = max(stacks_of(run.profile), key=lambda pair: cpu(pair[1]))
    assert (names[0], names[1], len(names)) == ("<outer frames left out>", "descend", 1025)


@pytest.mark.timing
def test_code_at_a_reused_address_keeps_its_own_name(profile_source):
    run = profile_source("""
        import gc, time
        data, addresses = list(range(9000)), set()
        for number in range(20):
            end = time.thread_time() + 0.04
            code = compile("while time.thread_time() < end: -1 in data", f"<{number}>", "exec")
            addresses.add(id(code))
            exec(code)
            del code; gc.collect(0)  # without the GIL, only the collector frees code
        print(len(addresses))
    """)
    assert int(run.stdout) < 20
    seconds = {row["file"]: cpu(row) for row in run.profile["lines"]}
    assert all(0.01 < seconds[f"<{number}>"] < 0.08 for number in range(20))


@pytest.mark.parametrize("name", ["größe", "数据", "𠀀x"])
def test_names_of_every_character_width_survive(scaleprof, write_script, name):
    write_script(SPIN.replace("spin(", f"{name}(") + f"{name}(0.1)", f"{name} dir/job.py")
    row = scaleprof(f"{name} dir/job.py").line("# spinning", f"{name} dir/job.py")
    assert row["function"] == name


def test_samples_are_not_lost_when_the_ring_wraps(profile_source):
    """Each new, deep stack writes about 14 kB of definitions into a 2 MiB ring."""
    run = profile_source(
        script(
            SPIN,
            BYTES_WRITTEN,
            """
            def descend(depth): return descend(depth - 1) if depth else spin(0.012)
            for number in range(1000):
                exec(compile("descend(900)", f"<{number}>", "exec"))
                if bytes_written() > 2.2 * 2**20: break
            print(number + 1)
            """,
        )
    )
    assert int(run.stdout) < 1000
    assert cpu(run.line("# spinning")) > 0.01 * int(run.stdout)
    assert run.profile["warnings"] == []
