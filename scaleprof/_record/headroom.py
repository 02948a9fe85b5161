"""Tells when a recording should end, because the job or the launcher is nearing a limit."""

import resource
import sys
import time

from scaleprof._limits import UNLIMITED, free_tasks, hard_limit

_AMPLE_TASKS = 16384
_MOST_TASKS_PER_S = 5000  # that a job which forks in a loop starts, with ours
_SHORTEST_PERIOD_S, _LONGEST_PERIOD_S = 0.01, 0.5
_REST_PER_WORK = 20
# A sampled process has up to two threads of ours, and more start while those are being ended.
_KEPT_TASKS, _KEPT_TASKS_PER_PROCESS = 32, 4
_MANY_PROCESSES, _SWITCH_INTERVAL_S = 8, 0.0001
_MOST_CPU_SHARE = 0.7  # the rest is for saving the profile
_PROCESS_TICKS = -8  # the clock that the kernel holds against the limit


class Headroom:
    def __init__(self) -> None:
        self._first_free = free_tasks(_AMPLE_TASKS)[0]
        self._cpu_s = hard_limit(resource.RLIMIT_CPU)
        self.is_limited = self._first_free < _AMPLE_TASKS or self._cpu_s < UNLIMITED
        self.period_s = _SHORTEST_PERIOD_S  # until it is worth asking again

    def shortage(self, process_count: int) -> str | None:
        if time.clock_gettime(_PROCESS_TICKS) > _MOST_CPU_SHARE * self._cpu_s:
            return "scaleprof itself was nearing `ulimit -t`, at which it would end the job"
        kept = min(self._first_free // 2, _KEPT_TASKS + _KEPT_TASKS_PER_PROCESS * process_count)
        if process_count > _MANY_PROCESSES:
            # Counting takes a system call for each process, and each lets a busy collector run.
            sys.setswitchinterval(_SWITCH_INTERVAL_S)
        before_s = time.thread_time()
        free, limit = free_tasks(enough=2 * kept)
        safe_s = min((free - kept) / _MOST_TASKS_PER_S, _LONGEST_PERIOD_S)
        rest_s = (time.thread_time() - before_s) * _REST_PER_WORK
        self.period_s = max(safe_s, rest_s, _SHORTEST_PERIOD_S)
        if free < kept:
            return f"the job was nearing {limit}, and the sampler's threads count against that"
        return None
