"""Finds what a driver averages over: the window and delay under which the lines explain it best.

Each candidate keeps its misfit from one stretch of the run to the next, so evidence adds up.
"""

from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import TINY, Flags, Floats, Integers, ratio
from scaleprof._devices.fit.cadence import Series
from scaleprof._devices.fit.outliers import detrended, usual_weights
from scaleprof._devices.fit.tracks import Stays, Track

LONGEST_LAG_S = 2.3  # a delay and a window together
VIEW_COUNT = 5

_STEP_S = 1 / 120
_DELAY_STEPS = np.r_[-1:4:0.5, 4:40, 40:122:2]
_WINDOW_STEPS = np.r_[1:4, 4:24:2, 24:36:3, 36:60:6, 60:145:12]
_MOST_ROWS = 300
_MOST_LINES = 16
_CANDIDATES_AT_ONCE = 128
_LINE_SPREAD_PCT = 40.0
_LEAST_NOISE_PCT = 1.0
_GRID_MISFIT = 0.01  # of the readings' variance: what a candidate may miss for being a little off
_MOST_SAMPLER_MISFIT = 0.05
# A line's load is never quite even, and that error does not average out. So however long the
# run, a better fit counts only as if there were this many values.
_MOST_TELLING_VALUES = 14
_LEAST_EVIDENCE = 4.0  # as a log of the odds against readings that ignore the lines
_CREDIBLE, _CONCEIVABLE = 0.95, 0.9999
_SETTLING_VALUES = 500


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


