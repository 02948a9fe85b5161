"""Follows one process's asyncio tasks and event loops, from the facts of task_records.h."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from scaleprof._model import Cost
from scaleprof._record.frames import CostAt, StackNode
from scaleprof._record.parking import is_idle_loop
from scaleprof._record.spool import (
    TASK_FACT,
    TASKS_AWAIT,
    TASKS_CALLBACK_WAITS,
    TASKS_LONG_STEP,
    TASKS_LOOP,
    TASKS_WAIT,
    check_amount,
)

_NANOSECOND = 1e-9
_MOST_WATCHED_THREADS = 1024
_MOST_ENDED_THREADS = 8  # the observer may yet tell of their last steps
_AWAIT_WEIGHT_S = 0.004  # as one sample, since the awaits of many tasks would outweigh all else
# A step began up to a round before the observer first saw it, and ends up to a round later.
_STEP_MARGIN_NS = 15_000_000
_LONGEST_ROUND_NS = 750_000_000

# A line that only computes waits too, for the GIL or a core, but not this much longer than it runs.
_LEAST_WAIT_PER_CPU = 5
_LEAST_WAIT_S = 0.03

_RUNS_A_CALLBACK = ("asyncio/events.py", "_run")

# A notebook runs each cell as one step of its own loop.
CELL_RUNNERS = ("IPython/", "ipykernel/")


class _Sample(NamedTuple):
    time_ns: int
    node: StackNode
    cost: Cost
    cpu_ns: int


@dataclass(eq=False, repr=False, slots=True)
class _Steps:
    """One thread's latest long step, and the samples that may yet turn out to be in one."""

    since_ns: int = 0
    until_ns: int = 0
    frames: set[StackNode] = field(default_factory=set)  # that the step was surely seen on
    samples: deque[_Sample] = field(default_factory=lambda: deque(maxlen=256))
    blockers: set["_Blocker"] = field(default_factory=set)  # that have computed in it
    cpu_ns: int = 0
    wait: "_Wait | None" = None  # in which the thread stands
    told_wait: int | None = None  # the id of the last stack that was said to wait in the loop

    def take_samples(self) -> list[_Sample]:
        """Those of the step. One in a margin counts if its line was seen within the step."""
        samples, since_ns, until_ns = self.samples, self.since_ns, self.until_ns
        near = []
        while samples and samples[0].time_ns <= until_ns + _STEP_MARGIN_NS:
            if (sample := samples.popleft()).time_ns >= since_ns - _STEP_MARGIN_NS:
                near.append(sample)
        within = (sample for sample in near if since_ns <= sample.time_ns <= until_ns)
        self.frames.update(sample.node.charged_frame for sample in within)
        # The rest of the margin stays, since this step or the next may turn out to cover it.
        later = (sample for sample in reversed(near) if sample.time_ns > until_ns)
        samples.extendleft(each for each in later if each.node.charged_frame not in self.frames)
        return [sample for sample in near if sample.node.charged_frame in self.frames]


@dataclass(eq=False, repr=False, slots=True)
class _Blocker:
    """A thread's stack that may keep its loop from the tasks."""

    cost: Cost
    is_the_loop_itself: bool
    is_excused: bool
    long_steps_s: float = 0.0
    waits_in_loop: bool = False
    long_waits_s: float = 0.0
    longest_step_s: float = 0.0
    longest_wait_s: float = 0.0
    callback_waits_s: float = 0.0  # of built-ins that a compiled loop has called

    @property
    def blocking_wait_s(self) -> float:
        """A call that puts the loop's thread to sleep blocks it, however short each is."""
        cost = self.cost
        if not self.waits_in_loop or self.is_the_loop_itself:
            return self.callback_waits_s
        wait_s = cost.wait_s - cost.waits_s.get("core", 0.0) - cost.waits_s.get("lock", 0.0)
        own_cpu_s = cost.cpu_s - cost.helper_s
        return wait_s if wait_s >= max(_LEAST_WAIT_S, _LEAST_WAIT_PER_CPU * own_cpu_s) else 0.0


