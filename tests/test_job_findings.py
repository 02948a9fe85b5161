"""Findings that join a wait to its cause, on made-up jobs whose truth is known."""

import pytest
from profiles import JobBuilder, idling_profile, ranks_profile

from scaleprof._findings import find_all

LOOP = """\
def train():
    prepare()
    for batch in loader:
        step(batch)
    for batch in validation:
        check(batch)
"""
FORK = "multiprocessing/process.py:_bootstrap"
FETCH = "torch/utils/data/_utils/fetch.py:fetch"
NEXT = "torch/utils/data/dataloader.py:__next__"
BACKWARD = "torch/autograd/graph.py:_engine_run_backward"


def texts(profile):
    return [finding.text for finding in find_all(profile)]


def places(profile):
    return [(each.kind, each.line, each.cause and each.cause.line) for each in find_all(profile)]


def loading_job(wait_s=7.0, step_s=3.0, source=LOOP, **fields):
    job = JobBuilder(source)
    main = job.process("main", **fields)
    job.spend(main, 2, python_s=10.0)
    job.spend(main, 3, NEXT, waits=("loader", wait_s))
    job.spend(main, 4, python_s=step_s)
    return job, main


def add_worker(job, main, *frames, busy_s=10.0, parked_s=10.0, **fields):
    worker = job.process("DataLoader worker", main, **fields)
    job.spend(worker, *frames, python_s=busy_s)
    job.spend(worker, "queue.py:get", wait_s=parked_s, parked_s=parked_s)
    return worker


def test_a_loader_wait_is_a_share_of_its_loop_and_names_the_workers_line():
    job, main = loading_job()
    add_worker(job, main, FETCH, 131)
    assert texts(job.finished()) == [
        "train.py:3 waits 70% of the loop for DataLoader workers; they spend it on train.py:131."
    ]
    assert places(job.profile) == [("loader_wait", 3, 131)]


@pytest.mark.parametrize("source", ["", "def broken(", "def f():\n  pass\n  for b in c: yield b"])
def test_with_no_loop_in_sight_the_share_is_the_threads(source):
    job, main = loading_job(source=source)
    add_worker(job, main, 131)
    assert "waits 35% of its thread's time" in texts(job.finished())[0]


def test_a_loader_that_keeps_up_is_no_finding():
    job, main = loading_job(wait_s=2.5, step_s=10.0)
    add_worker(job, main, 131)
    assert texts(job.finished()) == []


def test_forked_workers_of_another_loader_are_not_blamed():
    job, main = loading_job()
    add_worker(job, main, 3, FORK, 131)
    add_worker(job, main, 5, FORK, 200, busy_s=50.0)
    assert places(job.finished()) == [("loader_wait", 3, 131)]


@pytest.mark.parametrize("target", ["a", "self.a", "a: Iterator", 'a["train"]'])
def test_workers_are_matched_to_next_by_the_name_of_their_iterator(target):
    source = f"{target} = iter(one)\nb = iter(other)\nx = next({target.split(':')[0]})\nstep(x)"
    source += "\nx = next(iter(third))"
    job, main = loading_job(source=source)
    add_worker(job, main, 1, FORK, 131)
    for other_line in (2, 5):
        add_worker(job, main, other_line, FORK, 200, busy_s=50.0)
    assert places(job.finished()) == [("loader_wait", 3, 131)]


def test_of_two_loaders_in_one_function_the_one_that_is_waited_for_is_blamed():
    job = JobBuilder(LOOP)
    main = job.process("main")
    for call, wait_s, cause, busy_s in ((20, 0.5, 200, 50.0), (21, 9.0, 131, 10.0)):
        job.spend(main, call, 3, NEXT, waits=("loader", wait_s))
        add_worker(job, main, call, 3, FORK, cause, busy_s=busy_s)
    assert places(job.finished()) == [("loader_wait", 3, 131)]


