"""Which lines pile up memory, from reports made up as the sampler would make them."""

import random
import time
import tracemalloc
from collections import defaultdict

import pytest

from scaleprof._findings.memory_leak import leaks
from scaleprof._model import Cost, Line, Process, Profile
from scaleprof._record.frames import Function, StackNode
from scaleprof._record.heap import Heap
from scaleprof._record.heap_trend import SAMPLE_BYTES
from scaleprof._record.spool import HEAP_CHANGE, HEAP_HEADER, HEAP_IS_LAST, HEAP_IS_WHOLE

MIB = 1 << 20
USER = Function("main", "/job/train.py", in_user_file=True)
LIBRARY = Function("helper", "/lib/helper.py", in_user_file=False)
IMPORT = Function("_find_and_load", "<frozen importlib._bootstrap>", in_user_file=False)
FIRST, SECOND, IMPORTING = 10, 11, 12  # three stacks of line 1
OTHER = 20


class Job:
    def __init__(self):
        line = StackNode(None, USER, 1)
        nodes = {FIRST: line, SECOND: StackNode(line, LIBRARY, 5), OTHER: StackNode(None, USER, 2)}
        nodes[IMPORTING] = StackNode(line, IMPORT, 5)
        self.costs = defaultdict(Cost)
        self.heap = Heap(lambda thread, stack, _: (nodes[stack], self.costs[stack]))
        self.report(0)

    def report(self, time_s, *changes, flags=HEAP_IS_WHOLE, thread=1):
        body = b"".join(HEAP_CHANGE.pack(stack, thread, 0, size) for stack, size in changes)
        self.heap.feed(HEAP_HEADER.pack(round(time_s * 1e9), flags) + body)

    def piled_mib(self, end_s):
        self.report(end_s, flags=HEAP_IS_WHOLE | HEAP_IS_LAST)
        self.heap.settle()
        return sum(cost.memory_piled_bytes or 0 for cost in self.costs.values()) / MIB


def piled_mib(live_mib, run_s=20, seed=0, turnover_s=None, steps=400):
    """`live_mib` maps the share of the run that has passed to the line's true live memory."""
    job, rng, samples, before = Job(), random.Random(seed), 0, 0
    to_mark = rng.uniform(0, SAMPLE_BYTES)
    for step in range(1, steps + 1):
        now = live_mib(step / steps) * MIB
        replaced = min(before, now) * min(1, run_s / steps / turnover_s) if turnover_s else 0
        freed_share = (max(0, before - now) + replaced) / before if before else 0
        change = -sum(rng.random() < freed_share for _ in range(samples)) if freed_share else 0
        to_mark -= max(0, now - before) + replaced
        while to_mark < 0:
            to_mark, change = to_mark + rng.uniform(0.5, 1.5) * SAMPLE_BYTES, change + 1
        samples, before = samples + change, now
        if change:
            job.report(run_s * step / steps, (FIRST, change * SAMPLE_BYTES))
    return job.piled_mib(run_s)


GROWING = {
    "steady": (lambda done: 300 * done, 300),
    "slow": (lambda done: 10 * done, 10),
    "faster and faster": (lambda done: 100 * done**2, 100),
    "from half-way": (lambda done: 200 * max(0, done - 0.5), 100),
    "after a load": (lambda done: 200 + 50 * done, 50),
    "after a load and a rest": (lambda done: 20 + 200 * max(0, done - 0.5), 100),
    "once in each epoch": (lambda done: 50 * int(done * 8 + 0.5), 350),
    "let go at the very end": (lambda done: 100 * done if done < 0.98 else 0, 98),
    "under large temporaries": (lambda done: 300 * done + 20 * (round(done * 400) % 2), 300),
}
NOT_GROWING = {
    "loaded at once": lambda done: 300,
    "loaded for most of the run": lambda done: 300 * min(done / 0.8, 1),
    "loaded late": lambda done: 300 * min(max(0, done - 0.6) / 0.1, 1),
    "two loads": lambda done: 100 + 100 * (done > 0.9),
    "results gathered at the end": lambda done: 3000 * max(0, done - 0.9),
    "filled and emptied": lambda done: 100 * (done * 5.9 % 1),
    "filled twice": lambda done: 100 * (done * 1.95 % 1),
    "freed before the end": lambda done: 100 * done if done < 0.85 else 0,
    "made and freed by a last step": lambda done: 300 * max(0, done - 0.7) * (done < 0.99),
    "levelling off": lambda done: 100 * (1 - 0.02**done),
    "too little": lambda done: 2 * done,
}


