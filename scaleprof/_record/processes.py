"""The processes of the job, sampled or not."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from scaleprof._record import procfs
from scaleprof._record.fold import Fold

_LONGEST_REFRESH_S = 2.0
_DEEPEST_ANCESTRY = 64


@dataclass(eq=False)
class JobProcess:
    pid: int
    parent_pid: int | None
    command: list[str]
    cpu_s: float | None = None
    peak_rss_bytes: int | None = None
    folds: list[Fold] = field(default_factory=list)  # one for each Python that it has exec'ed
    lost_cpu_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    trouble: str | None = None  # why it was not sampled, or not to its end
    first_seen_s: float = field(default_factory=time.monotonic)
    next_refresh_s: float = 0.0

    def note_usage(self, cpu_s: float | None, peak_rss_bytes: int | None) -> None:
        if cpu_s:  # a count of zero ticks says only that it was read too early
            self.cpu_s = max(cpu_s, self.cpu_s or 0.0)
        if peak_rss_bytes:
            self.peak_rss_bytes = max(peak_rss_bytes, self.peak_rss_bytes or 0)

    def refresh(self, now_s: float) -> None:
        stat = procfs.stat(self.pid)
        self.note_usage(stat.cpu_s if stat else None, procfs.peak_rss_bytes(self.pid))
        if not self.folds and self.first_seen_s < now_s:
            self.command = procfs.command(self.pid) or self.command  # it may have exec'ed
        self.next_refresh_s = now_s + min((now_s - self.first_seen_s) / 4, _LONGEST_REFRESH_S)


class ProcessTable:
    """Sampled processes announce themselves. The rest are found in /proc, if they last."""

    def __init__(self) -> None:
        self.all: list[JobProcess] = []
        self._alive: dict[int, JobProcess] = {}
        self._known_pids = procfs.all_pids()
        self._newest_pid: int | None = None

    def add(self, pid: int, parent_pid: int | None, command: list[str]) -> JobProcess:
        if pid not in self._alive:
            self._alive[pid] = JobProcess(pid, parent_pid, command)
            self.all.append(self._alive[pid])
        return self._alive[pid]

    def find_ended(self) -> list[JobProcess]:
        return [process for pid, process in self._alive.items() if not procfs.exists(pid)]

    def retire(self, process: JobProcess) -> None:
        del self._alive[process.pid]

    def refresh(self, everything: bool = False) -> None:
        self._find_descendants()
        now_s = time.monotonic()
        for process in self._alive.values():
            if everything or now_s >= process.next_refresh_s:
                process.refresh(now_s)

    def job_process_of(self, pid: int) -> int | None:
        """The nearest sampled process at or above `pid`. Safe to call from any thread."""
        ancestor, is_in_job = pid, False
        for _ in range(_DEEPEST_ANCESTRY):
            process = self._alive.get(ancestor)
            if process and process.folds:
                return ancestor
            is_in_job = is_in_job or process is not None
            stat = procfs.stat(ancestor)
            if stat is None or stat.parent_pid <= 1:
                break
            ancestor = stat.parent_pid
        return pid if is_in_job else None

    def _find_descendants(self) -> None:
        newest_pid = procfs.newest_pid()
        if newest_pid is not None and newest_pid == self._newest_pid:
            return
        self._newest_pid = newest_pid
        pids = procfs.all_pids()
        for pid in sorted(pids - self._known_pids):  # parents first
            stat = procfs.stat(pid)
            if stat and stat.parent_pid in self._alive:
                self.add(pid, stat.parent_pid, procfs.command(pid) or [])
        self._known_pids = pids
