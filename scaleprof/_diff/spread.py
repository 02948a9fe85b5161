"""What the spread of repeated runs allows, by Student's and Yuen's two-sample t-tests."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from scaleprof._diff.change import Change

_LARGEST_T = 1e6
_BISECTIONS = 50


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


def shift(
    old: Sequence[float], new: Sequence[float], scale: float, *, trimmed: bool = False
) -> Shift:
    """Needs three values in all. Under `scale` the logarithm turns linear, to take 0 and less.

    `trimmed` leaves out each side's highest and lowest quarter, as Yuen's test does.
    """
    scale = max(scale, 1e-9)
    means, counts, squares = [], [], 0.0
    for values in (old, new):
        logs = sorted(math.asinh(value / scale) for value in values)
        cut = len(logs) // 4 if trimmed else 0
        kept = logs[cut : len(logs) - cut]
        winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
        middle = fmean(winsorized)
        squares += sum((each - middle) ** 2 for each in winsorized)
        means.append(fmean(kept))
        counts.append(len(kept))
    freedom = sum(counts) - 2
    error = math.sqrt(squares / freedom * sum(1 / count for count in counts))
    return Shift(means[1] - means[0], error, freedom, scale * math.cosh(means[0]))


def within_spread(
    least: Change, old: Sequence[float], new: Sequence[float], level: float
) -> Change:
    """Widens the allowance to what the runs show. `level` is each test's one-sided error rate.

    The plain test is the stronger on even noise. The trimmed one is not blinded by one odd run,
    such as the first, or one that had the machine to itself.
    """
    shifts = (shift(old, new, least.noise, trimmed=trimmed) for trimmed in (False, True))
    noise = min(
        each.noise(least.amount, critical_t(level, each.degrees_of_freedom)) for each in shifts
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
