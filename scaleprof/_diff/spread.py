"""What the spread of repeated runs allows, by Student's two-sample t-test."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from scaleprof._diff.change import Change

_LARGEST_T = 1e6
_BISECTIONS = 50
_RUNS_FOR_AN_OUTLIER = 8  # of both sides, to the nearest
_LEAST_RUNS_WITH_OUTLIERS = 6
# Leaving runs out narrows the spread. In simulations of four runs a side, with normal, skewed and
# two-speed noise, this part of a level of 5% kept the errors of both tests together near 5%.
_LEVEL_WITHOUT_OUTLIERS = 0.2


class Shift(NamedTuple):
    """From the old runs to the new, in logarithms, since a machine's noise is a factor."""

    size: float
    error: float  # the standard error, from the variance of both sides pooled
    degrees_of_freedom: int
    slope: float  # of the figure against its logarithm, at the old runs

    def noise(self, amount: float, critical: float) -> float:
        """In the figure's unit, and less than the change by `amount` just if the test is passed."""
        margin = critical * self.error
        if self.size * amount > 0 and abs(self.size) > margin:
            return abs(amount) * margin / abs(self.size)
        return max(abs(amount), margin * self.slope)


def shift(old: Sequence[float], new: Sequence[float], scale: float, outliers: int = 0) -> Shift:
    """Needs three values in all. Under `scale` the logarithm turns linear, to take 0 and less.

    As many `outliers` are left out, each the farthest from the median of its side.
    """
    scale = max(scale, 1e-9)
    sides = [[math.asinh(value / scale) for value in values] for values in (old, new)]
    for _ in range(outliers):
        middles = [(median(logs), logs) for logs in sides if len(logs) > 2]
        _, value, logs = max((abs(x - middle), x, logs) for middle, logs in middles for x in logs)
        logs.remove(value)
    means = list(map(fmean, sides))
    squares = sum((x - mean) ** 2 for logs, mean in zip(sides, means, strict=True) for x in logs)
    freedom = sum(map(len, sides)) - 2
    error = math.sqrt(squares / freedom * sum(1 / len(logs) for logs in sides))
    return Shift(means[1] - means[0], error, freedom, scale * math.cosh(means[0]))


def within_spread(
    least: Change, old: Sequence[float], new: Sequence[float], level: float
) -> Change:
    """Widens the allowance to what the runs show. `level` is the one-sided error rate.

    A second test is not blinded by an odd run, such as the first, or one that had the machine to
    itself.
    """
    tests = [(shift(old, new, least.noise), level)]
    if (count := len(old) + len(new)) >= _LEAST_RUNS_WITH_OUTLIERS:
        without = shift(old, new, least.noise, round(count / _RUNS_FOR_AN_OUTLIER))
        tests.append((without, _LEVEL_WITHOUT_OUTLIERS * level))
    noise = min(
        each.noise(least.amount, critical_t(its_level, each.degrees_of_freedom))
        for each, its_level in tests
    )
    return least._replace(noise=max(least.noise, noise))


@functools.cache
def critical_t(level: float, degrees_of_freedom: int) -> float:
    """The value that Student's t exceeds with the probability `level`."""
    low, high = 0.0, _LARGEST_T
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _tail(middle, degrees_of_freedom) > level else (low, middle)
    return high


def _tail(t: float, freedom: int) -> float:
    """By the finite series that whole degrees of freedom have."""
    angle = math.atan(t / math.sqrt(freedom))
    is_odd, cosine = freedom % 2, math.cos(angle)
    series, term = 0.0, cosine if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return (1 - (2 / math.pi * (angle + series) if is_odd else series)) / 2
