"""One recording of a job: its collecting thread, its companion, and the profile so far."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from scaleprof._devices.companion import Companion
from scaleprof._findings import find_all
from scaleprof._masking.profiles import Masker
from scaleprof._model import Profile, sample_rate_hz, total_energy_j
from scaleprof._permissions import Restrictions
from scaleprof._record.assemble import Assembler
from scaleprof._record.border import Border
from scaleprof._record.collector import Collector
from scaleprof._record.gaps import gap_warnings, rate_warnings
from scaleprof._record.greeting import Doorway
from scaleprof._record.settings import Settings
from scaleprof._record.source_text import restrictions_now
from scaleprof._record.spool import REFUSED_FINE_TIMERS, REFUSED_READS
from scaleprof._threads import start_thread

_LONGEST_ANSWER_S = 0.1
_ANSWER_PERIOD_S = 0.015
_REST_AFTER_FAULT_S = 0.1
_STANDARD_LIBRARY = r"/lib[^/]*/python3[^/]*/(?!(?:site|dist)-packages/)"

_NO_READS = (
    "A sandbox refuses process_vm_readv or might, so a process had one more open file, "
    "/proc/self/mem, and sampling cost more."
)


class RunningProcess(NamedTuple):
    """With the kernel's figures from the moment when its recording began."""

    pid: int
    parent_pid: int
    cpu_s: float
    peak_bytes: int


