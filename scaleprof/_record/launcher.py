"""Starts the program as a child process and records it until it ends."""

import os
import threading
import time
from collections.abc import Callable

from scaleprof._devices.companion import Companion
from scaleprof._findings import find_all
from scaleprof._model import Profile, total_energy_j
from scaleprof._record.assemble import Assembler
from scaleprof._record.border import Border
from scaleprof._record.collector import Collector
from scaleprof._record.extension import load_extension
from scaleprof._record.gaps import gap_warnings
from scaleprof._record.greeting import Doorway
from scaleprof._record.program import Program
from scaleprof._record.settings import Settings

_BOOTSTRAP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")
_COLLECT_PERIOD_S = 0.1
_ANSWER_PERIOD_S = 0.015


class Launcher:
    def __init__(
        self,
        command: list[str],
        environment: dict[str, str],
        border: Border,
        settings: Settings,
    ) -> None:
        self._command = command
        self._environment = environment
        self._settings = settings
        self._doorway = Doorway()
        self._collector = Collector(self._doorway, border)
        self._collector_lock = threading.Lock()
        self._started: tuple[Program, Companion] | None = None
        self._has_ended = threading.Event()
        self._faults: list[str] = []

    def run(
        self, stdout_to_stderr: bool, when_started: Callable[[], object] = lambda: None
    ) -> Profile:
        """For the main thread. Other threads may be started only from `when_started` on."""
        program = Program(self._command, self._sampling_environment(), stdout_to_stderr)
        # The launcher's small matrices need no pool of threads that spin beside the program.
        os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")
        processes = self._collector.processes
        processes.add(program.pid, os.getpid(), self._command)
        companion = Companion(
            program.started_s,
            processes.job_process_of,
            environment=self._environment,
            device_ids=self._settings.device_ids,
        )
        self._collector.drives_a_device = companion.is_driven_by
        collecting = threading.Thread(target=self._collect, args=[companion], daemon=True)
        self._started = program, companion
        for step in (collecting.start, companion.start, when_started):
            self._guarded(step)
        ending = program.wait()

        self._has_ended.set()
        self._doorway.interrupt_wait()
        if collecting.is_alive():
            collecting.join()
        with self._collector_lock:
            self._guarded(lambda: self._collector.collect(is_last=True))
            self._doorway.close()
        companion.stop(ending.ended_s)

        profile = self._blank_profile(program, ending.ended_s)
        profile.exit_code, profile.cpu_s = ending.exit_code, ending.cpu_s
        self._fill(profile, companion)
        return profile

    def snapshot(self) -> Profile:
        """The profile so far. For any thread, at any time; the final figures stay the same."""
        if self._started is None:
            return Profile(command=self._command, complete=False, elapsed_s=None, lines=[])
        program, companion = self._started
        self._fetch_open_waits()
        with self._collector_lock:
            if not self._has_ended.is_set():
                self._guarded(self._collector.collect)
                self._guarded(self._collector.settle)
        profile = self._blank_profile(program, time.monotonic())
        profile.complete = False
        self._fill(profile, companion)
        return profile

    def _fetch_open_waits(self) -> None:
        with self._collector_lock:
            self._collector.ask_for_open_waits()
        deadline_s = time.monotonic() + _COLLECT_PERIOD_S  # a stopped process never answers
        while time.monotonic() < deadline_s and not self._has_ended.wait(_ANSWER_PERIOD_S):
            with self._collector_lock:
                if not self._collector.awaits_open_waits():
                    return

    def _blank_profile(self, program: Program, until_s: float) -> Profile:
        return Profile(
            command=self._command,
            started_unix_s=program.started_unix_s,
            elapsed_s=until_s - program.started_s,
            watched_devices=self._settings.device_ids != [],
            lines=[],
        )

    def _sampling_environment(self) -> dict[str, str]:
        paths = filter(None, [_BOOTSTRAP_FOLDER, self._environment.get("PYTHONPATH")])
        extension = os.path.abspath(load_extension().__file__)
        mode = "memory" if self._settings.memory else "time"
        fields = self._doorway.address, self._doorway.secret, mode, extension
        return {
            **self._environment,
            "PYTHONPATH": os.pathsep.join(paths),
            "SCALEPROF_LAUNCHER": ":".join(fields),
        }

    def _collect(self, companion: Companion) -> None:
        next_round_s = time.monotonic()
        while not self._has_ended.is_set():
            with self._collector_lock:
                self._collector.span_sink = companion.add_spans if companion.wants_spans else None
                if time.monotonic() < next_round_s:
                    self._guarded(self._collector.admit)
                else:
                    next_round_s = time.monotonic() + _COLLECT_PERIOD_S
                    self._guarded(self._collector.collect)
            self._doorway.wait(next_round_s - time.monotonic())

    def _guarded(self, step: Callable[[], object]) -> None:
        """The program dies with the launcher, so no fault here may end it."""
        try:
            step()
        except Exception as error:
            if not self._faults:
                self._faults.append(f"Samples may be missing: scaleprof failed with {error!r}.")

    def _fill(self, profile: Profile, companion: Companion) -> None:
        devices = companion.report()
        with self._collector_lock:
            processes = self._collector.processes.all
            assembler = Assembler(profile, self._collector.sources)
            for process in processes:
                assembler.add_process(process)
            assembler.finish(devices.lines)
            attributed_s = sum(line.cpu_s for line in profile.lines)
            gaps = gap_warnings(processes, attributed_s, profile.cpu_s or 0.0)
        profile.devices = devices.devices
        profile.energy_j = total_energy_j(devices.devices)
        profile.warnings = [*self._faults, *gaps, *devices.warnings]
        profile.findings = find_all(profile)
