"""Waits for a process pool that is mostly idle. To wait for a busy pool is what pools are for."""

from collections import defaultdict

from scaleprof._activity import LineKey
from scaleprof._findings import stalls as shared
from scaleprof._findings.loops import Loops
from scaleprof._findings.stalls import Stall
from scaleprof._job import Job
from scaleprof._landmarks import POOL_WORKER
from scaleprof._model import Finding

# A wait for a subprocess or a thread is of the same kind, and says nothing about the pool.
_POOL_FILES = ("/multiprocessing/pool.py", "/concurrent/futures/", "/joblib/")

_MOST_BUSY_SHARE = 0.6
# With fewer at work than this, the wait is for something else.
_LEAST_AT_WORK = 0.7


def pool_waits(job: Job, loops: Loops) -> list[Finding]:
    in_pool = job.innermost(lambda frame: any(file in frame.file for file in _POOL_FILES))
    waits = [
        stall
        for stall, costs in shared.waits_of_kind(job, "workers")
        if any(in_pool[cost.stack] is not None for cost in costs)
    ]
    waited_s: defaultdict[int, float] = defaultdict(float)
    for stall in waits:
        waited_s[stall.thread] += stall.lost_s

    alike: defaultdict[LineKey, list[tuple[Stall, int, float]]] = defaultdict(list)
    for stall in waits:
        # Several threads that each wait for a task keep a pool busy between them.
        if not job.profile.threads[stall.thread].is_main or not stall.is_serious(job, loops):
            continue
        workers = shared.workers_of(job, stall.thread, POOL_WORKER)
        costs = [cost for thread in workers for cost in job.costs_of[thread]]
        count = sum(job.process_of(thread).count for thread in workers)
        all_waits_s = waited_s[stall.thread]
        size = min(count, round(sum(cost.wall_s for cost in costs) / all_waits_s))
        at_work = sum(map(shared.working_s, costs)) / all_waits_s
        if _LEAST_AT_WORK <= at_work <= _MOST_BUSY_SHARE * size:
            for cost in costs:
                stall.causes[shared.cause_line(job, cost.stack)] += shared.working_s(cost)
            if shared.main_cause([stall]):
                alike[stall.line].append((stall, size, at_work))

    findings = []
    for members in alike.values():
        stalls = [stall for stall, _, _ in members]
        _, size, at_work = max(members, key=lambda member: member[0].lost_s)
        text = (
            f"{shared.subject(job, stalls)} waits {shared.extent(job, stalls)} "
            f"for {size} pool workers, "
            f"of which only {at_work:.1f} work at a time; they spend "
            f"{shared.on_cause(job, stalls)}."
        )
        findings.append(shared.finding("pool_wait", stalls, text))
    return findings
