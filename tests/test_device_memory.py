"""A change of a device's memory is on the line that made it, or on none."""

import dataclasses
import random
from itertools import pairwise

import numpy as np
import pytest
from scenarios import HELD
from simulation import DEVICE, MAIN, NEURON, Driver, Job, Step, record

from scaleprof._activity import Span, ThreadKey
from scaleprof._devices.backend import DeviceIdentity, ProcessUse, Reading
from scaleprof._devices.ledger import Ledger

GIB = 1 << 30


class AllocatingJob(Job):
    """Takes (line, seconds, GiB taken), each taken at once at some moment of its step."""

    def __init__(self, steps, rng, is_wait, read_every=1, file=None):
        super().__init__([Step(line, s, 0, is_wait and not gib) for line, s, gib in steps])
        self.truth = {line: sum(gib for at, _, gib in steps if at == line) for line, _, _ in steps}
        self._taken_s = [rng.uniform(*edges_s) for edges_s in pairwise(self.edges_s)]
        self._levels = np.cumsum([1, *(gib for _, _, gib in steps)])
        self.peaks = dict.fromkeys(self.truth, 0)
        for (line, _, _), levels in zip(steps, pairwise(self._levels), strict=True):
            self.peaks[line] = max(self.peaks[line], *levels)
        self._read_every, self._file = read_every, file

    def spans(self, rng, thread=MAIN):
        spans = super().spans(rng, thread)
        return [s._replace(line=(self._file, s.line[0])) for s in spans] if self._file else spans

    def readings(self, driver, rng):
        for number, (time_s, reading) in enumerate(super().readings(driver, rng)):
            read_s = (reading.arrived_s or time_s) - rng.uniform(0, 0.002)
            level = int(self._levels[np.searchsorted(self._taken_s, read_s)]) * GIB
            is_read = number % self._read_every == 0
            yield time_s, dataclasses.replace(reading, memory_bytes=level if is_read else None)


def in_gib(ledger, ended_s, part=0):
    """The growth and the peak of each line."""
    ledger.finish(ended_s)
    report = ledger.report()
    assert not report.warnings
    return tuple(
        {
            key[part]: (value := getattr(on[DEVICE], name)) and value / GIB
            for key, on in report.lines.items()
        }
        for name in ("memory_growth_bytes", "peak_memory_bytes")
    )


def checked(steps, seed, driver=HELD, is_wait=True, **options):
    """The growth of each line, once all known figures have been compared with the truth."""
    job = AllocatingJob(steps, random.Random(seed), is_wait, **options)
    growth, peaks = in_gib(record([job], driver, seed), job.ended_s, part=int("file" in options))
    for line, gib in growth.items():
        assert gib in (None, pytest.approx(job.truth[line], rel=0.25)), (line, seed)
        assert peaks[line] in (None, job.peaks[line]), (line, seed)
    return growth


@pytest.mark.parametrize("is_wait", [False, True])
@pytest.mark.parametrize("took_s", [0.0002, 0.01, 0.2])
@pytest.mark.parametrize(
    ("driver", "read_every"),
    [(HELD, 1), (HELD, 10), (NEURON, 1)],
    ids=["each poll", "full polls", "reports"],
)
def test_a_rise_never_lands_on_a_neighbour(driver, read_every, took_s, is_wait):
    steps = [("before", 3.3, 0), ("takes", took_s, 7), ("holds", 3, 0), ("frees", took_s, -7)]
    for seed in range(8):
        checked([*steps, ("after", 3, 0)], seed, driver, is_wait, read_every=read_every)


@pytest.mark.parametrize("driver", [HELD, Driver(delay_s=0.4)])
def test_a_long_line_gets_its_rise_whatever_the_delay_of_utilization(driver):
    steps = [("before", 1, 0), ("takes", 0.3, 0), ("takes", 0.3, 7), ("takes", 0.3, 0)]
    for seed in range(5):
        growth = checked([*steps, ("after", 1, 0)], seed, driver, is_wait=False)
        assert growth == {"before": 0, "takes": 7, "after": 0}


def test_a_rise_where_two_stretches_of_the_fit_meet_counts_once():
    steps = [("before", 20, 0), *[("takes", 0.04, 1)] * 500, ("takes", 1, 0), ("after", 9, 0)]
    steps.insert(1, ("takes", 1, 0))
    assert checked(steps, 0, is_wait=False) == {"before": 0, "takes": 500, "after": 0}


def test_lines_that_take_and_free_faster_than_the_polls_are_unknown():
    growth = checked([("takes", 0.02, 2), ("frees", 0.017, -2)] * 100, 0, is_wait=False)
    assert growth == {"takes": None, "frees": None}


LOOPS = """\
def rest():
    work()
for batch in batches:
    take()
    work()
for batch in batches:
    take()
    rest()
for batch in batches:
    take(); work()
    work()
for batch in batches: take(); work()
time.sleep(3)
"""


@pytest.fixture(name="loops")
def loops_fixture(tmp_path):
    (tmp_path / "loops.py").write_text(LOOPS)
    return str(tmp_path / "loops.py")


