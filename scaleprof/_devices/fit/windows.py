"""Finds what a driver averages over: the window and delay under which the lines explain it best.

Each candidate keeps its misfit from one stretch of the run to the next, so evidence adds up.
"""

from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import Floats, Integers
from scaleprof._devices.fit.cadence import Series
from scaleprof._devices.fit.tracks import Stays
from scaleprof._devices.fit.trial import LEAST_NOISE_PCT, Scores, Trial

LONGEST_LAG_S = 2.3  # a delay and a window together
VIEW_COUNT = 5
FAR_LONGER = 1.3  # than the likeliest window

_STEP_S = 1 / 120
_DELAY_STEPS = np.r_[-1:4:0.5, 4:40, 40:122:2]
_WINDOW_STEPS = np.r_[1:4, 4:24:2, 24:36:3, 36:60:6, 60:145:12]
_MOST_ROWS = 300
_MOST_TRIED = 320
_GRID_MISFIT = 0.01  # of the readings' variance: what a candidate may miss for being a little off
_ROUGH_MISFIT = 0.15  # likewise, what a rough trial may be wrong by
# A line's load is never quite even, and that error does not average out. So however long the
# run, a better fit counts only as if there were this many values.
_MOST_TELLING_VALUES = 14
_LEAST_EVIDENCE = 4.0  # as a log of the odds against readings that ignore the lines
_CREDIBLE, _CONCEIVABLE = 0.95, 0.9999
_SETTLING_VALUES = 500
_FEW_VALUES, _POSSIBLE = 20, 0.001
_LONG_WINDOW = 2.2  # in periods


class Lag(NamedTuple):
    window_s: float
    delay_s: float


class _Candidates(NamedTuple):
    window_s: Floats
    delay_s: Floats
    prior: Floats
    misfit: Floats  # over all stretches so far

    def chosen(self, choice: Integers) -> "_Candidates":
        return _Candidates._make(values[choice] for values in self)


def trend_reach(period_s: float, window_s: float) -> int:
    """The number of values on either side that make up a slow trend, which tells lines nothing."""
    return round(min(40, 6 * max(period_s, window_s, 0.1) / period_s))


