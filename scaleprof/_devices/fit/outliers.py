"""Values that no even load explains, as when a line stalls once. A few would drown the rest."""

import numpy as np

from scaleprof._devices.fit.arrays import Floats, local_mean
from scaleprof._devices.fit.tracks import Stays

_ROUNDS = 3
_LEAST_SPREAD_PCT = 1.0
_FAR = 3.0  # in typical misfits
_LEAST_WEIGHT = 0.002
_FEWEST_VALUES = 24
_RIDGE = 0.002
_SHORTEST_STALL_S = 0.3
_STALL_TO_USUAL_STAY = 4
_SHORTEST_TELLING_STAY_S = 0.01
_FEWEST_STAYS = 8


def detrended(values: Floats, weights: Floats, reach: int, axis: int = 0) -> Floats:
    """The values less their slow trend. One of low weight hardly bends the trend."""
    weights = weights.astype(values.dtype).reshape(-1, *[1] * (values.ndim - axis - 1))
    return values - local_mean(values * weights, reach, axis) / local_mean(weights, reach)


def stalls_in(stays: Stays) -> Stays:
    """Stays far longer than is usual for their line, as a first call that compiles is.

    Their load is often another, and would outweigh what the line's usual stays tell.
    """
    seconds, is_stall = stays.seconds, np.zeros(len(stays.line), bool)
    is_long = seconds > _SHORTEST_STALL_S
    is_frequent = np.bincount(stays.line)[stays.line] >= _FEWEST_STAYS
    for line in np.unique(stays.line[is_long & is_frequent]):
        is_own = stays.line == line
        if (usual_s := np.median(seconds[is_own])) >= _SHORTEST_TELLING_STAY_S:
            is_stall |= is_own & is_long & (seconds > _STALL_TO_USUAL_STAY * usual_s)
    return stays.chosen(is_stall)


def weights_beside(stalls: Stays, ends_s: Floats, window_s: float) -> Floats:
    """Near 0 for each window that touches a stall, and else 1."""
    started = np.searchsorted(stalls.start_s, ends_s)
    is_touching = started > np.searchsorted(stalls.end_s, ends_s - window_s)
    return np.where(is_touching, _LEAST_WEIGHT, 1.0)


def usual_weights(values: Floats, shares: Floats, most: Floats, reach: int) -> Floats:
    """Each value's `most` if a plain fit of the shares comes close to it, and else near 0."""
    weights = most
    is_lively = np.abs(values - local_mean(values, 1)) > 0
    if is_lively.sum() < _FEWEST_VALUES:
        return weights
    for _ in range(_ROUNDS):
        swings, share_swings = detrended(values, weights, reach), detrended(shares, weights, reach)
        weighted = share_swings.T * weights
        ridge = _RIDGE * np.eye(len(weighted))
        left = swings - share_swings @ np.linalg.solve(
            weighted @ share_swings + ridge, weighted @ swings
        )
        spread = max(_LEAST_SPREAD_PCT, 1.5 * float(np.median(np.abs(left[is_lively]))))
        weights = np.maximum(_LEAST_WEIGHT, most / (1 + (left / (_FAR * spread)) ** 6))
    return weights
