"""A device's figures for the whole run."""

import math

from scaleprof._devices.series import Interval, ReadingSums, WeightedMean
from scaleprof._devices.timeline import Timeline

_SHORTEST_COMPARISON_S = 1.5
_TOLERATED_DIFFERENCE = 0.2
_LONGEST_POWER_LAG_S = 1.0
# Energy that leaves out more of the run than both of these would pass for the whole run's.
_TOLERATED_GAP_S, _TOLERATED_GAP_SHARE = 1.5, 0.1


class EnergyMeter:
    """Energy from the device's counter, and from power for the time the counter does not span."""

    def __init__(self) -> None:
        self._counted_j: float | None = None
        self._uncounted_j: float | None = None  # integrated since the counter last moved
        self._counter_j = math.inf
        self._counter_time_s = -math.inf
        self.counted_power_w = WeightedMean()
        # The mean power by each source, over the time that both cover.
        self._by_counter_w, self._by_readings_w = WeightedMean(), WeightedMean()
        self._counted_s = self._uncounted_s = 0.0
        self._lowest_w, self._highest_w = math.inf, 0.0

    def add_power(self, power_w: float, seconds: float) -> None:
        self._uncounted_j = (self._uncounted_j or 0.0) + power_w * seconds
        self._uncounted_s += seconds
        if power_w < self._lowest_w:
            self._lowest_w = power_w
        if power_w > self._highest_w:
            self._highest_w = power_w

    def add_counter(self, counter_j: float, time_s: float, ended_s: float) -> None:
        # The counter moves in steps, so an equal value does not mean that nothing was spent.
        if counter_j == self._counter_j or self._counter_time_s >= ended_s:
            return
        if counter_j > self._counter_j and time_s > self._counter_time_s:
            power_w = (counter_j - self._counter_j) / (time_s - self._counter_time_s)
            in_run_s = min(time_s, ended_s) - self._counter_time_s
            self._counted_j = (self._counted_j or 0.0) + power_w * in_run_s
            self.counted_power_w.add(power_w, in_run_s)
            self._counted_s += in_run_s
            if self._uncounted_j is not None and math.isclose(
                self._uncounted_s, in_run_s, rel_tol=0.01
            ):
                self._by_counter_w.add(power_w, in_run_s)
                self._by_readings_w.add(self._uncounted_j / self._uncounted_s, in_run_s)
        else:  # the first value, or the first after a reset
            self._counted_j, self._counted_s = self.energy_j, self.covered_s
        self._uncounted_j, self._uncounted_s = None, 0.0
        self._counter_j, self._counter_time_s = counter_j, time_s

    def disagreement(self) -> tuple[float, float] | None:
        """The mean power by the counter and by the readings, if they differ too widely."""
        counted, read = self._by_counter_w, self._by_readings_w
        if counted.weight < _SHORTEST_COMPARISON_S:
            return None
        # Power that the driver averages lags behind the counter when the load changes.
        lag_j = (self._highest_w - self._lowest_w) * _LONGEST_POWER_LAG_S
        tolerated_j = max(lag_j, _TOLERATED_DIFFERENCE * max(counted.total, read.total))
        if abs(counted.total - read.total) <= tolerated_j:
            return None
        return counted.total / counted.weight, read.total / read.weight

    @property
    def covered_s(self) -> float:
        """The time that `energy_j` stands for."""
        return self._counted_s + self._uncounted_s

    @property
    def energy_j(self) -> float | None:
        if self._counted_j is None:
            return self._uncounted_j
        return self._counted_j + (self._uncounted_j or 0.0)


class DeviceTotals:
    def __init__(self, started_s: float, tolerated_gap_s: float | None = None) -> None:
        self._tolerated_gap_s = tolerated_gap_s or _TOLERATED_GAP_S
        self.sums = ReadingSums()
        self.voltage_v = WeightedMean()
        self.energy = EnergyMeter()
        self.timeline = Timeline(started_s)

    def add(self, interval: Interval, ended_s: float = math.inf) -> None:
        """Counts the part of the interval that lies within the run."""
        reading = interval.reading
        if seconds := interval.overlap_s(-math.inf, ended_s):
            self.sums.add(reading, seconds)
            self.voltage_v.add(reading.voltage_v, seconds)
            self.timeline.add(interval.start_s, interval.start_s + seconds, reading)
            if reading.power_w is not None:
                self.energy.add_power(reading.power_w, seconds)
        if reading.energy_counter_j is not None:
            self.energy.add_counter(reading.energy_counter_j, interval.end_s, ended_s)

    @property
    def energy_j(self) -> float | None:
        run_s = self.timeline.length_s
        tolerated_s = max(self._tolerated_gap_s, _TOLERATED_GAP_SHARE * run_s)
        return self.energy.energy_j if run_s - self.energy.covered_s <= tolerated_s else None

    @property
    def mean_power_w(self) -> float | None:
        read_w = self.sums.power_w
        return self.energy.counted_power_w.value if read_w is None else read_w
