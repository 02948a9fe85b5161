"""The processes of the job, sampled or not."""

import os
import re
import time
from collections import defaultdict
from dataclasses import dataclass, field

from scaleprof._ranks import Rank, rank_in
from scaleprof._record import procfs
from scaleprof._record.fold import NANOSECOND, Fold
from scaleprof._record.footprint import HighestRead
from scaleprof._record.groups import ThreadPlace
from scaleprof._record.history import History
from scaleprof._record.roles import Identity
from scaleprof._record.short_lives import merge_short_lives

_LONGEST_REFRESH_S = 2.0
_DEEPEST_ANCESTRY = 64
_BARELY_SAMPLED_STACKS = 3
_MOST_FOLDS = 8
_MOST_COMMAND_CHARACTERS = 16 << 10  # a linker or xargs may be given megabytes
_LEAST_LIFE_FOR_WIDTH_S = 1.0
# Merging looks at every entry, so it waits until this share of them is new.
_LEAST_RETIRED_SHARE = 0.125
_DRIVER_HELPER = "/scaleprof/_devices/helper_main.py"  # scaleprof.devices() starts it in the job
_PYTHON_NAME = re.compile(r"(python|pypy)[\d.]*[a-z]?")


@dataclass(eq=False, repr=False)
class JobProcess:
    pid: int
    parent_pid: int | None
    command: list[str]
    history: History[ThreadPlace]
    cpu_s: float | None = None
    peak_rss_bytes: int | None = None
    folds: list[Fold] = field(default_factory=list)  # one for each Python that it has exec'ed
    lost_cpu_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    trouble: str | None = None  # why it was not sampled, or not to its end
    first_seen_s: float = field(default_factory=time.monotonic)
    next_refresh_s: float = 0.0
    ended_s: float | None = None
    parent: "JobProcess | None" = None
    given_rank: Rank | None = None  # by its variables, which may be inherited
    may_be_a_rank: bool = True
    identity: Identity | None = None  # once it is final
    started_ticks: int | None = None
    is_seen_ended: bool = False  # although its pid is in use
    count: int = 1
    merged_into: "JobProcess | None" = None
    cpu_known_s: float = field(default_factory=time.monotonic)
    # The kernel's figures from before the recording.
    earlier_cpu_s: float = 0.0
    earlier_peak_bytes: int = 0
    highest_read: HighestRead = field(default_factory=HighestRead)

    @property
    def peak_private_bytes(self) -> int | None:
        return self.highest_read.peak_private_bytes(self.peak_rss_bytes)

    @property
    def entry(self) -> "JobProcess":
        """The listed process that stands for this one."""
        while self.merged_into and self.merged_into.merged_into:
            self.merged_into = self.merged_into.merged_into
        return self.merged_into or self

    @property
    def is_unsampled_python(self) -> bool:
        program = os.path.basename(self.command[0]) if self.command else ""
        return not self.folds and bool(_PYTHON_NAME.fullmatch(program))

    @property
    def role_shown(self) -> str | None:
        return self.folds[-1].role if self.folds else None

    @property
    def is_barely_sampled(self) -> bool:
        groups = [group for fold in self.folds for group in fold.groups.values()]
        stack_count = sum(len(group.costs) for group in groups)
        return bool(self.folds) and self.count == 1 and stack_count < _BARELY_SAMPLED_STACKS

    def absorb(self, other: "JobProcess") -> None:
        """Both have ended. Of the other, only what its children go by is left."""
        self.count += other.count
        self.ended_s = max(self.ended_s or 0.0, other.ended_s or 0.0)
        if other.cpu_s is not None:
            self.cpu_s = (self.cpu_s or 0.0) + other.cpu_s
        self.peak_rss_bytes = max(self.peak_rss_bytes or 0, other.peak_rss_bytes or 0) or None
        self.highest_read.absorb(other.highest_read)
        for cause, seconds in other.lost_cpu_s.items():
            self.lost_cpu_s[cause] += seconds
        for fold in other.folds:
            self.folds[-1].absorb(fold)
        self.history.absorb(other.history, lambda place: self.folds[-1].own_place(place))
        other.merged_into, other.parent, other.folds = self, None, []
        other.history.restart(0.0)

    def note_command(self, command: list[str]) -> None:
        """A long one is cut between two words, so that masking meets no half of a credential."""
        room = _MOST_COMMAND_CHARACTERS
        for index, word in enumerate(command):
            if (room := room - len(word) - 1) < 0:
                command = [*command[:index], "..."]
                break
        self.command = command

    def note_usage(self, time_s: float, cpu_s: float | None, peak_rss_bytes: int | None) -> None:
        """Takes the kernel's figures, which cover the process's whole life."""
        if cpu_s and time_s > self.cpu_known_s:  # zero ticks say only that it was read too early
            more_s = max(0.0, cpu_s - self.earlier_cpu_s - (self.cpu_s or 0.0))
            self.history.add_cpu(self.cpu_known_s, time_s, more_s)
            self.cpu_known_s = time_s
        if cpu_s:
            self.cpu_s = max(cpu_s - self.earlier_cpu_s, self.cpu_s or 0.0)
        if peak_rss_bytes and peak_rss_bytes > self.earlier_peak_bytes:
            self.peak_rss_bytes = max(peak_rss_bytes, self.peak_rss_bytes or 0)

    def begin_at(self, cpu_s: float, peak_bytes: int = 0) -> None:
        """Takes the kernel's figures from the start of the recording, if it ran before that."""
        self.earlier_cpu_s, self.earlier_peak_bytes, self.cpu_s = cpu_s, peak_bytes, None

    def note_seen(self, time_s: float) -> None:
        """It was there at that time, which may be before the collector was."""
        self.first_seen_s = min(self.first_seen_s, time_s)
        if self.cpu_s is None:
            self.cpu_known_s = min(self.cpu_known_s, time_s)

    def note_resident(self, time_ns: int, size: procfs.Resident) -> None:
        self.history.add_resident(time_ns * NANOSECOND, size.total_bytes, size.private_bytes)
        self.peak_rss_bytes = max(size.total_bytes, self.peak_rss_bytes or 0)
        self.highest_read.note(size)
        if self.folds:
            self.folds[-1].growth.note_reading(time_ns, size)

    def restart(self, started_s: float) -> None:
        self.earlier_cpu_s += self.cpu_s or 0.0
        self.earlier_peak_bytes = procfs.peak_rss_bytes(self.pid) or 0
        self.cpu_s, self.peak_rss_bytes, self.cpu_known_s = None, None, started_s
        self.highest_read = HighestRead()
        self.lost_cpu_s.clear()
        self.history.restart(started_s)
        for fold in self.folds:
            fold.restart()

    def has_lost_its_pid(self, stat: procfs.Stat) -> bool:
        return self.started_ticks not in (None, stat.started_ticks)

    def refresh(self, now_s: float) -> None:
        stat = procfs.stat(self.pid)
        if stat is None or self.has_lost_its_pid(stat):
            self.is_seen_ended = stat is not None
            return
        self.is_seen_ended = stat.is_zombie  # its parent may never wait for it
        self.note_usage(now_s, stat.cpu_s, procfs.peak_rss_bytes(self.pid))
        if not self.folds and self.first_seen_s < now_s:
            self.note_command(procfs.command(self.pid) or self.command)  # it may have exec'ed
        self.next_refresh_s = now_s + min((now_s - self.first_seen_s) / 4, _LONGEST_REFRESH_S)


