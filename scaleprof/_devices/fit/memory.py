"""Each line's peak and growth of one device's memory, where the readings tell them.

A reading of memory is of one moment, so it needs no regression. But a change between two readings
may be the work of any line that ran between them, however briefly. Shared out by time, it would
go to the line that waited longest. It goes to a line only if no other can have made it.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from scaleprof._activity import LineKey
from scaleprof._devices.account import Account
from scaleprof._devices.fit.arrays import Flags, Floats, Integers, gathered
from scaleprof._devices.fit.outline import Outline
from scaleprof._devices.fit.stretch import Stretch
from scaleprof._devices.fit.tracks import Stays
from scaleprof._devices.reading_log import Listing
from scaleprof._devices.stays import RAN, STILL, TICK_S, WOKE

# How much of a figure may be in doubt before it counts as unknown.
_MOST_DOUBTED_GROWTH = 0.25
_MOST_DOUBTED_PEAK = 0.05
_MOST_UNWATCHED_SHARE = 0.5  # of the line's time
_MOST_FOREIGN_SHARE = 0.1  # of the changes between two lists of processes
_LONGEST_QUICK_POLL_S = 0.1
_SHORTEST_PAUSE = 0.8  # between two polls, in periods
_QUICKEST_READ_S = 0.002
_GAP_PERIODS, _SHORTEST_GAP_S = 2.5, 1.0
_SURELY_SEEN_STAY_S = 0.02
_MOST_OUTLINES = 64


class Levels(NamedTuple):
    """The readings of memory. Each was made at some moment between its two times."""

    earliest_s: Floats
    taken_s: Floats
    used_bytes: Floats


class _Sums(NamedTuple):
    """By line number. Peaks are plus one, so that 0 is unknown."""

    seconds: Floats
    watched_s: Floats  # between two readings
    growth_bytes: Floats
    doubted_bytes: Floats  # of the changes that the line may have made, or not
    sure_peak: Floats
    possible_peak: Floats


class MemoryFigures(NamedTuple):
    """By line number. NaN is unknown."""

    peak_bytes: Floats
    growth_bytes: Floats


class Sources:
    """The source of the lines of one stretch. A file is read only if memory changes on it."""

    def __init__(self, keys: Sequence[LineKey]) -> None:
        self.keys = keys
        self._outline = lru_cache(_MOST_OUTLINES)(Outline)

    def of(self, line: int) -> tuple[Outline, int]:
        file, number = self.keys[line]
        return self._outline(file), number

    @cached_property
    def numbers(self) -> dict[LineKey, int]:
        return {key: line for line, key in enumerate(self.keys)}


class MemoryFit:
    def __init__(self) -> None:
        self._table: Floats = np.zeros((len(_Sums._fields), 0))

    def add(
        self, stretch: Stretch, account: Account, columns: dict[str, Floats], sources: Sources
    ) -> None:
        sums, (lines, seconds) = self._sums(len(sources.keys)), stretch.presence
        sums.seconds[lines] += seconds.sum(axis=0)
        levels = _levels(columns, account)
        if len(levels.taken_s) < 2:
            return
        watched_s = np.diff(_watched_until(levels, stretch.edges_s)) / stretch.bin_s @ seconds
        sums.watched_s[lines] += watched_s
        if np.ptp(levels.used_bytes):
            _add_peaks(sums, levels, stretch, sources)
            _add_growth(sums, levels, stretch, account, sources)
        else:
            watched = lines[watched_s > 0]
            sums.sure_peak[watched] = np.maximum(sums.sure_peak[watched], levels.used_bytes[0] + 1)

    def renumber(self, numbers: Integers) -> None:
        self._table = gathered(self._table, numbers)

    def figures(self, line_count: int) -> MemoryFigures:
        sums = self._sums(line_count)
        has_peak = sums.possible_peak <= (1 + _MOST_DOUBTED_PEAK) * sums.sure_peak
        has_growth = sums.doubted_bytes <= _MOST_DOUBTED_GROWTH * np.abs(sums.growth_bytes)
        has_growth &= sums.watched_s > (1 - _MOST_UNWATCHED_SHARE) * sums.seconds
        return MemoryFigures(
            np.where(has_peak & (sums.sure_peak > 0), sums.sure_peak - 1, np.nan),
            np.where(has_growth, sums.growth_bytes, np.nan),
        )

    def _sums(self, line_count: int) -> _Sums:
        if (missing := line_count - self._table.shape[1]) > 0:
            self._table = np.pad(self._table, ((0, 0), (0, missing)))
        return _Sums(*self._table)


def _levels(columns: dict[str, Floats], account: Account) -> Levels:
    """A read is timed when it returns. A slow tool may give a value as old as its last answer."""
    earliest_s, taken_s, pace = columns["start_s"], columns["taken_s"], account.pace
    if pace.can_be_read_on_demand and pace.period_s <= _LONGEST_QUICK_POLL_S:
        earliest_s = earliest_s + _SHORTEST_PAUSE * pace.period_s
    elif not pace.can_be_read_on_demand:
        earliest_s = np.minimum(earliest_s, taken_s - pace.period_s)
    is_known = ~np.isnan(taken_s + columns["memory_bytes"])
    earliest_s = np.maximum.accumulate(np.minimum(earliest_s, taken_s - _QUICKEST_READ_S)[is_known])
    return Levels(earliest_s, taken_s[is_known], columns["memory_bytes"][is_known])


def _is_gap(levels: Levels) -> Flags:
    """Between each two readings."""
    apart_s = np.diff(levels.taken_s)
    return np.asarray(apart_s > max(_SHORTEST_GAP_S, _GAP_PERIODS * float(np.median(apart_s))))


def _watched_until(levels: Levels, times_s: Floats) -> Floats:
    watched_s = np.cumsum(np.diff(levels.taken_s) * ~_is_gap(levels))
    return np.asarray(np.interp(times_s, levels.taken_s, np.r_[0, watched_s]))


def _add_peaks(sums: _Sums, levels: Levels, stretch: Stretch, sources: Sources) -> None:
    stays = stretch.stays.within(stretch.start_s, stretch.end_s)
    start_s, end_s = _watched_until(levels, np.stack([stays.start_s, stays.end_s]))
    stays = stays.chosen(end_s > start_s)
    start_s, end_s, start_doubt_s, end_doubt_s = stays.start_s, stays.end_s, *_half_doubts_s(stays)
    peaks = levels.used_bytes + 1
    first_own = np.searchsorted(levels.earliest_s, start_s + start_doubt_s)
    end_own = np.searchsorted(levels.taken_s, end_s - end_doubt_s, side="right")
    before = np.maximum(np.searchsorted(levels.taken_s, start_s - start_doubt_s) - 1, 0)
    after = np.minimum(np.searchsorted(levels.earliest_s, end_s + end_doubt_s), len(peaks) - 1)
    has_own = first_own < end_own
    lowest = -_highest(-peaks, before, after + 1)
    sure = np.where(has_own, _highest(peaks, first_own, end_own), lowest)
    possible = _highest(peaks, before, after + 1)
    # A change just as a stay begins or ends is a neighbour's if this line only waits.
    for at in np.flatnonzero(has_own & (possible > sure)):
        outline, number = sources.of(stays.line[at])
        if outline.only_sleeps(number) if outline.has(number) else stays.activity[at] == STILL:
            possible[at] = sure[at]
    np.maximum.at(sums.sure_peak, stays.line, sure)
    np.maximum.at(sums.possible_peak, stays.line, possible)


def _highest(values: Floats, firsts: Integers, ends: Integers) -> Floats:
    """In each range of indexes. That of an empty range means nothing."""
    bounds = np.stack([firsts, ends], axis=1).ravel()
    return np.asarray(np.maximum.reduceat(np.append(values, 0), bounds)[::2])


def _half_doubts_s(stays: Stays) -> tuple[Floats, Floats]:
    """How far each stay's start and end may be off. An end is as unsure as the next start."""
    order = np.argsort(stays.start_s)
    places = np.searchsorted(stays.start_s[order], stays.end_s)
    following = order[np.minimum(places, len(order) - 1)]
    end_doubt_s = stays.start_doubt_s[following] * (stays.start_s[following] == stays.end_s)
    return stays.start_doubt_s / 2 + TICK_S, end_doubt_s / 2 + TICK_S


