"""Where threads were, as arrays: the time on each line between any two moments."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import Flags, Floats, Integers

# The first two columns of a track stand for no single line.
NO_LINE, OTHER_LINES = -1, -2
FIRST_LINE_COLUMN = 2

# The observer can miss a wait shorter than its round.
_SURELY_SEEN_WAIT_S = 0.01
_ONE_SIGHTING = 1.4  # times the doubt about its start: the longest stay that was seen just once
_TOUCHING_S = 1e-6


class Stays(NamedTuple):
    """Any number of stays, with the fields of stays.Stay."""

    start_s: Floats
    end_s: Floats
    line: Integers
    driver_pid: Integers
    start_doubt_s: Floats
    is_wait: Flags
    pid: Integers
    activity: Integers

    @classmethod
    def joined(cls, parts: Sequence["Stays"]) -> "Stays":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def chosen(self, choice: Flags | Integers | slice) -> "Stays":
        return Stays._make(values[choice] for values in self)

    def within(self, start_s: float, end_s: float) -> "Stays":
        stays = self.chosen((self.end_s > start_s) & (self.start_s < end_s))
        starts_s, ends_s = np.maximum(stays.start_s, start_s), np.minimum(stays.end_s, end_s)
        return stays._replace(start_s=starts_s, end_s=ends_s)

    @property
    def seconds(self) -> Floats:
        return self.end_s - self.start_s

    def time_between(self, edges_s: Floats, columns: Integers, width: int) -> Floats:
        """The seconds in each column between each two sorted edges. Stays may overlap."""
        count = len(edges_s)
        times_s = np.clip(np.concatenate([self.start_s, self.end_s]), edges_s[0], edges_s[-1])
        signs = np.repeat([1.0, -1.0], len(columns))
        following = np.searchsorted(edges_s, times_s)
        cells = following * width + np.tile(columns, 2)
        seconds, changes = (
            np.bincount(cells, weights, count * width).astype(float, copy=False).reshape(-1, width)
            for weights in (signs * (edges_s[following] - times_s), signs)
        )
        standing = np.cumsum(changes[:-1], axis=0, out=changes[:-1])
        standing *= np.diff(edges_s)[:, None]
        standing += seconds[1:]
        return standing


class Moves(NamedTuple):
    """What the changes from line to line tell of a track's errors, by column."""

    counts: Floats  # from each column to each
    noise: Floats  # the covariance of the errors in the columns' seconds
    seconds: Floats
    waited_s: Floats  # in the stays that the observer placed


class Track:
    """One driving thread at a time, with a column for each of its longest lines."""

    def __init__(self, stays: Stays, most_lines: int, start_s: float, end_s: float) -> None:
        self.stays = stays
        self._owned = (start_s, end_s)  # stays beyond it belong to another stretch of the run
        seconds = np.bincount(stays.line, stays.seconds).astype(float)
        longest = np.argsort(-seconds, kind="stable")[: min(most_lines, np.count_nonzero(seconds))]
        self.lines: Integers = np.concatenate([[NO_LINE, OTHER_LINES], longest])
        column_of_line = np.ones(len(seconds), int)
        column_of_line[longest] = FIRST_LINE_COLUMN + np.arange(len(longest))
        self._columns = column_of_line[stays.line]
        self._last_shares: tuple[bytes, Floats] | None = None

    def time_until(self, times_s: Floats) -> Floats:
        """The seconds in each column up to each time. Only their differences mean anything."""
        stays, width, shape = self.stays, len(self.lines), times_s.shape
        times_s = times_s.ravel()
        if not len(stays.start_s):
            return np.asarray(times_s.reshape(*shape, 1) * np.eye(width)[0])
        # Totals are needed only at the start of each stay that holds one of the times.
        current = np.maximum(np.searchsorted(stays.start_s, times_s, side="right") - 1, 0)
        is_needed = np.bincount(current, minlength=len(stays.start_s)) > 0
        following = np.cumsum(is_needed)
        count = int(following[-1]) + 1
        steps = np.bincount(self._columns * count + following, stays.seconds, width * count)
        at_starts = np.cumsum(steps.reshape(width, count), axis=1, dtype=float).T.copy()
        at_starts[:, 0] = -at_starts.sum(axis=1)
        totals = at_starts.take(following[current] - 1, axis=0)
        within_s = np.clip(times_s - stays.start_s[current], 0, stays.seconds[current])
        totals.ravel()[np.arange(0, totals.size, width) + self._columns[current]] += within_s
        totals[:, 0] += times_s - within_s
        return np.asarray(totals.reshape(*shape, width))

    def shares(self, ends_s: Floats, windows_s: Floats) -> Floats:
        """Each column's share of each window. Both arrays are by view and update."""
        key = ends_s.tobytes() + windows_s.tobytes()  # a chip's cores report together
        if self._last_shares is None or self._last_shares[0] != key:
            before, after = self.time_until(np.stack([ends_s - windows_s, ends_s]))
            self._last_shares = key, np.maximum(after - before, 0) / windows_s[:, :, None]
        return self._last_shares[1]

    @cached_property
    def moves(self) -> Moves:
        stays, width = self.stays, len(self.lines)
        is_owned = (self._owned[0] <= stays.start_s) & (stays.start_s < self._owned[1])
        longest_glimpse_s = _ONE_SIGHTING * stays.start_doubt_s
        follows_running = np.concatenate([[True], ~stays.is_wait[:-1]])[: len(is_owned)]
        may_be_missed = stays.is_wait & follows_running & (stays.seconds < _SURELY_SEEN_WAIT_S)
        is_glimpse = may_be_missed | (stays.seconds < longest_glimpse_s)
        # A stay seen once could have had any length, and stands for others that were not seen.
        # With the doubt about its two ends, this makes all of its length noise.
        own_variance = np.where(is_glimpse, stays.seconds**2 * 5 / 6, 0)
        # The fit leaves out the values that a rare, large error spoils.
        doubt_s = np.minimum(
            stays.start_doubt_s, 4 * np.median(np.append(stays.start_doubt_s, 0.004))
        )
        own_variance = np.minimum(
            own_variance, (_ONE_SIGHTING * doubt_s + _SURELY_SEEN_WAIT_S) ** 2
        )
        variance = doubt_s[1:] ** 2 / 12 + (own_variance[:-1] + own_variance[1:]) / 2
        is_move = is_owned[1:] & (stays.start_s[1:] - stays.end_s[:-1] < _TOUCHING_S)
        cells = (self._columns[:-1] * width + self._columns[1:])[is_move]
        counts, shared = (
            np.bincount(cells, weights, width**2).reshape(width, width).astype(float)
            for weights in (None, variance[is_move])
        )
        np.fill_diagonal(counts, 0)
        shared += shared.T  # what one line gains, the other loses
        owned_s = np.diff(np.clip([stays.start_s, stays.end_s], *self._owned), axis=0)[0]
        seconds = np.bincount(self._columns, owned_s, width).astype(float)
        waited_s = np.bincount(self._columns, owned_s * stays.is_wait, width).astype(float)
        return Moves(counts, np.diag(shared.sum(axis=1)) - shared, seconds, waited_s)
