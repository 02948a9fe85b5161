"""Finds out which of a thread's waits were for a free core.

To the observer, a thread that has lost its core looks like one that is blocked. The evidence comes
later: from the thread's next CPU sample, or from the kernel's count of its run delay.
"""

from collections import deque
from dataclasses import dataclass

from scaleprof._model import Cost

_NANOSECOND = 1e-9
_MOST_UNDECIDED = 64
# A sample's CPU time is an estimate, so the time off the CPU that follows from it is one too.
_SLACK_NS = 2_000_000


@dataclass(eq=False, repr=False, slots=True)
class _Wait:
    seen_ns: int  # when the thread was last seen standing there
    cost: Cost
    left_ns: int
    is_taken_for_gil: bool


class CoreWaits:
    def __init__(self) -> None:
        self._undecided: deque[_Wait] = deque(maxlen=_MOST_UNDECIDED)
        self._seen_ns = 0
        # Between these two CPU samples it never blocked, and this much is yet to be named.
        self._blocked_ns = self._sampled_ns = self._proven_ns = 0
        self._delay_ns: int | None = None  # as last read
        self._named_ns = 0  # since then
        self._unplaced_ns = 0  # of that reading, which the next CPU sample may carry

    def note_wait(
        self, cost: Cost, time_ns: int, wait_ns: int, is_standing: bool, kind: str | None
    ) -> None:
        """`kind` is "core" or "lock" where the other threads' doings suggest one."""
        if is_standing:
            self._seen_ns = time_ns
        if kind == "core":
            self._name(cost, wait_ns)
        elif wait_ns > 0:
            if kind:
                _add_kind(cost, kind, wait_ns)
            self._undecided.append(_Wait(self._seen_ns, cost, wait_ns, kind is not None))
            self._decide_proven()

    def note_run(
        self, cost: Cost, time_ns: int, cpu_ns: int, wait_ns: int, never_blocked: bool
    ) -> None:
        """A CPU sample carries the wait for a core that the observer has not seen."""
        if wait_ns:
            self._name(cost, wait_ns)
        if never_blocked and self._sampled_ns:
            self._proven_ns += time_ns - self._sampled_ns - cpu_ns
        else:
            self._blocked_ns, self._proven_ns = time_ns, _SLACK_NS
        self._sampled_ns = time_ns
        self._decide_proven()

    def note_run_delay(self, delay_ns: int, is_standing: bool) -> None:
        """Takes the thread's total so far, which leaves out a wait that still lasts."""
        lasting_ns = self._seen_ns if is_standing else None
        if self._delay_ns is not None:
            # A thread loses its core where it runs, so those stacks come first.
            waits = sorted(
                self._undecided, key=lambda w: (w.seen_ns == lasting_ns, -_own_cpu_share(w.cost))
            )
            core_ns = delay_ns - self._delay_ns - max(0, self._named_ns - self._unplaced_ns)
            self._unplaced_ns = max(0, self._decide(waits, core_ns))
        self._delay_ns, self._named_ns = delay_ns, 0
        while self._undecided and self._undecided[0].seen_ns < self._seen_ns:
            self._undecided.popleft()

    def restart(self) -> None:
        self._undecided.clear()
        self._delay_ns = None

    def _decide_proven(self) -> None:
        undecided = self._undecided
        if undecided and undecided[-1].seen_ns > self._blocked_ns:
            waits = [w for w in undecided if self._blocked_ns < w.seen_ns <= self._sampled_ns]
            self._decide(waits, self._proven_ns)
            while undecided and not undecided[-1].left_ns:
                undecided.pop()

    def _decide(self, waits: list[_Wait], core_ns: int) -> int:
        """Returns what is left of `core_ns`."""
        for wait in waits:
            part_ns = min(wait.left_ns, core_ns)
            if part_ns > 0:
                wait.left_ns -= part_ns
                core_ns -= part_ns
                self._name(wait.cost, part_ns)
                if wait.is_taken_for_gil:
                    _add_kind(wait.cost, "lock", -part_ns)
        return core_ns

    def _name(self, cost: Cost, wait_ns: int) -> None:
        _add_kind(cost, "core", wait_ns)
        self._named_ns += wait_ns
        self._proven_ns -= wait_ns


def _own_cpu_share(cost: Cost) -> float:
    return 1 - cost.wait_s / cost.wall_s if cost.wall_s else 0.0


def _add_kind(cost: Cost, kind: str, wait_ns: int) -> None:
    cost.waits_s[kind] = cost.waits_s.get(kind, 0.0) + wait_ns * _NANOSECOND