@pytest.mark.parametrize("is_wait", [False, True])
@pytest.mark.parametrize(("takes", "works"), [(4, 5), (7, 2)], ids=["in the loop", "in a call"])
def test_a_loop_whose_allocating_line_is_missed_blames_no_other(loops, takes, works, is_wait):
    for seed in range(8):
        steps = [(takes, 0.0003, 1), (works, 0.3, 0)] * 7
        assert checked(steps, seed, is_wait=is_wait, file=loops)[works] is None


def test_a_line_of_a_loop_that_is_seen_to_turn_gets_its_rises(loops):
    steps = [(10, 0.2, 0), (10, 0.1, 1), (10, 0.2, 0), (11, 0.3, 0)] * 7
    assert checked(steps, 0, is_wait=False, file=loops) == {10: 7, 11: 0}


def test_a_loop_on_one_line_gets_its_rises(loops):
    steps = [*[(12, 0.3, 0), (12, 0.0003, 1)] * 7, (12, 0.3, 0), (13, 1, 0)]
    assert checked(steps, 0, file=loops) == {12: 7, 13: 0}


def test_a_call_that_is_glimpsed_leaves_its_rise_to_a_line_that_runs_once(loops):
    steps = [*[(12, 0.3, 0), (2, 0.005, 1)] * 7, (12, 0.3, 0), (13, 1, 0)]
    job = AllocatingJob(steps, random.Random(0), is_wait=False, file=loops)
    assert in_gib(record([job], HELD, 0), job.ended_s, part=1)[0] == {12: 7, 2: None, 13: 0}


def after_a_rise(spans, listed=lambda rise: {MAIN.pid: None}, part=0):
    """The lines' growth if 7 GiB come at 1.6 s. `listed` gives each pid's GiB; 99 is a tenant."""
    ledger = Ledger(0.0, pids_are_comparable=True)
    ledger.add_device(DeviceIdentity(id=DEVICE))
    for poll in range(1, 61):
        rise = 7 * (poll > 32)
        uses = [
            ProcessUse(pid=p, memory_bytes=gib and gib * GIB) for p, gib in listed(rise).items()
        ]
        job_pids = {use.pid: None if use.pid == 99 else use.pid for use in uses}
        reading = Reading(memory_bytes=(3 + rise) * GIB, processes=tuple(uses))
        ledger.add_reading(DEVICE, poll / 20, reading, job_pids if poll % 10 == 1 else None)
    ledger.add_spans(spans)
    return in_gib(ledger, 3, part)[0]


def stay(line, thread=MAIN, is_wait=False, times_s=(0, 3)):
    return Span(*times_s, thread, line if isinstance(line, tuple) else (line, 1), False, is_wait)


@pytest.mark.parametrize(
    ("listed", "gib"),
    [
        (lambda rise: {10: 1 + rise, 99: 2}, 7),
        (lambda rise: {10: None, 99: 2}, 7),
        (lambda rise: {10: 1, 99: 2 + rise}, None),
        (lambda rise: {10: None, 99: 2 + rise}, None),
        (lambda rise: {10: None, 99: None}, None),
        (lambda rise: {10: 1}, None),
    ],
    ids=["ours", "not theirs", "theirs", "theirs alone is told", "untold", "an unlisted tenant's"],
)
def test_another_tenants_memory_is_on_no_line(listed, gib):
    assert after_a_rise([stay("work")], listed) == {"work": gib}


OTHER, THREAD = ThreadKey(20, 0, True), ThreadKey(MAIN.pid, 1, False)


@pytest.mark.parametrize(
    ("other", "holders", "expected"),
    [
        (stay("other", OTHER), (10, 20), {"work": None, "other": None}),
        (stay("work", OTHER), (10, 20), {"work": 7}),
        (stay("other", OTHER), (10,), {"work": 7, "other": 0}),
        (stay("other", OTHER), (20,), {"work": 0, "other": 7}),
        (stay("other", THREAD), (10,), {"work": None, "other": None}),
        (stay("other", THREAD, is_wait=True), (10,), {"work": 7, "other": 0}),
        (stay("other", THREAD, True, (1, 1.62)), (10,), {"work": None, "other": None}),
    ],
    ids=["two holders", "one line", "a worker", "a child", "a thread", "it waits", "it wakes"],
)
def test_a_rise_is_a_lines_only_if_no_other_could_have_made_it(other, holders, expected):
    assert after_a_rise([stay("work"), other], lambda _: dict.fromkeys(holders)) == expected


def test_a_line_that_is_only_glimpsed_is_not_said_to_take_nothing():
    ticks = enumerate(pairwise(np.linspace(0, 3, 751)))
    growth = after_a_rise([stay("brief" if n == 99 else "work", times_s=at) for n, at in ticks])
    assert growth["brief"] is None


def test_a_sleep_takes_no_memory(loops):
    assert after_a_rise([stay((loops, 13), is_wait=True)], part=1) == {13: None}
