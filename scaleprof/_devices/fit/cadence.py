"""When a driver's averages really ended. Most drivers hold a value between updates.

A poll tells only that an update came since the poll before. Updates are evenly spaced, though,
so each one's neighbours narrow it down to a few milliseconds.
"""

from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import Flags, Floats, Integers

_PERIODS_S = np.geomspace(0.02, 2.2, 400)
_LONGEST_TELLING_GAP_S = 2.5
_AGREEING_SHARE = 0.93
_SHORTEST_HOLD = 1.5  # in polls
_NEIGHBOURS = 24
_UNEVEN_S = 0.015  # how far from an even spacing a driver's updates may come
_TELLING_SUPPORT, _FULL_SUPPORT = 6, 100
_LEAST_NEAR_SHARE = 0.6
_INSTANT_S = 0.025  # a reading that follows a line this soon is no average to speak of


class Series(NamedTuple):
    """One quantity's values. Each stands for the `seconds` before its time."""

    time_s: Floats
    seconds: Floats
    values: Floats
    doubt_s: Floats  # the true time lies anywhere in a stretch this long
    lengthening: Floats  # how many times longer than usual its window was

    def chosen(self, choice: Flags | slice) -> "Series":
        return Series._make(values[choice] for values in self)


class Cadence(NamedTuple):
    hold_s: float | None = None  # None if every reading is a fresh one
    support: int = 0  # the number of changes that show it

    @property
    def is_settled(self) -> bool:
        return self.support >= _FULL_SUPPORT


def find_cadences(polls: Series, line_changes_s: Floats, is_usually_held: bool) -> list[Cadence]:
    """The likeliest first. There are others only where the changes are too few to tell."""
    changed = _changes(polls)
    after_s, by_s = polls.time_s[changed - 1], polls.time_s[changed]
    least_s, most_s = after_s[1:] - by_s[:-1], by_s[1:] - after_s[:-1]
    is_telling = least_s < _LONGEST_TELLING_GAP_S
    least_s, most_s = least_s[is_telling], most_s[is_telling]
    support = len(least_s)
    if not support:
        return [Cadence()]
    if _changes_with_the_lines(polls, changed, line_changes_s):
        return [Cadence(None, min(support, 10))]
    fresh, gaps_s = Cadence(None, support), (least_s + most_s) / 2
    periods_s = _PERIODS_S[:, None]
    agrees = np.floor(most_s[:200] / periods_s) * periods_s > np.maximum(least_s[:200], 0)
    possible = np.flatnonzero(agrees.mean(axis=1) >= _AGREEING_SHARE)
    if not len(possible):
        return [fresh]
    # Any fraction of the period agrees too, so the last run of those that do is the likeliest.
    runs = np.split(_PERIODS_S[possible], np.flatnonzero(np.diff(possible) > 1) + 1)[::-1]
    rough_s = [max(run.mean(), 0.8 * run[-1]) for run in runs]
    if support >= _TELLING_SUPPORT:
        rough_s = [_refined(rough_s[0], gaps_s)]
    elif not is_usually_held:
        return [fresh]  # so few gaps may as well be the lengths of bursts
    # Under a fraction of the true period, each value would pass for several.
    near_s = [each_s for each_s in rough_s if each_s > _LEAST_NEAR_SHARE * rough_s[0]]
    holds_s = [_fitted(each_s, gaps_s) for each_s in near_s]
    holds_s.sort(key=lambda hold_s: -_likelihood(hold_s, gaps_s, (most_s - least_s) / 2))
    cadences = [Cadence(hold_s, support) for hold_s in holds_s]
    return [cadence for cadence in cadences if _is_credible(cadence, polls, changed)] or [fresh]


def _refined(hold_s: float, gaps_s: Floats) -> float:
    """Short gaps first, since a rough period would miscount the updates in a long one."""
    for longest_s in (1.5 * hold_s, 3.5 * hold_s, np.inf):
        if len(short_s := gaps_s[gaps_s < longest_s]):
            hold_s = short_s.sum() / np.maximum(1, np.round(short_s / hold_s)).sum()
    return hold_s


def _fitted(hold_s: float, gaps_s: Floats) -> float:
    changes_s = np.r_[0, np.cumsum(gaps_s)]
    return float(np.polyfit(_numbered(changes_s, hold_s), changes_s, 1)[0])


def _likelihood(hold_s: float, gaps_s: Floats, doubts_s: Floats) -> float:
    """A gap is likelier in the middle of what its polls allow. A short period fits by chance."""
    missed_s = np.abs(gaps_s - np.maximum(1, np.round(gaps_s / hold_s)) * hold_s)
    return float(np.log(np.maximum(1 - missed_s / doubts_s, 0.01) * hold_s).sum())


