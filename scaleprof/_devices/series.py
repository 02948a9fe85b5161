"""Readings placed in time, and the time-weighted sums over them."""

from dataclasses import dataclass
from typing import NamedTuple

from scaleprof._devices.backend import Reading


class Interval(NamedTuple):
    """A reading taken at end_s, and the time before it for which it stands."""

    start_s: float
    end_s: float
    reading: Reading

    def overlap_s(self, start_s: float, end_s: float) -> float:
        return max(0.0, min(self.end_s, end_s) - max(self.start_s, start_s))


@dataclass(slots=True)
class WeightedMean:
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float | None, weight: float) -> None:
        if value is not None:
            self.total += value * weight
            self.weight += weight

    @property
    def value(self) -> float | None:
        return self.total / self.weight if self.weight > 0 else None


class ReadingSums:
    """Means and the peak of any number of readings. Each leaves out the time it is unknown."""

    __slots__ = ("peak_memory_bytes", "power_w", "seconds", "utilization_pct")

    def __init__(self) -> None:
        self.seconds = 0.0
        self.utilization_pct = WeightedMean()
        self.power_w = WeightedMean()
        self.peak_memory_bytes: int | None = None

    def add(self, reading: Reading, seconds: float) -> None:
        self.seconds += seconds
        self.utilization_pct.add(reading.utilization_pct, seconds)
        self.power_w.add(reading.power_w, seconds)
        self.peak_memory_bytes = larger(self.peak_memory_bytes, reading.memory_bytes)

    def merge(self, other: "ReadingSums", share: float = 1.0) -> None:
        self.seconds += other.seconds * share
        self.utilization_pct.add(other.utilization_pct.value, other.utilization_pct.weight * share)
        self.power_w.add(other.power_w.value, other.power_w.weight * share)
        self.peak_memory_bytes = larger(self.peak_memory_bytes, other.peak_memory_bytes)

    @property
    def busy_s(self) -> float:
        return self.utilization_pct.total / 100

    @property
    def idle_s(self) -> float:
        return max(0.0, self.utilization_pct.weight - self.busy_s)


def larger(first: int | None, second: int | None) -> int | None:
    if first is None or second is None:
        return second if first is None else first
    return max(first, second)
