"""Array types and small operations that the fit's modules share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

TINY = 1e-12
_WIDE_ROW = 400


def ratio(numerator: Floats, denominator: Floats) -> Floats:
    """Of two sums over the same time, and 0 where there was no such time."""
    return np.where(denominator > TINY, numerator / np.maximum(denominator, TINY), 0.0)


def local_mean(values: Floats, reach: int, axis: int = 0) -> Floats:
    """The mean of each value and `reach` neighbours on either side."""
    count = values.shape[axis]
    places = np.arange(count)
    first, end = np.maximum(places - reach, 0), np.minimum(places + reach + 1, count)
    values = values.swapaxes(0, axis)
    totals = np.zeros((count + 1, *values.shape[1:]), values.dtype)
    if values[0].size < _WIDE_ROW:
        np.cumsum(values, axis=0, out=totals[1:])
    else:  # several times faster
        for place in range(count):
            np.add(totals[place], values[place], out=totals[place + 1])
    sizes = (end - first).astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1))
    means: Floats = (totals[end] - totals[first]) / sizes
    return means.swapaxes(0, axis)


def gathered(table: Floats, columns: Integers) -> Floats:
    """Moves each column to the place given for it. Those that meet there add up."""
    result = np.zeros((len(table), columns.max() + 1))
    np.add.at(result.T, columns[: table.shape[1]], table.T)
    return result
