"""When a trace was taken, going by the bulk of its events.

Kineto writes 0 for a time that it did not get, and clocks that go wrong give any number. A trace
that was edited may well start at 0, though, and a sound one may have long pauses.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scaleprof._trace.tables import NO_TIME, Ints, Trace, columns

_SECOND = 10**9
_MINUTE = 60 * _SECOND
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_PAUSE = _SECOND  # with no event open for longer, a new burst of events begins
# Where the trace lacks the profiler's own span: the longest pause that is believed, before more
# calls, before anything else, and as a multiple of the rest of the trace.
_PAUSE_BEFORE_CALLS = 15 * _MINUTE
_PAUSE_BEFORE_OTHERS = _MINUTE
_PAUSE_IN_LENGTHS = 100

Flags = NDArray[np.bool_]


class Period(NamedTuple):
    start: int
    end: int
    burst_starts: Ints

    def holds_spans(self, starts: Ints, ends: Ints) -> Flags:
        return (starts >= self.start) & (ends <= self.end)

    def holds_instants(self, times: Ints) -> Flags:
        earliest = self.start if self.start <= 0 else max(1, self.start - _MINUTE)
        return (times >= earliest) & (times <= self.end + _MINUTE)

    def are_apart(self, times: Ints, other_times: Ints) -> Flags:
        """Whether a pause lies between each two."""
        bursts = (
            np.searchsorted(self.burst_starts, each, "right") for each in (times, other_times)
        )
        apart: Flags = next(bursts) != next(bursts)
        return apart


class _Burst(NamedTuple):
    start: int
    end: int
    last_start: int
    is_recorded: bool  # the profiler's own span says that it was on then
    host_times: int  # how many different ones, since a made-up time is often shared
    all_times: int


def is_blank(starts: Ints, ends: Ints) -> Flags:
    blank: Flags = (starts < 0) | ((starts == 0) & (ends == 0))
    return blank


def find_period(trace: Trace) -> Period:
    tables = [columns(thread.spans, 4)[:2] for thread in trace.threads]
    tables.append(np.array([trace.work.start, trace.work.end]))
    recordings = [(start, end) for start, end in trace.recordings if 0 < start < end < start + _DAY]
    for start, end in recordings[:1]:  # the usual case, which needs no copy of the tables
        period = Period(max(1, start - _PAUSE), end + _PAUSE, np.array([start - _PAUSE]))
        if all(period.holds_spans(*table).all() for table in tables):
            return period
    starts, ends = np.concatenate(tables, axis=1)
    is_host = np.arange(len(starts)) < len(starts) - len(trace.work.start)
    has_time = np.where(is_host, ~is_blank(starts, ends), starts != NO_TIME)
    starts, ends, is_host = starts[has_time], ends[has_time], is_host[has_time]
    if not len(starts):
        return Period(1, 0, starts)
    bursts = _believable(_bursts(starts, ends, is_host, recordings))
    first, last = bursts[0], bursts[-1]
    if last.is_recorded:
        latest = max(last.last_start, *(end for start, end in recordings if start <= last.end))
        latest += _MINUTE
    else:
        latest = last.last_start + max(_HOUR, _PAUSE_IN_LENGTHS * (last.last_start - first.start))
    is_inside = (starts >= first.start) & (starts <= last.last_start) & (ends <= latest)
    end = int(ends[is_inside].max(initial=last.last_start))
    return Period(first.start, end, np.array([burst.start for burst in bursts]))


def _bursts(
    starts: Ints, ends: Ints, is_host: Flags, recordings: list[tuple[int, int]]
) -> list[_Burst]:
    # An event of absurd length must not join a wrong time to the right ones.
    ends = np.where(ends - starts > _HOUR, starts, ends)
    is_recording = np.arange(len(starts) + len(recordings)) >= len(starts)
    starts, ends = np.hstack([[starts, ends], np.array(recordings, np.int64).reshape(-1, 2).T])
    order = np.argsort(starts, kind="stable")
    is_host = np.append(is_host, np.zeros(len(recordings), bool))[order]
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    firsts = np.append(0, np.flatnonzero(starts[1:] - reach[:-1] > _PAUSE) + 1)
    lasts = np.append(firsts[1:], len(starts)) - 1
    is_new = np.append(True, np.diff(starts) > 0)  # of equal times, the host's comes first
    sums = (np.add.reduceat(each, firsts, dtype=np.int64) for each in (is_new & is_host, is_new))
    is_recorded = np.logical_or.reduceat(is_recording[order], firsts)
    fields = (starts[firsts], reach[lasts], starts[lasts], is_recorded, *sums)
    return [_Burst(*row) for row in zip(*(field.tolist() for field in fields), strict=True)]


def _believable(bursts: list[_Burst]) -> list[_Burst]:
    """The main burst and its neighbours, up to a pause that is too long to believe."""

    def weight(index: int) -> tuple[bool, bool, int, int]:
        burst = bursts[index]
        return (
            burst.last_start > 0,
            burst.is_recorded and burst.all_times > 1,
            burst.host_times,
            burst.all_times,
        )

    def is_near(burst: _Burst, pause: int) -> bool:
        if burst.last_start <= 0:
            return False
        if bursts[main].is_recorded:
            return burst.is_recorded and burst.all_times > 1 and pause <= _DAY
        longest = _PAUSE_BEFORE_CALLS if burst.host_times > 1 else _PAUSE_BEFORE_OTHERS
        return pause <= max(longest, _PAUSE_IN_LENGTHS * (bursts[last].end - bursts[first].start))

    first = last = main = max(range(len(bursts)), key=weight)
    while first and is_near(bursts[first - 1], bursts[first].start - bursts[first - 1].end):
        first -= 1
    while last + 1 < len(bursts) and is_near(
        bursts[last + 1], bursts[last + 1].start - bursts[last].end
    ):
        last += 1
    return bursts[first : last + 1]
