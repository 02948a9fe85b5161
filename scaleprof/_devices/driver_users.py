"""Whether any process of the job has a vendor's driver open. If none has, it uses no device."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from scaleprof._record import procfs

_LARGEST_SHARE_OF_TIME = 0.01


class DriverUsers:
    def __init__(
        self, file_name: str, job_process_of: Callable[[int], int | None], helper_pid: int
    ) -> None:
        self._ending = f"/{file_name}"
        self._job_process_of = job_process_of
        self._next_look_s = 0.0
        # The helper has opened the driver. If that does not show, neither would the job's use.
        self._may_include_job = not self._has_it_open(helper_pid)

    def look(self) -> bool | None:
        """Whether the job may have opened the driver so far. None if it is too soon to look."""
        if self._may_include_job:
            return True
        if time.monotonic() < self._next_look_s:
            return None
        began_s = time.thread_time()
        job = (pid for pid in procfs.all_pids() if self._job_process_of(pid))
        self._may_include_job = any(self._has_it_open(pid) is not False for pid in job)
        cost_s = time.thread_time() - began_s
        self._next_look_s = time.monotonic() + cost_s / _LARGEST_SHARE_OF_TIME
        return self._may_include_job

    def _has_it_open(self, pid: int) -> bool | None:
        """None if its descriptors are hidden."""
        try:
            for name in os.listdir(f"/proc/{pid}/fd"):
                with suppress(FileNotFoundError):
                    if os.readlink(f"/proc/{pid}/fd/{name}").endswith(self._ending):
                        return True
        except OSError:
            # A process that has ended holds nothing, though its folder may remain, as root's.
            return None if procfs.resident(pid) else False
        return False