@dataclass(eq=False, repr=False, slots=True)
class _Wait:
    """It is reported in parts, and only the observer's later rounds show that it is a long one."""

    node: StackNode
    uncounted_s: float = 0.0
    blocker: _Blocker | None = None  # once it is known to be long
    seen_s: float = 0.0
    is_of_callback: bool = False

    def count(self) -> None:
        blocker = self.blocker
        if not blocker or (blocker.is_the_loop_itself and not self.is_of_callback):
            return
        blocker.long_waits_s += self.uncounted_s
        blocker.longest_wait_s = max(blocker.longest_wait_s, self.seen_s)
        if self.is_of_callback:
            blocker.callback_waits_s += self.uncounted_s
            blocker.cost.parked_s = max(0.0, blocker.cost.parked_s - self.uncounted_s)
        self.uncounted_s = 0.0


class EventLoops:
    def __init__(self, cost_at: CostAt) -> None:
        self._cost_at = cost_at
        self.wants_samples = False
        self._steps: dict[int, _Steps] = {}  # by thread
        self._ended: deque[int] = deque()
        self._blockers: dict[int, _Blocker] = {}  # by the identity of the cost

    def feed(self, record: bytes) -> None:
        if len(record) % TASK_FACT.size:
            raise ValueError("a record has the wrong length")
        for kind, thread, first, second in TASK_FACT.iter_unpack(record):
            if kind == TASKS_AWAIT:
                if found := self._cost_at(thread, first, _AWAIT_WEIGHT_S):
                    found[1].await_s = (found[1].await_s or 0.0) + second * _NANOSECOND
            elif kind in (TASKS_WAIT, TASKS_CALLBACK_WAITS):
                if found := self._cost_at(thread, first, 0.0):
                    self._wait_in_loop(thread, *found, second, kind == TASKS_CALLBACK_WAITS)
                    self._steps[thread].told_wait = first
            elif kind == TASKS_LOOP:
                self._watch(thread)
            elif kind == TASKS_LONG_STEP:
                self._long_step(self._watch(thread), first, second)

    def note_run(self, thread: int, node: StackNode, cost: Cost, end_ns: int, cpu_ns: int) -> None:
        """Each CPU sample of each thread, while `wants_samples`."""
        if steps := self._steps.get(thread):
            if steps.frames and end_ns > steps.until_ns + _LONGEST_ROUND_NS:
                self._end_step(steps)
            steps.samples.append(_Sample(end_ns, node, cost, cpu_ns))

    def note_wait(
        self, thread: int, node: StackNode, wait_ns: int, has_ended: bool = False
    ) -> None:
        """Each part of each wait, while `wants_samples`."""
        if steps := self._steps.get(thread):
            wait = steps.wait if steps.wait and steps.wait.node is node else _Wait(node)
            wait.uncounted_s += wait_ns * _NANOSECOND
            wait.count()
            steps.wait = None if has_ended else wait

    def note_move(self, stack: int) -> None:
        for thread, steps in self._steps.items():
            if steps.told_wait == stack and (found := self._cost_at(thread, stack, 0.0)):
                self._blocker(*found).waits_in_loop = True

    def note_thread_end(self, thread: int) -> None:
        if thread in self._steps:
            self._ended.append(thread)
        if len(self._ended) > _MOST_ENDED_THREADS:
            self._charge(self._steps.pop(self._ended.popleft(), _Steps()))

    def settle(self) -> None:
        """Brings the costs up to date. Called before each profile is made, and at the end."""
        for steps in self._steps.values():
            self._charge(steps)
        for blocker in self._blockers.values():
            cost, wait_s = blocker.cost, blocker.blocking_wait_s
            cost.loop_blocked_s = cost.long_blocks_s = cost.longest_block_s = None
            if (wait_s or blocker.long_steps_s) and not blocker.is_excused:
                cost.loop_blocked_s = blocker.long_steps_s + wait_s
                cost.long_blocks_s = blocker.long_steps_s + min(blocker.long_waits_s, wait_s)
                longest_wait_s = min(blocker.longest_wait_s, wait_s)
                cost.longest_block_s = max(blocker.longest_step_s, longest_wait_s) or None

    def restart(self) -> None:
        self._steps = {thread: _Steps() for thread in self._steps}
        self._blockers = {
            key: _Blocker(old.cost, old.is_the_loop_itself, old.is_excused, 0.0, old.waits_in_loop)
            for key, old in self._blockers.items()
        }

    def _wait_in_loop(
        self, thread: int, node: StackNode, cost: Cost, seen_ns: int, is_of_callback: bool
    ) -> None:
        check_amount(seen_ns)
        blocker, steps = self._blocker(node, cost), self._watch(thread)
        blocker.waits_in_loop = True
        if seen_ns or is_of_callback:
            wait = steps.wait = (
                steps.wait if steps.wait and steps.wait.node is node else _Wait(node)
            )
            wait.blocker, wait.seen_s = blocker, max(wait.seen_s, seen_ns * _NANOSECOND)
            # The standard loop has a frame for its callbacks, and may idle in any system call.
            is_compiled = (
                blocker.is_the_loop_itself and node.function.library_path != "selectors.py"
            )
            if is_of_callback and is_compiled:
                wait.is_of_callback = True
                wait.uncounted_s = min(wait.uncounted_s, wait.seen_s)  # the rest was idle time
            wait.count()
        elif steps.wait and steps.wait.is_of_callback:
            steps.wait = None  # the loop idles on the same stack

    def _watch(self, thread: int) -> _Steps:
        self.wants_samples = True
        self._steps[thread] = self._steps.pop(thread, _Steps())  # now the newest
        if len(self._steps) > _MOST_WATCHED_THREADS:
            self._charge(self._steps.pop(next(iter(self._steps))))
        return self._steps[thread]

    def _long_step(self, steps: _Steps, since_ns: int, until_ns: int) -> None:
        if since_ns != steps.since_ns:
            self._end_step(steps)
        steps.since_ns, steps.until_ns = since_ns, until_ns
        self._charge(steps)

    def _end_step(self, steps: _Steps) -> None:
        self._charge(steps)
        steps.frames.clear()
        steps.blockers.clear()
        steps.cpu_ns = 0

    def _charge(self, steps: _Steps) -> None:
        for sample in steps.take_samples():
            blocker = self._blocker(sample.node, sample.cost)
            if not blocker.is_excused:
                blocker.long_steps_s += sample.cpu_ns * _NANOSECOND
                steps.blockers.add(blocker)
                steps.cpu_ns += sample.cpu_ns
        for blocker in steps.blockers:
            blocker.longest_step_s = max(blocker.longest_step_s, steps.cpu_ns * _NANOSECOND)

    def _blocker(self, node: StackNode, cost: Cost) -> _Blocker:
        if id(cost) not in self._blockers:
            self._blockers[id(cost)] = _Blocker(cost, _is_the_loop_itself(node), _is_excused(node))
        return self._blockers[id(cost)]


def _is_the_loop_itself(node: StackNode) -> bool:
    function = node.function
    is_thread_target = node.waits_for_others and function.short_name == "run"  # uvloop's method
    in_asyncio = (function.library_path or "").startswith("asyncio/")
    runs_a_built_in = (function.library_path, function.short_name) == _RUNS_A_CALLBACK
    return is_idle_loop(node) or is_thread_target or (in_asyncio and not runs_a_built_in)


def _is_excused(leaf: StackNode) -> bool:
    """Imports happen once, and nothing of the user's waits for a notebook's loop."""
    node: StackNode | None = leaf
    while node:  # a server may import the user's own module inside its loop
        if node.is_importing or (node.function.library_path or "").startswith(CELL_RUNNERS):
            return True
        node = node.own_caller
    return False
