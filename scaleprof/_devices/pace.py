"""How often a device gives a reading, and so how much time one reading can stand for."""

from collections import deque

# No driver that is polled averages over longer.
_LONGEST_WINDOW_S = 1.0
_TOLERATED_PERIODS = 2.5
_REMEMBERED_PERIODS = 5


class Pace:
    """The polling period, or for a driver that reports at its own pace, its usual period."""

    def __init__(self, poll_period_s: float) -> None:
        self.poll_period_s = poll_period_s
        self._own_periods_s: deque[float] | None = None
        self._set_period(poll_period_s)

    def note_nothing_new(self) -> None:
        if self._own_periods_s is None:
            assumed_s = max(self.poll_period_s, _LONGEST_WINDOW_S)
            self._own_periods_s = deque([assumed_s] * _REMEMBERED_PERIODS, _REMEMBERED_PERIODS)
            self._set_period(assumed_s)

    def note_period(self, seconds: float) -> None:
        if self._own_periods_s is not None:
            self._own_periods_s.append(seconds)
            self._set_period(sorted(self._own_periods_s)[_REMEMBERED_PERIODS // 2])

    @property
    def can_be_read_on_demand(self) -> bool:
        return self._own_periods_s is None

    def _set_period(self, period_s: float) -> None:
        self.period_s = period_s
        # A reading says nothing about the time before its reach. That time is a gap.
        self.reach_s = max(_LONGEST_WINDOW_S, _TOLERATED_PERIODS * period_s)
