"""One run of the monitor, from its first reading to its profile."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable

from scaleprof._devices.backend import POLL_PERIOD_S
from scaleprof._devices.companion import Companion
from scaleprof._masking.commands import mask_command
from scaleprof._model import Process, Profile, total_energy_j
from scaleprof._monitor.rows import Row, RowSink
from scaleprof._monitor.statistics import StatisticsSink
from scaleprof._record.processes import ProcessTable
from scaleprof._record.program import Program
from scaleprof._threads import start_thread

_LONGEST_WAIT_S = 3600.0  # the system's calls refuse very long time-outs
_LONGEST_CLOSING_S = 10.0
_LATEST_LAST_READING_S = 0.5  # after the end; a brief run may have no other
_EAGER_S = 1.0  # for this long, the first readings are taken as soon as they come


class Session:
    def __init__(
        self,
        device_ids: list[str] | None,
        environment: dict[str, str],
        interval_s: float,
        sinks: list[RowSink],
    ) -> None:
        self._device_ids = device_ids
        self._environment = environment
        self._interval_s = min(max(interval_s, POLL_PERIOD_S), _LONGEST_WAIT_S)
        self._statistics = StatisticsSink()
        self._sinks = [self._statistics, *sinks]
        self._warnings: list[str] = []
        self._recorded_s: dict[str, float] = {}
        self._has_ended = threading.Event()
        self._started_s, self._started_unix_s = time.monotonic(), time.time()
        self._ended_s = math.inf

    def around(self, command: list[str], duration_s: float, stdout_to_stderr: bool) -> Profile:
        program = Program(command, self._environment, stdout_to_stderr)
        self._started_s, self._started_unix_s = program.started_s, program.started_unix_s
        processes = ProcessTable()
        processes.add(program.pid, os.getpid(), command)
        finish = self._watch(processes.job_process_of, duration_s)
        ending = program.wait()

        profile, command = finish(ending.ended_s), mask_command(command)
        profile.command, profile.exit_code = command, ending.exit_code
        profile.cpu_s = profile.unattributed_cpu_s = ending.cpu_s
        host = os.uname().nodename
        profile.processes = [
            Process(
                pid=program.pid, parent_pid=os.getpid(), host=host, command=command, profiled=False
            )
        ]
        if ending.ended_s - self._started_s > duration_s:
            profile.warnings.append(f"Device figures cover the first {duration_s:g} s only.")
            for device in profile.devices:
                device.used_by_job = device.used_by_job or None  # it may have been taken later
        return profile

    def alone(self, duration_s: float) -> Profile:
        endings = {signal.SIGINT, signal.SIGTERM}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            endings.add(signal.SIGHUP)
        # They stay blocked, so that a second Ctrl-C cannot cost the report.
        signal.pthread_sigmask(signal.SIG_BLOCK, endings)
        finish = self._watch(None, duration_s)
        while (left_s := self._started_s + duration_s - time.monotonic()) > 0:
            if signal.sigtimedwait(endings, min(left_s, _LONGEST_WAIT_S)):
                break
        profile = finish(min(time.monotonic(), self._started_s + duration_s))
        profile.exit_code = 0
        return profile

    def _watch(
        self, job_process_of: Callable[[int], int | None] | None, duration_s: float
    ) -> Callable[[float], Profile]:
        """Starts recording. Returns the function that ends it and gives the profile."""
        companion = Companion(
            self._started_s,
            job_process_of,
            environment=self._environment,
            device_ids=self._device_ids,
        )
        companion.start()
        deadline_s = self._started_s + duration_s
        recorder = start_thread(lambda: self._record(companion, deadline_s), "scaleprof-monitor")

        def finish(ended_s: float) -> Profile:
            self._ended_s = ended_s
            self._has_ended.set()
            recorder.join(_LONGEST_CLOSING_S)
            return self._profile(companion)

        return finish

    def _record(self, companion: Companion, deadline_s: float) -> None:
        self._tell_sinks(lambda sink: sink.start())
        due_s = time.monotonic() + POLL_PERIOD_S
        while not self._has_ended.wait(min(due_s, deadline_s) - time.monotonic()):
            if (now_s := time.monotonic()) >= deadline_s:
                break
            self._record_rows(companion, now_s)
            is_eager = not self._recorded_s and now_s - self._started_s < _EAGER_S
            due_s = max(due_s + (POLL_PERIOD_S if is_eager else self._interval_s), now_s)
        ended_s = min(self._ended_s, deadline_s)
        companion.stop(ended_s)
        self._record_rows(companion, ended_s)
        self._tell_sinks(lambda sink: sink.close())

    def _record_rows(self, companion: Companion, until_s: float) -> None:
        latest, rows = companion.latest(), []
        for device in companion.watched():
            if device.id not in latest:
                continue
            taken_s, reading = latest[device.id]
            last_s = self._recorded_s.get(device.id, -math.inf)
            if last_s < taken_s <= until_s + _LATEST_LAST_READING_S:
                self._recorded_s[device.id] = taken_s
                time_s = taken_s - self._started_s
                rows.append(Row(self._started_unix_s + time_s, time_s, device, reading))
        rows.sort(key=lambda row: row.time_s)
        elapsed_s = time.monotonic() - self._started_s
        self._tell_sinks(lambda sink: sink.add(rows, elapsed_s))

    def _tell_sinks(self, tell: Callable[[RowSink], None]) -> None:
        for sink in list(self._sinks):
            try:
                tell(sink)
            except (Exception, SystemExit) as error:  # rich exits on a broken pipe
                self._sinks.remove(sink)
                cause = getattr(error, "strerror", None) or repr(error)
                at_s = time.monotonic() - self._started_s
                self._warnings.append(f"Writing {sink.name} stopped at {at_s:.1f} s: {cause}.")

    def _profile(self, companion: Companion) -> Profile:
        report = companion.report()
        for device in report.devices:
            device.statistics = self._statistics.of_device(device.id)
        return Profile(
            command=[],
            started_unix_s=self._started_unix_s,
            elapsed_s=self._ended_s - self._started_s,
            energy_j=total_energy_j(report.devices, with_unused=True),
            sampled_lines=False,
            watched_devices=self._device_ids != [],
            warnings=[*self._warnings, *report.warnings],
            lines=[],
            devices=report.devices,
        )
