"""How long after a change of load a device's utilization still shows the old load."""

import math
from collections import deque

_SHORTEST_WINDOW_S = 1 / 6
_LONGEST_WINDOW_S = 1.0
# Over fewer polls, a late timestamp would pass for a steep slope.
_SLOPE_POLLS = 3


class SettlingEstimator:
    """Judges the driver's window from the way its value changes, erring on the long side.

    A driver that holds its value changes it at most once a window. One whose window slides
    changes it all the time, but by no more than 100 points a window.
    """

    def __init__(self, poll_period_s: float) -> None:
        self._poll_period_s = poll_period_s
        self._recent: deque[tuple[float, float]] = deque(maxlen=_SLOPE_POLLS)
        self._before_last_change_s = -math.inf
        self._shortest_hold_s = _LONGEST_WINDOW_S
        self._steepest_pct_per_s = 100 / _LONGEST_WINDOW_S

    def add(self, time_s: float, utilization_pct: float) -> None:
        if self._recent:
            previous_s, previous_pct = self._recent[-1]
            if utilization_pct != previous_pct:
                # From the poll before the last change, so that a late poll cannot shorten it.
                hold_s = time_s - self._before_last_change_s - self._poll_period_s
                self._shortest_hold_s = min(self._shortest_hold_s, hold_s)
                self._before_last_change_s = previous_s
            oldest_s, oldest_pct = self._recent[0]
            change_pct = abs(utilization_pct - oldest_pct) - 1  # drivers round to whole points
            if change_pct > 0:
                slope = change_pct / max(time_s - oldest_s, _SLOPE_POLLS * self._poll_period_s)
                self._steepest_pct_per_s = max(self._steepest_pct_per_s, slope)
        self._recent.append((time_s, utilization_pct))

    @property
    def settling_s(self) -> float:
        if self._shortest_hold_s >= _SHORTEST_WINDOW_S - self._poll_period_s:
            # A held value is up to one window old, and covers the window before that.
            settling_s = 2 * self._shortest_hold_s
        else:
            settling_s = 100 / self._steepest_pct_per_s + self._poll_period_s
        return max(settling_s, 2 * _SHORTEST_WINDOW_S)
