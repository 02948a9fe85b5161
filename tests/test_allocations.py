"""`--memory` on real programs. Large blocks are counted exactly, and small ones are sampled."""

import ctypes.util
import importlib.util
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import script

MIB = 1 << 20
JEMALLOC = ctypes.util.find_library("jemalloc")

LIBRARY = script(
    """
    import ctypes, os
    library = ctypes.CDLL(os.environ["LIBRARY"])
    MIB = 1 << 20
    """
)
WAYS = (
    *("malloc", "calloc", "realloc", "aligned_alloc", "memalign", "valloc", "posix_memalign"),
    *("pointer", "mmap", "mremap", "trimming", "native_thread", "private_allocator"),
)


@pytest.fixture(scope="module")
def allocating_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allocating")
    library, source = folder / "allocating.so", Path(__file__).with_name("allocating_code.c")
    compiler = ["cc", "-shared", "-fPIC", "-pthread", "-fno-builtin", source, "-ldl", "-o"]
    subprocess.run([*compiler, library, "-Wl,-z,now,-z,relro,-rpath,$ORIGIN/plugins"], check=True)
    (folder / "plugins").mkdir()
    subprocess.run([*compiler, folder / "plugins" / "libplugin.so", "-Wl,-z,lazy"], check=True)
    return {"LIBRARY": str(library)}


def at_peak_mib(run, marker):
    """A line with neither time nor memory has no row."""
    rows = [row for row in run.profile["lines"] if marker in (row["source"] or "")]
    return sum(row["memory_at_peak_bytes"] or 0 for row in rows) / MIB


def total_mib(run):
    return sum(row["memory_at_peak_bytes"] or 0 for row in run.profile["lines"]) / MIB


def piling_lines(run):
    """The sources of the lines that have a finding."""
    lines = (run.folder / "script.py").read_text().split("\n")
    found = [each for each in run.profile["findings"] if each["kind"] == "memory_growth"]
    return [lines[each["line"] - 1].strip() for each in found]


@pytest.mark.parametrize("preload", ["", JEMALLOC], ids=["libc", "jemalloc"])
def test_every_way_to_allocate_counts_once(profile_source, allocating_code, preload):
    if preload is None:
        pytest.skip("needs jemalloc")
    source = script(
        LIBRARY,
        "library.allocate_and_free(100 * MIB)",
        "library.free_behind_our_back(10 * MIB)",
        "library.only_reserve(500 * MIB)",
        *(f"library.by_{way}(20 * MIB)" for way in WAYS),
        """
        library.by_strdup(20 * MIB)
        library.by_plugin(20 * MIB)
        ctypes.CDLL(None).malloc(20 * MIB)  # straight from ctypes
        text = bytearray()
        for _ in range(20 * 1024): text += bytes(1024)
        import mmap
        shared = mmap.mmap(-1, 20 * MIB)
        top = bytes(200 * MIB)
        print(library.next_symbol_is_found_from_here(), library.keeps_errno_and_fails_properly())
        print(hasattr(ctypes.CDLL(None), "mallctl"))
        """,
    )
    run = profile_source(source, "--memory", env={**allocating_code, "LD_PRELOAD": preload})
    assert (run.returncode, run.stdout) == (0, f"1 1\n{bool(preload)}\n")
    exact = [*(f"by_{way}(" for way in WAYS), "straight from ctypes", "mmap.mmap"]
    if not preload:  # with two allocators, there is no telling which a lazy call is meant for
        exact.append("by_plugin")
    found = {marker: at_peak_mib(run, marker) for marker in exact}
    assert found == dict.fromkeys(exact, pytest.approx(20, abs=1.1))
    assert at_peak_mib(run, "by_strdup") == pytest.approx(20, abs=6)
    assert at_peak_mib(run, "text += ") == pytest.approx(21, abs=3)
    for marker in ("allocate_and_free", "free_behind_our_back", "only_reserve"):
        assert at_peak_mib(run, marker) < 1.1


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("preload", ["", JEMALLOC], ids=["libc", "jemalloc"])
def test_operator_new_counts_and_still_throws(profile_source, write_script, preload):
    if preload is None:
        pytest.skip("needs jemalloc")
    code = write_script(
        """
        extern "C" char *keep(long size) { return new char[size]; }
        extern "C" void drop(long size) { delete[] keep(size); }
        extern "C" int throws() { try { keep(1L << 60); } catch (...) { return 1; } return 0; }
        """,
        "new.cc",
    )
    library = code.with_suffix(".so")
    subprocess.run(["c++", "-shared", "-fPIC", code, "-o", library], check=True)
    source = script(
        LIBRARY, "library.drop(9 * MIB)", "library.keep(30 * MIB)", "print(library.throws())"
    )
    run = profile_source(source, "--memory", env={"LIBRARY": str(library), "LD_PRELOAD": preload})
    assert run.stdout == "1\n"
    assert at_peak_mib(run, "keep") == pytest.approx(30, abs=1.1)
    assert at_peak_mib(run, "drop") < 1.1


