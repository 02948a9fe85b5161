"""Each line's own load from the running sums, with the doubt about it.

A line's figure is the average around it, plus what the window's blur took from it. The blur is
known, and the regression gives the differences between the lines that were blurred. So a long
stay needs no regression, and the figures always add up to the readings.
"""

from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import TINY, Floats, local_mean, ratio
from scaleprof._devices.fit.sums import Rows, Sums
from scaleprof._devices.fit.windows import FAR_LONGER

_LINE_SPREAD_PCT = 50.0  # between lines, before any evidence
_LEAST_NOISE_PCT = 0.7
_TYPICAL_NOISE_PCT = 3.0
_TREND_LOSS = 0.92  # of the sampler's noise, what taking off the trend leaves
_NOISE_DOUBT = 0.25  # how wrong the estimate of that noise may be
_NOISE_MARGIN = 1.6
_DRIFT_EFFECT = 1.5
_UNEVENNESS_EFFECT = 1.3
_DISAGREEMENT_EFFECT = 2.0
_FURTHEST_PULL = 2.0  # in standard errors
_UNSEEN_SPREAD_PCT = 80.0
_PHASE_SPREAD_PCT = 90.0
# In simulation, steady loads drift by 0.3 of the misfit and 0.2 points more. Phases drift further.
_DRIFT_OF_NOISE = 0.3
_PHASE_DRIFT_PCT = (0.2, 1.7)  # from no sign of phases to a sure one
_LONG_WINDOW_S = 0.3  # a shorter one loses little to the trend
_ROWS_PER_BLOCK = 4


class Estimate(NamedTuple):
    """By column."""

    load: Floats
    covariance: Floats
    other_views: Floats  # the loads under the other credible windows and delays
    bias: Floats  # how far loads that are not constant may have misled the fit
    follows_lines: bool


