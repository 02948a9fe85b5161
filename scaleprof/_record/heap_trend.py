"""Tells a line whose live memory keeps growing from one that loads, caches or churns."""

import math
from itertools import accumulate, pairwise

from scaleprof._record.spool import SAMPLE_BYTES

_FIRST_SLICE_S = 0.02
_MOST_SLICES = 200

_LEAST_GAIN_BYTES = 8 * SAMPLE_BYTES
_LEAST_GROWTH_S = 0.5
# Growth must last for this share of the process's life, or else this long.
_LEAST_LIFE_SHARE = 0.2
_LEAST_LIFE_SHARE_IF_FREED = 0.6  # in the last moments, as the results of a last step are too
_LONG_GROWTH_S = 60.0
# A program's last moments, in which it returns from its functions and lets go of everything.
_ENDING_SHARE = 0.04
_ENDING_S = 0.3
_MOST_ENDING_SHARE = 0.2

_PARTS = 5
_LEAST_PACE = 0.5  # of the mean pace, in the last part
_LEAST_SPREADS = 4


class Trend:
    """A line's least live memory in each slice of time, which leaves out its temporaries.

    Slices get longer as the run does, so that their number is bounded.
    """

    __slots__ = ("_lows", "_slice_s", "_start_s", "live_bytes")

    def __init__(self, start_s: float, live_bytes: int = 0) -> None:
        self.live_bytes = live_bytes
        self._start_s = start_s
        self._slice_s = _FIRST_SLICE_S
        self._lows = [live_bytes]

    def change(self, time_s: float, change_bytes: int) -> None:
        self._extend(time_s)
        self.live_bytes += change_bytes
        self._lows[-1] = min(self._lows[-1], self.live_bytes)

    def piled_bytes(self, end_s: float, life_s: float) -> int | None:
        """What the line has gained, if it was still gaining at `end_s`."""
        self._extend(end_s)
        span_s = end_s - self._start_s
        ending_s = max(_ENDING_SHARE * span_s, min(_ENDING_S, _MOST_ENDING_SHARE * span_s))
        lows = self._lows[: max(1, len(self._lows) - round(ending_s / self._slice_s))]
        if lows[-1] < _LEAST_GAIN_BYTES:
            return None
        kept = list(accumulate(reversed(lows), min))[::-1]  # never given back after that slice
        start = _start_of_growth(kept)
        growth_s = (len(kept) - start) * self._slice_s + ending_s
        is_freed = self.live_bytes < kept[-1] / 2
        life_share = _LEAST_LIFE_SHARE_IF_FREED if is_freed else _LEAST_LIFE_SHARE
        if growth_s < max(_LEAST_GROWTH_S, min(_LONG_GROWTH_S, life_share * life_s)):
            return None
        if max(lows[: start + 1]) - kept[start] > (kept[-1] - kept[start]) / 2:
            return None  # it has been as high before and came down, as once in each epoch
        if not _grows_throughout(lows[start:], kept[start:]):
            return None
        return max(self._lows) - kept[start]

    def _extend(self, time_s: float) -> None:
        while (count := int((time_s - self._start_s) / self._slice_s) + 1) > _MOST_SLICES:
            lows = [*self._lows, self.live_bytes]
            self._lows = [min(pair) for pair in zip(lows[::2], lows[1::2], strict=False)]
            self._slice_s *= 2
        self._lows += [self.live_bytes] * (count - len(self._lows))


def _start_of_growth(kept: list[int]) -> int:
    """The slice after which the line rises, leaving aside a first load and a rest after it."""
    base = kept[len(kept) // (2 * _PARTS)]
    level = base + (kept[-1] - base) // 50
    last_level = max(index for index, amount in enumerate(kept) if amount <= level)
    return last_level if last_level > len(kept) // _PARTS else min(1, len(kept) - 1)


def _grows_throughout(lows: list[int], kept: list[int]) -> bool:
    marks = [kept[(len(kept) - 1) * part // _PARTS] for part in range(_PARTS + 1)]
    gains = [after - before for before, after in pairwise(marks)]
    later_bytes = sum(gains[1:])  # the first part may hold a load as well
    if sum(gains) < _LEAST_GAIN_BYTES or sum(gain > 0 for gain in gains) < _PARTS - 1:
        return False
    mean_gain = later_bytes / (_PARTS - 1)
    if gains[-1] <= max(0, _LEAST_PACE * (mean_gain - math.sqrt(mean_gain * SAMPLE_BYTES))):
        return False
    tails = (lows[len(lows) * part // _PARTS :] for part in (1, _PARTS - 2))
    return later_bytes > _LEAST_GAIN_BYTES / 2 and all(
        tail[-1] - tail[0] > _LEAST_SPREADS * _spread_bytes(tail) for tail in tails
    )


def _spread_bytes(lows: list[int]) -> float:
    """How far the estimate for a full cache would wander, as sampled entries come and go."""
    drops = (max(0, before - after) for before, after in pairwise(lows))
    return math.sqrt(min(3 * sum(drop**2 for drop in drops), 2 * SAMPLE_BYTES * lows[-1]))
