"""The costs of a process's threads, with those of one kind together."""

from collections import defaultdict
from dataclasses import dataclass, field

from scaleprof._model import Cost
from scaleprof._record.frames import StackNode
from scaleprof._record.parking import is_parked_if_idle

_IDLE_CPU_SHARE = 0.01


@dataclass(eq=False, repr=False)
class Group:
    """Threads whose names differ only in their numbers."""

    name: str
    is_main: bool
    is_joined: bool = False  # at exit, since they are no daemons
    count: int = 0
    running: int = 0
    costs: defaultdict[StackNode, Cost] = field(default_factory=lambda: defaultdict(Cost))
    stuck_s: dict[StackNode, float] = field(default_factory=dict)  # in a deadlock, as of now
    # Time of threads that ended before any sample, for the next of their kind that has one.
    unseen_cpu_ns: int = 0
    unseen_wait_ns: int = 0
    _is_parked_if_idle: dict[StackNode, bool] = field(default_factory=dict)

    def parked_s(self) -> dict[StackNode, float]:
        """For each stack, by what is known of the threads so far."""
        parked_s = {node: cost.parked_s for node, cost in self.costs.items()}
        if self._is_idle:
            for node, cost in self.costs.items():
                if cost.blocked_s and node not in self._is_parked_if_idle:
                    self._is_parked_if_idle[node] = is_parked_if_idle(node, self.is_joined)
                if self._is_parked_if_idle.get(node):
                    parked_s[node] = cost.wait_s
        for node, stuck_s in self.stuck_s.items():
            parked_s[node] = max(0.0, parked_s[node] - stuck_s)
        return parked_s

    def idle_frames(self) -> set[StackNode]:
        """The charged frames whose waits have all turned out to be parked."""
        if not self._is_idle:
            return set()
        waits = [(node, self.costs[node].wait_s - each) for node, each in self.parked_s().items()]
        blocked = {node.charged_frame for node, blocked_s in waits if blocked_s > 0}
        return {node.charged_frame for node in self.costs} - blocked

    @property
    def _is_idle(self) -> bool:
        """Whether its threads did next to nothing, and are all still there."""
        if self.is_main or self.running != self.count:
            return False
        cpu_s = sum(cost.cpu_s for cost in self.costs.values())
        return cpu_s < sum(cost.wait_s for cost in self.costs.values()) * _IDLE_CPU_SHARE

    def absorb(self, other: "Group") -> None:
        """Both have ended. What is parked is settled first, in each by itself."""
        for group in (self, other):
            if group.running:
                for node, parked_s in group.parked_s().items():
                    group.costs[node].parked_s = parked_s
            group.running, group.stuck_s = 0, {}
        self.count += other.count
        for node, cost in other.costs.items():
            self.costs[node].add(cost)


# A group's stack, as far as the line that is charged.
ThreadPlace = tuple[Group, StackNode]
