"""Finds the line that threads with no Python frames work for, from the facts of pool_records.h.

To run at the same time is no evidence. A line gets a pool's CPU time only if it is in the pool's
own library: running there, as the caller of BLAS or OpenMP does, or blocked there.
"""

import bisect
import functools
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from scaleprof._model import Cost
from scaleprof._record.frames import StackNode
from scaleprof._record.groups import Group, ThreadPlace
from scaleprof._record.growth import Growth
from scaleprof._record.spool import (
    POOL_FACT,
    POOLS_BLOCKED_IN,
    POOLS_CPU,
    POOLS_HELPER_IN,
    POOLS_LIBRARY,
    POOLS_RUNS_IN,
    check_amount,
)
from scaleprof._record.wait_kinds import ALONE, waits_for

_NANOSECOND = 1e-9
# A running thread's CPU clock reaches the process's clock up to a scheduler tick late.
_LAG_NS = 5_000_000
_MOST_ADDRESSES = 32  # for each stack

# These run other libraries' code, so their callers are found there and seldom in them.
_SCHEDULERS = re.compile(r"lib(g|i)?omp|libtbb")
# These have no way to leave work running after a call, though their threads may spin on.
_FORK_JOIN = re.compile(r"lib(g|i)?omp|blas|blis|libmkl|libtorch_cpu")

# A pool that runs on for this long with no line in its library works in the background.
_BACKGROUND_AFTER_NS = 300_000_000
_PAUSE_NS = 30_000_000
# With several lines in a pool's library at once, one must account for this much of their time.
_CLEAR_MAJORITY = 0.8
# A stack that uses this much CPU for the time that it waits has only lost its core.
_MOST_CPU_PER_WAIT = 0.2


class Stay(NamedTuple):
    """A thread's time on one stack."""

    end_ns: int
    length_ns: int
    thread: int
    group: Group
    node: StackNode
    is_wait: bool

    def part_after(self, since_ns: int) -> int:
        return max(1, min(self.length_ns, self.end_ns - since_ns + _LAG_NS))


class _Library(NamedTuple):
    start: int
    end: int
    path: str
    is_runtime: bool


@dataclass(eq=False, repr=False, slots=True)
class _Pool:
    path: str = ""  # of the library that started its threads, if that is known
    runs: set[str] = field(default_factory=set)  # the libraries that they have been seen in
    # About its latest stretch of work with no pause:
    until_ns: int = 0
    alone_ns: int = 0  # since a line was last in its library
    is_background: bool = False
    charged_ns: defaultdict[ThreadPlace, float] = field(
        default_factory=lambda: defaultdict(float)
    )  # to lines that were running

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


