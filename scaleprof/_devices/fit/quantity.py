"""The fit of one quantity of one device, and what is known of the driver that reports it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import Floats
from scaleprof._devices.fit.cadence import Cadence, Series, find_cadences, reports_in, updates_in
from scaleprof._devices.fit.solve import Estimate, Regression
from scaleprof._devices.fit.stretch import Holding, Seat, Stretch
from scaleprof._devices.fit.sums import Sums
from scaleprof._devices.fit.windows import WindowSearch

_MOST_PROBES = 2
_MOST_ROWS = 700
_ROWS_PER_WINDOW = 3
_LONGEST_PAUSE = 16  # in stretches


class Probe(NamedTuple):
    polls: Series
    seat: Seat


class Sensor:
    """How a kind of device reports a quantity. Devices of one model learn it together."""

    def __init__(self, poll_period_s: float, has_own_pace: bool, is_usually_held: bool) -> None:
        self._has_own_pace = has_own_pace
        self._is_usually_held = is_usually_held
        self._cadence = Cadence()
        self.search = WindowSearch(poll_period_s, is_held=has_own_pace)
        self._fruitless_searches = self._pause = 0

    def learn(self, probes: Sequence[Probe]) -> None:
        """Takes the devices that are likeliest to tell anything first."""
        probes = [probe for probe in probes[:_MOST_PROBES] if np.ptp(probe.polls.values) > 0]
        if not probes:
            return
        self._learn_cadence(probes[0])
        self._pause -= 1
        if self.search.is_settled or self._pause > 0:
            return
        is_fruitful = any(
            self.search.learn(self.updates(polls), seat.track.stays) for polls, seat in probes
        )
        # A search costs more than all else, so it grows rare on a device that ignores the lines.
        self._fruitless_searches = 0 if is_fruitful else self._fruitless_searches + 1
        self._pause = min(self._fruitless_searches // 2, _LONGEST_PAUSE)

    def updates(self, polls: Series) -> Series:
        if self._has_own_pace:
            return reports_in(polls, self.search.period_s)
        return updates_in(polls, self._cadence)

    def _learn_cadence(self, probe: Probe) -> None:
        if self._cadence.is_settled:
            return
        if self._has_own_pace:
            cadences = [Cadence(None, len(probe.polls.values))]
        else:
            line_changes_s = probe.seat.track.stays.start_s
            cadences = find_cadences(probe.polls, line_changes_s, self._is_usually_held)
        if cadences[0].support <= self._cadence.support:
            return
        explaining = (each for each in cadences if self._lets_lines_explain(each, probe))
        self._cadence = next(explaining, cadences[0]) if len(cadences) > 1 else cadences[0]
        search = self._new_search(self._cadence, probe.polls)
        if not self.search.is_found or abs(search.period_s / self.search.period_s - 1) > 0.03:
            self.search = search

    def _lets_lines_explain(self, cadence: Cadence, probe: Probe) -> bool:
        search = self._new_search(cadence, probe.polls)
        return search.learn(updates_in(probe.polls, cadence), probe.seat.track.stays)

    def _new_search(self, cadence: Cadence, polls: Series) -> WindowSearch:
        period_s = cadence.hold_s or float(np.median(np.diff(polls.time_s)))
        return WindowSearch(period_s, self._has_own_pace or cadence.hold_s is not None)


class QuantityFit:
    def __init__(self) -> None:
        self.sums = Sums()
        self.lowest, self.highest = 100.0, 0.0  # of the values
        self._regression: Regression | None = None

    def add(self, stretch: Stretch, polls: Series, holding: Holding, sensor: Sensor) -> Floats:
        """Gives the value in each bin, moved back to the time that it tells of."""
        updates, search, seats = sensor.updates(polls), sensor.search, holding.seats
        if not len(updates.values):
            updates = polls
        self.lowest = min(self.lowest, polls.values.min())
        self.highest = max(self.highest, polls.values.max())
        window_s, delay_s = search.likeliest
        middles_s = updates.time_s - delay_s - window_s / 2
        # Halves keep a bin from taking all of a value that covers only part of it.
        moments_s = stretch.edges_s[:-1] + np.array([[0.25], [0.75]]) * stretch.bin_s
        nearest = np.searchsorted((middles_s[:-1] + middles_s[1:]) / 2, moments_s)
        by_bin: Floats = updates.values[nearest].mean(axis=0)

        owned = updates.chosen((stretch.start_s <= middles_s) & (middles_s < stretch.end_s))
        if seats and len(owned.values) > 1:
            # Windows that overlap almost wholly tell no more than a few of them do.
            overlap = int(window_s / search.period_s / _ROWS_PER_WINDOW)
            stride = max(overlap, 1 + len(owned.values) // _MOST_ROWS)
            owned = owned._replace(seconds=owned.seconds * stride).chosen(slice(0, None, stride))
            self.sums.make_room([seat.track for seat in seats], holding.most_lines)
            rows = [
                self.sums.add(owned, weights, seat.track, seat.stalls, search.views)
                for seat in seats
                if (weights := seat.weight_at(owned.time_s - delay_s - window_s / 2)).any()
            ]
            self._regression = Regression(self.sums)
            self._regression.add_misfit(rows)
        return by_bin

    def estimate(self) -> Estimate | None:
        return self._regression.estimate() if self._regression else None
