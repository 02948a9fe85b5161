"""Readings placed in time, and the time-weighted sums over them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._devices.backend import Reading


class Interval(NamedTuple):
    """A reading taken at end_s, and the time before it for which it stands."""

    start_s: float
    end_s: float
    reading: Reading

    def overlap_s(self, start_s: float, end_s: float) -> float:
        from_s, until_s, _ = self  # min() and max() are too slow for this hot spot
        from_s = start_s if start_s > from_s else from_s
        until_s = end_s if end_s < until_s else until_s
        return until_s - from_s if until_s > from_s else 0.0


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

    __slots__ = ("busy_s", "energy_j", "peak_memory_bytes", "power_s", "seconds", "utilization_s")

    def __init__(self) -> None:
        self.seconds = 0.0
        self.utilization_s = 0.0  # the time with a known utilization
        self.busy_s = 0.0
        self.power_s = 0.0  # the time with a known power
        self.energy_j = 0.0
        self.peak_memory_bytes: int | None = None

    def add(self, reading: Reading, seconds: float) -> None:
        self.seconds += seconds
        if reading.utilization_pct is not None:
            self.utilization_s += seconds
            self.busy_s += reading.utilization_pct * seconds / 100
        if reading.power_w is not None:
            self.power_s += seconds
            self.energy_j += reading.power_w * seconds
        peak = reading.memory_bytes
        if peak is not None and peak >= (self.peak_memory_bytes or 0):
            self.peak_memory_bytes = peak

    def merge(self, other: "ReadingSums", share: float) -> None:
        self.seconds += other.seconds * share
        self.utilization_s += other.utilization_s * share
        self.busy_s += other.busy_s * share
        if other.power_s:
            self.power_s += other.power_s * share
            self.energy_j += other.energy_j * share
        peak = other.peak_memory_bytes
        if peak is not None and peak >= (self.peak_memory_bytes or 0):
            self.peak_memory_bytes = peak

    def spread(
        self, targets: Mapping[LineKey, "ReadingSums"], shares: Iterable[tuple[LineKey, float]]
    ) -> None:
        """Merges these sums into many lines' at once, faster than merge() would."""
        seconds, utilization_s, busy_s = self.seconds, self.utilization_s, self.busy_s
        power_s, energy_j, peak = self.power_s, self.energy_j, self.peak_memory_bytes
        for line, share in shares:
            target = targets[line]
            target.seconds += seconds * share
            target.utilization_s += utilization_s * share
            target.busy_s += busy_s * share
            if power_s:
                target.power_s += power_s * share
                target.energy_j += energy_j * share
            if peak is not None and peak >= (target.peak_memory_bytes or 0):
                target.peak_memory_bytes = peak

    @property
    def utilization_pct(self) -> float | None:
        return 100 * self.busy_s / self.utilization_s if self.utilization_s > 0 else None

    @property
    def power_w(self) -> float | None:
        return self.energy_j / self.power_s if self.power_s > 0 else None

    @property
    def idle_s(self) -> float:
        return max(0.0, self.utilization_s - self.busy_s)


def larger(first: int | None, second: int | None) -> int | None:
    if first is None or second is None:
        return second if first is None else first
    return max(first, second)
