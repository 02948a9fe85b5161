"""The table of processes stays small, however many come and go, and loses no CPU time."""

import gc
import itertools
import os
import subprocess
import sys
import weakref

import pytest

from scaleprof._ranks import Rank
from scaleprof._record import processes, procfs
from scaleprof._record.border import Border
from scaleprof._record.fold import Fold
from scaleprof._record.gaps import gap_warnings
from scaleprof._record.processes import JobProcess, ProcessTable
from scaleprof._record.roles import identify
from scaleprof._record.sources import Sources
from scaleprof._record.stacks import StackTable


class FakeJob:
    """Its pids are above the kernel's limit, and its clock moves only when it is told to."""

    def __init__(self):
        self.now_s = 0.0
        self.table = ProcessTable(0.0)
        self.stacks = StackTable(Border(), Sources())
        self.pids = itertools.count(5_000_000)
        self.root = self.start(None, "python", "main.py")

    def monotonic(self):
        return self.now_s

    def start(self, parent, *command, role=None, rank=None, cpu_s=0.01, is_sampled=None):
        process = self.table.add(next(self.pids), parent and parent.pid, list(command))
        process.first_seen_s, process.cpu_s = self.now_s, cpu_s
        if rank is not None:
            process.given_rank = Rank(rank, None, None)
        if command[0] == "python" if is_sampled is None else is_sampled:
            process.folds.append(Fold(process.pid, "/", False, self.stacks, process.history))
            process.folds[0].role = role
        return process

    def end(self, *ended, after_s=0.1):
        self.now_s += after_s
        for process in ended:
            self.table.retire(process)
        self.table.refresh(reads_proc=False)

    def entries(self):
        self.table.refresh(everything=True, reads_proc=False)
        return identify(self.table.all)


@pytest.fixture
def job(monkeypatch):
    fake = FakeJob()
    monkeypatch.setattr(processes, "time", fake)
    return fake


def word(number):
    """Roles that differ only in their digits count as one."""
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def distinct_scripts(job, number):
    job.end(job.start(job.root, "python", f"{word(number)}.py"))


def distinct_programs(job, number):
    job.end(job.start(job.root, word(number)))


def distinct_ranks(job, number):
    job.end(job.start(job.root, "python", "task.py", rank=number))


def scripts_under_distinct_programs(job, number):
    shell = job.start(job.root, word(number))
    job.end(job.start(shell, "python", f"{word(number)}.py"), shell)


def calls_of_spawn(job, number):
    job.end(*[job.start(job.root, "python", "-c", "pass", role="rank") for _ in range(2)])
    job.now_s += 0.01


def a_chain_of_forks(job, number):
    last = job.table.all[-1]
    job.start(last, "python", "main.py")
    job.end(*[last] * (last is not job.root))


@pytest.mark.parametrize(
    "step",
    [
        distinct_scripts,
        distinct_programs,
        distinct_ranks,
        scripts_under_distinct_programs,
        calls_of_spawn,
        a_chain_of_forks,
    ],
)
def test_a_longer_run_has_no_more_entries_and_counts_every_process(job, step):
    for number in range(1000):
        step(job, number)
    entries, started = job.entries(), next(job.pids) - job.root.pid
    assert len(entries) <= 50
    assert sum(process.count for process in entries) == started
    assert sum(process.cpu_s for process in entries) == pytest.approx(0.01 * started)
    places = {process: index for index, process in enumerate(entries)}
    assert all(places[each.parent.entry] < places[each] for each in list(entries)[1:])
    gc.collect()
    held = [each for each in gc.get_objects() if isinstance(each, JobProcess)]
    assert sum(each.entry in entries for each in held) <= 2 * len(entries)


@pytest.mark.parametrize("programs", [["python"], ["sh", "python"]])
def test_a_chain_has_one_entry_for_each_of_its_roles(job, programs):
    job.end(after_s=10)
    last = job.root
    for program in programs * 300:
        last = job.start(last, program, "again.py")
        job.end(last)
    assert [process.count for process in job.entries()] == [1] + [300] * len(programs)


def test_the_busiest_and_the_lasting_keep_their_entries_among_many_others(job):
    lasting = job.start(job.root, "server", cpu_s=0.0)
    for number in range(500):
        distinct_scripts(job, number)
        if number == 300:
            job.end(job.start(job.root, "python", "hot.py", cpu_s=0.09), lasting)
    counts = {identity.role: process.count for process, identity in job.entries().items()}
    assert (counts["server"], counts["hot.py"]) == (1, 1)
    assert counts["other process"] == 503 - (len(counts) - 1)


