"""Follows one process's sampled allocations, for `--memory`."""

import struct
import time
from collections import defaultdict
from dataclasses import dataclass

from scaleprof._activity import LineKey
from scaleprof._model import Cost
from scaleprof._record.frames import CostAt
from scaleprof._record.heap_trend import Trend
from scaleprof._record.spool import (
    HEAP_CHANGE,
    HEAP_HEADER,
    HEAP_IS_LAST,
    HEAP_IS_WHOLE,
    NO_STACK,
    SAMPLE_BYTES,
    check_amount,
)

# The most resident memory that a byte asked for takes. A float of 24 bytes takes 32, and small
# blocks are only estimated. A large one is rounded up to pages, which may be huge ones.
_SMALL_BLOCK_OVERHEAD, _LARGE_BLOCK_OVERHEAD = 1.5, 1.05

_BYTES_PER_WEIGHT_S = 256 << 20  # so two sampled blocks weigh as much as a sample of CPU time

_Origin = tuple[int, int, int]


@dataclass(eq=False, repr=False, slots=True)
class Tracked:
    """The resident memory that a line's tracked allocations can account for."""

    most_bytes: float = 0.0
    kept_bytes: float = 0.0  # without its temporaries
    freed_bytes: int = 0


@dataclass(eq=False, repr=False, slots=True)
class _Holder:
    """The live memory of one stack."""

    cost: Cost | None = None  # None for memory that no line can be charged with
    line: LineKey | None = None  # None also for imports, which do not go on
    is_folded: bool = False
    live_bytes: int = 0
    peak_bytes: int = 0  # at the process's peak
    most_bytes: int = 0
    freed_bytes: int = 0
    small_bytes: int = 0  # the part of live_bytes that stands for small blocks
    most_small_bytes: int = 0


@dataclass(eq=False, repr=False, slots=True)
class _Account:
    """Of one thread's stack. It is kept while it has memory, which may outlast the thread."""

    holder: _Holder | None
    live_bytes: int = 0
    small_bytes: int = 0