class HelperCallers:
    def __init__(
        self, pid: int, node_of: Callable[[int], StackNode | None], growth: Growth[ThreadPlace]
    ) -> None:
        self._growth = growth
        self._pid = pid
        self._node_of = node_of
        self._libraries: list[_Library] = []  # by address
        self._pools: defaultdict[str, _Pool] = defaultdict(_Pool)
        self._runs_at: defaultdict[StackNode, set[int]] = defaultdict(set)
        self._runs_in: dict[StackNode, set[str | None]] = {}  # None for code with no file
        self._blocked_in: defaultdict[StackNode, set[str]] = defaultdict(set)
        self._recent: deque[Stay] = deque(maxlen=256)
        self._kind_of = functools.cache(functools.partial(waits_for, setting=ALONE))
        self._sends_libraries = False
        self._next_mappings_ns = 0

    def note_stay(self, stay: Stay) -> None:
        """A sample in native code, or a wait that has ended."""
        self._recent.append(stay)

    def note_move(self, old: StackNode, new: StackNode) -> None:
        for address in self._runs_at.get(old, ()):
            self._note_address(new, address)
        if old in self._blocked_in:
            self._blocked_in[new] |= self._blocked_in[old]

    def restart(self) -> None:
        for pool in self._pools.values():
            pool.charged_ns.clear()

    def feed(self, record: bytes, standing: Callable[[int], Iterable[Stay]]) -> None:
        """`standing` gives the waits that still last, as stays that end at a given time."""
        if len(record) < POOL_FACT.size:
            raise ValueError("a record has the wrong length")
        kind, first, second, third, fourth = POOL_FACT.unpack_from(record)
        if kind == POOLS_CPU:
            check_amount(second | third | fourth)
            self._charge(first, second, third, fourth, standing(fourth))
        elif kind == POOLS_LIBRARY:
            self._sends_libraries = True
            path = os.fsdecode(record[POOL_FACT.size :].rstrip(b"\0"))
            self._add_library(_Library(first, second, path, bool(third)))
        elif kind == POOLS_HELPER_IN and (library := self._library_at(second)):
            self._pool_at(first).runs.add(library.path)
        elif kind == POOLS_BLOCKED_IN and (node := self._node_of(first)):
            if library := self._library_at(second):
                self._blocked_in[node].add(library.path)
        elif kind == POOLS_RUNS_IN and (node := self._node_of(first)):
            self._note_address(node, second)

    def _charge(
        self, address: int, cpu_ns: int, since_ns: int, until_ns: int, standing: Iterable[Stay]
    ) -> None:
        if not self._sends_libraries and cpu_ns > _LAG_NS and until_ns >= self._next_mappings_ns:
            self._read_mappings()
            self._next_mappings_ns = until_ns + _BACKGROUND_AFTER_NS
        while self._recent and self._recent[0].end_ns < since_ns - _LAG_NS:
            self._recent.popleft()
        pool = self._pool_at(address)
        stays = [stay for stay in (*self._recent, *standing) if self._is_in(pool, stay)]
        self._follow(pool, since_ns, until_ns, has_caller=bool(stays))
        stays = [] if pool.is_background else _of_one_caller(stays, since_ns)
        if not stays and cpu_ns >= _LAG_NS // 2:
            self._growth.note_helpers(None, since_ns)
        total_ns = sum(stay.part_after(since_ns) for stay in stays)
        for stay in stays:
            part_ns = cpu_ns * stay.part_after(since_ns) / total_ns
            _add_helper_time(stay.group.costs[stay.node], part_ns)
            if self._is_blocked(stay):
                self._growth.note_helpers((stay.group, stay.node.charged_frame), since_ns)
            else:
                pool.charged_ns[stay.group, stay.node] += part_ns

    def _follow(self, pool: _Pool, since_ns: int, until_ns: int, has_caller: bool) -> None:
        """Lines that ran in its library while it worked in the background only coincided."""
        if since_ns > pool.until_ns + _PAUSE_NS:
            pool.alone_ns, pool.is_background = 0, False
            pool.charged_ns.clear()
        pool.until_ns = until_ns
        pool.alone_ns = 0 if has_caller else pool.alone_ns + until_ns - since_ns
        if pool.alone_ns >= _BACKGROUND_AFTER_NS and not _FORK_JOIN.search(pool.name):
            pool.is_background = True
            for (group, node), cpu_ns in pool.charged_ns.items():
                _add_helper_time(group.costs[node], -cpu_ns)
            pool.charged_ns.clear()

    def _is_in(self, pool: _Pool, stay: Stay) -> bool:
        """A wait counts by where its stack runs too, since the thread may have lost its core."""
        runs_in, blocked_in = self._libraries_run_by(stay.node), self._blocked_in.get(stay.node)
        if stay.is_wait and not self._can_wait_for_a_pool(stay.node):
            return False
        if not pool.path:
            if any(path and _FORK_JOIN.search(os.path.basename(path)) for path in runs_in):
                return True
            if self._sends_libraries:
                return bool(blocked_in) and self._is_blocked(stay)
            return self._is_blocked(stay) and self._kind_of(stay.node) in (None, "device")
        if pool.path in runs_in:
            return True
        if _SCHEDULERS.match(pool.name) and (None in runs_in or not pool.runs.isdisjoint(runs_in)):
            return True
        return bool(stay.is_wait and blocked_in and blocked_in & {pool.path, *pool.runs})

    def _can_wait_for_a_pool(self, node: StackNode) -> bool:
        """Words left on the machine stack by an earlier call must not make a plain wait count."""
        is_plain = node.function.library_path in ("socket.py", "ssl.py") or node.waits_for_others
        return not is_plain and self._kind_of(node) not in ("sleep", "lock", "queue")

    def _is_blocked(self, stay: Stay) -> bool:
        cost = stay.group.costs[stay.node]
        # A wait that still lasts reaches the cost up to a second late.
        wait_s = max(cost.wait_s - cost.waits_s.get("core", 0.0), stay.length_ns * _NANOSECOND)
        return stay.is_wait and cost.cpu_s - cost.helper_s <= _MOST_CPU_PER_WAIT * wait_s

    def _pool_at(self, address: int) -> _Pool:
        path = library.path if (library := self._library_at(address)) else ""
        self._pools[path].path = path
        return self._pools[path]

    def _note_address(self, node: StackNode, address: int) -> None:
        """The libraries are told only once there is a pool, so addresses are kept."""
        addresses, library = self._runs_at[node], self._library_at(address)
        if library or len(addresses) < _MOST_ADDRESSES:
            addresses.add(library.start if library else address)
            self._runs_in.pop(node, None)

    def _libraries_run_by(self, node: StackNode) -> set[str | None]:
        if node not in self._runs_in:
            found = map(self._library_at, self._runs_at.get(node, ()))
            self._runs_in[node] = {
                each.path if each else None for each in found if not (each and each.is_runtime)
            }
        return self._runs_in[node]

    def _library_at(self, address: int) -> _Library | None:
        index = bisect.bisect(self._libraries, address, key=lambda library: library.start)
        library = self._libraries[index - 1] if index else None
        return library if library and address < library.end else None

    def _add_library(self, new: _Library) -> None:
        """It takes the place of any that were unloaded from its addresses."""
        libraries = self._libraries
        first = bisect.bisect(libraries, new.start, key=lambda library: library.end)
        last = bisect.bisect_left(libraries, new.end, key=lambda library: library.start)
        libraries[first:last] = [new]
        self._runs_in.clear()

    def _read_mappings(self) -> None:
        """For a process that can open no file of its own accord, as before Linux 5.9."""
        try:
            with open(f"/proc/{self._pid}/maps", errors="replace") as stream:
                text = stream.read()
        except OSError:  # it has ended
            return
        for start, end, path in re.findall(r"^(\w+)-(\w+) ..x[^/\n]*(/.*)", text, re.MULTILINE):
            self._add_library(_Library(int(start, 16), int(end, 16), path, is_runtime=False))


def _of_one_caller(stays: list[Stay], since_ns: int) -> list[Stay]:
    """Those of one thread, or of one line. Between others it cannot be told whose work it is."""

    def length_ns(some: list[Stay]) -> int:
        return sum(stay.part_after(since_ns) for stay in some)

    least_ns = _CLEAR_MAJORITY * length_ns(stays)
    alike: defaultdict[object, list[Stay]] = defaultdict(list)
    for stay in stays:
        alike[stay.thread].append(stay)
        alike[stay.node.charged_line].append(stay)
    clear = (some for some in alike.values() if length_ns(some) >= least_ns)
    return max(clear, key=len, default=[])


def _add_helper_time(cost: Cost, cpu_ns: float) -> None:
    cost.native_s = max(0.0, cost.native_s + cpu_ns * _NANOSECOND)
    cost.helper_s = max(0.0, cost.helper_s + cpu_ns * _NANOSECOND)
