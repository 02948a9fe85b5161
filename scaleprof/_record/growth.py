"""Charges the changes in one process's resident memory to the places that ran meanwhile."""

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Generic

from scaleprof._record.history import Place

# Smaller changes wait until they add up. The kernel's count is no finer on most machines.
_LEAST_CHANGE_BYTES = 128 << 10
# Pages are handed out and taken back in the kernel, so system time tells best who did it.
_USER_TIME_WEIGHT = 0.05
_WAIT_WEIGHT = 0.001
# For so long a rise waits for a sample with page faults, as at the end of a long system call.
_LONGEST_WAIT_FOR_FAULTS_NS = 1_000_000_000
_MOST_STAYS = 2048
_RECENT_HOLDERS = 8


@dataclass(eq=False, repr=False, slots=True)
class _Holder(Generic[Place]):
    """A place that has made the process grow."""

    held_bytes: int = 0
    latest_bytes: int = 0  # gained since the last fall before its latest rise
    falls_seen: int = 0
    freed_by: defaultdict[Place, int] = field(default_factory=lambda: defaultdict(int))


class Growth(Generic[Place]):
    """A fall goes to the place that frees. If the place that had taken those pages then grows
    again, both entries are struck out, or else a loop's temporaries would add up to terabytes."""

    def __init__(self) -> None:
        self.bytes_by_place: defaultdict[Place, int] = defaultdict(int)
        # Start, end, place, weight, and whether it had page faults.
        self._stays: deque[tuple[int, int, Place, float, bool]] = deque(maxlen=_MOST_STAYS)
        self._readings: deque[tuple[int, int]] = deque(maxlen=_MOST_STAYS)
        self._level: int | None = None  # what has been accounted for
        self._read_ns = self._balanced_ns = self._sampled_ns = 0
        self._holders: dict[Place, _Holder[Place]] = {}  # the one that grew last comes last
        self._last_to_fault: Place | None = None
        self._falls = 0

    @property
    def is_measured(self) -> bool:
        return self._level is not None

    def note_reading(self, time_ns: int, resident_bytes: int) -> None:
        if self._level is None:
            self._level, self._read_ns, self._balanced_ns = resident_bytes, time_ns, time_ns
        else:
            self._readings.append((time_ns, resident_bytes))

    def note_run(self, place: Place, end_ns: int, cpu_ns: int, system_ns: int, faults: int) -> None:
        weight = _USER_TIME_WEIGHT + system_ns / cpu_ns
        self._stays.append((end_ns - cpu_ns, end_ns, place, weight, bool(faults)))
        if faults:
            self._last_to_fault = place

    def note_wait(self, place: Place, end_ns: int, wait_ns: int) -> None:
        self._stays.append((end_ns - wait_ns, end_ns, place, _WAIT_WEIGHT, False))

    def charge(self) -> None:
        """As far as there are samples. What comes after the last is the interpreter's shutdown."""
        stays, readings = self._stays, self._readings
        self._sampled_ns = max(self._sampled_ns, stays[-1][1] if stays else 0)
        while readings and readings[0][0] <= self._sampled_ns:
            self._take(*readings.popleft())
            while stays and stays[0][1] <= self._read_ns:
                stays.popleft()

    def finish(self) -> None:
        """The last line's growth may be read only after its last sample."""
        self.charge()
        rise = max((resident for _, resident in self._readings), default=0) - (self._level or 0)
        has_faulted = any(faults for *_, faults in self._stays)
        if rise >= _LEAST_CHANGE_BYTES and has_faulted and self._last_to_fault is not None:
            self._rise(rise, self._last_to_fault)
        self._stays.clear()
        self._readings.clear()

    def restart(self) -> None:
        if self._readings:
            self._read_ns, self._level = self._readings[-1]
        for forgotten in (self._readings, self._holders, self.bytes_by_place):
            forgotten.clear()

    def _take(self, time_ns: int, resident: int) -> None:
        since_ns, self._read_ns = self._read_ns, time_ns
        change = resident - (self._level or 0)
        if abs(change) < _LEAST_CHANGE_BYTES:
            self._balanced_ns = time_ns
            return
        needs_faults = change > 0 and time_ns - self._balanced_ns < _LONGEST_WAIT_FOR_FAULTS_NS
        weights: defaultdict[Place, float] = defaultdict(float)
        for start_ns, end_ns, place, weight, faults in self._stays:
            if start_ns < time_ns and end_ns > since_ns and (faults or not needs_faults):
                weights[place] += weight * (min(end_ns, time_ns) - max(start_ns, since_ns))
        if not (total := sum(weights.values())):
            return
        self._level, self._balanced_ns = resident, time_ns
        if change < 0:
            self._fall(-change, max(weights, key=weights.__getitem__), weights)
        else:
            for place, weight in weights.items():
                self._rise(round(change * weight / total), place)

    def _rise(self, amount: int, place: Place) -> None:
        holder = self._holders[place] = self._holders.pop(place, _Holder())
        holder.held_bytes += amount
        holder.latest_bytes = amount + (
            holder.latest_bytes if holder.falls_seen == self._falls else 0
        )
        holder.falls_seen = self._falls
        self.bytes_by_place[place] += amount
        while holder.freed_by:
            freer, freed = holder.freed_by.popitem()
            self.bytes_by_place[place] -= freed
            self.bytes_by_place[freer] += freed

    def _fall(self, amount: int, freer: Place, running: Collection[Place]) -> None:
        self._falls += 1
        holders = [pair for pair in reversed(self._holders.items()) if pair[1].held_bytes]
        if recent := holders[:_RECENT_HOLDERS]:  # a temporary goes as it came, in one piece
            holders.insert(0, min(recent, key=lambda pair: abs(pair[1].latest_bytes - amount)))
        for place, holder in holders:
            if not (part := min(amount, holder.held_bytes)):
                continue
            holder.held_bytes -= part
            amount -= part
            if place in running:  # most likely its own temporary
                self.bytes_by_place[place] -= part
            else:
                holder.freed_by[freer] += part
                self.bytes_by_place[freer] -= part
        self.bytes_by_place[freer] -= amount
