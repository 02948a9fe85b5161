"""Lines that keep an event loop from its tasks, by a blocking call or by computing for long."""

from collections import defaultdict
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._findings import LEAST_LOST_S
from scaleprof._findings.naming import place_name
from scaleprof._job import Job
from scaleprof._model import Cost, Finding

# asyncio's debug mode calls a callback slow from 0.1 s. The observer sees a little less of one.
_SLOW_BLOCK_S = 0.085
_LEAST_SHARE_OF_THREAD = 0.02
_MOST_FINDINGS = 3

_IN_A_THREAD = "move the call to `asyncio.to_thread`"
_WAITS = {
    "sleep": ("sleeps", "use `await asyncio.sleep`"),
    "io": ("waits for I/O", f"use an asynchronous library, or {_IN_A_THREAD}"),
    "lock": ("waits for a lock", "use asyncio's own locks and events"),
    "queue": ("waits on a queue", f"use `asyncio.Queue`, or {_IN_A_THREAD}"),
    "workers": ("waits for another thread or process", f"await the result, or {_IN_A_THREAD}"),
}
_OTHER_WAIT = "waits in a blocking call", _IN_A_THREAD
_COMPUTING = "computes with no `await`", "run it in an executor, or `await` in between"


class _Blocker(NamedTuple):
    line: LineKey
    thread: int
    cost: Cost

    @property
    def lost_s(self) -> float:
        return self.cost.loop_blocked_s or 0.0

    @property
    def longest_s(self) -> float:
        return self.cost.longest_block_s or 0.0


def blocked_loops(job: Job) -> list[Finding]:
    profile = job.profile
    by_thread: defaultdict[LineKey, defaultdict[int, Cost]] = defaultdict(lambda: defaultdict(Cost))
    for cost in profile.stack_costs:
        if cost.loop_blocked_s:
            by_thread[job.charged_line(cost.stack)][cost.thread].add(cost)

    # Loops run side by side, so the seconds of the worst are what the job loses.
    worst = [
        _Blocker(line, *max(costs.items(), key=lambda item: item[1].loop_blocked_s or 0.0))
        for line, costs in by_thread.items()
    ]
    worst.sort(key=lambda blocker: -blocker.lost_s)
    chosen: list[_Blocker] = []
    for blocker in worst:
        # One block can be spread thinly over many lines. The first of them stands for the rest.
        is_longest = all(blocker.longest_s > each.longest_s for each in chosen)
        if _is_serious(job, blocker) or (is_longest and blocker.longest_s >= LEAST_LOST_S):
            chosen.append(blocker)
    return [_finding(job, blocker) for blocker in chosen[:_MOST_FINDINGS]]


def _is_serious(job: Job, blocker: _Blocker) -> bool:
    """Every task that is due waits out a block, however idle the loop is at other times."""
    if min(blocker.longest_s, blocker.lost_s) >= _SLOW_BLOCK_S:
        return True
    if (blocker.cost.long_blocks_s or 0.0) >= LEAST_LOST_S:
        return True
    # Blocks too brief to hold anyone up matter only by what they take of the loop's time.
    least_s = max(LEAST_LOST_S, _LEAST_SHARE_OF_THREAD * job.steady_wall_of[blocker.thread])
    return blocker.lost_s >= least_s


def _finding(job: Job, blocker: _Blocker) -> Finding:
    (file, line), lost_s = blocker.line, blocker.lost_s
    if blocker.longest_s > 1.2 * lost_s:
        extent = f"as part of a block of {_length(blocker.longest_s)}"
    elif blocker.longest_s >= 0.8 * lost_s:
        extent = "in one stretch"
    elif (blocker.cost.long_blocks_s or 0.0) >= min(LEAST_LOST_S, lost_s / 4):
        extent = f"up to about {_length(blocker.longest_s)} at a time"
    else:
        extent = f"{lost_s / max(lost_s, job.wall_of[blocker.thread]):.0%} of its thread's time"
    cause, remedy = _cause_and_remedy(blocker.cost)
    text = (
        f"{place_name(job.profile, file, line)} blocks the event loop for {_length(lost_s)} "
        f"({extent}): no other task runs while it {cause}. To free the loop, {remedy}."
    )
    return Finding(kind="loop_blocked", file=file, line=line, text=text, lost_s=lost_s)


def _length(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.2 else f"{seconds * 1e3:.0f} ms"


def _cause_and_remedy(cost: Cost) -> tuple[str, str]:
    if cost.cpu_s >= (cost.loop_blocked_s or 0.0) / 2:
        return _COMPUTING
    waits_s = {kind: seconds for kind, seconds in cost.waits_s.items() if kind != "core"}
    wait_s = cost.blocked_s - cost.waits_s.get("core", 0.0)
    kind = max(waits_s, key=waits_s.__getitem__, default="")
    return _WAITS.get(kind, _OTHER_WAIT) if waits_s.get(kind, 0.0) > wait_s / 2 else _OTHER_WAIT