class Regression:
    """Solves for the differences between lines, in the directions that the shares can tell."""

    def __init__(self, sums: Sums) -> None:
        self._sums = sums
        self._directions, self._noise_share = _telling_directions(sums)
        self._prior = _prior_covariance(sums.moves)

    def add_misfit(self, new_rows: list[Rows]) -> None:
        """Adds to the sums how far the new rows are from the fit, and so how far to trust it."""
        sums, directions = self._sums, self._directions
        doubt = directions.T @ sums.doubt @ directions
        for rows in new_rows:
            seen = rows.share_swings @ directions * rows.seconds[:, None]
            doubt += seen.T @ seen * (_TYPICAL_NOISE_PCT**2 * rows.overlap)
        loads = self._solved(0, doubt)[0]
        for rows in new_rows:
            left = rows.swings - rows.share_swings @ loads
            sums.misfit += float(rows.seconds @ left**2)
            sums.patterned_misfit += self._patterned(rows, left, loads)
            sums.doubt += self._doubt_from(rows, left)
            sums.add_drift(rows, loads)
            sums.add_gain_gap(rows, loads)
            sums.add_blurred_time(rows)

    def estimate(self) -> Estimate:
        sums, directions = self._sums, self._directions
        doubt = directions.T @ sums.doubt @ directions
        # An error in the noise that is taken off scales a direction's whole effect.
        effects = directions.T @ sums.swing_load[0] / (1 - self._noise_share)
        doubt += np.diag((_NOISE_DOUBT * self._noise_share * effects) ** 2)
        loads, loads_covariance = self._solved(0, doubt)
        blur = ratio(sums.together - sums.noise, sums.seconds[0][:, None])
        sharpen = np.eye(len(loads)) - blur
        covariance = sharpen @ loads_covariance @ sharpen.T
        around = ratio(sums.load, sums.seconds)
        # Values are noisy even where there is no blur to take off.
        value_variance = sums.misfit / max(sums.window_count, 1)
        independent = ratio(np.maximum(np.diagonal(blur), 0) * value_variance, sums.seconds[0])
        covariance += np.diag(independent)
        others = np.array(
            [
                _bounded(around[view] + sharpen @ self._solved(view, doubt)[0], covariance)
                for view in range(1, len(around))
            ]
        )
        load = _bounded(around[0] + sharpen @ loads, covariance)
        # Loads that change slowly leave a drift, and loads that change within a stay leave misfit.
        drift = np.sqrt(ratio(sums.drift, sums.seconds[0])) * np.diagonal(sharpen)
        sampled = _NOISE_DOUBT * float(loads @ sums.noise @ loads)
        unexplained = max(0, sums.patterned_misfit - sampled) / max(sums.variation, TINY)
        disagreement = _DISAGREEMENT_EFFECT * ratio(sums.gain_gap, sums.seconds[0])
        sharpened = ratio(sums.together @ (load - around[0]) ** 2, sums.seconds[0])
        unevenness = np.sqrt((unexplained + disagreement**2) * np.maximum(sharpened, 0))
        bias = np.hypot(_DRIFT_EFFECT * drift, _UNEVENNESS_EFFECT * unevenness)
        bias = np.hypot(bias, _UNSEEN_SPREAD_PCT * sums.unseen_blur())
        bias = np.sqrt(bias**2 + self._phase_bias() ** 2 + self._window_bias() ** 2)
        return Estimate(load, covariance, others, bias, self._follows_lines())

    def _window_bias(self) -> Floats:
        """Under a far longer window, the differences between lines are lost with the trend."""
        sums = self._sums
        least_s = max(FAR_LONGER * sums.window_s[0], _LONG_WINDOW_S * sums.seconds[0].sum())
        views = [0, *np.flatnonzero(sums.window_s > least_s)]
        own = ratio(sums.unblurred_s, sums.seconds)[views]
        return np.asarray(_UNSEEN_SPREAD_PCT * (own[0] - own.min(axis=0)))

    def _phase_bias(self) -> Floats:
        """Where loads change between phases, the phase that the fit heeds most speaks for all."""
        sums = self._sums
        misweighted, unheeded = sums.uneven_heed()
        noise = np.sqrt(sums.misfit / max(sums.seconds[0].sum(), TINY))
        drift = np.sqrt(ratio(sums.drift, sums.seconds[0])) - _DRIFT_OF_NOISE * noise
        has_phases = np.interp(drift, _PHASE_DRIFT_PCT, [0, 1])
        blurred = np.minimum(2 * ratio(sums.heeded_s.sum(axis=0), sums.seconds[0]), 1)
        return np.asarray(
            blurred
            * np.maximum(
                _PHASE_SPREAD_PCT * has_phases * misweighted, _UNSEEN_SPREAD_PCT * unheeded
            )
        )

    def _solved(self, view: int, doubt: Floats) -> tuple[Floats, Floats]:
        """The loads in one view, up to a common level, and their covariance."""
        sums, directions, prior = self._sums, self._directions, self._prior
        noise = sums.noise * (_TREND_LOSS * sums.window_s[0] / max(sums.window_s[view], TINY))
        response = directions.T @ (sums.swings_together[view] - noise)
        spread = response @ prior
        total = spread @ response.T + doubt + TINY * np.eye(len(doubt))
        pull = directions.T @ sums.swing_load[view]
        if view:
            return np.linalg.solve(total, pull) @ spread, prior
        gain = np.linalg.solve(total, spread).T
        return gain @ pull, prior - gain @ spread

    def _patterned(self, rows: Rows, left: Floats, loads: Floats) -> float:
        """The misfit that loads coming a little early or late would explain, beyond chance."""
        root = np.sqrt(rows.seconds)[:, None]
        fitted, shifted = (
            rows.share_swings @ self._directions * root,
            (rows.shifted_swings @ loads).T * root,
        )
        ridge = 1e-3 * np.eye(fitted.shape[1])
        shifted -= fitted @ np.linalg.solve(fitted.T @ fitted + ridge, fitted.T @ shifted)
        pull = (left * root[:, 0]) @ shifted
        explained = pull @ np.linalg.solve(shifted.T @ shifted + 1e-3 * np.eye(len(pull)), pull)
        return float(
            explained - 2 * len(pull) * rows.overlap * (rows.seconds @ left**2) / len(left)
        )

    def _doubt_from(self, rows: Rows, left: Floats) -> Floats:
        # The fit bends toward a value that alone tells of a line, which hides its error.
        pull = ((rows.share_swings @ self._directions) ** 2).sum(axis=1) * rows.seconds
        left = left / (1 - np.minimum(pull * rows.overlap, 0.8))
        variance = np.maximum(local_mean(left**2, round(rows.overlap)), rows.timing_noise)
        weighted = rows.share_swings * rows.seconds[:, None]
        singly = (weighted.T * ((variance + _LEAST_NOISE_PCT**2) * rows.overlap)) @ weighted
        # Errors that come in runs show only in sums over blocks.
        firsts = np.arange(0, len(left), round(_ROWS_PER_BLOCK * rows.overlap))
        blocks = np.add.reduceat(weighted * left[:, None], firsts)
        return np.asarray(0.7 * singly + 0.5 * blocks.T @ blocks)

    def _follows_lines(self) -> bool:
        """Whether the lines explain most of the readings' swings, and more than chance would."""
        sums, spent = self._sums, len(self._noise_share)
        free = sums.window_count - spent
        return bool(free > 4 and sums.misfit / free < 0.4 * sums.variation / sums.window_count)


