"""Await time by line, idle loops and blocked loops, in real programs that time their own awaits."""

import importlib.util
import json

import pytest
from helpers import SPIN, cpu, script

from scaleprof._findings.blocked_loop import blocked_loops
from scaleprof._job import Job
from scaleprof._model import Frame, Profile, Stack, StackCost, ThreadGroup
from scaleprof._profile_json import load_profile

HAS_UVLOOP = importlib.util.find_spec("uvloop") is not None
UVLOOP = pytest.param("uvloop", marks=pytest.mark.skipif(not HAS_UVLOOP, reason="needs uvloop"))
on_both_loops = pytest.mark.parametrize("runner", ["asyncio", UVLOOP])

# `with timed("x"): await …` is the one line that holds the marker `timed("x")`.
TIMED = script(
    """
    import asyncio, atexit, collections, json, threading, time

    truth = collections.Counter()
    atexit.register(lambda: print(json.dumps(truth)))

    class timed:
        def __init__(self, name): self.name = name
        def __enter__(self): self.start = time.perf_counter()
        def __exit__(self, *_): truth[self.name] += time.perf_counter() - self.start
    """
)


def assert_true_awaits(run, count, tolerance=0.1):
    assert run.returncode == 0, run.stderr
    truth = json.loads(run.stdout)
    assert len(truth) == count
    found = {name: run.line(f'timed("{name}")')["await_s"] for name in truth}
    assert found == pytest.approx(truth, rel=tolerance)


def awaited_lines(run):
    rows = run.profile["lines"]
    return {row["source"].strip(): row["await_s"] for row in rows if row["await_s"]}


def saved(run):
    return load_profile(str(run.folder / "scaleprof.json"))


def findings(run):
    found = [finding for finding in saved(run).findings if finding.kind == "loop_blocked"]
    source = (run.folder / "script.py").read_text().split("\n")
    return {source[finding.line - 1].rpartition("# ")[2]: finding for finding in found}


EVERY_KIND_OF_AWAIT = """
    import contextlib, sys, types
    LONG = 2

    async def inner():
        with timed("nested"): await asyncio.sleep(LONG)

    async def nested(depth):
        await (nested(depth - 1) if depth else inner())

    async def numbers():
        for number in range(10):
            with timed("async generator"): await asyncio.sleep(LONG / 10)
            yield number

    async def iterates():
        async for _ in numbers(): pass

    async def one_number():
        with timed("anext"): await asyncio.sleep(LONG)
        yield 1

    async def takes_next():
        await anext(one_number(), None)

    @contextlib.asynccontextmanager
    async def resource():
        with timed("enter"): await asyncio.sleep(LONG)
        yield

    async def enters():
        async with resource(): pass

    async def closes_slowly():
        try: yield
        finally:
            with timed("close"): await asyncio.sleep(LONG)

    async def closes():
        generator = closes_slowly()
        await anext(generator)
        await generator.aclose()

    class ByGenerator:
        def __await__(self):
            with timed("generator"): yield from asyncio.sleep(LONG).__await__()

    class ByWrapper:
        def __await__(self): return self.wait().__await__()
        async def wait(self):
            with timed("wrapper"): await asyncio.sleep(LONG)

    async def awaits(awaitable):
        await awaitable

    def futures():
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        loop.call_later(LONG, future.set_result, None)
        future._asyncio_future_blocking = True
        yield future  # not awaited: only iterated over

    @types.coroutine
    def bare_yield():
        for future in futures():
            with timed("bare yield"): yield future

    async def times_out():
        with contextlib.suppress(asyncio.TimeoutError):
            with timed("wait_for"): await asyncio.wait_for(asyncio.Event().wait(), LONG)

    async def in_thread():
        with timed("to_thread"): await asyncio.to_thread(time.sleep, LONG)

    async def member():
        with timed("member"): await asyncio.sleep(LONG)

    async def group():
        if sys.version_info < (3, 11):
            return await asyncio.gather(member(), member())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(member()), tasks.create_task(member())

    async def main():
        kinds = nested(5), iterates(), takes_next(), enters(), closes(), times_out(), group()
        odd = map(awaits, (ByGenerator(), ByWrapper(), bare_yield()))
        with timed("gather"): await asyncio.gather(*kinds, *odd, in_thread())
"""