@pytest.mark.parametrize("inner", ["<brief library calls>", "<frozen importlib._bootstrap>"])
def test_a_cause_is_a_line_that_can_be_looked_up(inner):
    job, main = loading_job()
    add_worker(job, main, FORK, "images/__init__.py:load", f"{inner}:inner")
    add_worker(job, main, f"{inner}:inner", busy_s=30.0)
    for frame in job.profile.frames:
        frame.file = inner if frame.function == "inner" else frame.file
    assert texts(job.finished())[0].endswith("they spend 25% of it on images/__init__.py:1.")


def test_workers_of_a_namesake_on_another_host_are_not_blamed():
    job, main = loading_job(host="a")
    namesake = job.process("main", host="b", pid=100)
    add_worker(job, namesake, 200, busy_s=50.0, host="b")
    add_worker(job, main, 131, host="a")
    assert places(job.finished()) == [("loader_wait", 3, 131)]


def test_starting_workers_once_is_no_fault_and_every_epoch_is():
    job, main = loading_job(wait_s=3.0)
    worker = add_worker(job, main, 131, busy_s=0.1, parked_s=12.0)
    job.spend(worker, 1, python_s=2.9, import_cpu_s=2.9)
    assert texts(job.finished()) == []

    job, main = loading_job(wait_s=30.0)
    worker = add_worker(job, main, 131, busy_s=0.1, count=10)
    job.spend(worker, 1, python_s=29.0, import_cpu_s=29.0)
    assert places(job.finished()) == [("loader_wait", 3, 1)]
    assert "persistent_workers=True" in texts(job.profile)[0]


@pytest.mark.parametrize(
    ("pinning_s", "words"), [(0.1, "; they spend"), (9.0, "pin-memory thread")]
)
def test_the_busier_of_workers_and_pin_memory_thread_is_the_cause(pinning_s, words):
    job, main = loading_job()
    add_worker(job, main, 131, busy_s=5.0)
    pinner, loop = job.thread(main, "pinner"), "torch/utils/data/_utils/pin_memory.py:loop"
    job.spend(pinner, loop, 77, native_s=pinning_s)
    job.spend(pinner, loop, "queue.py:get", wait_s=10 - pinning_s, parked_s=10 - pinning_s)
    assert words in texts(job.finished())[0]
    assert places(job.profile)[0][2] == (77 if pinning_s > 1 else 131)


def test_idle_or_unseen_workers_are_given_no_line():
    job, main = loading_job()
    assert "not profiled" in texts(job.finished())[0]
    add_worker(job, main, 131, busy_s=0.2)
    assert "mostly idle" in texts(job.finished())[0]
    assert places(job.profile) == [("loader_wait", 3, None)]


def test_a_loader_with_no_workers():
    job = JobBuilder(LOOP)
    main = job.process("main")
    job.spend(main, 3, NEXT, FETCH, 131, python_s=6.0)
    job.spend(main, 4, python_s=4.0)
    assert places(job.finished()) == [("loader_wait", 3, 131)]
    assert "60% of the loop for a DataLoader with no workers" in texts(job.profile)[0]


@pytest.mark.parametrize(("busy_workers", "expected"), [(4, []), (1, [("pool_wait", 2, 50)])])
def test_only_a_mostly_idle_pool_is_a_finding(busy_workers, expected):
    job = JobBuilder()
    main = job.process("main")
    job.spend(main, 2, "multiprocessing/pool.py:get", waits=("workers", 10.0))
    job.spend(main, 3, "subprocess.py:run", waits=("workers", 20.0))
    for index in range(4):
        worker = job.process("pool worker", main)
        fields = {"python_s": 10.0} if index < busy_workers else {"wait_s": 10.0, "parked_s": 10.0}
        job.spend(worker, 50, **fields)
    assert places(job.finished()) == expected


@pytest.mark.parametrize(
    ("count", "slow", "start"),
    [
        (
            2,
            [1],
            "rank 0 waits at train.py:3 for rank 1, which is on train.py:2; the wait takes 31%",
        ),
        (256, [17], "ranks 0-16, 18-255 wait at train.py:3 for rank 17, which is on train.py:2"),
        (8, [2, 3], "ranks 0-1, 4-7 wait at train.py:3 for ranks 2-3, which are on train.py:2"),
    ],
)
def test_stragglers(count, slow, start):
    (finding,) = find_all(ranks_profile(count, slow))
    assert finding.text.startswith(start)
    assert (finding.kind, finding.line, finding.cause.line) == ("straggler", 3, 2)
    assert finding.lost_s == pytest.approx(4.0 * (count - len(slow)))


