"""The CPU time of threads with no Python frames goes to the line that they work for, or to none."""

import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import sandbox
from conftest import SCALEPROF
from helpers import cpu, script

from scaleprof._record.frames import Function, StackNode
from scaleprof._record.groups import Group
from scaleprof._record.growth import Growth
from scaleprof._record.helper_callers import HelperCallers, Stay
from scaleprof._record.line_memory import only_waits

MS = 1_000_000
NAMES = ["libxla.so", "multiarray.so", "libopenblas.so", "libgomp.so", "kmeans.so"]
XLA, NUMPY, BLAS, OPENMP, KMEANS = ADDRESSES = range(0x10000, 0x60000, 0x10000)
UNKNOWN = 0


class Process:
    """Goes through rounds of 10 ms. Lines are known by their numbers."""

    def __init__(self):
        function = Function("main", "/job.py", in_user_file=True)
        self.nodes = {line: StackNode(None, function, line) for line in (1, 2, 3)}
        self.group = Group("MainThread", is_main=True)
        self.callers = HelperCallers(0, self.nodes.get, Growth(only_waits))
        self.time_ns = 1000 * MS
        for name, address in zip(NAMES, ADDRESSES, strict=True):
            self.tell(2, address, address + 0x1000, path=f"/lib/{name}")

    def tell(self, kind, *fields, path="", standing=()):
        record = struct.pack("<5Q", kind, *fields, *[0] * (4 - len(fields))) + path.encode()
        self.callers.feed(record, lambda *_: standing)

    def rounds(self, count, pools, running=(), blocked=()):
        """Each pool uses a core. `running` and `blocked` hold a line and its library by thread."""
        for _ in range(count):
            since_ns, self.time_ns = self.time_ns, self.time_ns + 10 * MS
            standing = []
            for thread, (line, library) in enumerate([*running, *blocked]):
                is_wait = thread >= len(running)
                stay = Stay(
                    self.time_ns - 6 * MS, 10 * MS, thread, self.group, self.nodes[line], is_wait
                )
                if library:
                    self.tell(5 if is_wait else 4, line, library + 8)
                (standing.append if is_wait else self.callers.note_stay)(stay)
            for pool in pools:
                self.tell(1, pool, 10 * MS, since_ns, self.time_ns, standing=standing)

    @property
    def helper_ms(self):
        found = {node.line: round(cost.helper_s * 1e3) for node, cost in self.group.costs.items()}
        return {line: amount for line, amount in found.items() if amount}


def test_a_line_in_another_library_gets_nothing_whether_it_runs_or_blocks():
    process = Process()
    process.rounds(5, [XLA], running=[(1, NUMPY)], blocked=[(2, BLAS), (3, None)])
    assert process.helper_ms == {}


def test_each_pool_goes_to_the_line_in_its_own_library():
    process = Process()
    process.rounds(5, [XLA, BLAS], running=[(1, BLAS), (2, NUMPY)], blocked=[(3, XLA)])
    assert process.helper_ms == {1: 50, 3: 50}


def test_openmp_works_for_the_library_whose_code_it_runs():
    process = Process()
    process.tell(3, OPENMP, KMEANS)
    process.rounds(5, [OPENMP], running=[(1, KMEANS), (2, NUMPY)])
    assert process.helper_ms == {1: 50}


@pytest.mark.parametrize(("other_line", "expected"), [(1, {1: 50}), (2, {})])
def test_two_threads_in_one_library_get_it_only_if_they_are_on_one_line(other_line, expected):
    process = Process()
    process.rounds(5, [XLA], blocked=[(1, XLA), (other_line, XLA)])
    assert process.helper_ms == expected


def test_a_pool_that_works_on_alone_was_not_working_for_a_running_line():
    process = Process()
    process.rounds(5, [XLA], running=[(1, XLA)])
    process.rounds(40, [XLA])
    process.rounds(5, [XLA], running=[(2, XLA)])
    process.rounds(10, [])
    process.rounds(5, [XLA], running=[(3, XLA)])
    assert process.helper_ms == {3: 50}