@pytest.mark.timing
@on_both_loops
def test_each_kind_of_await_is_charged_to_its_innermost_line(profile_source, runner):
    start = f"import {runner}\n{runner}.run(main())  # starts"
    run = profile_source(script(TIMED, EVERY_KIND_OF_AWAIT, start))

    assert_true_awaits(run, count=12)
    assert not any("only iterated over" in line for line in awaited_lines(run))
    profile = saved(run)
    leaves = (profile.frames[profile.stacks[cost.stack].frame] for cost in awaiting_stacks(run))
    assert "sleep" in {frame.function for frame in leaves}  # library calls are not folded away
    idle = run.line("# starts")
    assert idle["parked_s"] > 1.2
    assert idle["wait_s"] - idle["parked_s"] < 0.3 * idle["wait_s"]
    assert not findings(run)


@pytest.mark.timing
def test_each_kind_of_task_counts(profile_source):
    source = """
        import sys

        class Named(asyncio.Task):
            pass

        class Hashed(asyncio.Task):
            def __hash__(self): return 7

        async def subclass():
            with timed("subclass"): await asyncio.sleep(2)
        async def own_hash():
            with timed("own hash"): await asyncio.sleep(2)
        async def pure():
            with timed("pure"): await asyncio.sleep(2)
        async def pure_with_dict():
            with timed("with a dict"): await asyncio.sleep(2)
        async def eager():
            with timed("eager"): await asyncio.sleep(2)

        async def main():
            loop = asyncio.get_running_loop()
            options = {"eager_start": True} if sys.version_info >= (3, 12) else {}
            tasks = [Named(subclass()), Hashed(own_hash()), asyncio.tasks._PyTask(pure())]
            tasks.append(asyncio.Task(eager(), loop=loop, **options))
            tasks.append(asyncio.tasks._PyTask(pure_with_dict()))
            vars(tasks[-1])["note"] = 1
            await asyncio.wait(tasks)

        asyncio.run(main())
    """
    assert_true_awaits(profile_source(script(TIMED, source)), count=5)


@pytest.mark.timing
@on_both_loops
def test_only_suspended_tasks_of_running_loops_count(profile_source, runner):
    source = f"""
        import multiprocessing, {runner}

        async def left_behind():
            await asyncio.sleep(100)  # left behind

        async def brief():
            await asyncio.sleep(0)  # finished

        async def not_started():
            await brief()  # not started

        async def in_thread():
            with timed("thread"): await asyncio.sleep(2)

        async def main():
            done = [asyncio.create_task(brief()) for _ in range(5)]
            await asyncio.wait(done)
            waiting = asyncio.create_task(not_started())
            time.sleep(0.5)  # running
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1])
            other = asyncio.create_task(forked_over())
            await asyncio.sleep(0)
            child.start()
            await other
            child.join()

        async def forked_over():
            with timed("parent"): await asyncio.sleep(1.5)

        loops = [{runner}.new_event_loop() for _ in range(3)]
        kept = [loop.create_task(left_behind()) for loop in loops[:2]]
        for loop in loops[:2]:
            loop.run_until_complete(brief())
        loops[0].close()
        thread = threading.Thread(target={runner}.run, args=[in_thread()], name="other")
        thread.start()
        loops[2].run_until_complete(main())  # starts
        thread.join()
    """
    run = profile_source(script(TIMED, source))

    assert_true_awaits(run, count=2)
    for marker in ("# left behind", "# finished", "# not started", "# running"):
        assert sum(s for line, s in awaited_lines(run).items() if marker in line) < 0.2, marker
    assert run.line("# starts")["parked_s"] > 1
    threads = run.profile["threads"]
    awaits = {threads[cost.thread]["name"] for cost in awaiting_stacks(run)}
    assert awaits == {"MainThread", "other"}
    assert {threads[cost.thread]["process"] for cost in awaiting_stacks(run)} == {0}


def awaiting_stacks(run):
    return [cost for cost in saved(run).stack_costs if cost.await_s]


