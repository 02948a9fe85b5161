"""A line's own utilization, from readings taken after a thread had stayed on it for a while."""

import math
from bisect import bisect_left, bisect_right

from scaleprof._devices.batches import OLDEST_AGE_S
from scaleprof._devices.series import WeightedMean

# Where each bucket starts. The settling time is known only in the end, so all are kept.
AGES_S = (0.35, 0.42, 0.5, 0.65, 0.85, 1.1, 1.5, OLDEST_AGE_S)
_BUCKETS = tuple(zip(AGES_S, (*AGES_S[1:], math.inf), strict=True))
# Of the line's time, this much must lie in stays that are long enough to settle.
_SETTLED_SHARE = 0.75


class StaySums:
    """One line's time and readings, by how long the stay had lasted."""

    __slots__ = ("_seconds", "_stays_reaching", "_utilization_pct")

    def __init__(self) -> None:
        self._stays_reaching = [0.0] * len(AGES_S)
        self._seconds = [0.0] * len(AGES_S)
        self._utilization_pct = [WeightedMean() for _ in AGES_S]

    def add_time(self, from_age_s: float, to_age_s: float, threads: float) -> None:
        for index, (youngest_s, oldest_s) in enumerate(_BUCKETS):
            seconds = min(to_age_s, oldest_s) - max(from_age_s, youngest_s)
            self._seconds[index] += max(0.0, seconds) * threads
            if from_age_s < youngest_s <= to_age_s:
                self._stays_reaching[index] += threads

    def add_reading(self, age_s: float, utilization_pct: float | None, threads: float) -> None:
        if age_s >= AGES_S[0]:
            self._utilization_pct[bisect_right(AGES_S, age_s) - 1].add(utilization_pct, threads)

    def settled_pct(self, settling_s: float, line_s: float) -> float | None:
        """The mean of the settled readings, or None if they cannot speak for the line."""
        first = bisect_left(AGES_S, settling_s)
        means = [bucket.value for bucket in self._utilization_pct[first:]]
        current_pct = next((mean for mean in means if mean is not None), None)
        if current_pct is None:
            return None
        # The youngest settled readings stand for the start of every stay. Without that,
        # one long stay would outweigh many that only just settle.
        settled = WeightedMean()
        settled.add(current_pct, self._stays_reaching[first] * AGES_S[first])
        for mean, seconds in zip(means, self._seconds[first:], strict=True):
            current_pct = current_pct if mean is None else mean
            settled.add(current_pct, seconds)
        return settled.value if settled.weight >= _SETTLED_SHARE * line_s else None
