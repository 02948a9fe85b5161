"""Turns the threads' spans into stays: one thread's unbroken time on one line.

This work is done once for all devices, and keeps only what the fit has not taken yet.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from scaleprof._activity import LineKey, Span, ThreadKey
from scaleprof._devices.driving import DrivingThreads, SpansByThread

BATCH_S = 0.2
_BATCHES_PER_STINT = 5
_LONGEST_BRIDGED_GAP_S = 0.1
# Where a wait meets running, the clocks place the change to about a scheduler tick.
TICK_S = 0.004
_LONGEST_ROUND_S = 0.015  # of the observer
_SHORTEST_WAKING_S = 1e-6
_by_end = itemgetter(1)

_MOST_LINES = 8192
RARE_LINES: LineKey = "<rare lines>", 0  # holds their sums, so that the others' stay in proportion

# What a thread did in a stay: one unbroken wait, waits with no sample between, or some running.
STILL, WOKE, RAN = range(3)


class Stay(NamedTuple):
    """The numbers that the log holds for each stay."""

    start_s: float
    end_s: float
    line: float  # its number in StayLog.lines
    driver_pid: float  # 0 unless the thread drives its process's devices
    start_doubt_s: float  # the start lies anywhere in a stretch this long
    is_wait: float
    pid: float
    activity: float


class Stint(NamedTuple):
    """A short time in which the same processes had a line."""

    start_s: float
    end_s: float
    pids: tuple[int, ...]  # oldest first


@dataclass(slots=True)
class _OpenStay:
    line: LineKey
    start_s: float
    end_s: float
    driver_pid: int
    start_doubt_s: float
    began_waiting: bool
    is_waiting: bool
    pid: int
    activity: int


class StayLog:
    def __init__(self, started_s: float) -> None:
        self.lines: dict[LineKey, int] = {}
        self._seconds: defaultdict[LineKey, float] = defaultdict(float)
        self._started_s = started_s
        self._ended_s = math.inf
        self._next_index = 0
        self._pending: dict[int, SpansByThread] = {}
        self._open: dict[ThreadKey, _OpenStay] = {}
        self._closed = array("d")
        self._driving = DrivingThreads()

    @property
    def closed_until_s(self) -> float:
        return self._start_of(self._next_index)

    @property
    def count(self) -> int:
        return len(self._closed) // len(Stay._fields) + len(self._open)

    def add(self, span: Span) -> None:
        """Files a span under each batch that it touches and that is still open."""
        first = max(self._next_index, self._index_of(span.start_s))
        for index in range(first, self._index_of(span.end_s) + 1):
            if span.start_s < self._start_of(index + 1) and span.end_s > self._start_of(index):
                self._pending.setdefault(index, {}).setdefault(span.thread, []).append(span)

    def end_at(self, ended_s: float) -> None:
        self._ended_s = ended_s

    def has_stint_until(self, watermark_s: float) -> bool:
        return self._index_of(watermark_s) >= self._next_index + _BATCHES_PER_STINT

    def close_until(self, watermark_s: float) -> Iterator[Stint]:
        """Turns the batches that end by the watermark into stays."""
        end_index, stint, batches = self._index_of(watermark_s), None, 0
        for index in sorted(index for index in self._pending if index < end_index):
            batch = self._close(index)
            if stint and stint[1:] == (batch.start_s, batch.pids) and batches < _BATCHES_PER_STINT:
                stint, batches = stint._replace(end_s=batch.end_s), batches + 1
                continue
            if stint:
                yield stint
            stint, batches = batch, 1
        if stint:
            yield stint
        self._next_index = max(self._next_index, end_index)

    def numbers(self) -> "array[float]":
        """The fields of all stays in a row. Each thread's stays are in order."""
        numbers = self._closed[:]
        for stay in self._open.values():
            numbers.extend(self._fields_of(stay))
        return numbers

    def forget_before(self, time_s: float) -> None:
        """Drops the stays that were closed before any that ends later."""
        width = len(Stay._fields)
        ends_s = self._closed[Stay._fields.index("end_s") :: width]
        kept = next((index for index, end_s in enumerate(ends_s) if end_s > time_s), len(ends_s))
        del self._closed[: kept * width]

    @property
    def is_crowded(self) -> bool:
        return len(self.lines) > _MOST_LINES

    def forget_rare_lines(self, needed: Collection[int]) -> list[int]:
        """Keeps the longest lines, in their order. Returns the new number of each old one."""
        column = slice(Stay._fields.index("line"), None, len(Stay._fields))
        kept = {*needed, *map(int, self._closed[column])}
        longest = sorted(self._seconds, key=self._seconds.__getitem__)[-_MOST_LINES // 2 :]
        kept.update(map(self.lines.__getitem__, longest))
        old, keys = self.lines, [key for key, number in self.lines.items() if number in kept]
        self.lines = {key: number for number, key in enumerate(keys)}
        rare = self.lines.setdefault(RARE_LINES, len(self.lines))
        self._seconds = defaultdict(float, {key: self._seconds[key] for key in keys})
        numbers = [self.lines.get(key, rare) for key in old]
        if self._closed:
            self._closed[column] = array("d", (numbers[int(n)] for n in self._closed[column]))
        return numbers

    def _file(self, stay: _OpenStay) -> None:
        self._closed.extend(self._fields_of(stay))
        self._seconds[stay.line] += stay.end_s - stay.start_s

    def _index_of(self, time_s: float) -> int:
        return int((time_s - self._started_s) // BATCH_S)

    def _start_of(self, index: int) -> float:
        return self._started_s + index * BATCH_S

    def _fields_of(self, stay: _OpenStay) -> tuple[float, ...]:
        line = self.lines.setdefault(stay.line, len(self.lines))
        return (
            stay.start_s,
            stay.end_s,
            line,
            stay.driver_pid,
            stay.start_doubt_s,
            stay.began_waiting,
            stay.pid,
            stay.activity,
        )

    def _close(self, index: int) -> Stint:
        start_s, end_s = self._start_of(index), min(self._start_of(index + 1), self._ended_s)
        spans_by_thread = self._pending.pop(index)
        drivers = self._driving.choose(start_s, end_s, spans_by_thread, self._pending.values())
        for thread, spans in spans_by_thread.items():
            driver_pid = thread.pid if drivers[thread.pid] == thread else 0
            self._follow(thread, driver_pid, spans, start_s, end_s)
        for thread, stay in list(self._open.items()):
            if stay.end_s < end_s - _LONGEST_BRIDGED_GAP_S:
                self._file(self._open.pop(thread))
        return Stint(start_s, max(start_s, end_s), tuple(drivers))

    def _follow(
        self, thread: ThreadKey, driver_pid: int, spans: list[Span], start_s: float, end_s: float
    ) -> None:
        """Cuts overlaps and shuts small gaps."""
        stay, pid = self._open.get(thread), thread.pid
        for span in _in_order(spans, stay):
            from_s, until_s = max(span.start_s, start_s), min(span.end_s, end_s)
            if until_s <= (max(from_s, stay.end_s) if stay else from_s):
                if stay and from_s < until_s and span.line != stay.line:
                    # Hidden by a wait, it takes none of the device's time but still gets figures.
                    hidden = _OpenStay(
                        span.line, from_s, until_s, 0, TICK_S, False, False, pid, RAN
                    )
                    self._file(hidden)
                continue
            doubt_s = TICK_S
            if stay and from_s - stay.end_s <= _LONGEST_BRIDGED_GAP_S:
                if span.line == stay.line and driver_pid == stay.driver_pid:
                    if not span.is_wait:
                        stay.activity = RAN
                    elif stay.activity == STILL and from_s - stay.end_s > _SHORTEST_WAKING_S:
                        stay.activity = WOKE
                    stay.end_s, stay.is_waiting = until_s, span.is_wait
                    continue
                change_s, doubt_s = _change_between(stay, span)
                stay.end_s = from_s = min(change_s, until_s)
            if stay:
                self._file(stay)
            is_wait, activity = span.is_wait, STILL if span.is_wait else RAN
            stay = _OpenStay(
                span.line, from_s, until_s, driver_pid, doubt_s, is_wait, is_wait, pid, activity
            )
        if stay:
            self._open[thread] = stay


def _in_order(spans: list[Span], stay: _OpenStay | None) -> list[Span]:
    """A span's end is a sighting, but the start of a wait may hold earlier, unseen waits.

    The rest of a wait that was seen to go on is the other way round: its end may be put late.
    """
    spans = sorted(spans, key=_by_end)
    seen = (stay.line, stay.end_s) if stay and stay.is_waiting else None
    seen_at = -1
    for index, span in enumerate(spans):
        if span.is_wait:
            goes_on = seen and seen[0] == span.line and span.start_s < seen[1] + _LONGEST_ROUND_S
            if goes_on and span.end_s - span.start_s > _LONGEST_ROUND_S:
                while index > seen_at + 1 and spans[index - 1].end_s > span.start_s:
                    spans[index - 1 : index + 1] = span, spans[index - 1]
                    index -= 1
            seen, seen_at = (span.line, span.end_s), index
    return spans


def _change_between(stay: _OpenStay, span: Span) -> tuple[float, float]:
    """The likeliest moment at which the thread moved on, and the length of the doubt about it."""
    unseen_s = span.end_s - stay.end_s
    if span.line == stay.line:
        return stay.end_s, 0.0
    if span.is_wait and stay.is_waiting:
        # The observer has put the change halfway between its two sightings.
        return stay.end_s, min(2 * unseen_s, _LONGEST_BRIDGED_GAP_S)
    # A wait that seems to start before the last sample holds time spent waiting for a core.
    if span.is_wait and span.start_s > stay.end_s - TICK_S / 4:
        return max(span.start_s, stay.end_s), TICK_S
    if stay.is_waiting:
        return stay.end_s, TICK_S
    unseen_s = min(unseen_s, _LONGEST_BRIDGED_GAP_S)
    return stay.end_s + unseen_s / 2, unseen_s