@pytest.mark.parametrize("name", GROWING)
def test_growth_to_the_end_piles_up(name):
    shape, gain_mib = GROWING[name]
    found = [piled_mib(shape, seed=seed) for seed in range(5)]
    assert found == [pytest.approx(gain_mib, rel=0.25)] * 5


@pytest.mark.parametrize("name", NOT_GROWING)
def test_loads_and_cycles_do_not(name):
    assert [piled_mib(NOT_GROWING[name], seed=seed) for seed in range(5)] == [0] * 5


@pytest.mark.parametrize("size_mib", [5, 15, 60])
@pytest.mark.parametrize("turnover_s", [0.2, 3, 12])
def test_a_full_cache_does_not(size_mib, turnover_s):
    def filling(done):
        return size_mib * min(1, done * 20 / turnover_s)

    assert [piled_mib(filling, seed=n, turnover_s=turnover_s) for n in range(10)] == [0] * 10


def test_a_brief_run_tells_nothing():
    assert piled_mib(lambda done: 300 * done, run_s=0.2) == 0


def test_a_line_is_judged_over_all_its_stacks():
    job = Job()
    job.report(0.1, (FIRST, 100 * MIB))
    for step in range(1, 101):  # it only moves from one stack to the other
        job.report(step, (FIRST, -MIB), (SECOND, MIB))
    assert job.piled_mib(100) == 0


def test_imports_neither_pile_up_nor_count_as_part_of_the_run():
    job = Job()
    for step in range(1, 101):
        job.report(step / 5, (IMPORTING, MIB))
    for step in range(1, 101):
        job.report(20 + step / 50, (OTHER, MIB))
    assert job.piled_mib(22) == pytest.approx(100, abs=5)
    assert job.costs[IMPORTING].memory_piled_bytes is None
    assert job.costs[IMPORTING].memory_at_peak_bytes == 100 * MIB


def test_half_a_report_makes_no_peak():
    job = Job()
    job.report(1, (FIRST, 50 * MIB))
    job.report(2, (OTHER, 40 * MIB), flags=0)
    job.report(2, (FIRST, -50 * MIB))
    job.report(3, (OTHER, 70 * MIB), flags=0)  # and then it is killed
    job.heap.settle()
    assert [job.costs[stack].memory_at_peak_bytes for stack in (FIRST, OTHER)] == [50 * MIB, 0]


def test_a_killed_process_is_judged_up_to_its_last_heartbeat():
    job = Job()
    for step in range(1, 101):
        job.report(step / 50, (FIRST, MIB))
    job.heap.finish(heartbeat_ns=2_010_000_000)
    job.heap.settle()
    assert job.costs[FIRST].memory_piled_bytes == pytest.approx(100 * MIB, rel=0.05)


def test_a_restart_forgets_the_peak_of_the_warm_up():
    job = Job()
    job.report(1, (FIRST, 10 * MIB), (OTHER, 90 * MIB))
    job.report(2, (OTHER, -90 * MIB))
    job.heap.restart()
    job.report(time.monotonic(), (OTHER, 5 * MIB))
    job.heap.settle()
    found = [job.costs[stack].memory_at_peak_bytes / MIB for stack in (FIRST, OTHER)]
    assert found == [10, 5]


def test_a_damaged_record_is_refused():
    with pytest.raises(ValueError, match="damaged"):
        Job().heap.feed(bytes(HEAP_HEADER.size + 8))


def test_a_week_of_short_threads_takes_little_memory():
    job, week_s, steps = Job(), 7 * 24 * 3600, 5000
    tracemalloc.start()
    for step in range(steps):
        job.report(week_s * step / steps, (FIRST, MIB), thread=step)
        job.report(week_s * step / steps, (FIRST, -MIB), thread=step)
        job.report(week_s * step / steps, (OTHER, MIB))
    kept_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept_bytes < 100_000
    assert job.piled_mib(week_s) == pytest.approx(steps, rel=0.05)


def test_findings_name_the_largest_piles_first():
    piles = {3: 20 * MIB, 4: None, 5: 300 * MIB, 6: 4 * MIB}
    lines = [Line(file="/job/train.py", line=n, memory_piled_bytes=piles[n]) for n in piles]
    profile = Profile(command=[], elapsed_s=9, lines=lines, processes=[Process(pid=1)])
    findings = leaks(profile)
    assert [(each.kind, each.line) for each in findings] == [("memory_growth", n) for n in (5, 3)]
    assert "train.py:5 keeps growing: 300 MiB" in findings[0].text

    profile.processes[0].peak_rss_bytes = 30 << 30
    assert [each.line for each in leaks(profile)] == [5]
