"""Folds one process's records into costs by thread and stack."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from scaleprof._activity import Span, ThreadKey
from scaleprof._landmarks import CHILD, RANK
from scaleprof._model import Cost
from scaleprof._record.core_waits import CoreWaits
from scaleprof._record.deadlocks import Standstill
from scaleprof._record.event_loops import EventLoops
from scaleprof._record.frames import StackNode
from scaleprof._record.groups import Group, ThreadPlace
from scaleprof._record.growth import Growth
from scaleprof._record.heap import Heap
from scaleprof._record.helper_callers import HelperCallers, Stay
from scaleprof._record.history import History
from scaleprof._record.line_memory import only_waits, settle_memory
from scaleprof._record.parking import Seat, in_worker_loop, is_parked, supervises
from scaleprof._record.process_stacks import ProcessStacks
from scaleprof._record.spool import (
    NO_STACK,
    SAMPLE_FAULTED,
    SAMPLE_HOLDS_GIL,
    SAMPLE_NATIVE,
    SAMPLE_NEVER_BLOCKED,
    SAMPLE_RUN_DELAY,
    SAMPLE_STANDING,
    THREAD_IS_JOINED,
    THREAD_IS_MAIN,
    Kind,
    parse_records,
)
from scaleprof._record.stacks import StackTable

NANOSECOND = 1e-9

_MOST_THREAD_GROUPS = 256
# With this many names that no thread has any more, a job is taken to make up names as it goes.
_MOST_ENDED_GROUPS = 32
_OTHER_THREADS = "other threads"
# A thread among those gets its own name back once it has taken this much of the process's life.
_LEAST_NAMED_SHARE = 0.1
_NUMBER = re.compile(r"(?<![a-z])[0-9a-f]{8}(-?[0-9a-f]{4,})*[0-9a-f]*(?![a-z])|\d+", re.IGNORECASE)

# A thread that holds the GIL all along gives a sample at least this often.
_GIL_HOLDER_LAG_NS = 20_000_000


@dataclass(eq=False, repr=False, slots=True)
class _Thread:
    key: ThreadKey
    group: Group
    last_cpu: tuple[Cost, bool] | None = None  # where it last ran, and whether natively
    has_waited: bool = False
    is_joined: bool = False
    withheld_name: str | None = None  # while it is among the other threads
    withheld_ns: int = 0  # its time there
    # The observer reports a long wait in parts, and its end only at its next round.
    open_wait: StackNode | None = None
    open_wait_ns: int = 0  # reported so far
    wait_stack: int = NO_STACK  # the id of its latest wait's stack
    is_parked: bool | None = None  # in that wait, if its stack is folded and so cannot tell
    reported_until_ns: int = 0
    woke_ns: int | None = None  # by the first CPU sample since then
    last_ran_ns: int = 0
    core_waits: CoreWaits = field(default_factory=CoreWaits)

    @property
    def standing(self) -> StackNode | None:
        return self.open_wait if self.woke_ns is None else None


class Fold:
    def __init__(
        self,
        pid: int,
        folder: str,
        is_first_process: bool,
        table: StackTable,
        history: History[ThreadPlace],
    ) -> None:
        self.growth: Growth[ThreadPlace] = Growth(only_waits)
        self._history = history
        self.groups: dict[tuple[str, bool], Group] = {}
        self.spans: list[Span] | None = None  # collected while it is a list
        self.role: str | None = None  # as the main thread's stacks show it
        self._pid = pid
        self.is_first_process = is_first_process
        self._stacks = ProcessStacks(table, pid, folder)
        self._threads: dict[int, _Thread] = {}
        self._helpers = HelperCallers(pid, self._stacks.node, self.growth)
        self._stacks.on_move = self._note_move
        self._first_sample_ns = 0
        self._standstill = Standstill()
        self._parks = functools.cache(is_parked)
        self._stops_driving = functools.cache(_stops_driving)
        self._heap = Heap(self._cost_at)
        self._event_loops = EventLoops(self._cost_at)
        # The two threads that ran last, the latest first.
        self._runners: tuple[_Thread | None, _Thread | None] = None, None

    def feed(self, data: bytes) -> None:
        sample_kind, stack_kind = Kind.SAMPLE.value, Kind.STACK.value
        if self._stacks.is_folding:
            self._stacks.expect(_seconds_by_stack(data))
        for kind, fields in parse_records(data):
            if kind == sample_kind:
                self._sample(*fields)
            elif kind == stack_kind:
                self._stacks.define_stack(*fields)
            elif kind == Kind.FUNCTION:
                self._stacks.define_function(*fields)
            elif kind == Kind.LOAD:
                self._stacks.note_load(*fields)
            elif kind == Kind.POOLS:
                self._helpers.feed(fields[0], self._standing)
            elif kind == Kind.HEAP:
                self._heap.feed(*fields)
                self._stacks.note_heap_report()
            elif kind == Kind.LAST_RESIDENT:
                self.growth.note_last(*fields)
            elif kind == Kind.TASKS:
                self._event_loops.feed(*fields)
            elif kind == Kind.THREAD_START:
                self._thread_start(*fields)
            elif kind == Kind.THREAD_END:
                self._thread_end(*fields)
            else:
                raise ValueError(f"a record of kind {kind} has no reader")
        self.growth.charge()
        self._stacks.end_batch(thread.wait_stack for thread in self._threads.values())

    def settle(self) -> None:
        """Brings the figures up to date that are not running sums."""
        settle_memory(self.growth, self._heap)
        self._event_loops.settle()
        self._find_deadlocks()

    def restart(self) -> None:
        """Forgets the costs so far. They are cleared in place, since others refer to them."""
        self.growth.restart()
        self._heap.restart()
        self._helpers.restart()
        self._event_loops.restart()
        self._standstill.note_progress()
        for thread in self._threads.values():
            thread.core_waits.restart()
            thread.open_wait_ns = 0
        for group in self.groups.values():
            group.count, group.unseen_cpu_ns, group.unseen_wait_ns = group.running, 0, 0
            for cost in group.costs.values():
                Cost.__init__(cost)

    def own_place(self, place: ThreadPlace) -> ThreadPlace:
        """From a place of a fold that this one has absorbed."""
        group, node = place
        return self._group(group.name, group.is_main), node

    def finish(self, heartbeat_ns: int) -> None:
        """Charges the waits whose ends were never reported, since the process ended first."""
        for thread in self._threads.values():
            end_ns = heartbeat_ns if thread.woke_ns is None else thread.woke_ns
            if thread.open_wait:
                wait_ns = end_ns - thread.reported_until_ns
                self._wait(thread, thread.open_wait, wait_ns)
                thread.open_wait_ns += max(wait_ns, 0)
                self._event_loops.note_wait(thread.key.number, thread.open_wait, max(wait_ns, 0))
                self._place_in_time(thread, thread.open_wait, end_ns, 0, wait_ns)
        self.growth.finish()
        self._heap.finish(heartbeat_ns)
        self.settle()
        self._threads.clear()
        self._stacks.close()
        self._helpers = HelperCallers(self._pid, self._stacks.node, self.growth)
        self._standstill = Standstill()
        self._parks.cache_clear()
        self._stops_driving.cache_clear()
        # They refer back to this fold, which would then outlast its use until a collection.
        self._heap, self._event_loops = Heap(lambda *_: None), EventLoops(lambda *_: None)

    def absorb(self, other: "Fold") -> None:
        """Takes over the costs of another process. Both have finished."""
        if self.role in (None, CHILD):
            self.role = other.role or self.role
        for group in other.groups.values():
            self._group(group.name, group.is_main).absorb(group)

    def _group(self, name: str, is_main: bool) -> Group:
        key = name, is_main
        if key not in self.groups and not is_main:
            ended = sum(not group.running for group in self.groups.values())
            if ended >= _MOST_ENDED_GROUPS or len(self.groups) >= _MOST_THREAD_GROUPS:
                key = _OTHER_THREADS, False
        return self.groups.get(key) or self.groups.setdefault(key, Group(*key))

    def _cost_at(self, number: int, stack: int, weight_s: float) -> tuple[StackNode, Cost] | None:
        node, thread = self._stacks.node(stack, weight_s), self._threads.get(number)
        if node is None:
            return None
        group = thread.group if thread else self._group(_OTHER_THREADS, False)
        group.count = max(group.count, 1)
        return node, group.costs[node]

    def _note_move(self, stack: int, old: StackNode, new: StackNode) -> None:
        """The sampler tells some facts of a stack only once, so they go along to its new form."""
        self._helpers.note_move(old, new)
        self._event_loops.note_move(stack)

    def _thread_start(self, number: int, flags: int, raw_name: bytes) -> _Thread:
        name = _NUMBER.sub("N", raw_name.rstrip(b"\0").decode(errors="ignore"))
        is_main = bool(flags & THREAD_IS_MAIN)
        group = self._group(name, is_main)
        group.is_joined = group.is_joined or bool(flags & THREAD_IS_JOINED)
        group.count += 1
        group.running += 1
        thread = self._threads[number] = _Thread(ThreadKey(self._pid, number, is_main), group)
        thread.withheld_name = None if group.name == name else name
        thread.is_joined = bool(flags & THREAD_IS_JOINED)
        return thread

    def _name_if_lasting(self, thread: _Thread, name: str, time_ns: int, spent_ns: int) -> None:
        thread.withheld_ns += spent_ns
        is_lasting = thread.withheld_ns > _LEAST_NAMED_SHARE * (time_ns - self._first_sample_ns)
        if is_lasting and len(self.groups) < _MOST_THREAD_GROUPS:
            old, new = thread.group, self.groups.setdefault((name, False), Group(name, False))
            old.count, old.running = max(1, old.count - 1), old.running - 1
            new.count, new.running = new.count + 1, new.running + 1
            new.is_joined = new.is_joined or thread.is_joined
            thread.group, thread.withheld_name = new, None

    def _thread_end(self, number: int, cpu_ns: int, wait_ns: int) -> None:
        thread = self._threads.pop(number, None)
        if thread is None:
            return
        thread.group.running -= 1
        self._event_loops.note_thread_end(number)
        if not thread.key.is_main:
            self._standstill.note_progress()
        if thread.last_cpu:
            _add_user_time(*thread.last_cpu, cpu_ns)
        else:
            thread.group.unseen_cpu_ns += cpu_ns
        if not thread.has_waited:
            thread.group.unseen_wait_ns += wait_ns

    def _sample(
        self,
        time_ns: int,
        stack: int,
        number: int,
        flags: int,
        user_ns: int,
        system_ns: int,
        wait_ns: int,
    ) -> None:
        cpu_ns = user_ns + system_ns
        node = self._stacks.node(stack, (cpu_ns or wait_ns) * NANOSECOND)
        if node is None:
            if flags & SAMPLE_RUN_DELAY and (known := self._threads.get(number)):
                known.core_waits.note_run_delay(wait_ns, known.open_wait is not None)
            return
        # Its start is missing only if the ring was full then.
        thread = self._threads.get(number) or self._thread_start(number, 0, b"unnamed thread")
        self._first_sample_ns = self._first_sample_ns or time_ns
        if thread.withheld_name is not None:
            self._name_if_lasting(thread, thread.withheld_name, time_ns, cpu_ns + wait_ns)
        group = thread.group
        if not cpu_ns and not (thread.open_wait and thread.wait_stack == stack):
            self._begin_wait(thread, stack)
        self._place_in_time(thread, node, time_ns, cpu_ns, wait_ns)
        if node.role and thread.key.is_main and (node.role != CHILD or not self.role):
            self.role = node.role
        if not cpu_ns:
            self._wait_sample(thread, node, time_ns, flags, wait_ns)
            return

        cost, is_native = group.costs[node], bool(flags & SAMPLE_NATIVE)
        if self._event_loops.wants_samples:
            self._event_loops.note_run(number, node, cost, time_ns, cpu_ns)
        self._standstill.note_cpu(cpu_ns)
        place = group, node.charged_frame
        self.growth.note_run(place, time_ns, cpu_ns, system_ns, flags & SAMPLE_FAULTED)
        if thread.last_cpu is None:
            scale = 1 + group.unseen_cpu_ns / cpu_ns
            user_ns, system_ns = round(user_ns * scale), round(system_ns * scale)
            group.unseen_cpu_ns = 0
        _add_user_time(cost, is_native, user_ns)
        cost.system_s += system_ns * NANOSECOND
        cost.wait_s += wait_ns * NANOSECOND
        never_blocked = bool(flags & SAMPLE_NEVER_BLOCKED)
        thread.core_waits.note_run(cost, time_ns, cpu_ns, wait_ns, never_blocked)
        cost.samples += 1
        if self._runners[0] is not thread:
            self._runners = thread, self._runners[0]
        thread.last_cpu, thread.last_ran_ns = (cost, is_native), time_ns
        if thread.woke_ns is None:
            thread.woke_ns = time_ns - cpu_ns
        if is_native:
            self._helpers.note_stay(Stay(time_ns, cpu_ns, number, group, node, False))

    def _begin_wait(self, thread: _Thread, stack: int) -> None:
        thread.wait_stack, thread.open_wait_ns = stack, 0
        whole = self._stacks.unfolded(stack)
        thread.is_parked = is_parked(whole, self._seat(thread)) if whole else None

    def _is_parked(self, thread: _Thread, node: StackNode) -> bool:
        if thread.is_parked is None:
            return self._parks(node, self._seat(thread))
        return thread.is_parked

    def _wait_sample(
        self, thread: _Thread, node: StackNode, time_ns: int, flags: int, wait_ns: int
    ) -> None:
        group, number, is_standing = thread.group, thread.key.number, bool(flags & SAMPLE_STANDING)
        if not thread.has_waited:
            wait_ns, group.unseen_wait_ns = wait_ns + group.unseen_wait_ns, 0
            thread.has_waited = True
        self._wait(thread, node, wait_ns)
        kind = None
        if self._waited_for_gil(thread, node, since_ns=time_ns - wait_ns):
            kind = "core" if flags & SAMPLE_HOLDS_GIL else "lock"
        thread.core_waits.note_wait(group.costs[node], time_ns, wait_ns, is_standing, kind)
        if self._event_loops.wants_samples:
            self._event_loops.note_wait(number, node, wait_ns, has_ended=not is_standing)
        thread.open_wait_ns += wait_ns
        if not is_standing:
            self._helpers.note_stay(Stay(time_ns, thread.open_wait_ns, number, group, node, True))
            if not thread.key.is_main:
                self._standstill.note_wait_ended(node, thread.open_wait_ns)
        thread.open_wait = node if is_standing else None
        thread.reported_until_ns, thread.woke_ns = time_ns, None

    def _waited_for_gil(self, thread: _Thread, node: StackNode, since_ns: int) -> bool:
        """Whether it stood where it otherwise runs bytecode, while another thread ran."""
        rival = self._runners[self._runners[0] is thread]
        if rival is None or rival.last_ran_ns < since_ns - _GIL_HOLDER_LAG_NS:
            return False
        cost = thread.group.costs.get(node)
        return cost is not None and cost.python_s > cost.native_s - cost.helper_s + cost.system_s

    def _seat(self, thread: _Thread) -> Seat:
        if not thread.key.is_main:
            return Seat.BACKGROUND
        return Seat.DRIVER if self.is_first_process or self.role == RANK else Seat.WORKER

    def _wait(self, thread: _Thread, node: StackNode, wait_ns: int) -> None:
        if wait_ns > 0:
            cost = thread.group.costs[node]
            cost.wait_s += wait_ns * NANOSECOND
            if self._is_parked(thread, node):
                cost.parked_s += wait_ns * NANOSECOND
            elif thread.key.is_main:
                self._standstill.note_main_wait(node, wait_ns)

    def _find_deadlocks(self) -> None:
        for group in self.groups.values():
            group.stuck_s = {}
        others = [thread for thread in self._threads.values() if not thread.key.is_main]
        stuck = self._standstill.stuck_among([each.standing for each in others if each.standing])
        for thread in others:
            if (node := thread.standing) and node in stuck:
                stuck_s = thread.group.stuck_s
                stuck_s[node] = stuck_s.get(node, 0.0) + thread.open_wait_ns * NANOSECOND

    def _place_in_time(
        self, thread: _Thread, node: StackNode, end_ns: int, cpu_ns: int, wait_ns: int
    ) -> None:
        is_wait, place = not cpu_ns, (thread.group, node.charged_frame)
        if is_wait and thread.key.is_main and wait_ns > 0:
            self.growth.note_wait(place, end_ns, wait_ns)
        is_idle = is_wait and self._is_parked(thread, node)
        still_drives = is_idle and thread.key.is_main and not self._stops_driving(node)
        if cpu_ns + wait_ns <= 0 or (is_idle and not still_drives):
            return
        end_s = end_ns * NANOSECOND
        self._history.add_place(place, end_s, cpu_ns * NANOSECOND, wait_ns * NANOSECOND)
        if self.spans is not None:
            start_s, line = (end_ns - cpu_ns - wait_ns) * NANOSECOND, node.charged_line
            waits_for_others = still_drives or (is_wait and node.waits_for_others)
            self.spans.append(Span(start_s, end_s, thread.key, line, waits_for_others, is_wait))

    def _standing(self, until_ns: int) -> Iterator[Stay]:
        for number, thread in self._threads.items():
            if (node := thread.standing) and not node.waits_for_others:
                length_ns = thread.open_wait_ns + until_ns - thread.reported_until_ns
                yield Stay(until_ns, length_ns, number, thread.group, node, True)


def _seconds_by_stack(data: bytes) -> dict[int, float]:
    seconds: dict[int, float] = {}
    with contextlib.suppress(ValueError):  # the records before a damaged one must still be fed
        for kind, fields in parse_records(data):
            if kind == Kind.SAMPLE:
                _, stack, _, _, user_ns, system_ns, wait_ns = fields
                weight_s = (user_ns + system_ns or wait_ns) * NANOSECOND
                seconds[stack] = seconds.get(stack, 0.0) + weight_s
    return seconds


def _stops_driving(node: StackNode) -> bool:
    """A server's device idles with its loop, which must not leave the blame to other processes."""
    return supervises(node) or in_worker_loop(node)


def _add_user_time(cost: Cost, is_native: bool, user_ns: int) -> None:
    if is_native:
        cost.native_s += user_ns * NANOSECOND
    else:
        cost.python_s += user_ns * NANOSECOND
