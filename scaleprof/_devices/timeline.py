"""A device's readings over the whole run, in a bounded number of points."""

import math
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import add

from scaleprof._devices.backend import Reading

MAX_POINTS = 600
_FINEST_STEP_S = 0.1
_UNKNOWN_BYTES = -1
_DECIMALS = {"utilization_pct": 2, "power_w": 2, "voltage_v": 4, "temperature_c": 2}


class Timeline:
    """Equal steps from the start of the run. Neighbours merge whenever there are too many."""

    def __init__(self, started_s: float) -> None:
        self._started_s = started_s
        self._step_s = _FINEST_STEP_S
        self.length_s = 0.0
        self._peak_bytes = array("d", [_UNKNOWN_BYTES]) * MAX_POINTS
        # Each step's weighted sum and seconds, for the readings that the device has given.
        self._means: dict[str, tuple[array[float], array[float]]] = {}

    def add(self, start_s: float, end_s: float, reading: Reading) -> None:
        self.extend_to(end_s)
        step_s, start_s, end_s = self._step_s, start_s - self._started_s, end_s - self._started_s
        overlaps = []
        for index in range(max(0, int(start_s / step_s)), MAX_POINTS):
            until_s = (index + 1) * step_s
            if until_s >= end_s - 1e-9:
                overlaps.append((index, end_s - start_s))
                break
            if until_s > start_s + 1e-9:
                overlaps.append((index, until_s - start_s))
                start_s = until_s
        for name in _DECIMALS:
            if (value := getattr(reading, name)) is not None:
                totals, weights = self._means.get(name) or self._add_column(name)
                for index, seconds in overlaps:
                    totals[index] += value * seconds
                    weights[index] += seconds
        if (memory_bytes := reading.memory_bytes) is not None:
            for index, _ in overlaps:
                if memory_bytes > self._peak_bytes[index]:
                    self._peak_bytes[index] = memory_bytes

    def extend_to(self, time_s: float) -> None:
        """Steps that get no reading remain as a gap."""
        if time_s - self._started_s > self.length_s:
            self.length_s = time_s - self._started_s
            while self.length_s > MAX_POINTS * self._step_s:
                self._halve()

    def columns(self) -> dict[str, list[float | None]]:
        """Each step's end, its peak memory, and its mean of each other reading."""
        count = min(MAX_POINTS, math.ceil((self.length_s - 2e-9) / self._step_s))
        columns: dict[str, list[float | None]] = {
            "time_s": list(_ends_s(count, self._step_s, self.length_s)),
            "utilization_pct": [None] * count,
            "memory_bytes": [None if peak < 0 else int(peak) for peak in self._peak_bytes[:count]],
            "power_w": [None] * count,
        }
        for name, decimals in _DECIMALS.items():
            if name in self._means:
                totals, weights = self._means[name]
                columns[name] = [
                    round(total / weight, decimals) if weight > 0 else None
                    for total, weight in zip(totals[:count], weights, strict=False)
                ]
        return columns

    def _add_column(self, name: str) -> "tuple[array[float], array[float]]":
        self._means[name] = (array("d", [0]) * MAX_POINTS, array("d", [0]) * MAX_POINTS)
        return self._means[name]

    def _halve(self) -> None:
        self._peak_bytes = _halved(self._peak_bytes, max, _UNKNOWN_BYTES)
        for name, (totals, weights) in self._means.items():
            self._means[name] = (_halved(totals, add, 0), _halved(weights, add, 0))
        self._step_s *= 2


@lru_cache(maxsize=1)  # all devices have the same
def _ends_s(count: int, step_s: float, length_s: float) -> tuple[float, ...]:
    return tuple(round(min((index + 1) * step_s, length_s), 6) for index in range(count))


def _halved(
    values: Sequence[float], merge: Callable[[float, float], float], empty: float
) -> "array[float]":
    merged = array("d", map(merge, values[::2], values[1::2]))
    return merged + array("d", [empty]) * (MAX_POINTS // 2)
