"""Ranks that wait for a slower one, and the line that makes it late.

A collective costs every rank something. What a rank spends in it beyond the rank that spends the
least is waiting for that rank, which must have spent as much more on lines of its own.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from scaleprof._activity import LineKey
from scaleprof._findings.naming import place_name
from scaleprof._findings.stalls import Seconds
from scaleprof._job import Job, ranks_name, steady_wall_s
from scaleprof._landmarks import SPINNING_KINDS
from scaleprof._model import Finding, Place

_LEAST_S = 0.4
_LEAST_SHARE_OF_THREAD = 0.15
# Noise slows all lines alike, so a shorter wait counts where one line stands out as its cause.
_LEAST_SHARE_WITH_PLAIN_CAUSE = 0.07
_PLAIN_CAUSE_RATIO = 3
# Of the wait: how much of it the slow rank's other lines must account for.
_LEAST_EXPLAINED = 0.5
_LEAST_NAMED = 0.25
# Ranks that wait less than this share of the longest wait are among the slow.
_SLOW_SHARE = 0.25


@dataclass
class _Rank:
    number: int
    wall_s: float = 0.0
    meeting_s: Seconds = field(default_factory=lambda: defaultdict(float))
    own_s: Seconds = field(default_factory=lambda: defaultdict(float))
    core_s: Seconds = field(default_factory=lambda: defaultdict(float))  # waiting for one


@dataclass
class _Meeting:
    line: LineKey
    waiters: list[_Rank]
    slow: list[_Rank]  # the slowest first
    wait_s: float  # of each waiter, on average
    share: float  # of their time


def stragglers(job: Job) -> list[Finding]:
    if len(job.rank_threads) < 2:
        return []
    ranks, stacks = _ranks(job)
    lines = {line for rank in ranks for line in rank.meeting_s}
    meetings = [meeting for line in sorted(lines) if (meeting := _uneven_meeting(line, ranks))]
    findings = []
    blamed_s: defaultdict[tuple[int, LineKey], float] = defaultdict(float)
    for meeting in sorted(meetings, key=lambda meeting: -meeting.wait_s):
        slowest = meeting.slow[0]
        extra_s = _extra_s(slowest, meeting.waiters)
        if sum(extra_s.values()) < _LEAST_EXPLAINED * meeting.wait_s:
            continue
        for line in extra_s:
            extra_s[line] -= blamed_s[slowest.number, line]
        cause = _cause(job, meeting, extra_s, stacks)
        usual_s = _usual_s(cause, meeting.waiters)
        stands_out = slowest.own_s[cause] >= _PLAIN_CAUSE_RATIO * usual_s
        is_plain = stands_out and extra_s[cause] >= _LEAST_EXPLAINED * meeting.wait_s
        if meeting.share < _LEAST_SHARE_OF_THREAD and not is_plain:
            continue
        blamed_s[slowest.number, cause] += meeting.wait_s
        findings.append(_finding(job, meeting, cause, extra_s[cause]))
    return findings


def _ranks(job: Job) -> tuple[list[_Rank], dict[LineKey, int]]:
    """With a stack for each line."""
    # On a device, collectives run in the background and the wait shows at the next use of it.
    in_backward = job.innermost(lambda frame: "/torch/autograd/" in f"/{frame.file}")
    # The ranks arrive here as their imports end.
    in_set_up = job.innermost(lambda frame: frame.function == "init_process_group")
    ranks, stacks = [], {}
    for number, threads in job.rank_threads.items():
        rank = _Rank(number, sum(job.steady_wall_of[thread] for thread in threads))
        for cost in (cost for thread in threads for cost in job.costs_of[thread]):
            wall_s = steady_wall_s(cost)
            if not wall_s or in_set_up[cost.stack] is not None:
                continue
            line, meeting_s = job.charged_line(cost.stack), 0.0
            core_s = cost.waits_s.get("core", 0.0)
            if cost.waits_for in SPINNING_KINDS:
                meeting_s = wall_s
            elif in_backward[cost.stack] is not None:
                meeting_s = max(0.0, cost.blocked_s - core_s)
            if meeting_s:
                rank.meeting_s[line] += meeting_s
            if meeting_s < wall_s:
                rank.core_s[line] += core_s
            rank.own_s[line] += max(0.0, wall_s - meeting_s - core_s)
            stacks[line] = cost.stack
        ranks.append(rank)
    return ranks, stacks


def _uneven_meeting(line: LineKey, ranks: list[_Rank]) -> _Meeting | None:
    spent = sorted(((rank.meeting_s.get(line, 0.0), rank) for rank in ranks), key=lambda x: x[0])
    least_s, most_s = spent[0][0], spent[-1][0]
    border_s = least_s + _SLOW_SHARE * (most_s - least_s)
    waiters = [rank for seconds, rank in spent if seconds > border_s]
    if not waiters:
        return None
    wait_s = sum(rank.meeting_s[line] for rank in waiters) / len(waiters) - least_s
    wall_s = sum(rank.wall_s for rank in waiters) / len(waiters)
    if wait_s < max(_LEAST_S, _LEAST_SHARE_WITH_PLAIN_CAUSE * wall_s):
        return None
    slow = [rank for seconds, rank in spent if seconds <= border_s]
    return _Meeting(line, waiters, slow, wait_s, wait_s / wall_s)


def _extra_s(slow: _Rank, waiters: list[_Rank]) -> dict[LineKey, float]:
    """How much longer than the waiters it takes on each line.

    A crowded machine stretches extra work, but waiting for a core is not itself the line's doing.
    """
    extra_s = {}
    for line, own_s in slow.own_s.items():
        if (more_s := own_s - _usual_s(line, waiters)) > 0:
            extra_s[line] = more_s * (1 + slow.core_s.get(line, 0.0) / own_s)
    return extra_s


def _usual_s(line: LineKey, ranks: list[_Rank]) -> float:
    import statistics  # it is slow to import, and most runs never get here

    return statistics.median(rank.own_s.get(line, 0.0) for rank in ranks)


def _cause(
    job: Job, meeting: _Meeting, extra_s: dict[LineKey, float], stacks: dict[LineKey, int]
) -> LineKey:
    """Of the lines that are long enough, the last that comes before the meeting."""

    def position(line: LineKey) -> list[int]:
        return [frame.line for frame in reversed(job.user_frames(stacks[line]))]

    long_enough = [line for line in extra_s if extra_s[line] >= 0.6 * meeting.wait_s]
    if not long_enough:
        return max(extra_s, key=lambda line: extra_s[line])
    before = [line for line in long_enough if position(line) <= position(meeting.line)]
    return max(before or long_enough, key=position)  # a loop comes round


def _finding(job: Job, meeting: _Meeting, cause: LineKey, cause_s: float) -> Finding:
    halfway_s = (_usual_s(cause, meeting.waiters) + meeting.slow[0].own_s[cause]) / 2
    slow = [rank.number for rank in meeting.slow if rank.own_s.get(cause, 0.0) >= halfway_s]
    waiters = [rank.number for rank in meeting.waiters]
    where = "on" if cause_s >= _LEAST_NAMED * meeting.wait_s else "slower on many lines, most on"
    is_one = len(waiters) == 1
    threads = (thread for number in waiters for thread in job.rank_threads[number])
    wall_s = sum(job.wall_of[thread] for thread in threads) / len(waiters)
    whose = f"rank {waiters[0]}'s" if is_one else "the waiting ranks'"
    text = (
        f"{ranks_name(waiters)} {'waits' if is_one else 'wait'} at "
        f"{place_name(job.profile, *meeting.line)} for {ranks_name(slow)}, which "
        f"{'is' if len(slow) == 1 else 'are'} {where} {place_name(job.profile, *cause)}; the wait "
        f"takes {meeting.wait_s / wall_s:.0%} of {whose} time."
    )
    return Finding(
        kind="straggler",
        file=meeting.line[0],
        line=meeting.line[1],
        cause=Place(file=cause[0], line=cause[1]),
        text=text,
        lost_s=meeting.wait_s * len(waiters),
    )
