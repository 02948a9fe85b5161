"""Takes in the spools of the job's processes and empties them as it runs."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scaleprof._activity import Span
from scaleprof._record.border import Border
from scaleprof._record.compiler import stop_compiler
from scaleprof._record.extension import load_extension
from scaleprof._record.fold import NANOSECOND, Fold
from scaleprof._record.greeting import Doorway, Greeting
from scaleprof._record.processes import JobProcess, ProcessTable
from scaleprof._record.resident import ResidentWatch
from scaleprof._record.sources import Sources
from scaleprof._record.spool import LOSS_CAUSES, REFUSED_OBSERVER, describe_troubles
from scaleprof._record.stacks import StackTable

if TYPE_CHECKING:
    from scaleprof._native import SpoolReader

_PERIOD_S, _STEADY_PERIOD_S = 0.1, 0.25
_STEADY_AFTER_S = 2.0
_LARGE_BATCH_BYTES = 64 << 10  # a spool holds 2 MiB

_NO_OBSERVER = "it could not start the thread that times its waits (see `ulimit -u` and `-v`)"


@dataclass(eq=False, repr=False)
class _OpenSpool:
    reader: "SpoolReader"
    fold: Fold
    heartbeat_ns: int = 0
    lost_ns: tuple[int, ...] = (0,) * len(LOSS_CAUSES)
    trouble: str | None = None  # as last described; its count can grow


class Collector:
    """For one thread at a time."""

    def __init__(self, doorway: Doorway, border: Border, started_s: float) -> None:
        self.processes = ProcessTable(started_s)
        self.resident = ResidentWatch()
        self.sources = Sources()
        self.refusals = 0  # of all processes, as the spool's bits
        self.span_sink: Callable[[list[Span]], None] | None = None
        self.drives_a_device: Callable[[int], bool] = lambda pid: False
        # The recording ended before the collector had started, so /proc tells only of later times.
        self.is_late = False
        self._doorway = doorway
        self._stirred_s = started_s
        self._border = border
        self._stacks = StackTable(border, self.sources)
        self._spools: dict[JobProcess, _OpenSpool] = {}
        self._first_sampled: JobProcess | None = None

    @property
    def period_s(self) -> float:
        """Until the next round. Most of a round's cost is to wake up, so a steady job gets few."""
        is_steady = time.monotonic() > self._stirred_s + _STEADY_AFTER_S
        return _STEADY_PERIOD_S if is_steady and not self.resident.moving_pids() else _PERIOD_S

    def admit(self) -> None:
        self.resident.hand_over(self.processes.alive)
        for greeting in self._doorway.receive():
            self._stirred_s = time.monotonic()
            self._admit(greeting)

    def collect(self, is_last: bool = False) -> None:
        # In this order, a process that has ended has nothing left at the door.
        ended = self.processes.find_ended()
        self.admit()
        if not self.is_late:
            self.resident.read_all(self.processes.alive)
        for process in list(self._spools):
            self._drain(process, is_last or process in ended)
        for process in ended:
            self.processes.retire(process)
        self.processes.refresh(everything=is_last, reads_proc=not self.is_late)
        if is_last:
            stop_compiler()

    def restart(self, started_s: float) -> None:
        self.processes.restart(started_s)
        self.resident.restart()

    def settle(self) -> None:
        for spool in self._spools.values():
            spool.fold.settle()

    def ask_for_open_waits(self) -> None:
        for spool in self._spools.values():
            spool.reader.ask_for_open_waits()

    def awaits_open_waits(self) -> bool:
        return any(spool.reader.owes_open_waits() for spool in self._spools.values())

    def _admit(self, greeting: Greeting) -> None:
        if former := self.processes.former_owner_of(greeting.pid):
            if former in self._spools:
                self._drain(former, is_last=True)
            self.processes.retire(former)
        process = self.processes.add(
            greeting.pid, greeting.parent_pid, greeting.command, is_announced=True
        )
        if greeting.knocked_s is not None:
            process.note_seen(greeting.knocked_s)
        if process in self._spools:  # it has exec'ed another Python
            self._drain(process, is_last=True)
        if greeting.spool_descriptor is None:
            process.trouble = greeting.refusal
            return
        try:
            reader = load_extension().SpoolReader(greeting.spool_descriptor)
        except (OSError, ValueError) as error:
            process.trouble = str(error)
            return
        finally:
            os.close(greeting.spool_descriptor)
        self._border.learn_interpreter(greeting.standard_library, greeting.scripts_folder)
        self._stacks.origins.add_process(greeting)
        self._first_sampled = self._first_sampled or process
        is_first = process is self._first_sampled
        self.processes.make_room_for_a_fold(process)
        fold = Fold(process.pid, greeting.folder, is_first, self._stacks, process.history)
        process.folds.append(fold)
        self.resident.note_earlier(process, greeting.early_readings)
        if not self.is_late:
            self.resident.read(process)
        self._spools[process] = _OpenSpool(reader, fold)

    def _drain(self, process: JobProcess, is_last: bool) -> None:
        spool = self._spools[process]
        reader, fold = spool.reader, spool.fold
        fold.spans = [] if self.span_sink else None
        reader.time_waits_closely(self.drives_a_device(process.pid))
        try:
            records = reader.take(is_last)
            if len(records) > _LARGE_BATCH_BYTES:
                self._stirred_s = time.monotonic()
            fold.feed(records)
        except ValueError as error:
            process.trouble, is_last = str(error), True
        try:
            self._note_status(process, spool)
        except ValueError as error:
            process.trouble, is_last = str(error), True
        if is_last:
            fold.finish(spool.heartbeat_ns)
            del self._spools[process]
            self._stacks.origins.remove_process(process.pid)
        if self.span_sink and fold.spans:
            self.span_sink(fold.spans)
        fold.spans = None

    def _note_status(self, process: JobProcess, spool: _OpenSpool) -> None:
        spool.heartbeat_ns, cpu_ns, peak_rss_bytes, lost_ns, refusals = spool.reader.status()
        self.refusals |= refusals
        if refusals & REFUSED_OBSERVER:
            process.trouble = process.trouble or _NO_OBSERVER
        if process.trouble in (None, spool.trouble):
            process.trouble = spool.trouble = describe_troubles(*spool.reader.troubles())
        process.note_usage(spool.heartbeat_ns * NANOSECOND, cpu_ns * NANOSECOND, peak_rss_bytes)
        for cause, total_ns, known_ns in zip(LOSS_CAUSES, lost_ns, spool.lost_ns, strict=True):
            if total_ns != known_ns:
                process.lost_cpu_s[cause] += (total_ns - known_ns) * NANOSECOND
        spool.lost_ns = lost_ns
