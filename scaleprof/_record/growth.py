"""Charges the changes in one process's resident memory to the places that ran meanwhile."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Generic

from scaleprof._record.history import Place
from scaleprof._record.procfs import Resident

# Smaller changes wait until they add up. The kernel's count is no finer on most machines.
_LEAST_CHANGE_BYTES = 128 << 10
# Pages are handed out and taken back in the kernel, so system time tells best who did it.
_USER_TIME_WEIGHT = 0.05
# A sample's page faults may have happened on any line since the sample before. So a place that is
# seen only in user mode gets no more than its system time so far could have faulted in, at these
# generous rates, and what one unlucky sample could have missed. Files are mapped 16 pages a fault.
_MOST_PRIVATE_BYTES_PER_NS, _MOST_MAPPED_BYTES_PER_NS = 8, 128
_UNSEEN_FAULTS_BYTES = 16 << 20
# For so long a rise waits for a sample with page faults, as at the end of a long system call.
_LONGEST_WAIT_FOR_FAULTS_NS = 1_000_000_000
# After so long, a fall that no line ran for is on no line, and so is a rise by native threads.
_LONGEST_WAIT_FOR_A_LINE_NS = 100_000_000
_STEADY_RUN_NS = 15_000_000  # more than one stray sample
_HELPERS_STAY_NS = 5_000_000
_MOST_STAYS = 2048
_RECENT_HOLDERS = 8

_MOST_MARKS = 32
_LEAST_RISING_LIFE_SHARE = 0.1
_LATE_LIFE_SHARE = 0.7


@dataclass(eq=False, repr=False, slots=True)
class _Stay(Generic[Place]):
    start_ns: int
    end_ns: int
    place: Place | None  # None for native threads that work for no line
    weight: float  # 0 where the thread only waits
    has_faults: bool
    is_in_kernel: bool

    def length_within(self, since_ns: int, until_ns: int) -> int:
        return min(self.end_ns, until_ns) - max(self.start_ns, since_ns)


@dataclass(eq=False, repr=False, slots=True)
class _Holder(Generic[Place]):
    """A place that has made the process grow."""

    held_bytes: int = 0
    latest_bytes: int = 0  # gained since the last fall before its latest rise
    falls_seen: int = 0
    freed_by: defaultdict[Place | None, int] = field(default_factory=lambda: defaultdict(int))
    marks: list[tuple[int, int]] = field(default_factory=list)  # when it reached which new high

    def note_high(self, time_ns: int) -> None:
        marks = self.marks
        if marks and self.held_bytes <= marks[-1][1]:
            return
        marks.append((time_ns, self.held_bytes))
        if len(marks) > _MOST_MARKS:  # the smallest step goes, so that the rest stay even
            del marks[
                min(range(1, _MOST_MARKS), key=lambda at: marks[at + 1][1] - marks[at - 1][1])
            ]

    def reached_ns(self, share: float) -> int:
        return next(time_ns for time_ns, high in self.marks if high >= share * self.marks[-1][1])


class Ledger(Generic[Place]):
    """One kind of resident memory, by place. What is on no line is under None.

    A fall goes to the place that frees. If the place that had taken those pages then grows
    again, both entries are struck out, or else a loop's temporaries would add up to terabytes.
    """

    def __init__(self, most_bytes_per_ns: int, system_ns: dict[Place, int]) -> None:
        self.bytes_by_place: defaultdict[Place | None, int] = defaultdict(int)
        self._most_bytes_per_ns, self._system_ns = most_bytes_per_ns, system_ns
        self._level = self._balanced_ns = 0  # what has been accounted for, and when
        self._holders: dict[Place | None, _Holder[Place]] = {}  # the last to grow comes last
        self._falls = 0
        self._streak: tuple[Place | None, int] = None, 0  # who ran alone of late, and its gain

    def start(self, time_ns: int, level: int) -> None:
        self._level, self._balanced_ns, self._streak = level, time_ns, (None, 0)
        self._holders.clear()
        self.bytes_by_place.clear()

    def rising_bytes(self, from_ns: int, until_ns: int) -> dict[Place, int]:
        """The gains that came bit by bit and until late, unlike a load or a last large result."""
        life_ns = until_ns - from_ns
        return {
            place: holder.marks[-1][1]
            for place, holder in self._holders.items()
            if place is not None
            and holder.marks
            and holder.reached_ns(0.95) >= from_ns + _LATE_LIFE_SHARE * life_ns
            and holder.reached_ns(0.95) - holder.reached_ns(0.25)
            >= _LEAST_RISING_LIFE_SHARE * life_ns
        }

    def take(self, since_ns: int, time_ns: int, level: int, stays: list[_Stay[Place]]) -> None:
        """A reading, with the stays since the one before."""
        streak = self._streak
        self._end_streak_unless_alone(stays)
        change, waited_ns = level - self._level, time_ns - self._balanced_ns
        if abs(change) < _LEAST_CHANGE_BYTES:
            self._balanced_ns = time_ns
            return
        weights: defaultdict[Place | None, float] = defaultdict(float)
        for stay in stays:
            if stay.weight and self._could_cause(stay, change, waited_ns):
                weights[stay.place] += stay.weight * stay.length_within(since_ns, time_ns)
        if change < 0 and not weights and waited_ns >= _LONGEST_WAIT_FOR_A_LINE_NS:
            weights[None] = 1.0
        if not (total := sum(weights.values())):
            return
        self._level, self._balanced_ns = level, time_ns
        if change < 0:
            freer = max(weights, key=weights.__getitem__)
            # A line that has just taken this much in one go has most likely freed it again.
            ends_temporary = streak[0] in weights and streak[1] >= -change / 2
            self._fall(-change, freer, {freer, streak[0]} if ends_temporary else {freer})
        else:
            for place, weight in weights.items():
                self._rise(round(change * weight / total), place, time_ns)

    def close(self, time_ns: int, level: int, stays: list[_Stay[Place]]) -> None:
        """With the level at the program's end, and the stays that no reading has covered.

        Only the last place's own temporary is taken back. The rest of a fall is what the
        program's functions held until they returned.
        """
        change = level - self._level
        if change >= _LEAST_CHANGE_BYTES:
            causes = [stay for stay in stays if stay.weight and self._could_cause(stay, change, 0)]
            if causes:
                self._rise(change, causes[-1].place, time_ns)
        elif change < 0:
            place, gained = self._streak
            self.bytes_by_place[place] -= min(-change, gained)

    def _could_cause(self, stay: _Stay[Place], change: int, waited_ns: int) -> bool:
        if stay.place is None:
            return waited_ns >= _LONGEST_WAIT_FOR_A_LINE_NS
        if change < 0:
            return True
        if not stay.has_faults and waited_ns < _LONGEST_WAIT_FOR_FAULTS_NS:
            return False
        if (stay.is_in_kernel and stay.has_faults) or not self._system_ns:  # a sandbox tells none
            return True
        holder = self._holders.get(stay.place)
        most_bytes = self._most_bytes_per_ns * self._system_ns.get(stay.place, 0)
        return (holder.held_bytes if holder else 0) + change <= most_bytes + _UNSEEN_FAULTS_BYTES

    def _end_streak_unless_alone(self, stays: Iterable[_Stay[Place]]) -> None:
        for stay in stays:
            if stay.place is not None and stay.place != self._streak[0]:
                self._streak = stay.place, 0

    def _change(self, place: Place | None, amount: int) -> None:
        self.bytes_by_place[place] += amount
        if place == self._streak[0]:
            self._streak = place, max(0, self._streak[1] + amount)

    def _rise(self, amount: int, place: Place | None, time_ns: int) -> None:
        holder = self._holders[place] = self._holders.pop(place, _Holder())
        holder.held_bytes += amount
        holder.latest_bytes = amount + (
            holder.latest_bytes if holder.falls_seen == self._falls else 0
        )
        holder.falls_seen = self._falls
        holder.note_high(time_ns)
        self._change(place, amount)
        while holder.freed_by:
            freer, freed = holder.freed_by.popitem()
            self.bytes_by_place[place] -= freed
            self.bytes_by_place[freer] += freed

    def _fall(self, amount: int, freer: Place | None, own: Collection[Place | None]) -> None:
        self._falls += 1
        holders = [pair for pair in reversed(self._holders.items()) if pair[1].held_bytes]
        if recent := holders[:_RECENT_HOLDERS]:  # a temporary goes as it came, in one piece
            holders.insert(0, min(recent, key=lambda pair: abs(pair[1].latest_bytes - amount)))
        for place, holder in holders:
            if not (part := min(amount, holder.held_bytes)):
                continue
            holder.held_bytes -= part
            amount -= part
            if place in own:  # a temporary leaves no trace
                self._change(place, -part)
            else:
                holder.freed_by[freer] += part
                self.bytes_by_place[freer] -= part
        self.bytes_by_place[freer] -= amount


class MappedLedger(Ledger[Place]):
    """Where the page cache has large folios, 300 MiB can be mapped with no sample in the kernel.

    So a rise that no place has the system time for is set aside for those that had page faults:
    at once if they ran steadily, or else when it has ended. They get it unless one place maps
    pages in the kernel both before and after it, as in a loop.
    """

    def __init__(self, system_ns: dict[Place, int]) -> None:
        super().__init__(_MOST_MAPPED_BYTES_PER_NS, system_ns)
        self._set_aside: defaultdict[Place, int] = defaultdict(int)
        self._passed_over: Counter[Place] = Counter()  # for the rise that is still on no line
        self._last_in_kernel: list[Place] = []
        self._ran_ns: dict[Place, int] = {}  # since the last reading that a place did not run for
        self._read_level = self._moved_ns = 0

    def start(self, time_ns: int, level: int) -> None:
        super().start(time_ns, level)
        self._set_aside.clear()
        self._passed_over.clear()

    def take(self, since_ns: int, time_ns: int, level: int, stays: list[_Stay[Place]]) -> None:
        self._follow_runs(since_ns, time_ns, stays)
        if level != self._read_level:
            self._read_level, self._moved_ns = level, time_ns
        elif time_ns - self._moved_ns >= _LONGEST_WAIT_FOR_A_LINE_NS:
            self._put_aside(level, self._passed_over)
        change = level - self._level
        if change <= -_LEAST_CHANGE_BYTES:
            self._hand_out(time_ns)
        elif change >= _LEAST_CHANGE_BYTES:
            faulted = [(s.place, s) for s in stays if s.has_faults and s.place is not None]
            if in_kernel := [place for place, stay in faulted if stay.is_in_kernel]:
                in_loop = (place for place in in_kernel if place in self._last_in_kernel)
                self._hand_out(time_ns, next(in_loop, None))
                self._last_in_kernel = in_kernel
            elif not any(self._could_cause(stay, change, 0) for _, stay in faulted):
                places = [place for place, _ in faulted]
                self._passed_over.update(places)
                steady = Counter(place for place in places if self._ran_ns[place] >= _STEADY_RUN_NS)
                self._put_aside(level, steady)
        super().take(since_ns, time_ns, level, stays)
        if level - self._level < _LEAST_CHANGE_BYTES:
            self._passed_over.clear()

    def close(self, time_ns: int, level: int, stays: list[_Stay[Place]]) -> None:
        self._put_aside(min(level, self._read_level), self._passed_over)
        self._hand_out(time_ns)
        super().close(time_ns, level, stays)

    def _follow_runs(self, since_ns: int, time_ns: int, stays: list[_Stay[Place]]) -> None:
        ran_before, self._ran_ns = self._ran_ns, {}
        for stay in stays:
            if stay.weight and stay.place is not None:
                so_far_ns = self._ran_ns.get(stay.place, ran_before.get(stay.place, 0))
                self._ran_ns[stay.place] = so_far_ns + stay.length_within(since_ns, time_ns)

    def _put_aside(self, level: int, samples: Counter[Place]) -> None:
        if samples and level > self._level:
            for place, count in samples.items():
                self._set_aside[place] += (level - self._level) * count // samples.total()
            self._level = level

    def _hand_out(self, time_ns: int, taker: Place | None = None) -> None:
        for place, amount in self._set_aside.items():
            self._rise(amount, place if taker is None else taker, time_ns)
        self._set_aside.clear()


class Growth(Generic[Place]):
    """Matches readings with samples, for private memory and for mapped pages apart."""

    def __init__(self, only_waits: Callable[[Place], bool] = lambda place: False) -> None:
        self._only_waits = only_waits
        self._system_ns: defaultdict[Place, int] = defaultdict(int)  # in samples with faults
        self.private = Ledger(_MOST_PRIVATE_BYTES_PER_NS, self._system_ns)
        self.mapped = MappedLedger(self._system_ns)
        self._stays: deque[_Stay[Place]] = deque(maxlen=_MOST_STAYS)
        self._readings: deque[tuple[int, Resident]] = deque(maxlen=_MOST_STAYS)
        self._latest: Resident | None = None  # of those that have been matched
        self._last: Resident | None = None  # at the program's end
        self._last_to_fault: _Stay[Place] | None = None
        self._started_ns = self._read_ns = self._sampled_ns = 0

    @property
    def is_measured(self) -> bool:
        return self._latest is not None

    def rising_bytes(self) -> dict[Place, int]:
        return self.private.rising_bytes(self._started_ns, self._sampled_ns)

    def note_reading(self, time_ns: int, size: Resident) -> None:
        if self._latest is None:
            self._start(time_ns, size)
        else:
            self._readings.append((time_ns, size))

    def note_run(self, place: Place, end_ns: int, cpu_ns: int, system_ns: int, faults: int) -> None:
        if self._only_waits(place):  # its faults are those of the lines before it
            self.note_wait(place, end_ns, cpu_ns)
            return
        weight = _USER_TIME_WEIGHT + system_ns / cpu_ns
        self._add(_Stay(end_ns - cpu_ns, end_ns, place, weight, bool(faults), system_ns > 0))
        if faults and system_ns:
            self._system_ns[place] += system_ns

    def note_wait(self, place: Place, end_ns: int, wait_ns: int) -> None:
        self._add(_Stay(end_ns - wait_ns, end_ns, place, 0.0, False, False))

    def note_helpers(self, place: Place | None, since_ns: int) -> None:
        """Native threads ran, for the blocked `place` or for no line. Their faults go uncounted."""
        place = None if place is None or self._only_waits(place) else place
        end_ns = since_ns + _HELPERS_STAY_NS
        self._add(_Stay(since_ns, end_ns, place, _USER_TIME_WEIGHT, True, True))

    def note_last(self, resident_bytes: int, shared_bytes: int) -> None:
        """The program has run. What follows is the interpreter's shutdown."""
        self._last = self._last or Resident(resident_bytes, shared_bytes)

    def charge(self) -> None:
        """As far as there are samples."""
        stays, readings = self._stays, self._readings
        while readings and readings[0][0] <= self._sampled_ns:
            since_ns, (time_ns, size) = self._read_ns, readings.popleft()
            self._read_ns, self._latest = time_ns, size
            during = [stay for stay in stays if stay.start_ns < time_ns and stay.end_ns > since_ns]
            self.private.take(since_ns, time_ns, size.private_bytes, during)
            self.mapped.take(since_ns, time_ns, size.shared_bytes, during)
            while stays and stays[0].end_ns <= time_ns:
                stays.popleft()

    def finish(self) -> None:
        """The last line's change may be read only after its last sample."""
        is_unread = self._read_ns == self._started_ns and not self._readings
        first, last_word = self._latest, self._last
        if is_unread and first and last_word and last_word.total_bytes > first.total_bytes:
            # It came and went while its collector was starting, so any of its lines may have grown.
            self._readings.append((self._sampled_ns, last_word))
        self.charge()
        if self._latest is not None:
            # Without the program's last word, the highest reading is from before it was torn down.
            late = [size for _, size in self._readings] or [self._latest]
            last = self._last or max(late, key=lambda size: size.total_bytes)
            stays = [self._last_to_fault] if self._last_to_fault else []
            stays = stays if any(stay.has_faults for stay in self._stays) else []
            self.private.close(self._sampled_ns, last.private_bytes, stays)
            self.mapped.close(self._sampled_ns, last.shared_bytes, stays)
        self._stays.clear()
        self._readings.clear()

    def restart(self) -> None:
        if self._readings:
            self._start(*self._readings[-1])
        elif self._latest is not None:
            self._start(self._read_ns, self._latest)

    def _start(self, time_ns: int, size: Resident) -> None:
        self._started_ns, self._read_ns, self._latest = time_ns, time_ns, size
        self._readings.clear()
        self.private.start(time_ns, size.private_bytes)
        self.mapped.start(time_ns, size.shared_bytes)

    def _add(self, stay: _Stay[Place]) -> None:
        if self._last is None:
            self._stays.append(stay)
            self._sampled_ns = max(self._sampled_ns, stay.end_ns)
            if stay.has_faults and stay.place is not None:
                self._last_to_fault = stay