def test_blas_keeps_its_lines_however_long_it_spins_between_them():
    process = Process()
    process.rounds(5, [BLAS], running=[(1, BLAS)])
    process.rounds(40, [BLAS], running=[(2, NUMPY)])
    process.rounds(5, [BLAS], running=[(3, BLAS)])
    assert process.helper_ms == {1: 50, 3: 50}


def test_threads_of_no_known_library_go_to_blas_or_a_blocked_call_alone():
    process = Process()
    process.rounds(5, [UNKNOWN], running=[(1, NUMPY)])
    process.rounds(5, [UNKNOWN], running=[(2, BLAS)])
    process.rounds(5, [UNKNOWN], blocked=[(3, XLA)])
    assert process.helper_ms == {2: 50, 3: 50}


@pytest.fixture(scope="module")
def two_libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pools")
    source = Path(__file__).with_name("native_pool.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-pthread", "-o", folder / "a.so", source], check=True
    )
    shutil.copy(folder / "a.so", folder / "b.so")
    return f"""
        import ctypes, threading, time
        first, second = ctypes.CDLL("{folder}/a.so"), ctypes.CDLL("{folder}/b.so")
    """


@pytest.mark.timing
def test_work_in_the_background_is_not_charged_to_the_lines_beside_it(
    profile_source, two_libraries
):
    source = """
        first.submit(1000)
        second.compute(200)  # computes
        time.sleep(0.2)  # sleeps
        second.doze(200)  # dozes
        first.collect()
    """
    run = profile_source(script(two_libraries, source))
    assert cpu(run.line("# computes")) == pytest.approx(0.2, abs=0.04)
    for marker in ("# computes", "# sleeps", "# dozes"):
        assert run.line(marker)["helper_s"] < 0.01


@pytest.mark.timing
def test_two_threads_each_get_their_own_pool(profile_source, two_libraries):
    source = """
        def other():
            second.run(300)  # less
        threading.Thread(target=other).start()
        first.run(700)  # more
    """
    run = profile_source(script(two_libraries, source))
    assert run.line("# less")["helper_s"] == pytest.approx(0.3, abs=0.06)
    assert run.line("# more")["helper_s"] == pytest.approx(0.7, abs=0.08)


@pytest.mark.timing
@pytest.mark.parametrize("call", ["close_range", "process_vm_readv"])
def test_a_blocked_caller_is_found_under_a_seccomp_filter(
    run_in_folder, write_script, two_libraries, call
):
    source = """
        first.submit(300)
        second.compute(500)  # computes
        first.collect()
        time.sleep(0.1)
        first.run(400)  # blocked
    """
    write_script(script(two_libraries, source))
    run = run_in_folder(sys.executable, sandbox.__file__, "kill", call, *SCALEPROF, "script.py")
    assert run.line("# blocked")["helper_s"] == pytest.approx(0.4, abs=0.08)
    assert run.line("# computes")["helper_s"] < 0.05


def with_mapped_code(count):
    """Each mapping counts as a library, as the kernels that a compiler makes in a long job do."""
    return f"""
        libc = ctypes.CDLL(None)
        with open(second._name) as file:
            for _ in range({count}):  # readable and executable, and private
                assert libc.mmap(None, ctypes.c_size_t(4096), 5, 2, file.fileno(), None) != -1
    """


@pytest.mark.timing
def test_a_pool_is_still_known_after_thousands_of_libraries(profile_source, two_libraries):
    source = """
        first.run(300)
        time.sleep(0.7)  # after reading so many mappings, the observer looks less often
        first.submit(600)
        second.doze(400)  # dozes
        first.collect()
        time.sleep(0.1)
        first.run(800)  # blocked
    """
    run = profile_source(script(two_libraries, with_mapped_code(6000), source))
    assert run.line("# dozes")["helper_s"] < 0.05
    assert run.line("# blocked")["helper_s"] > 0.4


def test_libraries_beyond_the_table_are_named_in_a_warning(profile_source, two_libraries):
    run = profile_source(script(two_libraries, with_mapped_code(17_000), "first.run(600)"))
    assert run.returncode == 0
    assert any("over 16,384 libraries" in text for text in run.profile["warnings"])
