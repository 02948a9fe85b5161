"""Jobs that keep reaching new stacks, functions and threads, mostly as made-up records."""

import gc
import itertools
import os
import random
import struct
from collections import Counter

import pytest
from helpers import cpu

from scaleprof._exports import render
from scaleprof._job import Job as ProfileJob
from scaleprof._landmarks import RARE_CALLS, RARE_GENERATED_CODE, RECURSIVE_CALLS, STAND_INS
from scaleprof._model import Profile
from scaleprof._profile_json import to_json
from scaleprof._record import spool
from scaleprof._record.assemble import Assembler
from scaleprof._record.border import Border
from scaleprof._record.fold import Fold
from scaleprof._record.frames import StackNode
from scaleprof._record.history import History
from scaleprof._record.processes import JobProcess
from scaleprof._record.settings import Settings
from scaleprof._record.sources import Sources
from scaleprof._record.spool import Kind
from scaleprof._record.stacks import StackTable

MS, MIB = 1_000_000, 1 << 20
SOURCE = """\
def serve():
    while True:
        search()
        search()
        search()
        compute()
        time.sleep(1)
        link.recv(1)
        log()
"""
CALLS, COMPUTES, SLEEPS = (3, 4, 5), 6, 7


def record(kind, body):
    body += bytes(-len(body) % 8)
    return struct.pack("<HH4x", kind, 1 + len(body) // 8) + body


class Sampler:
    """Writes one process's records, and like the real one defines an id once in each era."""

    def __init__(self, job, pid):
        history = History(0.0)
        self.job, self.fold = job, Fold(pid, "/", True, job.table, history)
        self.process = JobProcess(pid, None, ["python"], history, folds=[self.fold])
        self.records, self.defined = [], set()
        self.now_ns = self.namings = self.functions = 0
        self.start(1, "MainThread", spool.THREAD_IS_MAIN)

    def write(self, kind, layout, *fields):
        self.records.append(record(kind, struct.pack("<" + layout, *fields)))
        if len(self.records) >= 100:
            self.flush()

    def flush(self):
        self.fold.feed(b"".join(self.records))
        self.records.clear()

    def start(self, thread, name, flags=0):
        self.write(Kind.THREAD_START, "II120s", thread, flags, name.encode())

    def function(self, name, file):
        file = (file or self.job.file).encode()
        id_ = hash((name, file)) % 2**64
        if (id_, self.functions // 1024) not in self.defined:
            self.defined.add((id_, self.functions // 1024))
            self.functions += 1
            text = name.encode() + file
            fields = id_, 0, 1, len(name), len(file), 1, 1, text
            self.write(Kind.FUNCTION, f"QQqHHHH{len(text)}s", *fields)
        return id_

    def name(self, frames):
        """Each frame is a function, a line, and a file unless it is the user's."""
        words = [n for f, line, *file in frames for n in (self.function(f, "".join(file)), line)]
        id_ = hash(tuple(words)) % 2**64
        if (id_, self.namings // 512) not in self.defined:
            self.defined.add((id_, self.namings // 512))
            self.write(Kind.STACK, "Q" + "Qq" * len(frames), id_, *words)
        self.namings += 1
        return id_

    def sample(self, stack, user_ms=4, system_ms=0, wait_ms=0, flags=0, thread=1):
        stack = stack if isinstance(stack, int) else self.name(stack)
        self.now_ns += (user_ms + system_ms + wait_ms) * MS
        times = user_ms * MS, system_ms * MS, wait_ms * MS
        self.write(Kind.SAMPLE, "qQIIqqq", self.now_ns, stack, thread, flags, *times)

    def wait(self, stack, wait_ms, flags=0, thread=1):
        self.sample(stack, 0, 0, wait_ms, flags, thread)

    def allocate(self, stack, size):
        self.write(Kind.HEAP, "qQQIIq", self.now_ns, spool.HEAP_IS_WHOLE, stack, 1, 0, size)

    def search(self, count):
        for _ in range(count):
            self.sample(self.job.path())


class Job:
    def __init__(self, folder, source=SOURCE):
        self.file = str(folder / "job.py")
        (folder / "job.py").write_text(source)
        self.random, self.sources, self.samplers = random.Random(1), Sources(), []
        border = Border()
        border.learn_interpreter("/lib/python3", "/bin")
        self.table = StackTable(border, self.sources)
        self.main = self.process()

    def process(self):
        self.samplers.append(Sampler(self, os.getpid() + len(self.samplers)))
        return self.samplers[-1]

    def path(self, line=COMPUTES, depth=20):
        calls = [("search", self.random.choice(CALLS)) for _ in range(depth)]
        return [("serve", 3), *calls, ("search", line)]

    def path_with_no_recursion(self, line=COMPUTES):
        calls = [(f"level{n}", self.random.choice(CALLS)) for n in range(20)]
        return [("serve", 3), *calls, ("search", line)]

    def profile(self):
        for sampler in self.samplers:
            sampler.flush()
            sampler.fold.settle()
        profile = Profile(command=[], elapsed_s=self.main.now_ns / 1e9, lines=[])
        processes = [each.process for each in self.samplers]
        Assembler(profile, self.sources, Settings()).fill(processes, {})
        return profile

    def line(self, number, file=None):
        lines = self.profile().lines
        return next(each for each in lines if (each.file, each.line) == (file or self.file, number))

    def stacks(self, figure="cpu_s"):
        """By their frames' functions and lines, outermost first."""
        profile, found = self.profile(), Counter()
        for cost in profile.stack_costs:
            frames, at = [], cost.stack
            while at is not None:
                frame = profile.frames[profile.stacks[at].frame]
                frames.insert(0, (frame.function, frame.line))
                at = profile.stacks[at].caller
            found[tuple(frames)] += getattr(cost, figure) or 0
        return found


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def node_count():
    gc.collect()
    return sum(type(each) is StackNode for each in gc.get_objects())


@pytest.mark.parametrize("path", [Job.path, Job.path_with_no_recursion])
def test_ten_times_the_samples_take_little_more_room(job, path):
    sizes, before = [], node_count()
    for count in (1500, 13_500):
        for _ in range(count):
            job.main.sample(path(job))
        profile = job.profile()
        sizes.append((node_count() - before, len(to_json(profile))))
    (_, short), (nodes, long) = sizes
    assert nodes < 12_000  # all would be 190,000
    assert long <= 1.2 * short
    assert job.line(COMPUTES).python_s == pytest.approx(60)


@pytest.mark.parametrize("path", [Job.path, Job.path_with_no_recursion])
def test_a_line_keeps_each_kind_of_time(job, path):
    queue, importer = "/lib/python3/queue.py", "<frozen importlib._bootstrap>"
    main = job.main

    def library():
        return [(f"f{n}", job.random.randrange(9), "/lib/python3/any.py") for n in range(9)]

    for _ in range(400):
        main.sample(path(job), user_ms=1, system_ms=2)
        main.sample([*path(job), *library()], user_ms=3, flags=spool.SAMPLE_NATIVE)
        main.sample([*path(job), *library(), ("_load", 1, importer), *library()], user_ms=5)
        main.wait([*path(job), *library(), ("get", 1, queue), *library()], 2)
        main.wait(path(job, SLEEPS), 6)
        main.write(Kind.TASKS, "IIQQ", spool.TASKS_AWAIT, 1, main.name(path(job)), 7 * MS)
        main.allocate(main.name(path(job)), MIB)
    line = job.line(COMPUTES)
    times = line.python_s, line.native_s, line.system_s, line.import_cpu_s, line.await_s
    assert times == pytest.approx((2.4, 1.2, 0.8, 2.0, 2.8))
    assert (line.samples, line.memory_at_peak_bytes) == (1200, 400 * MIB)
    assert line.waits_s == pytest.approx({"queue": 0.8})
    assert job.line(SLEEPS).waits_s == pytest.approx({"sleep": 2.4})
    profile = job.profile()
    by_stacks = ProfileJob(profile).by_line(range(len(profile.threads)))
    assert by_stacks[job.file, COMPUTES].cpu_s == pytest.approx(line.cpu_s)
    assert not STAND_INS.isdisjoint(frame.function for frame in profile.frames)


def test_whether_a_wait_is_parked_is_told_from_its_whole_stack(tmp_path):
    """A loop that receives first thing is idle there. One that has called `work` is at work."""
    job = Job(
        tmp_path,
        "def serve():\n    while True:\n        step()\n"
        "def step():\n    step()\n"
        "def step():\n    work()\n    step()\n"
        "def step():\n    link.recv(1)\n",
    )
    job.main.start(2, "server")
    job.main.search(500)
    for turn in range(300):
        calls = [(f"step{job.random.randrange(99)}", 5) for _ in range(9)]
        calls[4] = calls[4][0], 8 if turn % 3 else 5
        job.main.wait([("serve", 3), *calls, ("step", 10)], 2, thread=2)
    job.main.write(Kind.THREAD_END, "Qqq", 2, 0, 0)
    assert (job.line(10).wait_s, job.line(10).parked_s) == pytest.approx((0.6, 0.2))


def test_folded_recursion_hides_a_function_only_where_it_says_so(job):
    inclusive = Counter()
    for _ in range(2000):
        callers = job.random.choices(["parse", "term"], k=30)
        callers[job.random.randrange(30)] = job.random.choice(["parse", "rare"])
        path = [*((name, 3) for name in callers), ("search", COMPUTES)]
        job.main.sample(path)
        inclusive.update({name for name, _ in path})
    stacks = job.stacks("samples")
    assert any((RECURSIVE_CALLS, 1) in stack for stack in stacks)
    for name, samples in inclusive.items():
        shown = sum(count for stack, count in stacks.items() if name in dict(stack))
        unknown = sum(count for stack, count in stacks.items() if RARE_CALLS in dict(stack))
        assert shown <= samples <= shown + unknown
    assert unknown < 500


@pytest.mark.parametrize("path", [Job.path, Job.path_with_no_recursion])
def test_a_hot_stack_is_whole_though_it_comes_late(job, path):
    for _ in range(3000):
        job.main.sample(path(job))
    hot, slept, leaking = path(job), path(job, SLEEPS), path(job, 9)
    for _ in range(100):
        job.main.sample(hot)
        job.main.sample(path(job))
        job.main.allocate(job.main.name(leaking), MIB // 2)
    stack = job.main.name(slept)
    for wait_ms in (1, 1000, 1000):
        job.main.wait(stack, wait_ms, spool.SAMPLE_STANDING)
    assert job.stacks("samples")[tuple(hot)] >= 90
    assert job.stacks("wait_s")[tuple(slept)] >= 2
    assert job.stacks("memory_at_peak_bytes")[tuple(leaking)] == 50 * MIB


def test_a_job_with_many_different_callers_keeps_them_all(job):
    """As a test suite: each test has lines of its own, and shares its helpers."""
    runner = [(f"run{n}", 1, "/site-packages/runner.py") for n in range(30)]
    helpers = [[(f"helper{kind}_{n}", 3) for n in range(6)] for kind in range(2)]
    paths = [[*runner, (f"test_{n}", 100 + n), *each] for n in range(200) for each in helpers]
    job.main.search(1000)
    for path in paths:
        job.main.sample(path)
    stacks = job.stacks("samples")
    assert [stacks[tuple(frame[:2] for frame in path)] for path in paths] == [1] * 400


def test_an_id_outlasts_its_era_where_the_sampler_keeps_it(job):
    main = job.main
    main.start(2, "sleeper")
    main.allocate(main.name(job.path()), MIB)
    standing, unreported = main.name(job.path(SLEEPS)), main.name(job.path(9))
    main.wait(standing, 1, spool.SAMPLE_STANDING, thread=2)
    main.search(6000)
    main.allocate(unreported, 3 * MIB)
    main.search(6000)
    main.wait(standing, 999, thread=2)
    main.allocate(unreported, -MIB)
    main.allocate(main.name(job.path()), 5 * MIB)
    assert job.line(SLEEPS).wait_s == pytest.approx(1)
    assert job.line(9).memory_at_peak_bytes == 2 * MIB


def test_a_wait_keeps_its_line_while_its_function_is_forgotten(job):
    main = job.main
    main.start(2, "sleeper")
    main.sample([("<module>", 2, "<made>")])
    main.search(500)
    standing = main.name([*job.path(depth=900), ("<module>", 2, "<made>")])
    main.wait(standing, 1, spool.SAMPLE_STANDING, thread=2)
    for number in range(3000):
        main.function(f"made{number}", "<string>")
    main.wait(standing, 999, thread=2)
    assert job.line(2, "<made>").wait_s == pytest.approx(1)


def test_a_stray_wait_or_page_does_not_make_a_stack_hot(job):
    job.main.wait(job.path(), 1)
    job.main.allocate(job.main.name(job.path()), MIB // 2)
    job.main.search(1000)
    assert max(map(len, job.stacks())) == 4


def test_processes_that_all_search_share_one_table(job):
    before = node_count()
    for _ in range(100):
        worker = job.process()
        worker.search(40)
        worker.flush()
        worker.fold.finish(worker.now_ns)
    job.main.search(1)
    assert node_count() - before < 6000
    assert job.line(COMPUTES).samples == 4001


def test_a_pools_time_follows_a_stack_that_turns_out_hot(job):
    main, library = job.main, 0x10000
    main.search(500)
    main.write(Kind.POOLS, "5Q16s", spool.POOLS_LIBRARY, library, 2 * library, 0, 0, b"/libblas.so")
    stack = main.name(job.path(9))
    main.write(Kind.POOLS, "5Q", spool.POOLS_RUNS_IN, stack, library + 8, 0, 0)
    for _ in range(50):
        main.sample(stack, flags=spool.SAMPLE_NATIVE)
        main.write(Kind.POOLS, "5Q", spool.POOLS_CPU, library, 8 * MS, main.now_ns, main.now_ns)
    assert job.line(9).helper_s == pytest.approx(0.4)


def test_a_stack_that_turns_out_hot_goes_on_blocking_its_loop(job):
    main = job.main
    main.sample(job.path(SLEEPS))
    main.search(500)
    stack = main.name(job.path(SLEEPS))
    main.write(Kind.TASKS, "IIQQ", spool.TASKS_WAIT, 1, stack, 0)
    for _ in range(200):
        main.wait(stack, 5)
    assert job.line(SLEEPS).loop_blocked_s == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("file", ["<made {}>", "<string>", "job.py"])
def test_rare_generated_code_shares_one_line_and_hot_code_keeps_its_own(job, file):
    def made(number):
        name = job.file if file == "job.py" else file.format(number)
        return [("serve", 3), ("<module>", 1, "<string>"), (f"made{number}", 100 + number, name)]

    for number in range(6000):
        job.main.sample(made(number))
    job.main.flush()
    for _ in range(100):
        job.main.sample(made(1000))  # which has long been forgotten
    profile = job.profile()
    samples = {line.function: line.samples for line in profile.lines}
    assert len(samples) < (300 if file == "job.py" else 40)
    assert sum(samples.values()) == 6100
    assert samples["made1000"] == 100
    assert samples[RARE_GENERATED_CODE] > 5700
    assert len(job.table.definitions) < 300
    hottest = render(profile, ".txt").decode().split("Hottest")[1].splitlines()[2]
    assert hottest.split("  ")[0] == RARE_GENERATED_CODE


def test_ever_new_thread_names_share_an_entry_but_for_threads_that_last(job):
    main = job.main
    names = map("".join, itertools.product("ghijklmnop", repeat=3))
    for thread, name in enumerate([*names, "late"], 2):
        main.start(thread, name)
        for _ in range(1000 if name == "late" else 1):
            main.sample([("serve", COMPUTES)], thread=thread)
        main.write(Kind.THREAD_END, "Qqq", thread, 0, 0)
    threads = {each.name: each for each in job.profile().threads}
    assert len(threads) == 35
    assert sum(each.count for each in threads.values()) == 1002
    assert sum(each.wall_s for each in threads.values()) == pytest.approx(8)
    assert threads["late"].wall_s > 3.5


def test_a_hexadecimal_id_in_a_threads_name_is_a_number(job):
    names = ["job-9f8e7d6c-5b4a-4392-8170-6f5e4d3c2b1a", "job-deadbeef01", "job-7", "decade-1"]
    for thread, name in enumerate(names, 2):
        job.main.start(thread, name)
    job.main.search(1)
    counts = {each.name: each.count for each in job.profile().threads}
    assert counts == {"MainThread": 1, "job-N": 3, "decade-N": 1}


DEEP_SEARCH = """
    import os, random, signal, sys, time
    sys.setrecursionlimit(2000)
    def search(depth):
        if not depth:
            return sum(range(20_000))  # at the bottom
        if random.random() < 0.5:
            return search(depth - 1)
        return search(depth - 1) + 0
    launcher = os.getppid()
    os.kill(launcher, signal.SIGSTOP)
    try:
        end = time.thread_time() + 1.5
        while time.thread_time() < end:
            search(1000)
    finally:
        os.kill(launcher, signal.SIGCONT)
"""


def test_deep_recursion_loses_no_samples_while_the_launcher_is_stalled(profile_source):
    """Whole, 128 of its stacks would fill the ring."""
    run = profile_source(DEEP_SEARCH)
    assert not [text for text in run.profile["warnings"] if "keep up" in text]
    assert sum(line["samples"] for line in run.profile["lines"]) > 128
    assert max(run.profile["lines"], key=cpu) == run.line("# at the bottom")
    assert RECURSIVE_CALLS in [frame["function"] for frame in run.profile["frames"]]


def test_the_stacks_of_a_few_hundred_tests_are_whole(job):
    hooks = [("call_hook", 5, "/lib/python3/hooks.py"), ("run", 7, "/lib/python3/runner.py")] * 3
    paths = [
        [*hooks, (f"test_{number}", 3), ("helper", outer), ("inner", inner), ("search", COMPUTES)]
        for number in range(240)
        for outer, inner in itertools.product(CALLS[:2], repeat=2)
    ]
    paths.append([*hooks, ("test_that_calls_nothing", 3)])
    for path in paths:
        job.main.sample(path)
    assert job.stacks("samples") == {tuple(frame[:2] for frame in path): 1 for path in paths}


def test_functions_keep_their_totals_where_each_calls_all_of_the_others(job):
    paths = [
        [("serve", 3), (f"stage{stage}", 4), (f"step{step}", 5), ("search", COMPUTES)]
        for stage, step in itertools.product(range(30), repeat=2)
    ]
    for path in paths:
        job.main.sample(path)
    assert job.stacks("samples") == dict.fromkeys(map(tuple, paths), 1)
