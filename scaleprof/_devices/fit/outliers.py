"""Values that no even load explains, as when a line stalls once. A few would drown the rest."""

import numpy as np

from scaleprof._devices.fit.arrays import Floats, local_mean

_ROUNDS = 3
_LEAST_SPREAD_PCT = 1.0
_FAR = 3.0  # in typical misfits
_LEAST_WEIGHT = 0.02
_FEWEST_VALUES = 24
_RIDGE = 0.002


def detrended(values: Floats, weights: Floats, reach: int, axis: int = 0) -> Floats:
    """The values less their slow trend. One of low weight hardly bends the trend."""
    weights = weights.astype(values.dtype).reshape(-1, *[1] * (values.ndim - axis - 1))
    return values - local_mean(values * weights, reach, axis) / local_mean(weights, reach)


def usual_weights(values: Floats, shares: Floats, reach: int) -> Floats:
    """For each value, near 1 if a plain fit of the shares comes close to it, and else near 0."""
    weights: Floats = np.ones(len(values))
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
        weights = np.maximum(_LEAST_WEIGHT, 1 / (1 + (left / (_FAR * spread)) ** 6))
    return weights