class Heap:
    def __init__(self, cost_at: CostAt) -> None:
        self.importing_lines: set[LineKey] = set()
        self._cost_at = cost_at
        self._lineless = _Holder()
        self._holders: dict[int, _Holder] = {}  # by the identity of their costs
        self._accounts: dict[_Origin, _Account] = {}
        self._trends: dict[LineKey, Trend] = {}
        self._unapplied: defaultdict[_Holder, int] = defaultdict(int)
        self._changed_since_peak: set[_Holder] = set()
        self._live_bytes = self._peak_bytes = 0
        self._reported_s: float | None = None
        self._life_s = 0.0  # up to the last report, without imports
        self._has_ended = False

    def feed(self, record: bytes) -> None:
        try:
            time_ns, flags = HEAP_HEADER.unpack_from(record)
            changes = HEAP_CHANGE.iter_unpack(record[HEAP_HEADER.size :])
        except struct.error:
            raise ValueError("a record is damaged") from None
        for stack, thread, is_borrowed, change_bytes in changes:
            check_amount(abs(change_bytes))
            self._note((stack, thread, is_borrowed), change_bytes)
        if flags & HEAP_IS_WHOLE:
            self._apply(time_ns / 1e9)
            self._has_ended = bool(flags & HEAP_IS_LAST)

    def restart(self) -> None:
        """Forgets the peak and the trends so far. What is live stays on its lines."""
        if self._reported_s is None:
            return
        now_s = self._reported_s = time.monotonic()
        self._life_s = 0.0
        self._trends = {line: Trend(now_s, old.live_bytes) for line, old in self._trends.items()}
        self._mark_peak()

    def finish(self, heartbeat_ns: int) -> None:
        """A process that was killed made no last report, and may have been dead for a while."""
        if self._reported_s is not None and not self._has_ended and heartbeat_ns:
            self._unapplied.clear()
            self._apply(max(heartbeat_ns / 1e9, self._reported_s))
            self._has_ended = True

    def settle(self) -> None:
        """Brings the costs up to date. Called before each profile is made, and at the end."""
        if self._reported_s is None:
            return
        quiet_s = 0.0 if self._has_ended else max(0.0, time.monotonic() - self._reported_s)
        by_line: defaultdict[LineKey, list[_Holder]] = defaultdict(list)
        for holder in self._holders.values():
            assert holder.cost
            holder.cost.memory_at_peak_bytes = holder.peak_bytes
            holder.cost.memory_piled_bytes = None
            if holder.line in self._trends:
                by_line[holder.line].append(holder)
        for line, holders in by_line.items():
            trend = self._trends[line]
            if piled := trend.piled_bytes(self._reported_s + quiet_s, self._life_s + quiet_s):
                _share_out(piled, holders)

    def tracked(self) -> dict[LineKey, Tracked] | None:
        """As of the last `settle`, without imports. None if allocations are not followed."""
        if self._reported_s is None:
            return None
        by_line: defaultdict[LineKey, Tracked] = defaultdict(Tracked)
        for holder in self._holders.values():
            if holder.line and holder.cost and holder.most_bytes > 0:
                small_share = min(1.0, holder.most_small_bytes / holder.most_bytes)
                overhead = _LARGE_BLOCK_OVERHEAD * (1 - small_share)
                overhead += _SMALL_BLOCK_OVERHEAD * small_share
                stayed_bytes = min(holder.peak_bytes, holder.live_bytes)
                line = by_line[holder.line]
                line.most_bytes += overhead * holder.most_bytes
                line.kept_bytes += overhead * max(stayed_bytes, holder.cost.memory_piled_bytes or 0)
                line.freed_bytes += holder.freed_bytes
        return dict(by_line)

    def withhold_peak(self, line: LineKey) -> None:
        """Until the next `settle`: the line holds more than was tracked."""
        for holder in self._holders.values():
            if holder.cost and holder.line == line:
                holder.cost.memory_at_peak_bytes = None

    def _note(self, origin: _Origin, change_bytes: int) -> None:
        account = self._accounts.get(origin)
        if account is None:
            account = self._accounts[origin] = _Account(self._holder(*origin, change_bytes))
        elif change_bytes > 0 and account.holder and account.holder.is_folded:
            self._move(account, account.holder, self._holder(*origin, change_bytes))
        account.live_bytes += change_bytes
        if not account.live_bytes:
            del self._accounts[origin]
        if account.holder:
            self._unapplied[account.holder] += change_bytes
            account.holder.freed_bytes += max(0, -change_bytes)
            if abs(change_bytes) == SAMPLE_BYTES:
                account.holder.small_bytes += change_bytes
                account.small_bytes += change_bytes

    def _move(self, account: _Account, old: _Holder, new: _Holder | None) -> None:
        """A folded stack that has turned out to be hot takes its memory along."""
        if new is None or new is old:
            return
        for holder, sign in ((old, -1), (new, 1)):
            self._unapplied[holder] += sign * account.live_bytes
            holder.small_bytes += sign * account.small_bytes
        account.holder = new

    def _holder(self, stack: int, thread: int, is_borrowed: int, new_bytes: int) -> _Holder | None:
        """None for memory that is not the program's."""
        if stack == NO_STACK:
            return self._lineless
        place = self._cost_at(thread, stack, max(0, new_bytes) / _BYTES_PER_WEIGHT_S)
        if place is None:
            return None
        node, cost = place
        if is_borrowed and node.waits_for_others:
            return self._lineless  # the native thread works for one of those others
        if id(cost) not in self._holders:
            line = None if node.is_importing else node.charged_line
            self._holders[id(cost)] = _Holder(cost, line, node.is_folded)
            if node.is_importing:
                self.importing_lines.add(node.charged_line)
        return self._holders[id(cost)]

    def _apply(self, time_s: float) -> None:
        by_line: defaultdict[LineKey, int] = defaultdict(int)
        is_importing = False
        for holder, change_bytes in self._unapplied.items():
            holder.live_bytes += change_bytes
            holder.most_bytes = max(holder.most_bytes, holder.live_bytes)
            holder.most_small_bytes = max(holder.most_small_bytes, holder.small_bytes)
            self._live_bytes += change_bytes
            if holder.line:
                by_line[holder.line] += change_bytes
            elif holder.cost and change_bytes > 0:
                is_importing = True
        for line, change_bytes in by_line.items():
            if line not in self._trends:
                self._trends[line] = Trend(time_s)
            self._trends[line].change(time_s, change_bytes)
        if self._reported_s is not None and not is_importing:
            self._life_s += time_s - self._reported_s
        self._reported_s = time_s

        self._changed_since_peak.update(self._unapplied)
        self._unapplied.clear()
        if self._live_bytes > self._peak_bytes:
            self._mark_peak()

    def _mark_peak(self) -> None:
        self._peak_bytes = self._live_bytes
        for holder in self._changed_since_peak:
            holder.peak_bytes = holder.live_bytes
        self._changed_since_peak.clear()


def _share_out(piled_bytes: int, holders: list[_Holder]) -> None:
    """Among a line's stacks. By the end they may have let go of it all."""
    shares = [holder.live_bytes for holder in holders]
    if sum(shares) < piled_bytes / 2:
        shares = [holder.most_bytes for holder in holders]
    whole = sum(shares)
    for holder, share in zip(holders, shares, strict=True):
        if holder.cost and share > 0:
            holder.cost.memory_piled_bytes = piled_bytes * share // whole