class WindowSearch:
    def __init__(self, period_s: float, is_held: bool) -> None:
        self.period_s = period_s
        self.is_found = False
        # The likeliest, then those that are still credible and would change the figures most.
        # Until there is evidence, the longest window claims the least.
        self.views = [Lag(max(1.0, period_s), 0.0)] * VIEW_COUNT
        self.delay_doubt_s = 0.5
        self._is_held = is_held
        self._candidates: _Candidates | None = None  # until there is evidence, all of them
        self._variation = self._count = 0.0

    @property
    def likeliest(self) -> Lag:
        return self.views[0] if self.is_found else Lag(self.period_s, 0.0)

    @property
    def is_settled(self) -> bool:
        return self._count >= _SETTLING_VALUES

    def learn(self, updates: Series, stays: Stays) -> bool:
        """Tells whether the values held any evidence."""
        updates = _liveliest(updates)
        if len(updates.values) < 4 or np.ptp(updates.values) <= LEAST_NOISE_PCT:
            return False
        stays = stays.within(updates.time_s[0] - LONGEST_LAG_S, updates.time_s[-1] + _STEP_S * 2)
        candidates = self._candidates or self._all_candidates()
        reach = trend_reach(self.period_s, self.likeliest.window_s)
        trial = Trial(updates, stays, reach, candidates.window_s, candidates.delay_s)
        promise = candidates.prior / (trial.rough_misfit() + _ROUGH_MISFIT) ** 4
        tried = np.argsort(-promise)[:_MOST_TRIED]
        trial.leave_out_outliers(int(tried[0]))
        candidates = candidates.chosen(tried)
        scores = trial.scores(tried, (candidates.window_s == self.period_s) & self._is_held)
        count = scores.independent_count
        least = _GRID_MISFIT * scores.variation + count * LEAST_NOISE_PCT**2
        misfit, variation = scores.misfit + least, scores.variation + least
        spent = min(trial.line_count, count / 3)
        log_odds = (count - spent) / 2 * np.log(variation / misfit) - spent
        if np.logaddexp.reduce(log_odds + np.log(candidates.prior)) < _LEAST_EVIDENCE:
            return False
        candidates = candidates._replace(misfit=candidates.misfit + misfit)
        self._variation += variation
        self._count += count - spent
        # The less the lines explain, the more of the misfit is noise that does average out.
        explained = max(0.3, 1 - candidates.misfit.min() / self._variation)
        telling = min(self._count, _MOST_TELLING_VALUES / explained)
        weights = candidates.prior * (candidates.misfit.min() / candidates.misfit) ** (telling / 2)
        weights /= weights.sum()
        self._choose_views(candidates, weights, scores)
        self._candidates = candidates.chosen(_credible(weights, _CONCEIVABLE))
        self.is_found = True
        return True

    def _all_candidates(self) -> _Candidates:
        """Before any evidence, short delays and a window of one period are the likeliest."""
        window_s, delay_s = (
            np.append(_WINDOW_STEPS * _STEP_S, self.period_s),
            _DELAY_STEPS * _STEP_S,
        )
        period_share = 0.85 if self._is_held else 0.15
        spread = np.gradient(np.log(_WINDOW_STEPS))
        window_prior = np.append(spread / spread.sum() * (1 - period_share), period_share)
        prompt = np.exp(-0.5 * (delay_s / 0.003) ** 2) / 0.0075
        short = np.exp(-np.abs(delay_s) / 0.04) / 0.05
        delay_prior = (0.65 * prompt + 0.2 * short + 0.15) * np.gradient(delay_s)
        windows, delays = np.indices((len(window_s), len(delay_s))).reshape(2, -1)
        prior = window_prior[windows] * delay_prior[delays]
        return _Candidates(window_s[windows], delay_s[delays], prior, np.zeros(len(prior)))

    def _choose_views(self, candidates: _Candidates, weights: Floats, scores: Scores) -> None:
        credible = _credible(weights, _CREDIBLE)
        chosen = [0]
        # A brief burst under a long window looks like a long, weak one under a short window. With
        # only a few bursts, nothing but the prior stands against that.
        longest = np.argsort(-candidates.window_s, kind="stable")
        possible_s = candidates.window_s[
            longest[np.searchsorted(weights[longest].cumsum(), _POSSIBLE)]
        ]
        least_s = max(FAR_LONGER * candidates.window_s[credible[0]], _LONG_WINDOW * self.period_s)
        if self._count < _FEW_VALUES and possible_s > least_s:
            chosen.append(len(credible))
            credible = np.append(credible, (weights * (candidates.window_s == possible_s)).argmax())
        line_pct = scores.line_pct[credible]
        while len(chosen) < VIEW_COUNT:
            distances = ((line_pct[:, None] - line_pct[chosen]) ** 2).sum(axis=2)
            chosen.append(int(distances.min(axis=1).argmax()))
        window_s, delay_s = candidates.window_s[credible], candidates.delay_s[credible]
        self.views = [Lag(float(window_s[index]), float(delay_s[index])) for index in chosen]
        ends_s = np.stack([delay_s, delay_s + window_s])
        self.delay_doubt_s = float(np.abs(ends_s - ends_s[:, chosen[:1]]).max())


def _liveliest(updates: Series) -> Series:
    if len(updates.values) <= _MOST_ROWS:
        return updates
    moved = np.cumsum(np.abs(np.diff(updates.values, prepend=updates.values[0])))
    gains = moved[_MOST_ROWS - 1 :] - moved[: 1 - _MOST_ROWS]
    best = np.flatnonzero(gains == gains.max())
    first = best[len(best) // 2]
    return updates.chosen(slice(first, first + _MOST_ROWS))


def _credible(weights: Floats, share: float) -> Integers:
    order = np.argsort(-weights, kind="stable")
    return order[: np.searchsorted(np.cumsum(weights[order]), share) + 1]
