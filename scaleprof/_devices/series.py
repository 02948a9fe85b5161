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


@dataclass(slots=True)
class ReadingSums:
    """Means and peaks of any number of readings. Each leaves out the time it is unknown."""

    seconds: float = 0.0
    utilization_s: float = 0.0  # the time with a known utilization
    busy_s: float = 0.0
    power_s: float = 0.0  # the time with a known power
    energy_j: float = 0.0
    peak_power_w: float = 0.0
    peak_memory_bytes: int | None = None

    def add(self, reading: Reading, seconds: float) -> None:
        self.seconds += seconds
        if reading.utilization_pct is not None:
            self.utilization_s += seconds
            self.busy_s += reading.utilization_pct * seconds / 100
        if reading.power_w is not None:
            self.power_s += seconds
            self.energy_j += reading.power_w * seconds
            self.peak_power_w = max(self.peak_power_w, reading.power_w)
        peak = reading.memory_bytes
        if peak is not None and peak >= (self.peak_memory_bytes or 0):
            self.peak_memory_bytes = peak

    @property
    def utilization_pct(self) -> float | None:
        return 100 * self.busy_s / self.utilization_s if self.utilization_s > 0 else None

    @property
    def power_w(self) -> float | None:
        return self.energy_j / self.power_s if self.power_s > 0 else None

    @property
    def idle_s(self) -> float:
        return max(0.0, self.utilization_s - self.busy_s)
