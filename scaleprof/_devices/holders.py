"""Which of the job's processes hold a device, and whether the job uses it at all."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from scaleprof._devices.backend import FULL_POLL_PERIOD_S

# The kernel gives the initial namespace this fixed number.
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"


def in_initial_pid_namespace() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") == _INITIAL_PID_NAMESPACE
    except OSError:
        return False


class _Listed(NamedTuple):
    job_pid: int
    time_s: float


class Holders:
    def __init__(self, pids_are_comparable: bool) -> None:
        # In a container the driver may list the job under host pids that mean nothing here.
        self._pids_are_comparable = pids_are_comparable
        # By the driver's pid: a new child passes for its parent until it is sampled itself.
        self._listed: dict[int, _Listed] = {}
        self._list_works = False
        self._job_was_listed = False
        self._others_were_listed = False

    def add_listing(self, time_s: float, job_pids: Mapping[int, int | None]) -> None:
        """Takes the job's process for each listed pid: None where it is not the job's."""
        self._list_works = True
        for pid, job_pid in job_pids.items():
            if job_pid is None:
                self._others_were_listed = True
            else:
                self._job_was_listed = True
                self._listed[pid] = _Listed(job_pid, time_s)

    def forget_before(self, time_s: float) -> None:
        """Drops the processes that had let go of the device by then."""
        oldest_s = time_s - 2 * FULL_POLL_PERIOD_S
        self._listed = {
            pid: listed for pid, listed in self._listed.items() if listed.time_s >= oldest_s
        }

    def among(self, active_pids: list[int]) -> list[int]:
        """The active processes that hold the device, or else the first of them."""
        holding = {listed.job_pid for listed in self._listed.values()}
        return [pid for pid in active_pids if pid in holding] or active_pids[:1]

    def may_include(self, pid: int) -> bool:
        if self._job_was_listed:
            return any(listed.job_pid == pid for listed in self._listed.values())
        return self.used_by_job(None) is None

    def used_by_job(self, utilization_pct: float | None) -> bool | None:
        if self._job_was_listed:
            return True
        if self._others_were_listed:
            return False if self._pids_are_comparable else None
        return False if self._list_works and utilization_pct == 0 else None
