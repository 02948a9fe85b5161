"""Tries many windows and delays on one series of values, and tells how well each fits."""

from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import TINY, Flags, Floats, Integers, ratio
from scaleprof._devices.fit.cadence import Series
from scaleprof._devices.fit.outliers import detrended, stalls_in, usual_weights, weights_beside
from scaleprof._devices.fit.tracks import Stays, Track

LEAST_NOISE_PCT = 1.0

_MOST_LINES = 16
_CANDIDATES_AT_ONCE = 64
_LINE_SPREAD_PCT = 40.0
_MOST_SAMPLER_MISFIT = 0.05  # of the values' variance


class Scores(NamedTuple):
    misfit: Floats  # by candidate
    line_pct: Floats  # by candidate and line, with brief lines scaled down
    variation: float  # the misfit of a model without lines
    independent_count: float


class Trial:
    def __init__(
        self, updates: Series, stays: Stays, reach: int, window_s: Floats, delay_s: Floats
    ) -> None:
        """Takes the candidates' windows and delays. The methods refer to them by index."""
        most_lines = min(_MOST_LINES, 2 + len(updates.values) // 4)
        track = Track(_simplified(stays, most_lines), most_lines, -np.inf, np.inf)
        self.line_count = len(track.lines) - 2
        self._window_s, self._reach = window_s, reach
        self._values = updates.values.astype(np.float32)
        self._sampler_noise = track.moves.noise / updates.seconds.mean()
        calm = weights_beside(stalls_in(stays), updates.time_s, 2 * updates.seconds.mean() + 0.2)
        self._trust: Floats = calm.astype(np.float32)
        ends_s = np.round([delay_s, delay_s + window_s], 5)
        lags_s, places = np.unique(ends_s.ravel(), return_inverse=True)
        self._later, self._earlier = places.reshape(2, -1)
        # The seconds in each column until each lag before each value. Short floats save memory.
        self._until = np.empty((len(lags_s), len(self._values), len(track.lines)), np.float32)
        origin = track.time_until(updates.time_s)
        for first in range(0, len(lags_s), _CANDIDATES_AT_ONCE):
            part = slice(first, first + _CANDIDATES_AT_ONCE)
            until = track.time_until(updates.time_s - lags_s[part, None] * updates.lengthening)
            np.subtract(until, origin, out=self._until[part])
        if (updates.lengthening != 1).any():
            self._until /= updates.lengthening[:, None]

    def rough_misfit(self) -> Floats:
        """As a share of the variation. It takes the shares to vary alike under all delays."""
        swings = detrended(self._values, self._trust, self._reach)
        variation = float(swings**2 @ self._trust)
        by_lag = (detrended(swings, self._trust, self._reach) * self._trust) @ self._until
        pull = (by_lag[self._later] - by_lag[self._earlier]) / self._window_s[:, None]
        _, firsts, windows = np.unique(self._window_s, return_index=True, return_inverse=True)
        varying = detrended(self._shares(firsts), self._trust, self._reach, axis=1)
        varying *= np.sqrt(self._trust)[:, None]
        inverse = np.linalg.inv(varying.swapaxes(1, 2) @ varying + self._ridge(variation))
        explained = ((inverse[windows] @ pull[:, :, None])[:, :, 0] * pull).sum(axis=1)
        return np.asarray(np.maximum(0, 1 - explained / (variation + TINY)))

    def leave_out_outliers(self, candidate: int) -> None:
        shares = self._shares(np.array([candidate]))[0]
        self._trust = usual_weights(self._values, shares, self._trust, self._reach).astype(
            np.float32
        )

    def scores(self, candidates: Integers, has_usual_window: Flags) -> Scores:
        """Fits the lines under each. Figures outside 0 to 100 count against it."""
        root = np.sqrt(self._trust)
        swings = detrended(self._values, self._trust, self._reach) * root
        detrend = detrended(np.eye(len(root), dtype=np.float32), self._trust, self._reach)
        detrend *= root[:, None]
        variation, misfits, figures = float(swings @ swings), [], []
        best_misfit, best_residuals, best_shares = np.inf, swings, np.ones(self.line_count + 2)
        for first in range(0, len(candidates), _CANDIDATES_AT_ONCE):
            part = slice(first, first + _CANDIDATES_AT_ONCE)
            shares = self._shares(candidates[part])
            # As one large product, which is several times faster than one for each candidate.
            varying = np.tensordot(shares, detrend, (1, 1)).swapaxes(1, 2)
            inverse = np.linalg.inv(varying.swapaxes(1, 2) @ varying + self._ridge(variation))
            pull = (swings @ varying)[:, :, None]
            loads = (inverse @ pull).astype(np.float32)
            line_pct, mean_shares, penalty = self._figures(shares, loads, inverse)
            explained = (loads * pull).sum(axis=(1, 2))
            # Left in, the sampler's noise would favour whatever needs the smallest differences.
            sampled = (loads * (self._sampler_noise @ loads)).sum(axis=(1, 2))
            sampled /= self._window_s[candidates[part]]
            forgiven = np.where(
                has_usual_window[part],
                sampled / np.maximum(1 - ratio(sampled, explained), 0.5),  # all that it can hide
                np.minimum(sampled, _MOST_SAMPLER_MISFIT * variation),
            )
            misfits.append(np.maximum(variation - explained - forgiven, 0) + penalty)
            figures.append(line_pct)
            if misfits[-1][best := misfits[-1].argmin()] < best_misfit:
                best_misfit, best_shares = misfits[-1][best], mean_shares[best]
                best_residuals = swings - varying[best] @ loads[best, :, 0]
        line_pct = np.concatenate(figures) * np.sqrt(np.clip(best_shares / 0.1, 0, 1))
        count = _independent_count(best_residuals)
        return Scores(np.concatenate(misfits), line_pct, variation, count)

    def _shares(self, candidates: Integers) -> Floats:
        seconds = self._until[self._later[candidates]] - self._until[self._earlier[candidates]]
        return np.asarray(seconds / self._window_s[candidates, None, None].astype(np.float32))

    def _ridge(self, variation: float) -> Floats:
        noise = max(LEAST_NOISE_PCT**2, 0.1 * variation / len(self._values))
        return np.eye(self.line_count + 2) * noise / _LINE_SPREAD_PCT**2

    def _figures(
        self, shares: Floats, loads: Floats, inverse: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The lines' figures and mean shares, and what it would cost to make all possible."""
        left = (self._values - (shares @ loads)[:, :, 0]) * self._trust
        totals = self._trust @ shares
        line_pct = loads[:, :, 0] + ratio((left[:, None] @ shares)[:, 0], totals)
        line_pct[totals < 1e-3] = self._values.mean()
        # The level is known, so only the doubt about a line's distance from it counts.
        means = totals / self._trust.sum()
        toward = (inverse @ means[:, :, None])[:, :, 0]
        doubt = np.diagonal(inverse, 0, 1, 2) - 2 * toward + (means * toward).sum(1, keepdims=True)
        possible = np.clip(line_pct, 0, 100)
        return possible, means, ((line_pct - possible) ** 2 / (doubt + 0.2)).max(axis=1)


def _simplified(stays: Stays, most_lines: int) -> Stays:
    """Keeps the longest lines. All that runs between one of them and the next counts as a line."""
    seconds = np.bincount(stays.line, stays.seconds)
    if np.count_nonzero(seconds) <= most_lines:
        return stays
    is_kept = np.isin(stays.line, np.argsort(-seconds)[: most_lines // 2])
    last_kept = np.maximum.accumulate(np.where(is_kept, np.arange(len(is_kept)), 0))
    return stays._replace(line=np.where(is_kept, stays.line, len(seconds) + stays.line[last_kept]))


def _independent_count(residuals: Floats) -> float:
    """Fewer than all where neighbours are alike, or where a few values hold all the misfit."""
    squares = residuals.astype(float) ** 2
    likeness = max(0.0, float(residuals[1:] @ residuals[:-1]) / (squares.sum() + TINY))
    lively = min(len(squares), 3 * squares.sum() ** 2 / ((squares**2).sum() + TINY))
    return float(max(min(len(squares), 8), lively * (1 - likeness) / (1 + likeness)))
