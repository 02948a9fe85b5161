"""One process's run in a bounded number of slices of time."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Place = TypeVar("Place", bound=Hashable)

MOST_SLICES = 200
FINEST_SLICE_S = 0.025
_MOST_PLACES = 12


@dataclass(eq=False, repr=False, slots=True)
class Slice(Generic[Place]):
    cpu_s: float = 0.0
    has_cpu: bool = False  # whether that is known
    rss_bytes: int = 0  # the highest reading
    private_bytes: int = 0  # likewise, without mapped files and shared memory
    places: dict[Place, list[float]] = field(default_factory=dict)  # CPU and wait seconds

    def add_place(self, place: Place, cpu_s: float, wait_s: float) -> None:
        if seconds := self.places.get(place):
            seconds[0] += cpu_s
            seconds[1] += wait_s
            return
        if len(self.places) >= _MOST_PLACES:
            self._keep_largest()
        self.places[place] = [cpu_s, wait_s]

    def add(self, other: "Slice[Place]", share: float = 1.0) -> None:
        self.cpu_s += other.cpu_s * share
        self.has_cpu = self.has_cpu or other.has_cpu
        self.rss_bytes = max(self.rss_bytes, other.rss_bytes)
        self.private_bytes = max(self.private_bytes, other.private_bytes)
        for place, (cpu_s, wait_s) in other.places.items():
            self.add_place(place, cpu_s * share, wait_s * share)

    def _keep_largest(self) -> None:
        """By each measure apart, since many waiting threads would crowd out the running one."""
        places = self.places
        by_cpu = sorted(places, key=lambda place: -places[place][0])[: _MOST_PLACES // 3]
        by_wait = sorted(places, key=lambda place: -places[place][1])[: _MOST_PLACES // 4]
        self.places = {place: places[place] for place in by_cpu + by_wait}


class History(Generic[Place]):
    """Times are time.monotonic() seconds. Neighbours merge whenever the slices would run out."""

    def __init__(self, started_s: float) -> None:
        self.restart(started_s)

    def restart(self, started_s: float) -> None:
        self._started_s = started_s
        self._width_s = FINEST_SLICE_S
        self._slices: dict[int, Slice[Place]] = {}

    def add_place(self, place: Place, end_s: float, cpu_s: float, wait_s: float) -> None:
        length_s = cpu_s + wait_s
        if length_s < self._width_s / 4:  # nearly every sample, so it is worth a short cut
            self._slice_at(end_s - length_s / 2).add_place(place, cpu_s, wait_s)
            return
        for part, share in self._overlaps(end_s - length_s, end_s):
            part.add_place(place, cpu_s * share, wait_s * share)

    def add_cpu(self, start_s: float, end_s: float, cpu_s: float) -> None:
        for part, share in self._overlaps(start_s, end_s):
            part.cpu_s += cpu_s * share
            part.has_cpu = True

    def add_resident(self, time_s: float, rss_bytes: int, private_bytes: int = 0) -> None:
        part = self._slice_at(time_s)
        part.rss_bytes = max(part.rss_bytes, rss_bytes)
        part.private_bytes = max(part.private_bytes, private_bytes)

    def absorb(self, other: "History[Place]", renamed: Callable[[Place], Place]) -> None:
        while self._width_s < other._width_s:
            self._widen()
        for index, part in other._slices.items():
            part.places = {renamed(place): seconds for place, seconds in part.places.items()}
            self._slice_at(self._started_s + (index + 0.5) * other._width_s).add(part)

    def resliced(self, elapsed_s: float, count: int) -> dict[int, Slice[Place]]:
        """By index among `count` equal slices, so that size does not vary with length."""
        ratio = self._width_s * count / elapsed_s
        slices: dict[int, Slice[Place]] = {}
        for index, part in sorted(self._slices.items()):
            start, end = index * ratio, min((index + 1) * ratio, count)
            for new, share in _shares(min(start, end - 1e-6), end):
                slices.setdefault(new, Slice()).add(part, share)
        return slices

    def _slice_at(self, time_s: float) -> Slice[Place]:
        while (index := max(0, int((time_s - self._started_s) / self._width_s))) >= MOST_SLICES:
            self._widen()
        return self._slices.get(index) or self._slices.setdefault(index, Slice())

    def _overlaps(self, start_s: float, end_s: float) -> Iterator[tuple[Slice[Place], float]]:
        if end_s <= max(start_s, self._started_s):
            return
        self._slice_at(end_s)
        start, end = ((time_s - self._started_s) / self._width_s for time_s in (start_s, end_s))
        for index, share in _shares(start, end):
            yield self._slices.get(index) or self._slices.setdefault(index, Slice()), share

    def _widen(self) -> None:
        narrow, self._slices = self._slices, {}
        self._width_s *= 2
        for index, part in narrow.items():
            if (wide := self._slices.setdefault(index // 2, part)) is not part:
                wide.add(part)


def _shares(start: float, end: float) -> Iterator[tuple[int, float]]:
    """The unit intervals from 0 on that a range overlaps, each with its share of the range."""
    for index in range(max(0, int(start + 1e-9)), math.ceil(end - 1e-9)):
        yield index, (min(end, index + 1) - max(start, index)) / (end - start)
