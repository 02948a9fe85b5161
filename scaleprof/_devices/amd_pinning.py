"""Notices a card whose firmware holds the utilization at 100% while a HIP process merely exists."""

from collections import Counter
from dataclasses import dataclass, field

from scaleprof._devices.backend import Reading

# The fault is reported for RDNA3 and RDNA4. On older chips, such as the MI300, a steady 100% at low
# power is a collective kernel that waits for its peers.
FIRST_AFFECTED_GFX_VERSION = 110000
_SETTLING_S = 0.5  # power is an average, so it lags behind a true rise to 100%
_SHORTEST_STRETCH_S = 1.5
_FEWEST_READINGS = 3
_RECOVERY_S = 1.0


@dataclass(slots=True)
class _Stretch:
    """A time for which every reading said 100%."""

    start_s: float
    end_s: float
    memory_bytes: int | None = None
    count: int = 0
    count_without_traffic: int = 0
    watts: Counter[int] = field(default_factory=Counter)

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s

    def contradiction(self) -> str | None:
        if self.seconds < _SHORTEST_STRETCH_S or self.count < _FEWEST_READINGS:
            return None
        low_w, high_w = _quantile(self.watts, 0.1), _quantile(self.watts, 0.9)
        if low_w < high_w / 2:
            return f"its power moved between {low_w} and {high_w} W"
        return "its memory was idle" if self.count_without_traffic > self.count / 2 else None


class PinDetector:
    """Judges the longest stretch at 100%."""

    def __init__(self) -> None:
        self._current: _Stretch | None = None
        self._longest = _Stretch(0.0, 0.0)
        self._is_sound = False
        self._fault: str | None = None

    def fault(self, time_s: float, reading: Reading, memory_busy_pct: int | None) -> str | None:
        """Takes each reading, and gives its `utilization_fault`."""
        if self._is_sound or reading.utilization_pct is None:
            return self._fault
        if reading.utilization_pct == 100:
            self._extend(time_s, reading, memory_busy_pct)
            return self._fault
        self._current = None
        longest = self._longest
        if (reading.memory_bytes or 0) < 0.9 * (longest.memory_bytes or 0):
            longest.memory_bytes = None  # its process has ended, which unpins any card
        elif longest.memory_bytes and self._fault and time_s - longest.end_s > _RECOVERY_S:
            self._is_sound, self._fault = True, None
        return self._fault

    def _extend(self, time_s: float, reading: Reading, memory_busy_pct: int | None) -> None:
        stretch = self._current = self._current or _Stretch(time_s, time_s)
        stretch.end_s = time_s
        # The most, since a process that ends frees its memory before the card is unpinned.
        stretch.memory_bytes = max(stretch.memory_bytes or 0, reading.memory_bytes or 0)
        if stretch.seconds < _SETTLING_S:
            return
        stretch.count += 1
        stretch.count_without_traffic += memory_busy_pct == 0
        if reading.power_w is not None and 0 < reading.power_w < 10_000:
            stretch.watts[round(reading.power_w)] += 1
        if stretch.seconds >= self._longest.seconds:
            self._longest, self._fault = stretch, None
            if contradiction := stretch.contradiction():
                self._fault = (
                    f"it stayed at 100% while {contradiction}, as it does with some Radeon "
                    "firmware whenever a HIP process exists"
                )


def _quantile(counts: Counter[int], share: float) -> int:
    remaining = share * counts.total()
    for value in sorted(counts):
        remaining -= counts[value]
        if remaining <= 0:
            return value
    return 0
