"""One device's sums for every line, and the figures that come of them."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import Floats, Integers, gathered
from scaleprof._devices.fit.cadence import Series
from scaleprof._devices.fit.memory import MemoryFit
from scaleprof._devices.fit.quantity import QuantityFit, Sensor
from scaleprof._devices.fit.stretch import Holding, Stretch
from scaleprof._devices.fit.tracks import FIRST_LINE_COLUMN
from scaleprof._devices.reading_log import Logged

UTILIZATION, POWER = "utilization_pct", "power_w"
_FEWEST_LINES_FOR_POWER = 32


class Readings:
    """A device's readings around one stretch."""

    def __init__(self, numbers: "array[float]") -> None:
        columns = np.frombuffer(numbers).reshape(-1, len(Logged._fields)).T.copy()
        self.columns: dict[str, Floats] = dict(zip(Logged._fields, columns, strict=True))

    def series(self, name: str, scale: float = 1.0) -> Series | None:
        start_s, end_s, taken_s = (self.columns[key] for key in ("start_s", "end_s", "taken_s"))
        values = self.columns[name] * scale
        series = Series(
            taken_s, end_s - start_s, values, np.zeros(len(values)), np.ones(len(values))
        )
        is_known = ~np.isnan(values + taken_s) & (end_s > start_s)
        return series.chosen(is_known) if is_known.any() else None

    def known_share(self, name: str, edges_s: Floats) -> Floats:
        """How much of each bin has a reading of that name."""
        is_known = ~np.isnan(self.columns[name])
        times_s = np.stack([self.columns["start_s"], self.columns["end_s"]], axis=1)
        steps_s = np.stack([np.zeros(len(times_s)), np.diff(times_s)[:, 0] * is_known], axis=1)
        known_s = np.interp(edges_s, times_s.ravel(), np.cumsum(steps_s))
        return np.asarray(np.diff(known_s) / np.diff(edges_s))


class LineSums(NamedTuple):
    """By line number, in a table with one row for each field."""

    seconds: Floats  # over all threads
    driven_s: Floats  # over the threads that drive the device, by their part in it
    # Time with a known utilization, and the utilization times that time.
    known_s: Floats
    load: Floats
    known_driven_s: Floats
    driven_load: Floats
    # The same of power.
    powered_s: Floats
    powered_driven_s: Floats
    driven_energy_j: Floats
    # Time in stays too brief to fill a window, and time of the others that is blurred.
    brief_s: Floats
    blurred_s: Floats


class DeviceFit:
    def __init__(self) -> None:
        self.quantities = {name: QuantityFit() for name in (UTILIZATION, POWER)}
        self.memory = MemoryFit()
        self._table: Floats = np.zeros((len(LineSums._fields), 0))

    def line_sums(self, line_count: int) -> LineSums:
        if (missing := line_count - self._table.shape[1]) > 0:
            self._table = np.pad(self._table, ((0, 0), (0, missing)))
        return LineSums(*self._table)

    def renumber(self, numbers: Integers) -> None:
        self._table = gathered(self._table, numbers)
        self.memory.renumber(numbers)
        for fit in self.quantities.values():
            fit.sums.lines[FIRST_LINE_COLUMN:] = numbers[fit.sums.lines[FIRST_LINE_COLUMN:]]

    def add(
        self,
        stretch: Stretch,
        holding: Holding,
        readings: Readings,
        measured: dict[str, tuple[Series, Sensor]],
        line_count: int,
        power_scale: float,
    ) -> None:
        sums, everyone, driven = self.line_sums(line_count), stretch.presence, holding.driven
        by_bin = np.zeros((5, len(stretch.edges_s) - 1))
        by_bin[0] = readings.known_share("start_s", stretch.edges_s)
        for row, name in ((1, UTILIZATION), (3, POWER)):
            if name in measured:
                polls, sensor = measured[name]
                # With very many devices, what room there is goes to utilization.
                has_room = name == UTILIZATION or holding.most_lines >= _FEWEST_LINES_FOR_POWER
                fitted = holding if has_room else holding._replace(seats=[])
                values = self.quantities[name].add(stretch, polls, fitted, sensor)
                by_bin[row] = readings.known_share(name, stretch.edges_s)
                by_bin[row + 1] = by_bin[row] * values
        by_bin[4] /= power_scale
        of_everyone = (sums.seconds, sums.known_s, sums.load, sums.powered_s)
        _add(of_everyone, everyone.lines, by_bin[:4] @ everyone.seconds)
        of_drivers = (
            sums.driven_s,
            sums.known_driven_s,
            sums.driven_load,
            sums.powered_driven_s,
            sums.driven_energy_j,
        )
        _add(of_drivers, driven.lines, by_bin @ driven.seconds)
        if UTILIZATION in measured:
            blurred = stretch.blurred_s(*_reach_and_blur_s(measured[UTILIZATION][1], stretch.bin_s))
            _add((sums.brief_s, sums.blurred_s), everyone.lines, blurred)


def _add(totals: Sequence[Floats], lines: Integers, amounts: Floats | Sequence[Floats]) -> None:
    for total, amount in zip(totals, amounts, strict=True):
        total[lines] += amount


def _reach_and_blur_s(sensor: Sensor, bin_s: float) -> tuple[float, float]:
    """The shortest stay that surely fills a window, and how much of it other lines may colour."""
    search = sensor.search
    window_s, doubt_s = search.views[0].window_s, search.delay_doubt_s + bin_s
    return window_s + search.period_s + doubt_s, max(window_s, search.period_s) / 2 + doubt_s