class _Scores(NamedTuple):
    misfit: Floats
    line_pct: Floats  # by candidate and column
    line_weight: Floats
    best_residuals: Floats
    variation: float  # the misfit of a model without lines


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
        if len(updates.values) < 4 or np.ptp(updates.values) <= _LEAST_NOISE_PCT:
            return False
        stays = stays.within(updates.time_s[0] - LONGEST_LAG_S, updates.time_s[-1] + _STEP_S * 2)
        most_lines = min(_MOST_LINES, 2 + len(updates.values) // 4)
        track = Track(_simplified(stays, most_lines), most_lines, -np.inf, np.inf)
        candidates = self._candidates or self._all_candidates()
        reach = trend_reach(self.period_s, self.likeliest.window_s)
        is_usual_window = candidates.window_s == self.period_s
        weights = _weights_of_values(candidates, is_usual_window, updates, track, reach)
        scores = _score(candidates, is_usual_window, updates, weights, track, reach)
        count = _independent_count(scores.best_residuals)
        least = _GRID_MISFIT * scores.variation + count * _LEAST_NOISE_PCT**2
        misfit, variation = scores.misfit + least, scores.variation + least
        spent = min(len(track.lines) - 2, count / 3)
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

    def _choose_views(self, candidates: _Candidates, weights: Floats, scores: _Scores) -> None:
        credible = _credible(weights, _CREDIBLE)
        line_pct = scores.line_pct[credible] * scores.line_weight
        chosen = [0]
        nearest = np.full(len(credible), np.inf)
        while len(chosen) < VIEW_COUNT:
            nearest = np.minimum(nearest, ((line_pct - line_pct[chosen[-1]]) ** 2).sum(axis=1))
            chosen.append(int(nearest.argmax()))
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


def _simplified(stays: Stays, most_lines: int) -> Stays:
    """Keeps the longest lines. All that runs between one of them and the next counts as a line."""
    seconds = np.bincount(stays.line, stays.seconds)
    if np.count_nonzero(seconds) <= most_lines:
        return stays
    is_kept = np.isin(stays.line, np.argsort(-seconds)[: most_lines // 2])
    last_kept = np.maximum.accumulate(np.where(is_kept, np.arange(len(is_kept)), 0))
    return stays._replace(line=np.where(is_kept, stays.line, len(seconds) + stays.line[last_kept]))


def _credible(weights: Floats, share: float) -> Integers:
    order = np.argsort(-weights, kind="stable")
    return order[: np.searchsorted(np.cumsum(weights[order]), share) + 1]


def _weights_of_values(
    candidates: _Candidates, is_usual_window: Flags, updates: Series, track: Track, reach: int
) -> Floats:
    """Leaves out the values that stand out under the best of the likely candidates."""
    likely = np.argsort(-candidates.prior)[:_CANDIDATES_AT_ONCE]
    candidates, all_alike = candidates.chosen(likely), np.ones(len(updates.values))
    scores = _score(candidates, is_usual_window[likely], updates, all_alike, track, reach)
    best = np.argmax(candidates.prior / (scores.misfit + _GRID_MISFIT * scores.variation) ** 4)
    windows_s = candidates.window_s[best] * updates.lengthening
    shares = track.shares(updates.time_s[None] - candidates.delay_s[best], windows_s[None])
    return usual_weights(updates.values, shares[0], reach)


def _score(
    candidates: _Candidates,
    is_usual_window: Flags,
    updates: Series,
    trust: Floats,
    track: Track,
    reach: int,
) -> _Scores:
    """Fits the lines under each candidate. Figures outside 0 to 100 count against it."""
    ends_s = np.stack([candidates.delay_s, candidates.delay_s + candidates.window_s])
    lags_s, places = np.unique(np.round(ends_s, 5).ravel(), return_inverse=True)
    later, earlier = places.reshape(2, -1)
    until = track.time_until(updates.time_s - lags_s[:, None] * updates.lengthening)
    # Differences are small enough for short floats.
    until = ((until - until[:1]) / updates.lengthening[:, None]).astype(np.float32)
    root = np.sqrt(trust).astype(np.float32)
    until_swings = detrended(until, trust, reach, axis=1) * root[:, None]
    values = updates.values.astype(np.float32)
    swings = detrended(values, trust, reach) * root
    variation = float(swings @ swings)
    noise = max(_LEAST_NOISE_PCT**2, 0.1 * variation / len(values))
    ridge = np.eye(len(track.lines)) * noise / _LINE_SPREAD_PCT**2

    sampler_noise = track.moves.noise / updates.seconds.mean()

    misfits, figures, weights, residuals = [], [], [], []
    for first in range(0, len(later), _CANDIDATES_AT_ONCE):
        part = slice(first, first + _CANDIDATES_AT_ONCE)
        scale = (1 / candidates.window_s[part])[:, None, None]
        seconds = until[later[part]] - until[earlier[part]]
        varying = until_swings[later[part]] - until_swings[earlier[part]]
        inverse = np.linalg.inv(varying.swapaxes(1, 2) @ varying * scale**2 + ridge)
        pull = (swings @ varying)[:, :, None] * scale
        loads = inverse @ pull
        per_second = (loads * scale).astype(np.float32)
        left = values - (seconds @ per_second)[:, :, 0]
        line_s = np.ones(len(values), np.float32) @ seconds
        line_pct = loads[:, :, 0] + ratio((left[:, None] @ seconds)[:, 0], line_s)
        line_pct[line_s < 1e-4] = values.mean()
        # The level is known, so only the doubt about a line's distance from it counts.
        shares = line_s / line_s.sum(axis=1, keepdims=True)
        toward = (inverse @ shares[:, :, None])[:, :, 0]
        doubt = np.diagonal(inverse, 0, 1, 2) - 2 * toward + (shares * toward).sum(1, keepdims=True)
        excess = line_pct - np.clip(line_pct, 0, 100)
        penalty = (excess**2 / (doubt + 0.2)).max(axis=1)
        # Left in, the sampler's noise would favour whatever needs the smallest differences.
        sampled = (loads * (sampler_noise @ loads) * scale).sum(axis=(1, 2))
        explained = (loads * pull).sum(axis=(1, 2))
        # Under the usual window, all that the noise can have hidden is forgiven.
        hidden = sampled / np.maximum(1 - ratio(sampled, explained), 0.5)
        forgiven = np.where(
            is_usual_window[part], hidden, np.minimum(sampled, _MOST_SAMPLER_MISFIT * variation)
        )
        misfit = np.maximum(variation - explained - forgiven, 0) + penalty
        best = misfit.argmin()
        misfits.append(misfit)
        figures.append(np.clip(line_pct, 0, 100))
        weights.append(shares[best])
        residuals.append(swings - varying[best] @ per_second[best, :, 0])
    best = np.argmin([misfit.min() for misfit in misfits])
    line_weight = np.minimum(1, np.sqrt(np.maximum(weights[best], 0) / 0.1))
    return _Scores(
        np.concatenate(misfits), np.concatenate(figures), line_weight, residuals[best], variation
    )


def _independent_count(residuals: Floats) -> float:
    """Fewer than all where neighbours are alike, or where a few values hold all the misfit."""
    squares = residuals.astype(float) ** 2
    likeness = max(0.0, float(residuals[1:] @ residuals[:-1]) / (squares.sum() + TINY))
    lively = min(len(squares), 3 * squares.sum() ** 2 / ((squares**2).sum() + TINY))
    return float(max(min(len(squares), 8), lively * (1 - likeness) / (1 + likeness)))
