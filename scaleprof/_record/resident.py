"""Reads the resident memory of the job's processes: at each round, and closely while it moves."""

import time
from collections import deque
from collections.abc import Iterable, Mapping

from scaleprof._record import procfs
from scaleprof._record.extension import load_extension
from scaleprof._record.fold import NANOSECOND
from scaleprof._record.footprint import Footprint
from scaleprof._record.processes import JobProcess

_LEAST_MOVE_BYTES = 1 << 20
_MOVING_FOR_NS = 2_000_000_000


class ResidentWatch:
    def __init__(self) -> None:
        self._footprint = Footprint()
        self._readings: deque[tuple[int, int, int, int]] = deque()
        self._moves: dict[int, tuple[int, int]] = {}  # by pid: when it last moved, and to what

    @property
    def peak_bytes(self) -> int:
        return self._footprint.peak_bytes

    def peak_private_bytes(self, processes: list[JobProcess]) -> int | None:
        """Of all at once. Unknown if a process whose own is unknown could have held more."""
        together = self._footprint.peak_private_bytes
        if together is None:
            return None
        peak = max([together, *(process.peak_private_bytes or 0 for process in processes)])
        unknown = [process for process in processes if process.peak_private_bytes is None]
        could_be_more = any((process.peak_rss_bytes or 0) > peak for process in unknown)
        return None if could_be_more else peak or None

    def restart(self) -> None:
        self._footprint = Footprint()

    def moving_pids(self) -> list[int]:
        since_ns = time.monotonic_ns() - _MOVING_FOR_NS
        return [pid for pid, (moved_ns, _) in self._moves.items() if moved_ns > since_ns]

    def watch(self, pids: list[int], descriptor: int, until_s: float) -> None:
        """Sleeps until then, or until the descriptor is readable. It needs no lock."""
        until_ns = round(until_s / NANOSECOND)
        self._readings += load_extension().follow_resident(pids, descriptor, until_ns)

    def read(self, process: JobProcess) -> procfs.Resident | None:
        size = procfs.resident(process.pid)
        if size:
            self._note(process, time.monotonic_ns(), size)
        return size

    def note_earlier(self, process: JobProcess, readings: Iterable[tuple[int, int, int]]) -> None:
        """Takes those from before the collector ran. They come before any other of the process."""
        for time_ns, total_bytes, shared_bytes in readings:
            self._note(process, time_ns, procfs.Resident(total_bytes, shared_bytes))

    def hand_over(self, alive: Mapping[int, JobProcess]) -> None:
        """Gives each process what `watch` has read of it."""
        while self._readings:
            pid, time_ns, total_bytes, shared_bytes = self._readings.popleft()
            if total_bytes and pid in alive:
                self._note(alive[pid], time_ns, procfs.Resident(total_bytes, shared_bytes))

    def read_all(self, alive: Mapping[int, JobProcess]) -> None:
        sizes = {pid: size for pid, process in alive.items() if (size := self.read(process))}
        self._moves = {pid: move for pid, move in self._moves.items() if pid in sizes}
        self._footprint.note(sizes)

    def _note(self, process: JobProcess, time_ns: int, size: procfs.Resident) -> None:
        process.note_resident(time_ns, size)
        _, level = self._moves.get(process.pid, (0, 0))
        if process.folds and abs(size.total_bytes - level) >= _LEAST_MOVE_BYTES:
            self._moves[process.pid] = time_ns, size.total_bytes
