"""Which line a change of resident memory goes to, from made-up samples and readings."""

from types import SimpleNamespace

import pytest

from scaleprof._model import Line
from scaleprof._record.footprint import HighestRead
from scaleprof._record.growth import Growth
from scaleprof._record.heap import Tracked
from scaleprof._record.line_memory import fill_in_peaks, only_waits, untracked
from scaleprof._record.procfs import Resident

MIB = 1 << 20
STEP_NS = 10_000_000


class Run:
    """Each step lasts 10 ms, and a reading follows it. The place "nap" only sleeps."""

    def __init__(self):
        self.growth = Growth(lambda place: place == "nap")
        self.now_ns = self.private = self.mapped = 0
        self.growth.note_reading(0, self.size)

    @property
    def size(self):
        return Resident((self.private + self.mapped) * MIB, self.mapped * MIB)

    def step(self, place, mib=0, mapped=0, in_kernel=True, is_read=True):
        self.now_ns += STEP_NS
        self.private += mib
        self.mapped += mapped
        if place == "native threads":
            self.growth.note_helpers(None, self.now_ns - STEP_NS)
            self.growth.note_wait("nap", self.now_ns, STEP_NS)
        else:
            faults = mib > 0 or mapped > 0
            self.growth.note_run(place, self.now_ns, STEP_NS, STEP_NS * in_kernel, faults)
        if is_read:
            self.growth.note_reading(self.now_ns, self.size)
        self.growth.charge()
        return self

    def steps(self, steps):
        for step in steps:
            self.step(*step)
        return self

    def end(self, has_last_word=True):
        if has_last_word:
            self.growth.note_last(*self.size)
        self.growth.note_reading(10**12, Resident(0, 0))  # the interpreter's shutdown
        self.growth.finish()
        return in_mib(self.growth.private.bytes_by_place)


def in_mib(by_place):
    return {place: size / MIB for place, size in by_place.items() if size}


@pytest.mark.parametrize("has_last_word", [True, False])
def test_a_loops_temporaries_do_not_add_up_or_hide_what_is_kept(has_last_word):
    loop = [("make", 50), ("keep", 1), ("use", 0), ("drop", -50)]
    assert Run().steps(loop).end(has_last_word) == {"make": 50, "keep": 1, "drop": -50}
    assert Run().steps(loop * 1000).end(has_last_word) == {"make": 50, "keep": 1000, "drop": -50}


def test_mapped_pages_have_a_ledger_of_their_own():
    run = Run().step("load", 30).step("scan", mapped=400).step("both", 5, mapped=7)
    assert run.end() == {"load": 30, "both": 5}
    assert in_mib(run.growth.mapped.bytes_by_place) == {"scan": 400, "both": 7}


@pytest.mark.parametrize("after", [[], [("build", 5)], [("nap",)] * 30 + [("build", 5)] * 3])
def test_a_scan_with_no_system_time_keeps_its_mapped_pages(after):
    run = Run().step("write", 10).steps([("scan", 0, 20, False)] * 15).steps(after)
    run.end()
    assert in_mib(run.growth.mapped.bytes_by_place) == {"scan": 300}


def test_a_later_line_that_maps_pages_gets_only_its_own():
    run = Run().step("write", 10).steps([("scan", 0, 20, False)] * 15)
    run.steps([("import", 0, 3)] * 3).end()
    assert in_mib(run.growth.mapped.bytes_by_place) == {"scan": 300, "import": 9}


def test_a_line_with_no_system_time_does_not_take_its_neighbours_mapped_pages():
    loop = [("scan", 0, 2), *[("compute", 0, 2, False)] * 9]
    run = Run().steps(loop * 20).step("scan", mapped=2)
    run.end()
    assert in_mib(run.growth.mapped.bytes_by_place) == {"scan": 386, "compute": 16}


def test_a_stray_sample_does_not_take_the_mapped_pages_of_a_loop_that_mostly_sleeps():
    run = Run().step("write", 10).steps([("nap", 0, 1)] * 40).step("for", 0, 1, False)
    run.step("scan", mapped=1).end()
    assert in_mib(run.growth.mapped.bytes_by_place) == {"scan": 42}


@pytest.mark.parametrize("after", [[], [("nap",)] * 30 + [("build", 5)]])
def test_a_loop_that_is_never_sampled_in_the_kernel_keeps_its_mapped_pages(after):
    loop = [*[("nap", 0, 1)] * 19, ("scan", 0, 1, False)]
    run = Run().step("write", 10).steps(loop * 6).steps(after)
    run.end()
    assert in_mib(run.growth.mapped.bytes_by_place) == {"scan": 120}


def test_a_sample_on_a_sleep_leaves_its_faults_to_the_line_that_works():
    assert Run().steps([*[("nap", 1)] * 150, ("work", 1)] * 2).end() == {"work": 302}


def test_what_is_freed_during_a_sleep_is_on_no_line():
    run = Run().step("load", 50).step("nap", -50).steps([("nap", 0)] * 20).step("next")
    assert run.end() == {"load": 50, None: -50}


