"""Which lines the fit has resolved, which it knows only as a group, and each one's error bar."""

from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import Flags, Floats, Integers, ratio
from scaleprof._devices.fit.solve import Estimate
from scaleprof._devices.fit.sums import Sums
from scaleprof._devices.fit.tracks import FIRST_LINE_COLUMN

WIDEST_RESOLVED_PCT = 20.0
LEAST_ERROR_PCT = 2.0

_STANDARD_ERRORS = 2.3
_ALIKE_PCT, _ALIKE_ERRORS = 7.0, 1.6
_SHORTEST_TOLD_STAY_S = 0.008  # two ticks of the CPU timer
_LONGEST_SUSPECT_STAY_S = 0.5
_LEAST_TRUE_SHARE = 0.8  # of the time that the samples give such brief lines
_WEAKEST_LINK = 0.04  # of the busier line's moves
_MOST_LINKS_PER_LINE = 8


class Verdict(NamedTuple):
    """By column."""

    load: Floats  # the line's own if it is resolved, else its group's or its neighbourhood's
    lowest: Floats  # bounds on the line's own load
    highest: Floats
    is_resolved: Flags
    group: Integers  # the first column of a group whose joint load is known, or -1


def judge(sums: Sums, estimate: Estimate, extra_error: Floats) -> Verdict:
    """`extra_error` is what the fit cannot know that it misses, in points."""
    load, seconds = estimate.load, sums.seconds[0]
    clusters = _Clusters(estimate, seconds, extra_error)
    error = clusters.errors()
    lowest, highest = np.maximum(load - error, 0), np.minimum(load + error, 100)
    is_line = (np.arange(len(load)) >= FIRST_LINE_COLUMN) & (seconds > 1e-9)
    is_untold = (seconds <= 1e-9) | (_mean_stay_s(sums) < _SHORTEST_TOLD_STAY_S)
    lowest[is_untold], highest[is_untold] = 0, 100
    is_measured = is_line & ~is_untold
    beats = _possible_beats(sums, load, error, is_line)
    for beat in beats:
        lowest[beat], highest[beat], is_measured[beat] = 0, 100, False

    def bound(
        members: Integers, others_s: Floats, mean: Floats | float, margin: Floats | float
    ) -> None:
        """Lines that together are nearly idle, or nearly busy, leave each other little room."""
        share = seconds[members] / (seconds[members] + others_s)
        share *= np.where(is_measured[members], 1, _LEAST_TRUE_SHARE)
        np.maximum.at(lowest, members, 100 - (100 - mean + margin) / share)
        np.minimum.at(highest, members, (mean + margin) / share)

    # Where two lines meet is often far less certain than what they do together.
    pairs = np.array(_links(sums.moves, is_measured), int).reshape(-1, 2)
    ones, partners = np.r_[pairs, pairs[:, ::-1]].T
    bound(ones, seconds[partners], *clusters.of_pairs(ones, partners))
    for beat in beats:
        for member in beat[1:]:
            clusters.join(beat[0], member)

    def is_narrow() -> Flags:
        return np.maximum(highest - load, load - lowest) <= WIDEST_RESOLVED_PCT

    for first, second in _links(sums.moves, is_line & ~is_narrow()):
        if clusters.are_apart(first, second) and not clusters.are_known(first, second):
            clusters.join(first, second)
    group, shown = np.full(len(load), -1), load.copy()
    for members, mean, margin in clusters.known_groups():
        bound(np.array(members), seconds[members].sum() - seconds[members], mean, margin)
        group[members], shown[members] = members[0], mean
    load = np.clip(load, np.minimum(lowest, highest), highest)
    is_resolved = is_narrow() & is_line
    group[is_resolved] = -1
    loose = ~is_resolved & (group < 0)
    shown = np.where(loose, neighbourhood_mean(sums, load, loose), shown)
    return Verdict(np.where(is_resolved, load, shown), lowest, highest, is_resolved, group)


def neighbourhood_mean(sums: Sums, load: Floats, among: Flags) -> Floats:
    """For each column, the mean load of the chosen columns that share its windows."""
    return ratio(sums.together @ (load * among), sums.together @ among)


def _mean_stay_s(sums: Sums) -> Floats:
    return np.asarray(sums.line_s / np.maximum(sums.moves.sum(axis=0), 1))


