"""A device's readings over the whole run, in a bounded number of points."""

from scaleprof._devices.series import Interval, ReadingSums

MAX_POINTS = 600
_FINEST_STEP_S = 0.1


class Timeline:
    """Equal steps from the start of the run. Neighbours merge whenever there are too many."""

    def __init__(self, started_s: float) -> None:
        self._started_s = started_s
        self._step_s = _FINEST_STEP_S
        self._points: list[ReadingSums] = []
        self._length_s = 0.0

    def add(self, interval: Interval) -> None:
        self.extend_to(interval.end_s)
        first = int((interval.start_s - self._started_s) / self._step_s)
        for index in range(first, len(self._points)):
            start_s = self._started_s + index * self._step_s
            if seconds := interval.overlap_s(start_s, start_s + self._step_s):
                self._points[index].add(interval.reading, seconds)

    def extend_to(self, time_s: float) -> None:
        """Steps that get no reading remain as a gap."""
        self._length_s = max(self._length_s, time_s - self._started_s)
        while self._length_s > MAX_POINTS * self._step_s:
            self._halve()
        while len(self._points) * self._step_s < self._length_s:
            self._points.append(ReadingSums())

    def columns(self) -> dict[str, list[float | None]]:
        """Each step's end, its mean utilization and power, and its peak memory."""
        ends_s = [(index + 1) * self._step_s for index in range(len(self._points))]
        return {
            "time_s": [round(min(end_s, self._length_s), 6) for end_s in ends_s],
            "utilization_pct": [_rounded(point.utilization_pct.value) for point in self._points],
            "memory_bytes": [point.peak_memory_bytes for point in self._points],
            "power_w": [_rounded(point.power_w.value) for point in self._points],
        }

    def _halve(self) -> None:
        for even, odd in zip(self._points[::2], self._points[1::2], strict=False):
            even.merge(odd)
        self._points = self._points[::2]
        self._step_s *= 2


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)