def test_a_pool_of_brief_workers_keeps_its_role_after_many_busier_scripts(job):
    for number in range(100):
        distinct_scripts(job, number)
    for _ in range(100):
        job.end(job.start(job.root, "python", "main.py", role="pool worker", cpu_s=1e-5))
    entries = job.entries()
    assert [each.count for each in entries if entries[each].role == "pool worker"] == [100]


def test_all_ranks_of_a_wide_job_are_listed_after_a_long_last_step(job):
    ranks = [job.start(job.root, "python", "train.py", rank=number) for number in range(100)]
    job.end(after_s=5)
    job.end(*ranks)
    job.end(after_s=1000)
    assert [each.rank for each in job.entries().values()] == [None, *range(100)]


def test_ranks_keep_their_numbers_over_many_calls_of_spawn(job):
    for _ in range(50):
        ranks = [job.start(job.root, "python", role="rank", cpu_s=n + 1.0) for n in range(3)]
        for rank in ranks:
            job.end(rank)
        job.now_s += 0.01
    entries = job.entries()
    for number in range(3):
        own = [process for process in entries if entries[process].rank == number]
        assert sum(process.count for process in own) == 50
        assert sum(process.cpu_s for process in own) == 50 * (number + 1)


def test_the_child_of_a_rank_does_not_become_one_when_the_rank_is_merged_away(job):
    job.end(after_s=10)
    rank = job.start(job.root, "python", "task.py", rank=7000, cpu_s=0.001)
    daemon = job.start(rank, "python", "daemon.py")
    job.end(rank)
    for number in range(200):
        distinct_scripts(job, number)
    entries = job.entries()
    assert rank not in entries or entries[rank].role == "other process"
    assert entries[daemon][:2] == ("daemon.py", None)


def test_a_warning_counts_the_processes_of_shared_entries(job):
    for number in range(300):
        job.end(job.start(job.root, word(number)))
        job.end(job.start(job.root, "python", "-I", f"{word(number)}.py", is_sampled=False))
        job.table.all[-1].cpu_s = 0.1
    warnings = gap_warnings(list(job.entries()), 0.0, 33.0)
    assert [each for each in warnings if "and 299 more were not profiled: only Python" in each]


def test_a_deep_chain_of_live_processes_is_identified(job):
    for _ in range(3000):
        job.start(job.table.all[-1], "sh")
    last = job.start(job.table.all[-1], "python", "deep.py")
    assert job.entries()[last].role == "deep.py"


def test_processes_that_only_announce_themselves_are_not_each_others_children():
    table = ProcessTable()
    workers = [table.add(5_000_000 + n, 1, ["python"], is_announced=True) for n in range(2)]
    assert [worker.parent for worker in workers] == [None, None]


def test_the_folds_of_a_process_that_keeps_calling_exec_are_joined(job):
    first = weakref.ref(job.root.folds[0])
    for _ in range(100):
        job.table.make_room_for_a_fold(job.root)
        job.root.folds.append(Fold(job.root.pid, "/", False, job.stacks, job.root.history))
    assert len(job.root.folds) <= 8
    assert job.root.folds[0] is first()


def test_a_huge_command_is_cut_between_words(job):
    command = job.start(job.root, "ld", *(f"--token={n:040}" for n in range(50_000))).command
    assert len(" ".join(command)) < 17_000
    assert command[-1] == "..."
    assert {len(each) for each in command[1:-1]} == {48}


def test_a_child_that_nobody_waits_for_is_retired():
    table = ProcessTable()
    with subprocess.Popen([sys.executable, "-S", "-c", "pass"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        process = table.add(child.pid, os.getpid(), ["python"])
        table.refresh(everything=True)
        assert table.find_ended() == [process]


def test_a_new_process_under_a_known_pid_is_told_from_the_old_one():
    table = ProcessTable()
    process = table.add(os.getpid(), os.getppid(), ["python"])
    assert table.former_owner_of(os.getpid()) is None
    process.started_ticks = procfs.stat(os.getpid()).started_ticks - 1
    assert table.former_owner_of(os.getpid()) is process
    table.refresh(everything=True)
    assert (process.cpu_s, table.find_ended()) == (None, [process])


def test_a_program_that_execs_itself_again_and_again(profile_source):
    run = profile_source("""
        import os, sys, time
        left = int(sys.argv[1]) if sys.argv[1:] else 20
        time.sleep(0.03)  # nap
        if left:
            os.execv(sys.executable, [sys.executable, sys.argv[0], str(left - 1)])
    """)
    assert (run.returncode, len(run.profile["processes"])) == (0, 1)
    mains = [thread for thread in run.profile["threads"] if thread["is_main"]]
    assert len(mains) <= 8
    assert sum(thread["count"] for thread in mains) == 21