def _possible_beats(sums: Sums, load: Floats, error: Floats, is_line: Flags) -> list[Integers]:
    """Loops of short or running lines that all look alike.

    So would any loop that is nearly in step with the driver's window or with the CPU timer.
    """
    stays = np.maximum(sums.moves.sum(axis=0), 1)
    window_s = sums.window_s[0] / sums.seconds[0].sum()
    is_short = _mean_stay_s(sums) < max(_LONGEST_SUSPECT_STAY_S, window_s)
    # The nearer a loop is to the timer's pace, the longer it seems to stay on each running line.
    is_suspect = is_line & (is_short | (sums.waited_s < sums.line_s / 2))
    suspects = np.flatnonzero(is_suspect)
    moves = sums.moves[np.ix_(suspects, suspects)]
    leeway = np.maximum(_ALIKE_PCT, _ALIKE_ERRORS * error)
    is_alike = np.abs(load[suspects] - load[suspects, None]) < np.hypot.outer(
        *[leeway[suspects]] * 2
    )
    is_usual = moves > np.maximum(1, _WEAKEST_LINK * np.maximum.outer(*[stays[suspects]] * 2))
    reaches = (is_usual & is_alike | np.eye(len(suspects), dtype=bool)).astype(np.float32)
    for _ in range(len(suspects).bit_length()):
        reaches = np.sign(reaches @ reaches)
    if not len(suspects):
        return []
    first_of_loop = (reaches * reaches.T).argmax(axis=1)
    looping = np.flatnonzero(np.bincount(first_of_loop) > 1)
    loops = [suspects[first_of_loop == first] for first in looping]
    # Small steps from line to line can add up to a large difference.
    return [loop for loop in loops if _is_level(load[loop], leeway[loop], sums.line_s[loop])]


def _is_level(load: Floats, leeway: Floats, seconds: Floats) -> bool:
    distances = (load - np.average(load, weights=seconds / leeway**2)) / leeway
    return bool(np.average(distances**2, weights=seconds) < 1)


def _links(moves: Floats, among: Flags) -> list[tuple[int, int]]:
    """Pairs of the chosen lines that often follow each other, the closest first."""
    links = moves + moves.T
    totals = links.sum(axis=1)
    strength = np.triu(ratio(links, np.maximum.outer(totals, totals)), 1) * among * among[:, None]
    firsts, seconds = np.nonzero(strength >= _WEAKEST_LINK)
    order = np.argsort(-strength[firsts, seconds])[: _MOST_LINKS_PER_LINE * len(moves)]
    return list(zip(firsts[order].tolist(), seconds[order].tolist(), strict=True))


def _error(variance: Floats, totals: Floats, seconds: Floats) -> Floats:
    """`totals` holds each set's load, its bias, and its shift in each of the other views."""
    squares = _STANDARD_ERRORS**2 * np.maximum(variance, 0) + totals[:, 1] ** 2
    squares += (totals[:, 2:] ** 2).max(axis=1)
    return np.asarray(np.sqrt(squares / seconds**2 + LEAST_ERROR_PCT**2))


class _Clusters:
    """Sets of columns, each with the error of its mean load. A set goes by its first column."""

    def __init__(self, estimate: Estimate, seconds: Floats, extra_error: Floats) -> None:
        # All are sums over a set's seconds, so that two sets join by adding.
        self._seconds = np.maximum(seconds, 1e-9)
        self._covariance = estimate.covariance * self._seconds * self._seconds[:, None]
        shifts = estimate.other_views - estimate.load
        bias = estimate.bias + extra_error
        self._totals = np.vstack([estimate.load, bias, shifts]).T * self._seconds[:, None]
        self._first = list(range(len(seconds)))
        self._members = {first: [first] for first in self._first}
        self._error: dict[int, float] = dict(enumerate(self.errors().tolist()))

    def errors(self, sets: slice = slice(None)) -> Floats:
        return _error(np.diagonal(self._covariance)[sets], self._totals[sets], self._seconds[sets])

    def of_pairs(self, ones: Integers, others: Integers) -> tuple[Floats, Floats]:
        """The mean load of each two sets, and its error."""
        own, covariance = np.diagonal(self._covariance), self._covariance[ones, others]
        totals = self._totals[ones] + self._totals[others]
        seconds = self._seconds[ones] + self._seconds[others]
        return totals[:, 0] / seconds, _error(
            own[ones] + own[others] + 2 * covariance, totals, seconds
        )

    def are_apart(self, one: int, other: int) -> bool:
        return self._first[one] != self._first[other]

    def are_known(self, *columns: int) -> bool:
        """Whether each is in a group whose load is known well enough to leave it at that."""
        firsts = (self._first[column] for column in columns)
        return all(self._error[first] <= WIDEST_RESOLVED_PCT * 0.75 for first in firsts)

    def join(self, one: int, other: int) -> None:
        kept, gone = sorted((self._first[one], self._first[other]))
        self._covariance[kept] += self._covariance[gone]
        self._covariance[:, kept] += self._covariance[:, gone]
        self._totals[kept] += self._totals[gone]
        self._seconds[kept] += self._seconds[gone]
        for member in self._members[gone]:
            self._first[member] = kept
        self._members[kept] += self._members.pop(gone)
        self._error[kept] = float(self.errors(slice(kept, kept + 1))[0])

    def known_groups(self) -> list[tuple[list[int], float, float]]:
        """The members of each, their mean load and its error."""
        return [
            (members, self._totals[first, 0] / self._seconds[first], self._error[first])
            for first, members in self._members.items()
            if len(members) > 1 and self._error[first] <= WIDEST_RESOLVED_PCT
        ]