def test_what_native_threads_take_during_a_sleep_is_on_no_line():
    grown = Run().steps([("native threads", 5)] * 100).step("next", 1).end()
    assert grown == {None: 500, "next": 1}


def test_a_line_with_no_system_time_does_not_take_its_neighbours_growth():
    run = Run()
    for _ in range(20):
        run.step("leak", 2)
        for _ in range(9):
            run.step("compute", 2, in_kernel=False)
    grown = run.step("leak", 2).end()
    assert grown == {"leak": 386, "compute": 16}


def test_without_any_system_time_the_faults_alone_decide():
    assert Run().step("load", 300, in_kernel=False).end() == {"load": 300}


def test_the_last_lines_temporary_is_taken_back_but_not_what_it_keeps():
    def last_line():
        return Run().step("load", 100).steps([("last", 100)] * 3)

    assert last_line().step("last", -300, is_read=False).end() == {"load": 100}
    assert last_line().step("last", 20, is_read=False).end() == {"load": 100, "last": 320}


def test_what_a_function_lets_go_of_at_the_end_stays_on_the_line_that_took_it():
    run = Run().steps([("leak", 2), ("nap", 0)] * 100).step("leak", 2)
    run.private = 0
    assert run.end() == {"leak": 200}


def test_only_growth_that_comes_bit_by_bit_until_late_is_rising():
    run = Run().steps([("load", 100)] * 20).steps([("leak", 1), ("use", 0)] * 40)
    run.step("last result", 500).end()
    assert in_mib(run.growth.rising_bytes()) == {"leak": 40}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("    time.sleep(0.008)  # nap", True),
        ("sleep(random.uniform(0, 1))", True),
        ("await asyncio.sleep(1)", True),
        ("time.sleep(", True),
        ("for thread in threads: thread.join()", True),
        ("while not done.is_set(): time.sleep(1)", True),
        ("workers[0].join(timeout=5)", True),
        ("self.ready.wait()", True),
        ("lock.acquire()", True),
        ("', '.join(words)", False),
        ("table.join(other)", False),
        ("while data.read(4096): time.sleep(1)", False),
        ("time.sleep(1); kept.append(bytes(size))", False),
        ("kept.append(wait(job))", False),
        ("frames = asleep(data)", False),
        ("", False),
    ],
)
def test_which_lines_only_wait(source, expected):
    assert only_waits((None, SimpleNamespace(source=source))) is expected


def test_the_private_peak_is_unknown_if_the_readings_missed_the_peak():
    read = HighestRead()
    read.note(Resident(100 * MIB, 10 * MIB))
    assert read.peak_private_bytes(110 * MIB) == 100 * MIB
    assert read.peak_private_bytes(500 * MIB) is None
    read.note(Resident(480 * MIB, 400 * MIB))
    assert read.peak_private_bytes(500 * MIB) == 90 * MIB


def untracked_mib(gains, **tracked):
    figures = {line: Tracked(*(mib * MIB for mib in of)) for line, of in tracked.items()}
    return in_mib(untracked({line: mib * MIB for line, mib in gains.items()}, figures))


def test_growth_is_untracked_unless_an_allocation_or_the_reuse_of_pages_explains_it():
    assert untracked_mib({"arrow": 400, "near it": 12}) == {"arrow": 400}
    assert untracked_mib({"seen": 480}, seen=(410, 410, 0)) == {}
    # The seen leak gets the pages that the scratch line frees.
    reuse = {"scratch": (4, 0, 800), "seen": (200, 200, 0)}
    assert untracked_mib({"scratch": 204}, **reuse) == {}
    assert untracked_mib({"arrow": 150, "scratch": 204}, **reuse) == {"arrow": 150}
    # A temporary elsewhere explains nothing.
    assert untracked_mib({"arrow": 400}, temporary=(500, 0, 500)) == {"arrow": 400}


def peaks(**lines):
    made = [Line(file="a.py", line=1, **fields) for fields in lines.values()]
    fill_in_peaks(made)
    return {name: line.memory_at_peak_bytes for name, line in zip(lines, made, strict=True)}


def test_no_line_that_may_hold_untracked_memory_has_a_peak_of_zero():
    others = {
        "native": {"native_s": 1},
        "python": {"python_s": 1},
        "sleep": {"system_s": 1, "source": "time.sleep(1)"},
        "array": {"native_s": 1, "memory_at_peak_bytes": 50 * MIB},
    }
    known = {"native": 0, "python": 0, "sleep": 0, "array": 50 * MIB}
    assert peaks(**others) == known
    arrow = {"memory_at_peak_bytes": 3 * MIB, "memory_untracked_bytes": 400 * MIB}
    assert peaks(**others, arrow=arrow) == known | {"native": None, "arrow": None}
    assert peaks(grown={"system_s": 1, "memory_growth_bytes": 90 * MIB}) == {"grown": None}