def _telling_directions(sums: Sums) -> tuple[Floats, Floats]:
    """Mixes of lines whose share of a window varies clearly more than the sampler's noise does.

    Gives them scaled to equal variation, and the part of each one's variation that is noise.
    """
    together, noise = sums.swings_together[0], sums.noise * _TREND_LOSS
    scale = 1 / np.sqrt(np.diagonal(together) + np.diagonal(noise) + 1e-9)
    sizes, axes = np.linalg.eigh((together + noise) * scale * scale[:, None])
    whitening = scale[:, None] * axes[:, sizes > 1e-6] / np.sqrt(sizes[sizes > 1e-6])
    of_both, axes = np.linalg.eigh(whitening.T @ noise @ whitening)
    noise_share = np.maximum(of_both, 0) / np.maximum(1 - of_both, TINY)
    # Among many directions of pure noise, some vary this much more than expected by chance.
    chance = (1 + np.sqrt(np.sum(noise_share > 0.5) / max(sums.window_count, 1))) ** 2
    telling = noise_share * chance * _NOISE_MARGIN < 1
    return whitening @ axes[:, telling] / np.sqrt(1 - of_both[telling]), noise_share[telling]


def _prior_covariance(moves: Floats) -> Floats:
    """Lines that follow each other may well be alike, so many brief ones do not average out."""
    links = moves + moves.T
    near = ratio(links, links.sum(axis=1, keepdims=True)) + np.eye(len(links))
    for _ in range(3):
        near = near @ near
    near /= np.linalg.norm(near, axis=1, keepdims=True)
    return np.asarray(_LINE_SPREAD_PCT**2 * (np.eye(len(links)) + near @ near.T))


def _bounded(load: Floats, covariance: Floats) -> Floats:
    """Puts each impossible load on its bound, and moves the others as their covariance says."""
    load, variance = load.copy(), np.diagonal(covariance).copy()
    fixed = np.zeros((0, len(load)))
    for _ in range(min(len(load), 40)):
        excess = np.where(variance > 1e-6, load - np.clip(load, 0, 100), 0)
        worst = int(np.argmax(excess**2 / np.maximum(variance, 1e-6)))
        if abs(excess[worst]) < 0.01:
            break
        effect = (covariance[worst] - fixed[:, worst] @ fixed) / np.sqrt(variance[worst])
        # An excess that chance cannot explain says nothing of the others.
        load -= effect * np.clip(excess[worst] / effect[worst], -_FURTHEST_PULL, _FURTHEST_PULL)
        load[worst] = np.clip(load[worst], 0, 100)
        variance -= effect**2
        fixed = np.vstack([fixed, effect])
    return np.clip(load, 0, 100)