def _is_credible(held: Cadence, polls: Series, changed: Integers) -> bool:
    assert held.hold_s
    # Lines of about equal length can pass for periods, but they do not keep time.
    earliest_s, latest_s = _bounds(polls.time_s[changed - 1], polls.time_s[changed], held)
    keeps_time = np.mean(earliest_s < latest_s + _UNEVEN_S) >= 0.7
    return bool(keeps_time and held.hold_s >= _SHORTEST_HOLD * np.median(polls.seconds))


def reports_in(polls: Series, period_s: float) -> Series:
    """From a driver that reports at its own pace, each time over all since its last report."""
    lengthening = np.diff(polls.time_s, prepend=-np.inf) / period_s
    return polls._replace(lengthening=np.where(np.abs(lengthening - 1) < 0.5, lengthening, 1))


def updates_in(polls: Series, cadence: Cadence) -> Series:
    """One value for each of the driver's updates, those that changed nothing too."""
    hold_s, changed = cadence.hold_s, _changes(polls)
    if hold_s is None or not len(polls.time_s):
        return polls
    first_s, last_s = polls.time_s[0], polls.time_s[-1]
    changes_s, doubts_s = _narrowed(polls.time_s[changed - 1], polls.time_s[changed], cadence)
    if not len(changed):
        changes_s, doubts_s = np.array([first_s]), np.array([hold_s])
    numbers = _numbered(changes_s, hold_s)
    before = int((changes_s[0] - first_s) / hold_s)
    after = int(max(0, last_s - changes_s[-1] - doubts_s[-1] / 2) / hold_s)
    wanted = np.arange(-before, numbers[-1] + after + 1)
    outside = wanted - np.clip(wanted, 0, numbers[-1])
    time_s = np.interp(wanted, numbers, changes_s) + outside * hold_s
    showing = np.minimum(np.searchsorted(polls.time_s, time_s), len(polls.time_s) - 1)
    doubt_s = np.zeros(len(time_s))  # an unchanged value is true of any moment near it
    if len(changed):
        showing[numbers + before], doubt_s[numbers + before] = changed, doubts_s
    updates = Series(
        time_s, np.full(len(time_s), hold_s), polls.values[showing], doubt_s, np.ones(len(time_s))
    )
    return updates.chosen(polls.time_s[showing] - time_s < hold_s)  # or a later one replaced it


def _changes(polls: Series) -> Integers:
    return np.flatnonzero(np.diff(polls.values)) + 1


def _changes_with_the_lines(polls: Series, changed: Integers, line_changes_s: Floats) -> bool:
    """A reading of the instant holds still too, but for the lines' time and not the driver's."""
    values, counts = np.unique(polls.values[changed], return_counts=True)
    usual = np.argsort(counts)[-5:]
    is_few = len(changed) >= 16 and counts[usual].sum() > 0.9 * len(changed)
    if is_few and np.ptp(values[usual[counts[usual] > 1]]) > 10:
        return True  # an average would take the values between
    since = np.searchsorted(line_changes_s, polls.time_s[:-1] - _INSTANT_S)
    follows_a_line = np.searchsorted(line_changes_s, polls.time_s[1:] + _INSTANT_S / 5) > since
    return bool(follows_a_line[changed - 1].mean() >= 0.9 and follows_a_line.mean() < 0.5)


def _numbered(changes_s: Floats, hold_s: float) -> Integers:
    steps = np.maximum(1, np.round(np.diff(changes_s) / hold_s)).astype(int)
    return np.concatenate([[0], np.cumsum(steps)])


def _narrowed(after_s: Floats, by_s: Floats, cadence: Cadence) -> tuple[Floats, Floats]:
    """The time of each change, and the doubt that is left about it."""
    if not len(by_s):
        return by_s, by_s
    earliest_s, latest_s = _bounds(after_s, by_s, cadence)
    of_period_s = 2 * (by_s - after_s) / cadence.support
    doubt_s = np.minimum(np.abs(latest_s - earliest_s) + of_period_s, by_s - after_s)
    return np.clip((earliest_s + latest_s) / 2, after_s, by_s), doubt_s


def _bounds(after_s: Floats, by_s: Floats, cadence: Cadence) -> tuple[Floats, Floats]:
    """The earliest and latest time for each change that its neighbours' polls allow."""
    assert cadence.hold_s
    after_s = np.maximum(after_s, by_s - cadence.hold_s)
    numbers = _numbered((after_s + by_s) / 2, cadence.hold_s)
    places = np.arange(len(by_s))[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)
    places = np.clip(places, 0, len(by_s) - 1)
    apart = numbers[:, None] - numbers[places]
    # The period is known to about a poll, divided by the number of periods that were seen.
    slack_s = np.abs(apart) * np.median(by_s - after_s) / cadence.support
    earliest_s = (after_s[places] + apart * cadence.hold_s - slack_s).max(axis=1)
    latest_s = (by_s[places] + apart * cadence.hold_s + slack_s).min(axis=1)
    return earliest_s, latest_s
