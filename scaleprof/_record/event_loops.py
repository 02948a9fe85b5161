"""Follows one process's asyncio tasks and event loops."""

from scaleprof._model import Cost
from scaleprof._record.stacks import CostAt, StackNode


class EventLoops:
    def __init__(self, cost_at: CostAt) -> None:
        self._cost_at = cost_at
        self.wants_samples = False

    def feed(self, record: bytes) -> None:
        pass

    def note_sample(
        self, thread: int, node: StackNode, cost: Cost, end_ns: int, cpu_ns: int, wait_ns: int
    ) -> None:
        """Each sample of each thread, while `wants_samples`. A wait alone has no CPU time."""

    def settle(self) -> None:
        """Brings the costs up to date. Called before each profile is made, and at the end."""
