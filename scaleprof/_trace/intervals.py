"""Arithmetic on intervals that may overlap."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scaleprof._trace.tables import Floats, Ints


class Coverage:
    """The integral over time of the summed weights of the intervals that are open, up to a cap.

    By default that is the length of their union.
    """

    def __init__(
        self, starts: Ints, ends: Ints, weights: Floats | None = None, cap: float = 1.0
    ) -> None:
        # Capping each first changes nothing, and keeps a huge one from swamping the running sum.
        rises = np.ones(len(starts)) if weights is None else np.minimum(weights, cap)
        edges = np.concatenate([starts, ends])
        order = np.argsort(edges, kind="stable")
        self._edges = edges[order]
        self._levels = np.clip(np.cumsum(np.concatenate([rises, -rises])[order]), 0.0, cap)
        self._levels[-1:] = 0.0
        self._totals = np.append(0.0, np.cumsum(np.diff(self._edges) * self._levels[:-1]))

    def between(self, times: Ints) -> Floats:
        """Between each of some rising times and the next."""
        if not len(self._edges):
            return np.zeros(len(times) - 1)
        times = np.maximum(times, self._edges[0])
        before = np.searchsorted(self._edges, times, side="right") - 1
        times -= self._edges[before]
        totals = self._levels[before] * times
        totals += self._totals[before]
        parts: Floats = np.maximum(np.diff(totals), 0.0)
        return parts

    def within(self, start: int, end: int) -> float:
        return float(self.between(np.array([start, end]))[0])


def clipped_lengths(starts: Ints, ends: Ints, start: int, end: int) -> Floats:
    lengths: Floats = (np.clip(ends, start, end) - np.clip(starts, start, end)).astype(float)
    return lengths


def look_up(keys: Ints, values: NDArray[Any], wanted: Ints, missing: int) -> NDArray[Any]:
    """For each wanted key, the last value that has it. Negative keys match nothing."""
    if not len(keys):
        return np.full(len(wanted), missing)
    order = np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys[order], wanted, side="right") - 1]
    return np.where((keys[found] == wanted) & (wanted >= 0), values[found], missing)
