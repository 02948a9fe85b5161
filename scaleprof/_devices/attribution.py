"""One device's figures for each line."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from scaleprof._activity import LineKey
from scaleprof._devices.batches import Batch, Stretch
from scaleprof._devices.series import Interval, ReadingSums, larger
from scaleprof._devices.stays import AGES_S, StaySums
from scaleprof._model import LineDevice

_MOST_DRIVING_PARTS = 4


@dataclass(slots=True)
class _LineSums:
    around: ReadingSums = field(default_factory=ReadingSums)  # over all threads
    driven: ReadingSums = field(default_factory=ReadingSums)  # over driving threads
    peak_memory_bytes: int | None = None  # of the readings taken while the line was current
    stays: StaySums | None = None  # most lines never stay long

    def add_stay(self, stretch: Stretch, threads: float, intervals: list[Interval]) -> None:
        assert stretch.age_s is not None
        end_age_s = stretch.age_s + stretch.end_s - stretch.start_s
        if end_age_s >= AGES_S[0]:
            self.stays = self.stays or StaySums()
            self.stays.add_time(stretch.age_s, end_age_s, threads)
        for _, taken_s, reading in intervals:
            if stretch.start_s < taken_s <= stretch.end_s:
                self.peak_memory_bytes = larger(self.peak_memory_bytes, reading.memory_bytes)
                if self.stays:
                    age_s = stretch.age_s + taken_s - stretch.start_s
                    self.stays.add_reading(age_s, reading.utilization_pct, threads)


class LineAttribution:
    """Running sums, whose size follows the number of distinct lines."""

    def __init__(self) -> None:
        self._lines: defaultdict[LineKey, _LineSums] = defaultdict(_LineSums)
        # Brief stays are most of the work, so they go into one sum for now, not two.
        self._brief: defaultdict[float, defaultdict[LineKey, ReadingSums]]
        self._brief = defaultdict(partial(defaultdict, ReadingSums))

    def add(self, batch: Batch, intervals: list[Interval], holder_pids: list[int]) -> None:
        shares = batch.shares_for(holder_pids)
        for (start_s, end_s), pool in shares.pools.items():
            sums = _sums_between(intervals, start_s, end_s)
            for driving_part, lines in pool.items():
                if driving_part not in self._brief and len(self._brief) >= _MOST_DRIVING_PARTS:
                    self._fold_brief_stays()
                sums.spread(self._brief[driving_part], lines)
        for stretch, threads, driving in shares.stays:
            line = self._lines[stretch.line]
            sums = _sums_between(intervals, stretch.start_s, stretch.end_s)
            line.add_stay(stretch, threads, intervals)
            line.around.merge(sums, threads)
            if driving:
                line.driven.merge(sums, driving)

    def _fold_brief_stays(self) -> None:
        for driving_part, sums_by_line in self._brief.items():
            for key, sums in sums_by_line.items():
                line = self._lines[key]
                line.peak_memory_bytes = larger(line.peak_memory_bytes, sums.peak_memory_bytes)
                line.around.merge(sums, 1.0)
                line.driven.merge(sums, driving_part)
        self._brief.clear()

    def figures(
        self, settling_s: float, device: ReadingSums, device_energy_j: float | None
    ) -> dict[LineKey, LineDevice]:
        """The figures of each line for which the device told anything."""
        self._fold_brief_stays()
        settled_pct = {
            key: pct
            for key, line in self._lines.items()
            if line.stays
            and (pct := line.stays.settled_pct(settling_s, line.around.seconds)) is not None
        }
        shifts_s = _busy_shifts_s({k: line.driven for k, line in self._lines.items()}, settled_pct)
        figures = {}
        for key, line in self._lines.items():
            figure = LineDevice(peak_memory_bytes=line.peak_memory_bytes)
            if figure.peak_memory_bytes is None:
                figure.peak_memory_bytes = line.around.peak_memory_bytes
            if (around_pct := line.around.utilization_pct) is not None:
                figure.resolved = key in settled_pct
                figure.utilization_pct = min(100.0, settled_pct.get(key, around_pct))
                figure.busy_s = max(0.0, line.driven.busy_s + shifts_s[key])
                figure.idle_s = max(0.0, line.driven.idle_s - shifts_s[key])
            if device_energy_j is not None and (share := _energy_share(line, device)) is not None:
                figure.energy_j = device_energy_j * share
            if figure != LineDevice():
                figures[key] = figure
        return figures


def _sums_between(intervals: list[Interval], start_s: float, end_s: float) -> ReadingSums:
    sums = ReadingSums()
    for interval in intervals:
        if seconds := interval.overlap_s(start_s, end_s):
            sums.add(interval.reading, seconds)
    return sums


def _energy_share(line: _LineSums, device: ReadingSums) -> float | None:
    """By power where it is known. A device that has only a counter is shared out by time."""
    if device.energy_j > 0:
        known = line.around.power_s > 0
        return line.driven.energy_j / device.energy_j if known else None
    return line.driven.seconds / device.seconds if line.around.seconds > 0 else None


def _busy_shifts_s(
    driven: dict[LineKey, ReadingSums], settled_pct: dict[LineKey, float]
) -> dict[LineKey, float]:
    """Hands back the busy time that the driver's lag moved onto the following lines.

    Resolved lines go to their settled figure, as far as the other lines can make up the
    difference. The shifts add up to 0, so the lines still add up to the device.
    """
    shifts_s = dict.fromkeys(driven, 0.0)
    for key, pct in settled_pct.items():
        shifts_s[key] = (driven[key].busy_s + driven[key].idle_s) * pct / 100 - driven[key].busy_s
    excess_s = sum(shifts_s.values())
    # An unresolved line that looked wholly idle had no part in it, so it takes none either.
    room_s = {
        key: sums.busy_s if excess_s > 0 else min(sums.busy_s, sums.idle_s)
        for key, sums in driven.items()
        if key not in settled_pct
    }
    excess_s = _absorb(excess_s, room_s, shifts_s)
    overshoots_s = {key: abs(shifts_s[key]) for key in settled_pct if shifts_s[key] * excess_s > 0}
    _absorb(excess_s, overshoots_s, shifts_s)
    return shifts_s


def _absorb(excess_s: float, room_s: dict[LineKey, float], shifts_s: dict[LineKey, float]) -> float:
    """Offsets the excess in proportion to each line's room, and returns what is left."""
    total_room_s = sum(room_s.values())
    if total_room_s <= 0:
        return excess_s
    absorbed_s = max(-total_room_s, min(excess_s, total_room_s))
    for key, seconds in room_s.items():
        shifts_s[key] -= absorbed_s * seconds / total_room_s
    return excess_s - absorbed_s