@pytest.mark.parametrize(
    "env",
    [{}, {"PYTHONMALLOC": "malloc"}, {"PYTHONMALLOC": "debug"}],
    ids=["pools", "malloc", "debug"],
)
def test_small_objects_count_once(profile_source, env):
    if env.get("PYTHONMALLOC") == "malloc" and "t" in sys.abiflags:
        pytest.skip("a free-threaded Python refuses this allocator")
    run = profile_source(
        """
        import sys
        small = [bytes(300) for _ in range(150_000)]
        medium = [bytes(3000) for _ in range(15_000)]
        shrunk = [b"%-300d" % n for n in range(150_000)]
        print(*(sum(map(sys.getsizeof, each)) / 2**20 for each in (small, medium, shrunk)))
        """,
        "--memory",
        env=env,
    )
    found = [at_peak_mib(run, f"{name} = ") for name in ("small", "medium", "shrunk")]
    truth = [float(word) for word in run.stdout.split()]
    assert found == pytest.approx(truth, rel=0.25)
    assert total_mib(run) == pytest.approx(sum(truth), rel=0.25)


@pytest.mark.parametrize("env", [{}, {"PYTHONTRACEMALLOC": "1"}], ids=["later", "at start"])
def test_pythons_own_counts_are_unchanged(profile_source, run_in_folder, env):
    source = """
        import sys, tracemalloc
        def measure(count):
            kept = [None] * count
            tracemalloc.start()
            traced = tracemalloc.get_traced_memory()[0]
            for n in range(count): kept[n] = bytes(200)
            traced = tracemalloc.get_traced_memory()[0] - traced
            tracemalloc.stop()
            return traced // count, traced % count // 1000
        print(measure(40_000))
        blocks = sys.getallocatedblocks()
        after = [bytes(300) for _ in range(150_000)]
        print(round((sys.getallocatedblocks() - blocks) / 20))
        """
    run = profile_source(source, "--memory", env=env)
    assert run.stdout == run_in_folder(sys.executable, "script.py", env=env).stdout
    assert at_peak_mib(run, "after = ") == pytest.approx(49, rel=0.25)


def test_the_peak_is_one_moment_and_each_process_has_its_own(profile_source):
    run = profile_source(
        """
        import os
        MIB = 1 << 20
        early = bytes(50 * MIB)
        del early
        inherited = bytes(30 * MIB)
        if os.fork() == 0:
            del inherited
            in_child = bytes(10 * MIB)
            os._exit(0)
        os.wait()
        brief = len(bytes(40 * MIB))
        late = bytes(20 * MIB)
        """,
        "--memory",
    )
    names = ("early", "inherited", "in_child", "brief", "late")
    found = [at_peak_mib(run, f"{name} = ") for name in names]
    assert found == pytest.approx([0, 30, 10, 40, 0], abs=1.1)


