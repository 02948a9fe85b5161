"""Follows one process's sampled allocations, for `--memory`."""

from scaleprof._record.stacks import CostAt


class Heap:
    def __init__(self, cost_at: CostAt) -> None:
        self._cost_at = cost_at

    def feed(self, record: bytes) -> None:
        pass

    def settle(self) -> None:
        """Brings the costs up to date. Called before each profile is made, and at the end."""
