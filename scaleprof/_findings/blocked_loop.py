"""Lines that keep an event loop from its tasks, by a blocking call or by computing for long."""

from collections import defaultdict

from scaleprof._activity import LineKey
from scaleprof._findings import LEAST_LOST_S
from scaleprof._findings.naming import place_name
from scaleprof._job import Job
from scaleprof._model import Cost, Finding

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


def blocked_loops(job: Job) -> list[Finding]:
    profile = job.profile
    by_thread: defaultdict[LineKey, defaultdict[int, Cost]] = defaultdict(lambda: defaultdict(Cost))
    for cost in profile.stack_costs:
        if cost.loop_blocked_s:
            by_thread[job.charged_line(cost.stack)][cost.thread].add(cost)

    findings = []
    for line, costs in by_thread.items():
        # Loops run side by side, so the seconds of the worst are what the job loses.
        thread, worst = max(costs.items(), key=lambda item: item[1].loop_blocked_s or 0.0)
        lost_s = worst.loop_blocked_s or 0.0
        share = lost_s / max(lost_s, job.steady_wall_of[thread])
        if lost_s >= LEAST_LOST_S and share >= _LEAST_SHARE_OF_THREAD:
            cause, remedy = _cause_and_remedy(worst)
            text = (
                f"{place_name(profile, *line)} blocks the event loop for {lost_s:.1f} s "
                f"({share:.0%} of its thread's time): no other task runs while it {cause}. "
                f"To free the loop, {remedy}."
            )
            findings.append(
                Finding(kind="loop_blocked", file=line[0], line=line[1], text=text, lost_s=lost_s)
            )
    return sorted(findings, key=lambda finding: -(finding.lost_s or 0))[:_MOST_FINDINGS]


def _cause_and_remedy(cost: Cost) -> tuple[str, str]:
    if cost.cpu_s >= (cost.loop_blocked_s or 0.0) / 2:
        return _COMPUTING
    waits_s = {kind: seconds for kind, seconds in cost.waits_s.items() if kind != "core"}
    wait_s = cost.blocked_s - cost.waits_s.get("core", 0.0)
    kind = max(waits_s, key=waits_s.__getitem__, default="")
    return _WAITS.get(kind, _OTHER_WAIT) if waits_s.get(kind, 0.0) > wait_s / 2 else _OTHER_WAIT