@pytest.mark.timing
def test_only_the_line_that_keeps_growing_piles_up(profile_source):
    run = profile_source(
        """
        import collections, time
        def main():
            data = [bytes(200) for _ in range(100_000)]
            cache, events, start = collections.deque(maxlen=20), [], time.monotonic()
            while (elapsed_s := time.monotonic() - start) < 3:  # a steady pace under any load
                junk = [str(n) * 20 for n in range(3000)]
                scratch = bytes(5 << 20)
                cache.append(bytes(1 << 20))
                while len(events) < elapsed_s * 30_000: events.append(str(len(events)) * 60)
                time.sleep(0.005)
        main()
        """,
        "--memory",
    )
    assert piling_lines(run) == [
        "while len(events) < elapsed_s * 30_000: events.append(str(len(events)) * 60)"
    ]


def test_objects_from_free_lists_go_to_the_line_that_keeps_them(profile_source):
    """Each loop drops two objects, and keeps one that Python would make of the last dropped."""
    kinds = {"n * 0.5": 700_000, "(n, n, n)": 250_000, "[]": 300_000, "{'a': n}": 80_000}
    loops = (
        f"""
        def keep():
            kept = [None] * {count}
            for at in range({count}):
                n = at & 127
                first = {new}; second = {new}  # churn {new}
                first = second = None
                kept[at] = {new}  # keep {new}
                if at % 4000 == 0: gc.collect()  # it resets the lists
            return kept
        all_kept.append(keep()); gc.freeze()
        """
        for new, count in kinds.items()
    )
    run = profile_source(script("import gc; gc.freeze(); all_kept = []", *loops), "--memory")
    for new in kinds:
        assert at_peak_mib(run, f"# churn {new}") <= 3, new
        assert at_peak_mib(run, f"# keep {new}") > 6, new


def test_deep_nests_are_freed_while_the_free_lists_are_off(profile_source):
    run = profile_source(
        """
        import collections
        class Own(list): pass
        pair = collections.namedtuple("pair", "rest")
        for wrap in (lambda x: [x], lambda x: (x,), lambda x: {"a": x}, lambda x: Own([x]), pair):
            nest = None
            for _ in range(200_000): nest = wrap(nest)
            del nest
        """,
        "--memory",
    )
    assert run.profile["exit_code"] == 0


@pytest.mark.timing
def test_a_leak_in_an_allocator_that_reserves_its_space_is_named_beside_another(profile_source):
    run = profile_source(
        """
        import ctypes, mmap, time
        MIB, NO_RESERVE = 1 << 20, 0x4000
        arena = mmap.mmap(-1, 1024 * MIB, mmap.MAP_PRIVATE | NO_RESERVE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(arena))
        def allocate(turn): return ctypes.memset(start + turn * 2 * MIB, 1, 2 * MIB)  # untracked
        kept = []
        for turn in range(100):
            kept.append(allocate(turn))
            kept.append(b"x" * MIB)  # tracked
            time.sleep(0.015)
        """,
        "--memory",
    )
    assert [line.rpartition("# ")[2] for line in piling_lines(run)] == ["tracked", "untracked"]
    assert run.line("# untracked")["memory_at_peak_bytes"] is None
    assert run.line("# untracked")["memory_untracked_bytes"] > 100 * MIB
    assert at_peak_mib(run, "# tracked") == pytest.approx(100, abs=1)


def test_a_full_ring_loses_no_free(profile_source):
    run = profile_source(
        """
        import mmap, os, signal, time
        launcher = os.getppid()
        os.kill(launcher, signal.SIGSTOP)
        try:
            for count in (30_000, 31_000, 32_000):
                pages = [mmap.mmap(-1, 4096) for _ in range(count)]
                time.sleep(0.03)
                while pages: pages.pop()
                time.sleep(0.03)
                bytes(1 << 20)
        finally:
            os.kill(launcher, signal.SIGCONT)
        time.sleep(1)
        top = bytes(1 << 30)
        """,
        "--memory",
    )
    assert at_peak_mib(run, "top = ") == pytest.approx(1 << 10, abs=1.1)
    assert at_peak_mib(run, "pages = ") < 2