class ProcessTable:
    """Sampled processes announce themselves. The rest are found in /proc, if they last."""

    def __init__(self, started_s: float | None = None) -> None:
        self.all: list[JobProcess] = []
        self.alive: dict[int, JobProcess] = {}
        self._known_pids = procfs.all_pids()
        self._newest_pid: int | None = None
        self._root: JobProcess | None = None
        self._retired_count = 0  # since the last merging
        self._width = 0  # the most processes that have lasted side by side
        self._started_s = time.monotonic() if started_s is None else started_s

    def add(
        self, pid: int, parent_pid: int | None, command: list[str], is_announced: bool = False
    ) -> JobProcess:
        """The first is the root of the job, unless it announced itself as Ray's workers do."""
        if pid not in self.alive:
            parent = self._listed_parent(parent_pid)
            history: History[ThreadPlace] = History(self._started_s)
            process = JobProcess(pid, parent_pid, [], history, parent=parent)
            process.given_rank = parent.given_rank if parent else None
            process.started_ticks = stat.started_ticks if (stat := procfs.stat(pid)) else None
            self.alive[pid] = process
            if not self.all and not is_announced:
                self._root = process
            self.all.append(process)
        process = self.alive[pid]
        process.note_command(command)
        if environment := procfs.environment(pid):  # again after an exec
            process.given_rank, process.may_be_a_rank = rank_in(environment), True
        return process

    def former_owner_of(self, pid: int) -> JobProcess | None:
        """One that is listed as alive, although its pid has gone to a new process."""
        process = self.alive.get(pid)
        stat = process and procfs.stat(pid)
        return process if process and stat and process.has_lost_its_pid(stat) else None

    def make_room_for_a_fold(self, process: JobProcess) -> None:
        """A process can exec one Python after another for ever. All its folds have finished."""
        if len(process.folds) >= _MOST_FOLDS:
            first, *others = process.folds
            for fold in others:
                first.absorb(fold)
            history: History[ThreadPlace] = History(self._started_s)
            history.absorb(process.history, first.own_place)
            process.folds, process.history = [first], history

    def ignore_existing(self, pids: set[int]) -> None:
        """Takes those that were there when the recording began. Any other may be the job's."""
        self._known_pids = pids

    def restart(self, started_s: float) -> None:
        self.refresh(everything=True)
        self._started_s = started_s
        self.all = self.all[:1] + [each for each in self.all[1:] if each.ended_s is None]
        for process in self.all:
            process.restart(started_s)

    def find_ended(self) -> list[JobProcess]:
        alive = self.alive.values()
        return [each for each in alive if each.is_seen_ended or not procfs.exists(each.pid)]

    def retire(self, process: JobProcess) -> None:
        if process.ended_s is None:
            del self.alive[process.pid]
            process.ended_s = time.monotonic()
            self._retired_count += 1

    def refresh(self, everything: bool = False, reads_proc: bool = True) -> None:
        if reads_proc:
            self._find_descendants()
        now_s = time.monotonic()
        for process in self.alive.values():
            if reads_proc and (everything or now_s >= process.next_refresh_s):
                process.refresh(now_s)
        since_s = now_s - _LEAST_LIFE_FOR_WIDTH_S
        width = sum(process.first_seen_s < since_s for process in self.alive.values())
        self._width = max(self._width, width)
        if everything or self._retired_count > _LEAST_RETIRED_SHARE * len(self.all):
            self._retired_count = 0
            self.all = merge_short_lives(self.all, now_s - self._started_s, self._width)

    def job_process_of(self, pid: int) -> int | None:
        """The nearest sampled process at or above `pid`. Safe to call from any thread."""
        ancestor, is_in_job = pid, False
        for _ in range(_DEEPEST_ANCESTRY):
            process = self.alive.get(ancestor)
            if process and process.folds:
                return ancestor
            is_in_job = is_in_job or process is not None
            stat = procfs.stat(ancestor)
            if stat is None or stat.parent_pid <= 1:
                break
            ancestor = stat.parent_pid
        return pid if is_in_job else None

    def _listed_parent(self, pid: int | None) -> JobProcess | None:
        """A child may announce itself before the shell that started it has been found."""
        unlisted: list[tuple[int, int]] = []
        while self.alive and pid and len(unlisted) < _DEEPEST_ANCESTRY:
            if pid in self.alive:
                parent = self.alive[pid]
                for child_pid, parent_pid in reversed(unlisted):
                    parent = self.add(child_pid, parent_pid, procfs.command(child_pid) or [])
                return parent
            if (stat := procfs.stat(pid)) is None:
                break
            unlisted.append((pid, stat.parent_pid))
            pid = stat.parent_pid
        return self._root  # the line of descent has been cut

    def _find_descendants(self) -> None:
        newest_pid = procfs.newest_pid()
        if newest_pid is not None and newest_pid == self._newest_pid:
            return
        self._newest_pid = newest_pid
        pids = procfs.all_pids()
        for pid in sorted(pids - self._known_pids):  # parents first
            stat = procfs.stat(pid)
            if stat and stat.parent_pid in self.alive and pid not in self.alive:
                command = procfs.command(pid) or []
                if not any(word.endswith(_DRIVER_HELPER) for word in command):
                    self.add(pid, stat.parent_pid, command)
        self._known_pids = pids