@pytest.mark.timing
def test_a_rare_task_among_ten_thousand_gets_its_own_figure(profile_source):
    source = """
        async def common(end):
            with timed("common"): await end.wait()
        async def fewer(end):
            with timed("fewer"): await end.wait()
        async def rare(end):
            with timed("rare"): await end.wait()

        async def main():
            end = asyncio.Event()
            kinds = [fewer if n % 50 == 0 else rare if n == 7777 else common for n in range(10_000)]
            tasks = [asyncio.create_task(kind(end)) for kind in kinds]
            with timed("main"): await asyncio.sleep(4)
            end.set()
            await asyncio.wait(tasks)

        asyncio.run(main())
    """
    assert_true_awaits(profile_source(script(TIMED, source)), count=4, tolerance=0.15)


@pytest.mark.timing
def test_finished_tasks_that_are_kept_do_not_hide_a_later_one(profile_source):
    source = """
        async def later():
            with timed("later"): await asyncio.sleep(2)

        async def main():
            kept = [asyncio.create_task(asyncio.sleep(0)) for _ in range(3000)]
            await asyncio.wait(kept)
            await asyncio.sleep(0.5)
            await asyncio.create_task(later())

        asyncio.run(main())
    """
    assert_true_awaits(profile_source(script(TIMED, source)), count=1, tolerance=0.5)


@pytest.mark.timing
@on_both_loops
def test_churn_gives_only_stacks_that_exist(profile_source, runner):
    source = f"""
        import {runner}

        async def left_leaf():
            with timed("left"): await asyncio.sleep(0)
        async def right_leaf():
            with timed("right"): await asyncio.sleep(0.001)
        async def left():
            for _ in range(3): await left_leaf()
        async def right():
            for _ in range(2): await right_leaf()

        async def main():
            end = time.monotonic() + 3
            while time.monotonic() < end:
                tasks = [asyncio.create_task(kind()) for kind in (left, right) * 100]
                await asyncio.gather(*tasks)

        {runner}.run(main())
    """
    run = profile_source(script(TIMED, source))

    assert_true_awaits(run, count=2, tolerance=0.4)
    profile = saved(run)
    for cost in awaiting_stacks(run):
        names, index = [], cost.stack
        while index is not None:
            frame = profile.frames[profile.stacks[index].frame]
            names += [frame.function] if frame.is_user_code else []
            index = profile.stacks[index].caller
        assert names in (
            ["main"],
            ["left"],
            ["right"],
            ["left_leaf", "left"],
            ["right_leaf", "right"],
        )


@pytest.mark.timing
@on_both_loops
def test_findings_name_the_lines_that_block_the_loop_and_no_others(profile_source, runner):
    source = f"""
        import asyncio, socket, {runner}

        def crunch(seconds):
            end = time.thread_time() + seconds
            while time.thread_time() < end: sum(range(3000))  # long steps

        async def main():
            for _ in range(3):
                crunch(0.2)
                await asyncio.sleep(0.01)
            for _ in range(60):
                time.sleep(0.01)  # brief sleeps
                await asyncio.sleep(0.002)
            for _ in range(300):
                spin(0.002)
                await asyncio.sleep(0)
            asyncio.get_running_loop().call_soon(callback)
            await asyncio.sleep(0.3)

        def callback():
            ours, theirs = socket.socketpair()
            ours.settimeout(0.5)
            try: ours.recv(1)  # blocking read
            except TimeoutError: pass

        spin(0.3)
        time.sleep(0.3)  # before
        {runner}.run(main())
        time.sleep(0.3)  # after
    """
    run = profile_source(script(SPIN, source))

    found = findings(run)
    assert set(found) == {"long steps", "brief sleeps", "blocking read"}
    assert found["long steps"].lost_s == pytest.approx(0.6, rel=0.25)
    assert "computes" in found["long steps"].text
    assert "await asyncio.sleep" in found["brief sleeps"].text
    assert "I/O" in found["blocking read"].text
    assert cpu(run.line("# spinning")) > 0.7
    assert (run.line("# spinning").get("loop_blocked_s") or 0) < 0.05
    assert not run.line("# before").get("loop_blocked_s")
    assert not run.line("# after").get("loop_blocked_s")


