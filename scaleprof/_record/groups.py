"""The costs of a process's threads, with those of one kind together."""

from collections import defaultdict
from dataclasses import dataclass, field

from scaleprof._model import Cost
from scaleprof._record.stacks import StackNode

_IDLE_DAEMON_CPU_SHARE = 0.01


@dataclass(eq=False, repr=False)
class Group:
    """Threads whose names differ only in their numbers."""

    name: str
    is_main: bool
    count: int = 0
    running: int = 0
    costs: defaultdict[StackNode, Cost] = field(default_factory=lambda: defaultdict(Cost))
    # Time of threads that ended before any sample, for the next of their kind that has one.
    unseen_cpu_ns: int = 0
    unseen_wait_ns: int = 0

    @property
    def is_idle_daemon(self) -> bool:
        """Whether its threads did next to nothing and were not waited for."""
        cpu_s = sum(cost.cpu_s for cost in self.costs.values())
        wait_s = sum(cost.wait_s for cost in self.costs.values())
        never_ended = self.running == self.count and not self.is_main
        return never_ended and cpu_s < wait_s * _IDLE_DAEMON_CPU_SHARE

    def parked_s(self) -> dict[StackNode, float]:
        """For each stack, by what is known of the threads so far."""
        is_idle = self.is_idle_daemon
        return {
            node: cost.wait_s if is_idle else cost.parked_s for node, cost in self.costs.items()
        }

    def absorb(self, other: "Group") -> None:
        """Both have ended. Whether they were idle daemons is settled first, each by itself."""
        for group in (self, other):
            if group.running and group.is_idle_daemon:
                for cost in group.costs.values():
                    cost.parked_s = cost.wait_s
            group.running = 0
        self.count += other.count
        for node, cost in other.costs.items():
            self.costs[node].add(cost)


# A group's stack, as far as the line that is charged.
ThreadPlace = tuple[Group, StackNode]
