"""The job's own part of a device, apart from other tenants'."""

from collections.abc import Mapping

from scaleprof._devices.backend import Reading
from scaleprof._devices.series import WeightedMean
from scaleprof._unknowns import largest


class JobShare:
    def __init__(self) -> None:
        self._told_pct = WeightedMean()
        self._surely_idle_s = 0.0  # the job was not on the device, or the whole device idled
        # The last list of all comes after the job's end, so its absence there counts for nothing.
        self._just_absent_s = 0.0
        self._peak_memory_bytes: int | None = None
        self._tells_utilization = False  # of any process
        self._tells_memory = False

    def add(self, reading: Reading, job_pids: Mapping[int, int | None], seconds: float) -> None:
        """Takes a list of processes that stands for so many seconds."""
        is_listed, is_untold, pct, memory_bytes = False, False, None, None
        for use in reading.processes or ():
            is_ours = job_pids[use.pid] is not None
            is_listed |= is_ours
            is_untold |= is_ours and use.utilization_pct is None
            if use.utilization_pct is not None:
                self._tells_utilization = True
                if is_ours:
                    pct = (pct or 0.0) + use.utilization_pct
            if use.memory_bytes is not None:
                self._tells_memory = True
                if is_ours:
                    memory_bytes = (memory_bytes or 0) + use.memory_bytes
        self._surely_idle_s += self._just_absent_s
        self._just_absent_s = 0.0 if is_listed else seconds
        # One idle process says nothing of the job if another's work is booked elsewhere.
        if pct is not None and (pct or not is_untold):
            self._told_pct.add(min(pct, 100.0), seconds)
        elif is_listed and reading.utilization_pct == 0:
            self._surely_idle_s += seconds
        if seconds > 0:
            self._peak_memory_bytes = largest((self._peak_memory_bytes, memory_bytes))

    def utilization_pct(self, used_by_job: bool | None) -> float | None:
        if self._told_pct.weight > 0:
            return min(100.0, self._told_pct.total / (self._told_pct.weight + self._surely_idle_s))
        return 0.0 if used_by_job is False and self._tells_utilization else None

    def peak_memory_bytes(self, used_by_job: bool | None) -> int | None:
        return 0 if used_by_job is False and self._tells_memory else self._peak_memory_bytes