class Recording:
    """Times are time.monotonic() seconds. Its faults become warnings: the program comes first."""

    def __init__(
        self,
        command: list[str],
        environment: Mapping[str, str],
        border: Border,
        settings: Settings,
        doorway: Doorway | None = None,
        *,
        job_started_earlier: bool = False,
        companion: Companion | None = None,
    ) -> None:
        """`companion` is one that has been started ahead of this."""
        self._command = command
        self._environment = environment
        self._settings = settings
        self._started_s, self._started_unix_s = time.monotonic(), time.time()
        self.doorway = doorway or Doorway()
        self.collector = Collector(self.doorway, border, self._started_s)
        self.companion = companion or Companion(
            self._started_s,
            self.collector.processes.job_process_of,
            environment=environment,
            device_ids=settings.device_ids,
            job_started_earlier=job_started_earlier,
        )
        self.collector.drives_a_device = self.companion.is_driven_by
        self.shown_names: dict[str, str] = {}  # of files whose name was learnt after they had run
        self._lock = threading.Lock()  # guards the collector
        self._collecting: threading.Thread | None = None
        self._has_ended = threading.Event()
        self._fault: Exception | None = None  # the first
        self._masker = Masker()

    def sampling_variables(self) -> dict[str, str]:
        """Those that make a new Python process join."""
        doorway = self.doorway
        return self._settings.joining_variables(doorway.address, doorway.secret, self._environment)

    def follow(self, pid: int, parent_pid: int) -> None:
        """Starts collecting, with this as the job's first process."""
        self.collector.processes.add(pid, parent_pid, self._command)
        self.start_collecting()

    def follow_running(self, process: RunningProcess, since_s: float, pids: set[int]) -> None:
        """The same for one that has been sampled since then. `pids` are those that were there."""
        self._count_from(since_s)
        processes = self.collector.processes
        processes.ignore_existing(pids)
        first = processes.add(process.pid, process.parent_pid, self._command)
        first.begin_at(process.cpu_s, process.peak_bytes)
        first.note_seen(since_s)
        self.guarded(self.collector.admit)
        self.start_collecting()

    def start_collecting(self) -> None:
        """From whichever processes come. Without a thread, all is collected at the end."""
        self.guarded(self._start_thread)
        if not self._collecting:
            self.guarded(self.doorway.shorten_queue)

    def restart(self) -> None:
        """Forgets all that has been recorded, and counts from now."""
        self._catch_up()
        self._count_from(time.monotonic())

    def snapshot(self) -> Profile:
        """The profile so far. For any thread, at any time; the final figures stay the same."""
        self._catch_up()
        profile = self._profile(time.monotonic(), cpu_s=None)
        profile.complete = False
        return profile

    def finish(self, ended_s: float, cpu_s: float | None = None) -> Profile:
        """Processes that are still running stop sampling. `cpu_s` is the kernel's count."""
        self._has_ended.set()
        self.guarded(self.doorway.interrupt_wait)
        if self._collecting:
            self._collecting.join()
        with self._lock:
            self.guarded(lambda: self.collector.collect(is_last=True))
            self.doorway.close()
        self.companion.stop(ended_s)
        return self._profile(ended_s, cpu_s)

    def guarded(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception as error:
            self._note_fault(error)

    def fetch_open_waits(self) -> None:
        """Otherwise a wait that still lasts is reported once a second."""
        with self._lock:
            self.collector.ask_for_open_waits()
        deadline_s = time.monotonic() + _LONGEST_ANSWER_S  # a stopped process never answers
        while time.monotonic() < deadline_s:
            with self._lock:
                if not self.collector.awaits_open_waits():
                    return
            if self._has_ended.wait(_ANSWER_PERIOD_S):
                return

    def _catch_up(self) -> None:
        self.fetch_open_waits()
        with self._lock:
            if not self._has_ended.is_set():
                self.guarded(self.collector.collect)
                self.guarded(self.collector.settle)

    def _count_from(self, started_s: float) -> None:
        with self._lock:
            self._started_s = started_s
            self._started_unix_s = time.time() - (time.monotonic() - started_s)
            self.guarded(lambda: self.collector.restart(started_s))
            self.companion.restart(started_s)

    def _start_thread(self) -> None:
        self._collecting = start_thread(self._collect, "scaleprof-collector")

    def _collect(self) -> None:
        next_round_s = 0.0
        while not self._has_ended.is_set():
            try:
                next_round_s = self._take_turn(next_round_s)
            except Exception as error:  # memory may be there again at the next turn
                self._note_fault(error)
                time.sleep(_REST_AFTER_FAULT_S)

    def _take_turn(self, next_round_s: float) -> float:
        """Collects if that is due, and waits for a knock. Returns when the next round is."""
        collector, companion = self.collector, self.companion
        with self._lock:
            collector.span_sink = companion.add_spans if companion.wants_spans else None
            if (began_s := time.monotonic()) < next_round_s:
                collector.admit()
            else:
                collector.collect()
                next_round_s = began_s + collector.period_s
            moving_pids = collector.resident.moving_pids()
        collector.resident.watch(moving_pids, self.doorway.descriptor, next_round_s)
        return next_round_s

    def _note_fault(self, error: Exception) -> None:
        """It allocates nothing, and lets go of the frames, which may hold what filled memory."""
        self._fault = self._fault or error.with_traceback(None)

    def _profile(self, until_s: float, cpu_s: float | None) -> Profile:
        devices = self.companion.report()
        with self._lock:
            profile = Profile(
                command=self._command,
                started_unix_s=self._started_unix_s,
                elapsed_s=max(0.0, until_s - self._started_s),
                cpu_s=cpu_s,
                watched_devices=self._settings.device_ids != [],
                devices=devices.devices,
                energy_j=total_energy_j(devices.devices),
                lines=[],
            )
            processes = self.collector.processes.all
            assembler = Assembler(profile, self.collector.sources, self._settings)
            assembler.fill(processes, devices.lines)
            peaks = [process.peak_rss_bytes or 0 for process in processes]
            profile.peak_memory_bytes = max([self.collector.resident.peak_bytes, *peaks]) or None
            profile.peak_private_bytes = self.collector.resident.peak_private_bytes(processes)
            attributed_s = sum(line.cpu_s for line in profile.lines)
            gaps = gap_warnings(processes, attributed_s, profile.cpu_s or 0.0)
            when_read = self.collector.sources.restrictions
        _rename_files(profile, self.shown_names)
        profile.restrictions = _restrictions_on_text(profile, when_read)
        profile.sample_rate_hz = sample_rate_hz(profile.lines)
        profile.sampled_on_ticks = bool(self.collector.refusals & REFUSED_FINE_TIMERS)
        gaps += [_NO_READS] * bool(self.collector.refusals & REFUSED_READS)
        gaps += rate_warnings(profile, self._settings.rate_hz)
        if self._fault:
            gaps.insert(0, f"Samples may be missing: scaleprof failed with {self._fault!r}.")
        profile.warnings = [*gaps, *devices.warnings]
        profile = self._masker.masked(profile)
        try:
            profile.findings = find_all(profile)
        except Exception as error:  # the measurements matter more
            profile.warnings.append(f"Findings are missing: scaleprof failed with {error!r}.")
        return profile


def _rename_files(profile: Profile, names: Mapping[str, str]) -> None:
    """A name that is taken is not given again, since a file's line has one row."""
    taken = {frame.file for frame in profile.frames} if names else set()
    new_files = {name: file for file, name in names.items() if name not in taken}
    if names := {file: name for name, file in new_files.items()}:
        for line in profile.lines:
            line.file = names.get(line.file, line.file)
        for frame in profile.frames:
            frame.file = names.get(frame.file, frame.file)
        profile.sources = {names.get(file, file): text for file, text in profile.sources.items()}


def _restrictions_on_text(profile: Profile, when_read: Mapping[str, Restrictions]) -> Restrictions:
    """A file may have been deleted since it was read, or made private only afterwards.

    The text of the standard library is public, even if Python is in a private home folder.
    """
    quoted = {line.file for line in profile.lines if line.source is not None}
    files = {*profile.sources, *(file for file in quoted if not re.search(_STANDARD_LIBRARY, file))}
    now = restrictions_now(filter(os.path.isabs, files))
    return now.union(*(when_read.get(file, ()) for file in files))
