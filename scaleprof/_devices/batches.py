"""Turns the threads' spans into short batches that say which lines were current.

This work is done once for all devices, so that each device pays per distinct line, not per span.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from scaleprof._activity import LineKey, Span, ThreadKey
from scaleprof._devices.driving import DrivingThreads

BATCH_S = 0.2
LONG_BATCH_S = 1.0
# No driver's reading reaches back further, so older stays need not be told apart.
OLDEST_AGE_S = 2.05
_LONGEST_BRIDGED_GAP_S = 0.1
_LONGEST_POOLED_SHARE = 0.25  # of a batch


class Stretch(NamedTuple):
    """The part of a stay (one thread's unbroken time on one line) that falls in a batch.

    Brief stays in a row are pooled: their lines share one stretch of time, with no age.
    """

    line: LineKey
    start_s: float
    end_s: float
    age_s: float | None  # how long the stay had lasted at start_s, up to OLDEST_AGE_S


@dataclass(slots=True)
class Presence:
    """How many threads were on the line, on average over a stretch."""

    threads: float = 0.0
    drivers_by_pid: dict[int, float] = field(default_factory=dict)

    def drivers_among(self, pids: list[int]) -> float:
        return sum(share for pid, share in self.drivers_by_pid.items() if pid in pids)


class Shares(NamedTuple):
    """A batch as the devices with the same holders see it."""

    # The brief stays' lines and threads: by start and end, then by the part that drives.
    pools: dict[tuple[float, float], dict[float, list[tuple[LineKey, float]]]]
    stays: list[tuple[Stretch, float, float]]  # each with its threads, and those that drive


@dataclass(slots=True)
class Batch:
    start_s: float
    end_s: float
    stretches: dict[Stretch, Presence]
    pids: list[int]  # the processes with a line, oldest first
    _shares: dict[tuple[int, ...], Shares] = field(default_factory=dict)

    def shares_for(self, holder_pids: list[int]) -> Shares:
        key = tuple(holder_pids)
        if key not in self._shares:
            shares = self._shares[key] = Shares({}, [])
            for stretch, presence in self.stretches.items():
                driving = presence.drivers_among(holder_pids) / len(holder_pids)
                if stretch.age_s is None:
                    pool = shares.pools.setdefault((stretch.start_s, stretch.end_s), {})
                    lines = pool.setdefault(driving / presence.threads if driving else 0.0, [])
                    lines.append((stretch.line, presence.threads))
                else:
                    shares.stays.append((stretch, presence.threads, driving))
        return self._shares[key]


@dataclass(slots=True)
class _Stay:
    line: LineKey
    start_s: float
    end_s: float


class Batcher:
    def __init__(self, started_s: float, batch_s: float) -> None:
        self._batch_s = batch_s
        self._started_s = started_s
        self._ended_s = math.inf
        self._next_index = 0
        self._pending: dict[int, dict[ThreadKey, list[Span]]] = {}
        self._open_stays: dict[ThreadKey, _Stay] = {}
        self._driving = DrivingThreads()

    @property
    def closed_until_s(self) -> float:
        return self._start_of(self._next_index)

    def add(self, span: Span) -> None:
        """Files a span under each batch that it touches and that is still open."""
        first = max(self._next_index, self._index_of(span.start_s))
        for index in range(first, self._index_of(span.end_s) + 1):
            if span.start_s < self._start_of(index + 1) and span.end_s > self._start_of(index):
                self._pending.setdefault(index, {}).setdefault(span.thread, []).append(span)

    def end_at(self, ended_s: float) -> None:
        self._ended_s = ended_s

    def can_close(self, watermark_s: float) -> bool:
        return self._index_of(watermark_s) > self._next_index

    def close_until(self, watermark_s: float) -> Iterator[Batch]:
        """Yields the batches that end by the watermark, in order."""
        end_index = self._index_of(watermark_s)
        for index in sorted(index for index in self._pending if index < end_index):
            yield self._close(index)
        self._next_index = max(self._next_index, end_index)

    def _index_of(self, time_s: float) -> int:
        return int((time_s - self._started_s) // self._batch_s)

    def _start_of(self, index: int) -> float:
        return self._started_s + index * self._batch_s

    def _close(self, index: int) -> Batch:
        start_s, end_s = self._start_of(index), min(self._start_of(index + 1), self._ended_s)
        spans_by_thread = self._pending.pop(index)
        drivers = self._driving.choose(start_s, end_s, spans_by_thread, self._pending.values())
        stretches: defaultdict[Stretch, Presence] = defaultdict(Presence)
        longest_pooled_s = _LONGEST_POOLED_SHARE * self._batch_s
        for thread, spans in spans_by_thread.items():
            stays = self._follow_stays(thread, spans, start_s, end_s)
            for stretch, share in _stretches_of(stays, start_s, end_s, longest_pooled_s):
                presence = stretches[stretch]
                presence.threads += share
                if drivers[thread.pid] == thread:
                    by_pid = presence.drivers_by_pid
                    by_pid[thread.pid] = by_pid.get(thread.pid, 0.0) + share
        self._open_stays = {
            thread: stay
            for thread, stay in self._open_stays.items()
            if stay.end_s >= end_s - _LONGEST_BRIDGED_GAP_S
        }
        return Batch(start_s, end_s, stretches, list(drivers))

    def _follow_stays(
        self, thread: ThreadKey, spans: list[Span], start_s: float, end_s: float
    ) -> list[_Stay]:
        """The thread's stays that reach into the batch, with overlaps cut and small gaps shut."""
        stays = [self._open_stays[thread]] if thread in self._open_stays else []
        for span in sorted(spans):
            from_s, until_s = max(span.start_s, start_s), min(span.end_s, end_s)
            if until_s <= from_s:
                continue
            if not stays or from_s - stays[-1].end_s > _LONGEST_BRIDGED_GAP_S:
                stays.append(_Stay(span.line, from_s, until_s))
            elif until_s > stays[-1].end_s:
                if span.line == stays[-1].line:
                    stays[-1].end_s = until_s
                else:
                    stays.append(_Stay(span.line, stays[-1].end_s, until_s))
        if stays:
            self._open_stays[thread] = stays[-1]
        return [stay for stay in stays if stay.end_s > start_s]


def _stretches_of(
    stays: list[_Stay], start_s: float, end_s: float, longest_pooled_s: float
) -> Iterator[tuple[Stretch, float]]:
    """The stretch of each of a thread's stays in a batch, and the share of it that it fills."""

    def is_brief(stay: _Stay) -> bool:
        # One that touches an edge of the batch may be part of a long one.
        inside = start_s < stay.start_s and stay.end_s < end_s
        return inside and stay.end_s - stay.start_s < longest_pooled_s

    for brief, group in groupby(stays, is_brief):
        run = list(group)
        for stay in run:
            if brief:
                from_s, until_s = run[0].start_s, run[-1].end_s
                share = (stay.end_s - stay.start_s) / (until_s - from_s)
                yield Stretch(stay.line, from_s, until_s, None), share
            else:
                from_s = max(stay.start_s, start_s)
                age_s = min(from_s - stay.start_s, OLDEST_AGE_S)
                yield Stretch(stay.line, from_s, stay.end_s, age_s), 1.0
