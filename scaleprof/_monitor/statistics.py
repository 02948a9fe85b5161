"""Statistics of the recorded readings, in memory that does not follow the length of the run."""

import bisect
import itertools
import math
from collections import Counter, defaultdict

from scaleprof._model import Statistics
from scaleprof._monitor.rows import READINGS, Row

_MOST_DISTINCT_VALUES = 2000


class Distribution:
    """All is exact, but for the quartiles of a reading with thousands of distinct values."""

    def __init__(self) -> None:
        self._count = 0
        self._mean = self._squared_deviations = 0.0
        self._lowest, self._highest = math.inf, -math.inf
        self._counts: Counter[float] = Counter()
        self._bin_width = 0.0  # while 0, values are kept as they are

    def add(self, value: float) -> None:
        self._count += 1
        deviation = value - self._mean
        self._mean += deviation / self._count
        self._squared_deviations += deviation * (value - self._mean)
        self._lowest, self._highest = min(self._lowest, value), max(self._highest, value)
        self._counts[self._binned(value)] += 1
        if len(self._counts) > _MOST_DISTINCT_VALUES:
            self._widen_bins()

    def statistics(self) -> Statistics:
        if not self._count:
            return Statistics(count=0)
        variance = self._squared_deviations / (self._count - 1) if self._count > 1 else None
        lower, median, upper = self._quantiles(0.25, 0.5, 0.75)
        return Statistics(
            count=self._count,
            mean=self._mean,
            std=None if variance is None else math.sqrt(variance),
            min=self._lowest,
            lower_quartile=lower,
            median=median,
            upper_quartile=upper,
            max=self._highest,
        )

    def _binned(self, value: float) -> float:
        return round(value / self._bin_width) * self._bin_width if self._bin_width else value

    def _widen_bins(self) -> None:
        fitting_width = (self._highest - self._lowest) * 2 / _MOST_DISTINCT_VALUES
        self._bin_width = max(fitting_width, 2 * self._bin_width)
        narrow, self._counts = self._counts, Counter()
        for value, count in narrow.items():
            self._counts[self._binned(value)] += count

    def _quantiles(self, *shares: float) -> list[float]:
        """Interpolates between the two nearest ranks, as NumPy and pandas do."""
        values = sorted(self._counts)
        ends = list(itertools.accumulate(self._counts[value] for value in values))
        quantiles = []
        for share in shares:
            rank = share * (self._count - 1)
            below, above = (values[bisect.bisect(ends, r)] for r in (rank // 1, math.ceil(rank)))
            between = below + (above - below) * (rank % 1)
            quantiles.append(min(max(between, self._lowest), self._highest))
        return quantiles


class StatisticsSink:
    name = "the statistics"

    def __init__(self) -> None:
        self._distributions: defaultdict[tuple[str, str], Distribution] = defaultdict(Distribution)

    def start(self) -> None:
        pass

    def add(self, rows: list[Row], elapsed_s: float) -> None:
        for row, name in itertools.product(rows, READINGS):
            if (value := getattr(row.reading, name)) is not None:
                self._distributions[row.device.id, name].add(value)

    def close(self) -> None:
        pass

    def of_device(self, device_id: str) -> dict[str, Statistics]:
        return {name: self._distributions[device_id, name].statistics() for name in READINGS}