def _add_growth(
    sums: _Sums, levels: Levels, stretch: Stretch, account: Account, sources: Sources
) -> None:
    from_s, until_s = levels.earliest_s[:-1], levels.taken_s[1:]
    changes = np.diff(levels.used_bytes)
    changes[(until_s > stretch.last_stay_s) & (changes < 0)] = 0  # the job's exit
    is_clear = _are_the_jobs(changes, until_s, account.log.listings) & ~_is_gap(levels)
    is_near = (changes != 0) & (until_s >= stretch.start_s) & (from_s < stretch.end_s)
    if not is_near.any():
        return
    # Where the driver's list does not name the holders, any process may be one.
    is_listed = account.holders.used_by_job(None) is True
    stays = stretch.stays_of_holders(account.log.stints) if is_listed else stretch.stays
    suspects = _Suspects(stays, sources)
    for at in np.flatnonzero(is_near):
        lines, maker = suspects.between(from_s[at], until_s[at])
        if is_clear[at] and maker is not None:
            lines = lines[lines != maker]
            if until_s[at] < stretch.end_s:  # or else the next stretch counts it
                sums.growth_bytes[maker] += changes[at]
        sums.doubted_bytes[lines] += abs(changes[at])
    # A line that is only ever glimpsed also runs at moments when it is not seen.
    counts = np.bincount(stays.line)
    is_glimpsed = np.bincount(stays.line, stays.seconds) < 2 * TICK_S * counts
    sums.doubted_bytes[np.flatnonzero(is_glimpsed)] += np.abs(changes[is_near]).sum()


