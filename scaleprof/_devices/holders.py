"""Which of the job's processes hold a device, and whether the job uses it at all."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from scaleprof._devices.backend import FULL_POLL_PERIOD_S, ProcessUse

# The kernel gives the initial namespace this fixed number.
INITIAL_PID_NAMESPACE = "pid:[4026531836]"
# Ranks often leave a bare context on the first GPU, far smaller than what they keep on their own.
_STRAY_MEMORY_SHARE = 0.5
_MOST_REMEMBERED = 4096


def in_initial_pid_namespace() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") == INITIAL_PID_NAMESPACE
    except OSError:
        return False


class _Listed(NamedTuple):
    job_pid: int
    time_s: float
    memory_bytes: int


class Placement:
    """What the devices together tell of the job's processes."""

    def __init__(
        self, pids_are_comparable: bool, assigned_device: Callable[[int], str | None] | None
    ) -> None:
        # In a container the driver may list the job under host pids that mean nothing here.
        self.pids_are_comparable = pids_are_comparable
        self.ages: dict[int, int] = {}  # of the processes with a line, 0 for the oldest
        self.most_memory_bytes: dict[int, int] = {}  # that a process has held on any device
        self._assigned_device = assigned_device
        self._assigned: dict[int, str | None] = {}

    def note_alive(self, pid: int) -> None:
        """A process's rank can be read only while it lives, which its stints may not reach."""
        if self._assigned_device and pid not in self._assigned:
            if len(self._assigned) > _MOST_REMEMBERED:
                self._assigned.clear()
            self._assigned[pid] = self._assigned_device(pid)

    def note_active(self, pids: tuple[int, ...]) -> None:
        self.ages = {pid: age for age, pid in enumerate(pids)}
        if len(self.most_memory_bytes) > 4 * len(pids) + 64:
            self.most_memory_bytes.clear()

    def assigned_to(self, device_id: str, pids: tuple[int, ...]) -> int | None:
        """The oldest such process, since a rank's workers inherit its variables."""
        return next((pid for pid in pids if self._assigned.get(pid) == device_id), None)


class Holders:
    def __init__(self, device_id: str, placement: Placement) -> None:
        self._device_id = device_id
        self._placement = placement
        # By the driver's pid: a new child passes for its parent until it is sampled itself.
        self._listed: dict[int, _Listed] = {}
        self._list_works = False
        self._job_was_listed = False
        self._others_were_listed = False
        self._job_may_be_unlisted: bool | None = None  # None unless the backend can tell

    def add_listing(
        self, time_s: float, job_pids: Mapping[int, int | None], uses: Iterable[ProcessUse]
    ) -> None:
        """Takes the job's process for each listed pid: None where it is not the job's."""
        self._list_works = True
        memory_by_pid = {use.pid: use.memory_bytes or 0 for use in uses}
        most_bytes = self._placement.most_memory_bytes
        for pid, job_pid in job_pids.items():
            if job_pid is None:
                self._others_were_listed = True
            else:
                self._job_was_listed = True
                self._listed[pid] = _Listed(job_pid, time_s, memory_by_pid.get(pid, 0))
                most_bytes[job_pid] = max(most_bytes.get(job_pid, 0), memory_by_pid.get(pid, 0))

    def add_unlisted(self, includes_job: bool) -> None:
        self._job_may_be_unlisted = self._job_may_be_unlisted or includes_job

    def forget_before(self, time_s: float) -> None:
        """Drops the processes that had let go of the device by then."""
        oldest_s = time_s - 2 * FULL_POLL_PERIOD_S
        self._listed = {
            pid: listed for pid, listed in self._listed.items() if listed.time_s >= oldest_s
        }

    def among(self, active_pids: tuple[int, ...]) -> tuple[int, ...]:
        """The active processes that hold the device, or else its rank, or else the first one."""
        placement = self._placement
        holding = [listed for listed in self._listed.values() if listed.job_pid in placement.ages]
        if not holding:
            is_unlisted = not self._job_was_listed
            rank = placement.assigned_to(self._device_id, active_pids) if is_unlisted else None
            return (rank,) if rank else active_pids[:1]
        if len(holding) > 1:
            holding = [listed for listed in holding if not self._is_stray(listed)] or holding
        return tuple(sorted({listed.job_pid for listed in holding}, key=placement.ages.__getitem__))

    def _is_stray(self, listed: _Listed) -> bool:
        most_bytes = self._placement.most_memory_bytes.get(listed.job_pid, 0)
        return listed.memory_bytes < _STRAY_MEMORY_SHARE * most_bytes

    def suspects(self) -> set[int] | None:
        """The job's processes that hold the device now, or None if any may."""
        if self.used_by_job(None) is None:
            return None
        return {listed.job_pid for listed in self._listed.values()}

    def used_by_job(self, utilization_pct: float | None) -> bool | None:
        if self._job_was_listed:
            return True
        if self._job_may_be_unlisted is not None:
            return None if self._job_may_be_unlisted else False
        if self._others_were_listed:
            return False if self._placement.pids_are_comparable else None
        return False if self._list_works and utilization_pct == 0 else None
