"""One stretch of the run, laid out once for all the devices that are fitted to it."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import Floats, Integers
from scaleprof._devices.fit.outliers import stalls_in
from scaleprof._devices.fit.tracks import Stays, Track
from scaleprof._devices.stays import Stay, Stint

_SHORTEST_BIN_S = 0.025
_MOST_BINS = 720
_FEWEST_BINS = 120
_MOST_CELLS = 300_000
_MOST_FITTED_HOLDERS = 16


class Presence(NamedTuple):
    """The seconds that threads spent on some lines, by bin and line."""

    lines: Integers
    seconds: Floats


class Seat(NamedTuple):
    """The driving thread of a device's first holder, or of its second, and so on."""

    track: Track
    stalls: Stays
    changes_s: Floats
    weights: Floats  # its part in the device before the first change, and after each

    def weight_at(self, times_s: Floats) -> Floats:
        return self.weights[np.searchsorted(self.changes_s, times_s)]


class Holding(NamedTuple):
    seats: list[Seat]
    driven: Presence
    most_lines: int  # that the fit may tell apart


class Stretch:
    """The stays reach a little beyond it on both sides, as the driver's windows do."""

    def __init__(self, numbers: "array[float]", start_s: float, end_s: float) -> None:
        self.start_s, self.end_s = start_s, end_s
        columns = np.frombuffer(numbers).reshape(-1, len(Stay._fields)).T
        kinds = float, float, int, int, float, bool, int, int
        self.stays = Stays(*(each.astype(kind) for each, kind in zip(columns, kinds, strict=True)))
        self._owned = self.stays.within(start_s, end_s)
        line_count = int(np.count_nonzero(np.bincount(self._owned.line)))
        most_bins = np.clip(_MOST_CELLS // max(line_count, 1), _FEWEST_BINS, _MOST_BINS)
        bin_count = int(np.clip((end_s - start_s) / _SHORTEST_BIN_S, 1, most_bins))
        self.bin_s = (end_s - start_s) / bin_count
        self.edges_s: Floats = np.linspace(start_s, end_s, bin_count + 1)
        self._holdings: dict[tuple[int, tuple[Stint, ...]], Holding] = {}
        self._blurs: dict[tuple[float, float], tuple[Floats, Floats]] = {}

    @cached_property
    def presence(self) -> Presence:
        """Of all threads."""
        return self._presence(self._owned)

    @cached_property
    def last_stay_s(self) -> float:
        """When the last line ended, which may be after the stretch."""
        return float(self.stays.end_s.max(initial=self.start_s))

    def blurred_s(self, reach_s: float, blur_s: float) -> tuple[Floats, Floats]:
        """For each line present: its time in stays within the reach, and the others' blur."""
        if (reach_s, blur_s) not in self._blurs:
            stays = self.stays
            owned_s = np.diff(
                np.clip([stays.start_s, stays.end_s], self.start_s, self.end_s), axis=0
            )[0]
            is_brief = stays.seconds < reach_s
            blurred_s = owned_s * blur_s / np.maximum(stays.seconds, reach_s)
            self._blurs[reach_s, blur_s] = (
                np.bincount(stays.line, owned_s * is_brief)[self.presence.lines].astype(float),
                np.bincount(stays.line, blurred_s * ~is_brief)[self.presence.lines].astype(float),
            )
        return self._blurs[reach_s, blur_s]

    def holding(self, stints: Sequence[Stint], most_lines: int) -> Holding:
        """Takes a device's holders over time, each of whom has an even part in it."""
        key = most_lines, tuple(stints)
        if key not in self._holdings:
            seat_count = min(_MOST_FITTED_HOLDERS, max(len(stint.pids) for stint in stints))
            seats = [self._seat(stints, number, most_lines) for number in range(seat_count)]
            self._holdings[key] = Holding(seats, self._driven(stints), most_lines)
        return self._holdings[key]

    def stays_of_holders(self, stints: Sequence[Stint]) -> Stays:
        """Of all their threads."""
        of_any = self.stays.chosen(np.isin(self.stays.pid, [pid for s in stints for pid in s.pids]))
        parts = [(of_any.within(stint.start_s, stint.end_s), stint.pids) for stint in stints]
        return Stays.joined([part.chosen(np.isin(part.pid, pids)) for part, pids in parts])

    @cached_property
    def _by_driver(self) -> dict[int, Stays]:
        driving = np.flatnonzero(self.stays.driver_pid)
        order = driving[np.argsort(self.stays.driver_pid[driving], kind="stable")]
        pids, firsts = np.unique(self.stays.driver_pid[order], return_index=True)
        by_driver = {}
        for pid, places in zip(pids.tolist(), np.split(order, firsts)[1:], strict=True):
            in_order = places[np.argsort(self.stays.start_s[places], kind="stable")]
            by_driver[pid] = self.stays.chosen(in_order)
        return by_driver

    def _stays_of(self, pid: int, stint: Stint) -> Stays:
        stays = self._by_driver.get(pid) or self.stays.chosen(slice(0))
        return stays.within(stint.start_s, stint.end_s)

    def _seat(self, stints: Sequence[Stint], number: int, most_lines: int) -> Seat:
        taken = [stint for stint in stints if number < len(stint.pids)]
        stays = Stays.joined([self._stays_of(stint.pids[number], stint) for stint in taken])
        # With more holders than seats, the fit covers too little of a line's time to speak for it.
        weights = [float(number == 0)]
        weights += [(number < len(stint.pids)) / len(stint.pids) for stint in stints]
        changes_s = np.array([stint.start_s for stint in stints])
        return Seat(
            Track(stays, most_lines, self.start_s, self.end_s),
            stalls_in(stays),
            changes_s,
            np.array(weights),
        )

    def _driven(self, stints: Sequence[Stint]) -> Presence:
        by_count: dict[int, list[Stays]] = {}
        for stint in stints:
            parts = by_count.setdefault(len(stint.pids), [])
            parts += [self._stays_of(pid, stint) for pid in stint.pids]
        joined = {count: Stays.joined(parts) for count, parts in by_count.items()}
        lines = np.flatnonzero(np.bincount(np.concatenate([s.line for s in joined.values()])))
        parts_s = [self._presence(stays, lines).seconds / count for count, stays in joined.items()]
        return Presence(lines, sum(parts_s[1:], parts_s[0]))

    def _presence(self, stays: Stays, lines: Integers | None = None) -> Presence:
        lines = np.flatnonzero(np.bincount(stays.line)) if lines is None else lines
        if not len(lines):
            return Presence(lines, np.zeros((len(self.edges_s) - 1, 0)))
        seconds = stays.time_between(self.edges_s, np.searchsorted(lines, stays.line), len(lines))
        seconds[seconds < 1e-9] = 0
        return Presence(lines, seconds)