class _Suspects:
    """The lines that may have changed the memory, those that the sampler missed too."""

    def __init__(self, stays: Stays, sources: Sources) -> None:
        self._sources, self._stays = sources, stays
        start_doubt_s, end_doubt_s = _half_doubts_s(stays)
        self._first_s, self._last_s = stays.start_s - start_doubt_s, stays.end_s + end_doubt_s
        self._sure_from_s = stays.start_s + start_doubt_s
        self._sure_until_s = stays.end_s - end_doubt_s
        # A driving thread may wait for native ones that allocate, as in a backward pass.
        self._may_work = (stays.driver_pid > 0) | (stays.activity != STILL)
        self._shows_its_rounds: dict[int, bool] = {}

    def between(self, from_s: float, until_s: float) -> tuple[Integers, int | None]:
        """The lines that were seen then, and the one that answers for all that time, if any."""
        stays = self._stays
        near = np.flatnonzero((self._first_s <= until_s) & (self._last_s >= from_s))
        covers = (self._sure_from_s[near] <= from_s) & (self._sure_until_s[near] >= until_s)
        is_suspect = self._may_work[near] | ~covers
        seen, covering = stays.chosen(near[is_suspect]), near[is_suspect & covers]
        lines = np.unique(seen.line)
        if not len(lines):
            return lines, None
        longest = seen.seconds.argmax()
        line, pid = int(seen.line[longest]), seen.driver_pid[longest]
        outline, number = self._sources.of(line)
        if outline.only_sleeps(number):
            is_its = False
        elif outline.runs_once(number) and pid:
            # Its thread cannot have left it and come back, so a line glimpsed meanwhile is a call.
            is_call = (seen.driver_pid == pid) & (seen.seconds < _SURELY_SEEN_STAY_S)
            own = (stays.line == line) & (stays.driver_pid == pid)
            is_its = bool(
                (is_call | (seen.line == line)).all()
                and self._sure_from_s[own].min() <= from_s
                and self._sure_until_s[own].max() >= until_s
            )
        else:
            is_its = len(lines) == 1 and len(covering) > 0 and self._hides_no_line(line, covering)
        return lines, line if is_its else None

    def _hides_no_line(self, line: int, chosen: Integers) -> bool:
        outline, number = self._sources.of(line)
        activity = self._stays.activity[chosen]
        if (activity == WOKE).any():  # it ran between its waits, but was never seen where
            return False
        if (activity == RAN).any() and line not in self._shows_its_rounds:
            loops = outline.loops_around(number)
            self._shows_its_rounds[line] = all(self._is_seen_to_turn(line, each) for each in loops)
        return self._shows_its_rounds.get(line, True)

    def _is_seen_to_turn(self, line: int, loop: set[int]) -> bool:
        """Whether another of the loop's lines is long enough to be seen in every round."""
        stays, (file, _), numbers = self._stays, self._sources.keys[line], self._sources.numbers
        others = {numbers.get((file, number), line) for number in loop} - {line}
        is_long = np.isin(stays.line, list(others)) & (stays.seconds >= _SURELY_SEEN_STAY_S)
        rounds = np.bincount(stays.line[is_long], minlength=1).max()
        return bool(rounds >= max(2, np.count_nonzero(stays.line == line) / 2))


def _are_the_jobs(changes: Floats, times_s: Floats, listings: Sequence[Listing]) -> Flags:
    """Whether the lists of processes on either side of each change allow it to be a line's."""
    if not listings:
        return np.ones(len(changes), bool)
    # A column for the time before each list, and one for the time after the last.
    table = np.array([listings[0], *listings, listings[-1]], float).T
    _, job_count, job_bytes, tenant_count, _ = table[:, 1:] + table[:, :-1]
    apart_s, job_count_gain, job_gain, _, tenant_gain = np.diff(table)
    places, count = np.searchsorted(table[0, 1:-1], times_s), len(apart_s)
    net, moved = np.bincount(places, changes, count), np.bincount(places, np.abs(changes), count)
    foreign = np.abs(np.where((job_bytes > 0) & (apart_s > 0), net - job_gain, tenant_gain))
    # What a tenant takes and gives back between two lists shows in neither.
    foreign += (tenant_count > 0) * (moved - np.abs(net) * (apart_s > 0))
    is_own = (foreign <= _MOST_FOREIGN_SHARE * moved) & ((job_count > 0) | ~job_count.any())
    has_left = job_count_gain < 0  # a process's memory goes after its last line
    return np.asarray(is_own[places] & ~(has_left[places] & (changes < 0)))