def test_even_or_nearly_even_ranks_are_no_finding():
    assert texts(ranks_profile(4, slow=[0, 1, 2, 3])) == []
    assert texts(ranks_profile(4, extra_s=0.42)) == []


def two_ranks():
    job = JobBuilder()
    return job, job.process("rank", rank=0), job.process("rank", rank=1)


@pytest.mark.parametrize(("slow_line", "expected"), [(1, []), (2, [("straggler", 3, 2)])])
def test_a_modest_wait_counts_only_if_one_line_stands_out(slow_line, expected):
    job, first, second = two_ranks()
    for rank in (first, second):
        job.spend(rank, 1, python_s=9.0)
    job.spend(second, slow_line, python_s=1.0)
    job.spend(first, 3, waits=("collective", 1.0))
    assert places(job.finished()) == expected


@pytest.mark.parametrize(
    ("frames", "fields"),
    [
        ([3], {"native_s": 5.0, "waits_for": "collective"}),  # MPI spins
        ([3], {"native_s": 5.0, "waits_for": "device"}),  # as CUDA does behind NCCL
        ([3, BACKWARD], {"wait_s": 5.0}),
    ],
)
def test_ways_of_waiting_for_a_rank_that_sleeps(frames, fields):
    job, first, second = two_ranks()
    job.spend(first, *frames, **fields)
    job.spend(second, 2, waits=("sleep", 5.0))
    assert places(job.finished()) == [("straggler", 3, 2)]


def test_each_wait_gets_the_slow_line_that_comes_before_it():
    job, first, second = two_ranks()
    for slow_line, seconds in ((10, 4.0), (20, 4.2)):
        job.spend(second, slow_line, python_s=seconds)
        job.spend(first, slow_line + 1, waits=("collective", 8.2 - seconds))
    assert places(job.finished()) == [("straggler", 11, 10), ("straggler", 21, 20)]


def test_extra_work_that_a_crowded_machine_stretches_keeps_its_own_wait():
    job, first, second = two_ranks()
    job.spend(second, 10, waits=("sleep", 4.0))
    job.spend(first, 11, waits=("collective", 4.0))
    job.spend(second, 20, python_s=3.0, waits=("core", 5.0))
    job.spend(first, 21, waits=("collective", 8.0))
    assert places(job.finished()) == [("straggler", 21, 20), ("straggler", 11, 10)]


def test_ranks_that_take_turns_at_being_slow():
    job, first, second = two_ranks()
    for slow, waiter, line in ((first, second, 10), (second, first, 20)):
        job.spend(slow, line, python_s=4.0)
        job.spend(waiter, line + 1, waits=("collective", 4.0))
    assert places(job.finished()) == [("straggler", 11, 10), ("straggler", 21, 20)]


@pytest.mark.parametrize(
    "lateness", [{"python_s": 5.0, "import_cpu_s": 5.0}, {"waits": ("core", 5.0)}]
)
def test_imports_and_a_crowded_machine_make_no_straggler(lateness):
    job, first, second = two_ranks()
    job.spend(first, 3, waits=("collective", 5.0))
    job.spend(second, 2, **lateness)
    assert texts(job.finished()) == []


def test_device_findings_come_first_and_the_rest_by_seconds_lost():
    job, first, second = two_ranks()
    job.spend(first, 3, waits=("collective", 50.0))
    job.spend(second, 2, NEXT, waits=("loader", 60.0))
    add_worker(job, second, 131, busy_s=60.0)
    profile, idling = job.finished(), idling_profile()
    profile.lines += idling.lines
    profile.devices = idling.devices
    kinds = list(dict.fromkeys(finding.kind for finding in find_all(profile)))
    assert kinds == ["device_idle", "loader_wait", "straggler"]
    assert any(text.startswith("train.py:2 on rank 1 waits") for text in texts(profile))
