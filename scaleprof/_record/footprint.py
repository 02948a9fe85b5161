"""The peaks of resident memory: a process's, and the job's with each shared page counted once."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from scaleprof._record import procfs

# Telling shared pages apart takes a walk over a process's page tables.
_EXPECTED_S_PER_BYTE = 5e-12
_MOST_CREDIT_S = 0.05
_SHARE_OF_A_CORE = 0.001
_SHORTEST_PERIOD_S = 1.0
_LEAST_READ_SHARE_OF_PEAK = 0.8
_LEAST_STEP_BYTES = 512 << 10


@dataclass(eq=False, repr=False, slots=True)
class HighestRead:
    """Of one process. The kernel keeps its exact peak, but not what that was made of."""

    total_bytes: int = 0
    private_bytes: int = 0
    _mapped_bytes: int = 0  # in the highest reading
    _was_mapping: bool = False  # whether the last large step up to it was mostly mapped pages

    def note(self, size: procfs.Resident) -> None:
        self.private_bytes = max(self.private_bytes, size.private_bytes)
        if (step := size.total_bytes - self.total_bytes) > 0:
            if step >= _LEAST_STEP_BYTES:
                self._was_mapping = size.shared_bytes - self._mapped_bytes > step / 2
            self.total_bytes, self._mapped_bytes = size.total_bytes, size.shared_bytes

    def absorb(self, other: "HighestRead") -> None:
        self.private_bytes = max(self.private_bytes, other.private_bytes)
        if other.total_bytes > self.total_bytes:
            self.total_bytes, self._was_mapping = other.total_bytes, other._was_mapping

    def peak_private_bytes(self, peak_bytes: int | None) -> int | None:
        """Unknown if the readings missed much of the peak. A little continues their last step."""
        if not peak_bytes or self.total_bytes < _LEAST_READ_SHARE_OF_PEAK * peak_bytes:
            return None
        missed_bytes = 0 if self._was_mapping else peak_bytes - self.total_bytes
        return min(self.private_bytes + missed_bytes, peak_bytes) or None


class Footprint:
    def __init__(self) -> None:
        self.peak_bytes = 0
        self.peak_private_bytes: int | None = 0
        self._credit_s = _MOST_CREDIT_S
        self._credited_s = self._measured_s = time.monotonic()
        self._latest_pids: set[int] = set()
        # At the last walk: each process's proportional size, less its private memory.
        self._offsets: dict[int, int] = {}
        self._private_offset = 0  # their sum, without mapped files and shared memory

    def note(self, sizes: Mapping[int, procfs.Resident]) -> None:
        """Takes the sizes of all the live processes. One alone has its own peak."""
        is_steady, self._latest_pids = sizes.keys() == self._latest_pids, set(sizes)
        if len(sizes) < 2:
            return
        now_s = time.monotonic()
        is_stale = now_s - self._measured_s > _SHORTEST_PERIOD_S
        if is_steady and (is_stale or sizes.keys() != self._offsets.keys()):
            self._measure(sizes, now_s)
        if sizes.keys() == self._offsets.keys():
            total = sum(size.private_bytes + self._offsets[pid] for pid, size in sizes.items())
            self.peak_bytes = max(self.peak_bytes, total)
            if self.peak_private_bytes is not None:
                private = sum(size.private_bytes for size in sizes.values()) + self._private_offset
                self.peak_private_bytes = max(self.peak_private_bytes, private)

    def _measure(self, sizes: Mapping[int, procfs.Resident], now_s: float) -> None:
        expected_s = _EXPECTED_S_PER_BYTE * sum(size.total_bytes for size in sizes.values())
        earned_s = (now_s - self._credited_s) * _SHARE_OF_A_CORE
        self._credit_s = min(self._credit_s + earned_s, max(_MOST_CREDIT_S, expected_s))
        self._credited_s = now_s
        if self._credit_s < expected_s:
            return
        cpu_s, self._measured_s, self._offsets = time.thread_time(), now_s, {}
        self._private_offset = 0
        for pid in sizes:
            (proportional, private), size = procfs.proportional_bytes(pid), procfs.resident(pid)
            if proportional and size:
                self._offsets[pid] = proportional - size.private_bytes
                if private is None:
                    self.peak_private_bytes = None
                else:
                    self._private_offset += private - size.private_bytes
        self._credit_s -= time.thread_time() - cpu_s
