"""Tells the job's processes on a device from other tenants'."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from scaleprof._devices.backend import ProcessUse

# Long enough for one round over many devices, since each answer may cost reads of /proc.
_FRESH_S = 0.04
# Drivers list a process for a moment after it has ended.
_REMEMBERED_S = 3.0


class _Answer(NamedTuple):
    job_pid: int | None
    time_s: float


class Ownership:
    def __init__(self, job_process_of: Callable[[int], int | None]) -> None:
        self._job_process_of = job_process_of
        self._answers: dict[int, _Answer] = {}
        self._next_sweep_s = 0.0
        self._lock = threading.Lock()

    def job_pids(self, uses: tuple[ProcessUse, ...], time_s: float) -> dict[int, int | None]:
        """For each listed pid, the job's process that answers for it, or None."""
        with self._lock:
            if time_s >= self._next_sweep_s:
                self._next_sweep_s = time_s + _REMEMBERED_S
                self._answers = {
                    pid: answer
                    for pid, answer in self._answers.items()
                    if time_s - answer.time_s < _REMEMBERED_S
                }
            return {use.pid: self._owner(use, time_s) for use in uses}

    def _owner(self, use: ProcessUse, time_s: float) -> int | None:
        job_pid = self._look_up(use.pid, time_s)
        if job_pid is None and use.own_pid is not None:
            job_pid = self._look_up(use.own_pid, time_s)
        return use.pid if job_pid is None and use.is_tagged_as_ours else job_pid

    def _look_up(self, pid: int, time_s: float) -> int | None:
        known = self._answers.get(pid)
        if known and time_s - known.time_s < _FRESH_S:
            return known.job_pid
        job_pid = self._job_process_of(pid)
        if job_pid is None and known and known.job_pid and time_s - known.time_s < _REMEMBERED_S:
            return known.job_pid
        self._answers[pid] = _Answer(job_pid, time_s)
        return job_pid
