"""Which of the job's processes hold a device, and whether the job uses it at all."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from scaleprof._devices.backend import FULL_POLL_PERIOD_S, ProcessUse, vendor_of
from scaleprof._devices.inference import Inference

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


def is_local_process(pid: int) -> bool:
    """Whether a listed pid that is not the job's stands for another process of this namespace."""
    # A sandbox may list all of its processes as its first one.
    if pid <= 0 or (pid == 1 and not in_initial_pid_namespace()):
        return False
    try:
        os.getpgid(pid)  # unlike /proc, this cannot be set to hide other users' processes
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return True


class _Listed(NamedTuple):
    job_pid: int
    time_s: float
    memory_bytes: int


class Placement:
    """What the devices together tell of the job's processes."""

    def __init__(
        self,
        pids_are_comparable: bool,
        assigned_device: Callable[[int], str | None] | None,
        inference: Inference,
    ) -> None:
        # In a container the driver may list the job under host pids that mean nothing here.
        self.pids_are_comparable = pids_are_comparable
        self.inference = inference
        self.matched_vendors: set[str] = set()  # whose driver has listed a process of the job
        self.unopened_vendors: set[str] = set()  # whose driver no process of the job has opened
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
        self.inference.note_job_process(pid, self._assigned.get(pid))

    def note_active(self, pids: tuple[int, ...]) -> None:
        self.ages = {pid: age for age, pid in enumerate(pids)}

    def trim(self) -> None:
        """Processes come and go under `monitor` too, where none is ever active."""
        if len(self.most_memory_bytes) > 4 * len(self.ages) + 64:
            self.most_memory_bytes.clear()

    def assigned_to(self, device_id: str, pids: tuple[int, ...]) -> int | None:
        """The oldest such process, since a rank's workers inherit its variables."""
        return next((pid for pid in pids if self._assigned.get(pid) == device_id), None)


class Holders:
    def __init__(self, device_id: str, placement: Placement) -> None:
        self._device_id = device_id
        self._vendor = vendor_of(device_id)
        self._placement = placement
        # By the driver's pid: a new child passes for its parent until it is sampled itself.
        self._listed: dict[int, _Listed] = {}
        self._last_listing_s = -math.inf
        self._list_works = False
        self._job_was_listed = False
        self._others_were_listed = False
        self._job_may_be_unlisted: bool | None = None  # None unless the backend can tell

    def add_listing(
        self, time_s: float, job_pids: Mapping[int, int | None], uses: Iterable[ProcessUse]
    ) -> None:
        """Takes the job's process for each listed pid: None where it is not the job's."""
        self._list_works, self._last_listing_s = True, time_s
        memory_by_pid = {use.pid: use.memory_bytes or 0 for use in uses}
        most_bytes = self._placement.most_memory_bytes
        for pid, job_pid in job_pids.items():
            if job_pid is None:
                self._others_were_listed = True
            else:
                self._job_was_listed = True
                self._placement.matched_vendors.add(self._vendor)
                self._listed[pid] = _Listed(job_pid, time_s, memory_by_pid.get(pid, 0))
                most_bytes[job_pid] = max(most_bytes.get(job_pid, 0), memory_by_pid.get(pid, 0))

    def add_unlisted(self, includes_job: bool) -> None:
        self._job_may_be_unlisted = self._job_may_be_unlisted or includes_job

    def forget_before(self, time_s: float) -> None:
        """Drops the processes that had let go of the device by then."""
        # Lists can be seconds apart, and only a later one shows that a process has left.
        oldest_s = min(time_s - 2 * FULL_POLL_PERIOD_S, self._last_listing_s)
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
        if not self._job_was_listed and self.used_by_job(None) is not False:
            return None
        return {listed.job_pid for listed in self._listed.values()}

    @property
    def has_unmatched_pids(self) -> bool:
        """Whether processes were listed that may be the job's under another number."""
        return self._others_were_listed and self._vendor not in self._placement.matched_vendors

    def is_a_tenants(self, was_busy: bool) -> bool:
        """Whether others use it and the job has not so far, by evidence that cannot be revised."""
        if self._others_were_listed and self._placement.pids_are_comparable:
            return self.used_by_job(None) is False
        is_unopened = self._vendor in self._placement.unopened_vendors
        is_used = was_busy or self._others_were_listed
        return is_used and not is_unopened and self._proven_use() is False

    def with_inferred(self, job_pids: Mapping[int, int | None]) -> Mapping[int, int | None]:
        """With each pid that came just after the job's start as a process of the job."""
        early_pids = self._placement.inference.early_pids(self._device_id)
        if not early_pids or self._vendor in self._placement.matched_vendors:
            return job_pids
        return {pid: pid if pid in early_pids else None for pid in job_pids}

    @property
    def are_inferred_pids_the_jobs(self) -> bool:
        inference = self._placement.inference
        return self.has_unmatched_pids and inference.are_early_pids_the_jobs(self._device_id)

    def used_by_job(self, utilization_pct: float | None) -> bool | None:
        if (proven := self._proven_use()) is not None:
            return proven
        if self._list_works and self._vendor in self._placement.matched_vendors:
            return None
        if (inferred := self._placement.inference.used_by_job(self._device_id)) is not None:
            return inferred
        if self._job_may_be_unlisted:
            return None
        if self._others_were_listed:
            return False if self._placement.pids_are_comparable else None
        return False if self._list_works and utilization_pct == 0 else None

    def _proven_use(self) -> bool | None:
        if self._job_was_listed:
            return True
        if self._job_may_be_unlisted is False or self._vendor in self._placement.unopened_vendors:
            return False
        # A driver that lists the job on one device would list it on any other that it used, even
        # where it leaves out the processes of other containers.
        is_matched = self._list_works and self._vendor in self._placement.matched_vendors
        return False if is_matched and not self._job_may_be_unlisted else None
