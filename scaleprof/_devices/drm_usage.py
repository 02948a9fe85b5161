"""Turns the counters of a card's DRM clients into utilization and memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scaleprof._devices.backend import ProcessUse
from scaleprof._devices.drm_descriptors import Descriptor
from scaleprof._devices.drm_fdinfo import Client, parse_client
from scaleprof._devices.sysfs import read_or_raise
from scaleprof._unknowns import total

# A client that misses a look or two carries on from its last counters.
_CLIENT_MEMORY_NS = 2 * 10**9
# A job's one queue occupies one of these engines, however many the driver counts.
_COMPUTE_ENGINES = ("compute", "ccs")


class Usage(NamedTuple):
    utilization_pct: float | None
    memory_bytes: int | None
    processes: tuple[ProcessUse, ...] | None


class _Mark(NamedTuple):
    busy: int
    clock: int
    seen_ns: int


@dataclass(frozen=True, slots=True)
class _ClientUse:
    # 1 is one compute engine, or all of another class, all the time.
    load_by_engine: dict[str, float]
    client: Client


class UsageMeter:
    """For one card. Each look gives the utilization since the one before."""

    def __init__(self) -> None:
        self._marks: dict[tuple[str, str], _Mark] = {}

    def look(self, descriptors: Iterable[Descriptor], now_ns: int, *, is_complete: bool) -> Usage:
        """`is_complete` says that no process can have a descriptor but these."""
        uses_by_pid: dict[int, list[_ClientUse]] = defaultdict(list)
        counted: set[str] = set()
        for descriptor in descriptors:
            try:
                client = parse_client(read_or_raise(descriptor.fdinfo_path))
            except (FileNotFoundError, ProcessLookupError):
                continue
            except OSError:
                client = None
            if client is None or client.address != descriptor.address:
                is_complete = False
                continue
            # Duplicated and inherited descriptors repeat a client. The lowest pid gets it.
            key = client.id or descriptor.fdinfo_path
            if key not in counted:
                counted.add(key)
                use = _ClientUse(self._loads(key, client, now_ns), client)
                uses_by_pid[descriptor.pid].append(use)
        self._marks = {
            key: mark
            for key, mark in self._marks.items()
            if now_ns - mark.seen_ns <= _CLIENT_MEMORY_NS
        }
        if not uses_by_pid:
            return Usage(0.0, 0, ()) if is_complete else Usage(None, None, None)
        all_uses = [use for uses in uses_by_pid.values() for use in uses]
        processes = tuple(
            ProcessUse(
                pid=pid,
                own_pid=pid,  # unlike a driver's list, /proc has the pids of our own namespace
                memory_bytes=_memory_bytes(uses),
                utilization_pct=_utilization_pct(uses),
            )
            for pid, uses in uses_by_pid.items()
        )
        return Usage(_utilization_pct(all_uses), _memory_bytes(all_uses), processes)

    def _loads(self, key: str, client: Client, now_ns: int) -> dict[str, float]:
        loads = {}
        for engine, counter in client.engines.items():
            busy, clock = counter.busy, now_ns if counter.clock is None else counter.clock
            if last := self._marks.get((key, engine)):
                busy = max(busy, last.busy)  # counters may step backwards for a while
                if clock > last.clock:
                    capacity = 1 if engine in _COMPUTE_ENGINES else counter.capacity
                    loads[engine] = (busy - last.busy) / (clock - last.clock) / capacity
                elif clock == last.clock:
                    busy = last.busy
            self._marks[key, engine] = _Mark(busy, clock, now_ns)
        return loads


def _utilization_pct(uses: Sequence[_ClientUse]) -> float | None:
    """That of the busiest class of engines."""
    totals: dict[str, float] = defaultdict(float)
    for use in uses:
        for engine, load in use.load_by_engine.items():
            totals[engine] += load
    # Counters move in steps and are not read at one instant, so a full engine can overshoot.
    return min(100.0, 100 * max(totals.values())) if totals else None


def _memory_bytes(uses: Sequence[_ClientUse]) -> int | None:
    """The driver does not tell which buffers are shared, so they are taken to be the same ones."""
    size = total(use.client.memory_bytes for use in uses)
    shared = [use.client.shared_bytes for use in uses]
    return None if size is None else size - sum(shared) + max(shared)