@pytest.mark.timing
@on_both_loops
def test_blocks_are_measured_by_their_length(profile_source, runner):
    source = f"""
        import asyncio, {runner}

        async def main():
            time.sleep(0.3)  # once
            for _ in range(15):
                await asyncio.sleep(0.02)
                time.sleep(0.03)  # often
                await asyncio.sleep(0.02)
                spin(0.035)
            asyncio.get_running_loop().call_soon(time.sleep, 0.4)
            await asyncio.sleep(0.5)

        {runner}.run(main())  # built-in
    """
    run = profile_source(script(SPIN, source))

    assert set(findings(run)) <= {"once", "often", "spinning", "built-in"}
    assert run.line("# once")["longest_block_s"] == pytest.approx(0.3, abs=0.08)
    assert run.line("# built-in")["longest_block_s"] == pytest.approx(0.4, abs=0.08)
    assert run.line("# built-in")["loop_blocked_s"] == pytest.approx(0.4, abs=0.08)
    for marker in ("# often", "# spinning"):
        assert run.line(marker)["long_blocks_s"] > 0.15
        assert 0.015 < run.line(marker)["longest_block_s"] < 0.15


def hour_long_server(*blocks):
    """Each line has its blocked time, the part in long blocks, and the longest."""
    costs = [
        StackCost(
            thread=0,
            stack=n,
            wait_s=s,
            loop_blocked_s=s,
            long_blocks_s=long_s,
            longest_block_s=most_s,
        )
        for n, (s, long_s, most_s) in enumerate(blocks)
    ]
    count = len(blocks) + 1
    return Profile(
        command=[],
        elapsed_s=3600.0,
        lines=[],
        threads=[ThreadGroup(process=0, name="MainThread", is_main=True)],
        frames=[Frame(file="/app.py", line=n + 1, function="f") for n in range(count)],
        stacks=[Stack(frame=n) for n in range(count)],
        stack_costs=[*costs, StackCost(thread=0, stack=count - 1, wait_s=3600.0, parked_s=3600.0)],
    )


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        ([(0.8, 0.8, 0.79)], "for 0.8 s (in one stretch)"),
        ([(0.6, 0.5, 0.03)], "for 0.6 s (up to about 30 ms at a time)"),
        ([(0.04, 0.04, 0.8)] * 20, "for 40 ms (as part of a block of 0.8 s)"),
        ([(400.0, 0.0, None)], "for 400.0 s (10% of its thread's time)"),
        ([(5.0, 0.03, 0.03)], None),
        ([(0.05, 0.05, 0.05)], None),
    ],
)
def test_idle_time_hides_no_long_block_and_brief_ones_are_healthy(blocks, words):
    found = blocked_loops(Job(hour_long_server(*blocks)))
    assert [words in finding.text for finding in found] == ([True] if words else [])


@on_both_loops
def test_a_loop_in_a_thread_is_blocked_by_an_event_but_not_by_idling(profile_source, runner):
    source = f"""
        import asyncio, threading, time, {runner}

        async def waits():
            threading.Event().wait(0.4)  # wrong event

        loop = {runner}.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(waits(), loop).result()
        time.sleep(0.5)
    """
    assert set(findings(profile_source(source))) == {"wrong event"}


def test_a_notebook_cell_does_not_block_its_kernel_but_its_tasks_can(profile_source, write_script):
    write_script("async def run_cell(cell):\n    await cell()", "site-packages/IPython/shell.py")
    source = """
        import asyncio, os, sys, time
        sys.path.insert(0, os.path.abspath("site-packages/IPython"))
        import shell

        async def task():
            time.sleep(0.4)  # in a task

        async def cell():
            time.sleep(0.4)  # in the cell
            await asyncio.create_task(task())

        asyncio.run(shell.run_cell(cell))
    """
    assert set(findings(profile_source(source))) == {"in a task"}


@pytest.mark.timing
def test_a_module_that_is_imported_in_the_loop_does_not_block_it(profile_source, write_script):
    write_script("import time; time.sleep(0.3)", "app.py")
    run = profile_source("import asyncio\nasync def serve(): import app\nasyncio.run(serve())")
    assert run.line("sleep", "app.py")["wait_s"] > 0.25
    assert run.profile["findings"] == []


def test_a_program_without_a_loop_has_no_await_figures(profile_source):
    source = """
        import sys, time
        assert "asyncio" not in sys.modules and "_asyncio" not in sys.modules
        import asyncio
        assert asyncio._get_running_loop() is None and not asyncio.all_tasks(object())
        time.sleep(0.3)  # sleeps
    """
    run = profile_source(source)

    assert run.returncode == 0, run.stderr
    assert run.line("# sleeps")["await_s"] is None
    assert not run.line("# sleeps").get("parked_s")