def test_threads_signals_and_forks_neither_hang_nor_leave_memory(profile_source, allocating_code):
    source = script(
        LIBRARY,
        """
        import threading, warnings
        warnings.simplefilter("ignore")
        threading.stack_size(1 << 16)
        worker = threading.Thread(target=lambda: library.churn_in_threads(1500))
        worker.start()
        for _ in range(20):
            if os.fork() == 0:
                library.allocate_and_free(MIB)
                os._exit(0)
            assert os.wait()[1] == 0
        worker.join()
        top = bytes(100 * MIB)
        threading.Thread(target=lambda: library.churn_in_threads(10**9), daemon=True).start()
        """,
    )
    run = profile_source(source, "--memory", env=allocating_code)
    assert run.returncode == 0, run.stderr
    assert at_peak_mib(run, "top = ") == pytest.approx(100, abs=1.1)
    assert at_peak_mib(run, "(1500)") + at_peak_mib(run, "worker.join") < 2


HOOKED = script(
    """
    import ctypes
    def hooked():
        allocator = (ctypes.c_void_p * 5)()
        ctypes.pythonapi.PyMem_GetAllocator(2, allocator)
        hooks = allocator[1], ctypes.cast(ctypes.CDLL(None).valloc, ctypes.c_void_p).value
        rows = [row.split()[0].split("-") for row in open("/proc/self/maps") if "_native" in row]
        return [any(int(a, 16) <= hook < int(b, 16) for a, b in rows) for hook in hooks]
    """
)


def test_a_child_forked_during_a_symbol_lookup_can_import(profile_source, allocating_code):
    source = """
        import signal, threading
        threading.Thread(target=library.look_up_symbols_for_ever, daemon=True).start()
        for _ in range(60):
            if not os.fork():
                signal.alarm(20); import _csv; os._exit(0)
            if os.wait()[1]: os._exit(1)
        os._exit(0)
    """
    assert profile_source(script(LIBRARY, source), "--memory", env=allocating_code).returncode == 0


def test_an_extension_that_looks_malloc_up_gets_the_real_one(
    profile_source, allocating_code, tmp_path
):
    extension = shutil.copy(allocating_code["LIBRARY"], tmp_path / "patcher.cpython-3.so")
    source = script(LIBRARY, "print(library.is_given_the_real_malloc())")
    assert profile_source(source, "--memory", env={"LIBRARY": str(extension)}).stdout == "1\n"


def test_nothing_is_hooked_without_the_option(profile_source):
    run = profile_source(script(HOOKED, "print(hooked())"))
    assert run.stdout == "[False, False]\n"
    assert {row["memory_at_peak_bytes"] for row in run.profile["lines"]} <= {None}


def test_each_block_of_the_python_api_starts_afresh_and_unhooks(run_in_folder, write_script):
    source = """
        import tracemalloc, scaleprof
        kept = bytes(70 << 20)
        for size_mib in (30, 10, 20):
            with scaleprof.profile(memory=True) as run:
                kept = bytes(size_mib << 20)
                small = [bytes(300) for _ in range(100_000)]
                during = hooked()
                if size_mib == 10: tracemalloc.start()
            tracemalloc.stop()
            found = {line.source.split()[0]: line.memory_at_peak_bytes / 2**20
                     for line in run.profile.lines if line.memory_at_peak_bytes}
            assert abs(found.pop("kept") - size_mib) < 1.1
            assert abs(found.pop("small") - 33) < 8
            assert sum(found.values()) < 3, found
            assert (during, hooked()) == ([True, True], [False, False])
        """
    write_script(script(HOOKED, source))
    run = run_in_folder(sys.executable, "script.py")
    assert run.returncode == 0, run.stderr


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_tensors_kept_by_a_training_loop_are_found_after_sigkill(profile_source):
    run = profile_source(
        """
        import os, torch
        torch.set_num_threads(1)
        model, kept = torch.nn.Linear(16, 256), []
        for step in range(1200):
            output = model(torch.randn(244, 16))
            output.square().mean().backward()
            kept.append(output.detach().clone())
        os.kill(os.getpid(), 9)
        """,
        "--memory",
    )
    assert run.returncode == -signal.SIGKILL
    assert at_peak_mib(run, "kept.append") == pytest.approx(300e6 / MIB, rel=0.15)
    assert at_peak_mib(run, "backward") + at_peak_mib(run, "output = ") < 15
