"""The stretches of time for which one launcher watched one device."""

import contextlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import cast

from scaleprof._merge.parts import Part
from scaleprof._model import Device, Gap

Span = tuple[float, float]  # in seconds from the common start
Timeline = dict[str, list[float | None]]

_NO_TIME_S = 1e-5  # saved times are rounded


def compact_timeline(timeline: Timeline) -> None:
    """Arrays stand in for lists with no gaps. Every rank may bring all of its host's timelines."""
    for name, values in timeline.items():
        for code in "qd":  # whole numbers stay whole
            with contextlib.suppress(TypeError):
                timeline[name] = array(code, values)  # type: ignore[assignment, type-var]
                break


def _is_gapless(values: Sequence[float | None]) -> bool:
    return isinstance(values, array) or None not in values


class Watch:
    def __init__(self, part: Part, device: Device) -> None:
        self.part = part
        self.device = device
        times = device.timeline.get("time_s", [])
        self.readings = {
            name: values
            for name, values in device.timeline.items()
            if name != "time_s" and len(values) == len(times)
        }
        # Step i of the timeline lies between edges i and i + 1.
        self._edges = [0.0, *cast("list[float]", times)] if _is_gapless(times) else [0.0]

    @cached_property
    def spans(self) -> list[Span]:
        """Where it has readings, or else the whole run."""
        offset_s, edges = self.part.offset_s, self._edges
        if len(edges) == 1 or not self.readings:
            return [(offset_s, self.part.end_s)]
        if any(map(_is_gapless, self.readings.values())):
            return [(offset_s, offset_s + edges[-1])]
        rows = zip(*self.readings.values(), strict=True)
        spans, index = [], 0
        for is_known, run in groupby(rows, key=lambda row: row.count(None) < len(row)):
            start, index = index, index + len(list(run))
            if is_known:
                spans.append((offset_s + edges[start], offset_s + edges[index]))
        return spans

    @property
    def length_s(self) -> float:
        return length(self.spans)

    def steps(self, span: Span) -> tuple[slice, list[float]]:
        """The steps that lie in the span, and their ends, of which the last is the span's."""
        offset_s, edges = self.part.offset_s, self._edges
        first = max(1, bisect_right(edges, span[0] - offset_s + _NO_TIME_S))
        last = min(len(edges) - 1, bisect_left(edges, span[1] - offset_s - _NO_TIME_S))
        ends = [offset_s + edge for edge in edges[first : last + 1]]
        return slice(first - 1, last), [*ends[:-1], span[1]] if ends else []

    def share(self, spans: list[Span], reading: str | None = None) -> float:
        """How much of its time, or of a reading's integral, falls in some of its own spans."""
        if spans == self.spans:
            return 1.0
        if reading in self.readings and (whole := self._integral(self.spans, reading)):
            return self._integral(spans, reading) / whole
        return length(spans) / self.length_s if self.length_s else 0.0

    def _integral(self, spans: list[Span], reading: str) -> float:
        integral = 0.0
        for span in spans:
            steps, ends = self.steps(span)
            values = self.readings[reading][steps]
            for value, start_s, end_s in zip(values, [span[0], *ends], ends, strict=False):
                integral += (value or 0.0) * (end_s - start_s)
        return integral


def length(spans: Iterable[Span]) -> float:
    return sum(end_s - start_s for start_s, end_s in spans)


def share_out(watches: Sequence[Watch]) -> dict[Watch, list[Span]]:
    """Gives each moment to one watch: the longest of those that saw it."""
    first, *others = sorted(watches, key=lambda watch: -watch.length_s)
    shares, taken = {first: first.spans}, list(first.spans)
    for watch in others:
        if left := _without(watch.spans, sorted(taken)):
            shares[watch] = left
            taken += left
    return shares


def _without(spans: list[Span], taken: list[Span]) -> list[Span]:
    left = []
    for start_s, end_s in spans:
        for taken_start_s, taken_end_s in taken:
            left.append((start_s, min(end_s, taken_start_s)))
            start_s = max(start_s, taken_end_s)
        left.append((start_s, end_s))
    return [span for span in left if span[1] - span[0] > _NO_TIME_S]


def joined_gaps(watches: Sequence[Watch]) -> tuple[list[Gap], float | None]:
    """On the common clock, what no other watch saw of each one's gaps, and the time in all."""
    gaps: list[Gap] = []
    unlisted_s = []
    for watch in watches:
        device, offset_s = watch.device, watch.part.offset_s
        if device.gap_s is not None:
            listed_s = length((gap.start_s, gap.end_s) for gap in device.gaps)
            unlisted_s.append(max(0.0, device.gap_s - listed_s))
        if not device.gaps:
            continue
        taken = [span for other in watches if other is not watch for span in other.spans]
        taken = sorted([*taken, *((gap.start_s, gap.end_s) for gap in gaps)])
        gaps += [
            Gap(start_s=start_s, end_s=end_s, cause=gap.cause)
            for gap in device.gaps
            for start_s, end_s in _without([(offset_s + gap.start_s, offset_s + gap.end_s)], taken)
        ]
    gaps.sort(key=lambda gap: gap.start_s)
    listed_s = length((gap.start_s, gap.end_s) for gap in gaps)
    return gaps, listed_s + min(unlisted_s) if unlisted_s else None


def joined_timeline(shares: dict[Watch, list[Span]], last_s: float) -> Timeline:
    """On the common clock. Time that nobody watched is a step with no readings."""
    names = list(dict.fromkeys(name for watch in shares for name in watch.readings))
    if not names:
        return {}
    timeline: Timeline = {name: [] for name in ["time_s", *names]}

    def extend(ends: list[float], readings: Timeline, steps: slice) -> None:
        timeline["time_s"] += ends
        for name in names:
            timeline[name] += readings[name][steps] if name in readings else [None] * len(ends)

    pieces = [(span, watch) for watch, spans in shares.items() for span in spans]
    reached_s = 0.0
    for span, watch in sorted(pieces, key=lambda piece: piece[0]):
        steps, ends = watch.steps(span)
        if ends:
            if span[0] - reached_s > _NO_TIME_S:
                extend([span[0]], {}, steps)
            extend(ends, watch.readings, steps)
            reached_s = span[1]
    if last_s - reached_s > _NO_TIME_S:
        extend([last_s], {}, slice(0))
    return timeline
