"""Starts the program as a child process and records it until it ends."""

import functools
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from scaleprof._messages import FAILED_WITH, STOPPED_AFTER
from scaleprof._model import Profile
from scaleprof._record.border import Border
from scaleprof._record.extension import load_extension
from scaleprof._record.headroom import Headroom
from scaleprof._record.program import Ending, Program
from scaleprof._record.recording import Recording
from scaleprof._record.settings import Settings
from scaleprof._supervision import named
from scaleprof._threads import start_thread


class Launcher:
    def __init__(
        self, command: list[str], environment: dict[str, str], border: Border, settings: Settings
    ) -> None:
        self._command = command
        self._environment = environment
        settings = settings._replace(filter_flags=load_extension().probe_filter())
        self._settings = settings
        self._border = border
        self._recording = Recording(command, environment, border, settings)
        self._headroom = Headroom()
        self._has_ended = threading.Event()
        self._lock = threading.Lock()  # keeps a snapshot from seeing a window half opened or shut
        self._has_skipped = False
        self._recorded: Profile | None = None  # if the recording has ended before the program

    def run(
        self,
        stdout_to_stderr: bool,
        when_started: Callable[[], object] = lambda: None,
        when_recorded: Callable[[], object] = lambda: None,
    ) -> Profile:
        """For the main thread. Other threads may be started only from `when_started` on.

        `when_recorded` is called if the recording ends before the program does.
        """
        recording, settings = self._recording, self._settings
        environment = {**self._environment, **recording.sampling_variables()}
        program = Program(self._command, environment, stdout_to_stderr)
        # The launcher's small matrices need no pool of threads that spin beside the program.
        os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")
        recording.follow(program.pid, os.getpid())
        threads: list[threading.Thread] = []

        def in_background(work: Callable[[], object], name: str) -> None:
            guarded_work = functools.partial(recording.guarded, work)
            recording.guarded(lambda: threads.append(start_thread(guarded_work, name)))

        if self._headroom.is_limited:
            in_background(lambda: self._give_way_in_time(when_recorded), "scaleprof-limits")
        recording.guarded(recording.companion.start)
        recording.guarded(when_started)
        if settings.delay_s or settings.duration_s is not None:
            in_background(
                lambda: self._keep_window(program.started_s, when_recorded), "scaleprof-window"
            )
        ending = program.wait()

        self._has_ended.set()
        for thread in threads:
            thread.join()
        profile = self._recorded or self._noted(self._finished(ending))
        if settings.delay_s and not self._has_skipped and not self._recorded:
            profile.warnings.append(
                f"The program ended within the --delay of {settings.delay_s:g} s, "
                "so this is its whole run."
            )
        profile.warnings += [
            f"--include {pattern} matched no file that was sampled."
            for pattern in self._border.unmatched_includes()
        ]
        return replace(profile, exit_code=ending.exit_code, complete=True)

    def snapshot(self) -> Profile:
        """The profile so far. For any thread, at any time; the final figures stay the same."""
        with self._lock:
            return self._recorded or self._noted(self._recording.snapshot())

    def _finished(self, ending: Ending) -> Profile:
        cpu_s = None if self._has_skipped else ending.cpu_s
        try:
            return self._recording.finish(ending.ended_s, cpu_s)
        except Exception as error:  # a fault that passes need not cost all since the checkpoint
            profile = self._recording.snapshot()
            profile.warnings.insert(0, f"The end may be missing: {FAILED_WITH} {named(error)}.")
            return profile

    def _keep_window(self, started_s: float, when_recorded: Callable[[], object]) -> None:
        delay_s, duration_s = self._settings.delay_s, self._settings.duration_s
        if self._has_ended.wait(started_s + delay_s - time.monotonic()):
            return
        if delay_s:
            with self._lock:
                if self._recorded:
                    return
                self._recording.restart()
                self._has_skipped = True
        if duration_s is None or self._has_ended.wait(duration_s):
            return
        with self._lock:
            if self._recorded:
                return
            self._recording.fetch_open_waits()
            profile = self._recording.finish(time.monotonic())
            self._recorded = self._noted(replace(profile, complete=False), was_cut=True)
        when_recorded()

    def _give_way_in_time(self, when_recorded: Callable[[], object]) -> None:
        """The end of the recording ends our threads in every process of the job."""
        alive = self._recording.collector.processes.alive
        while not (shortage := self._headroom.shortage(len(alive))):
            if self._has_ended.wait(self._headroom.period_s) or self._recorded:
                return
        # These come first, since finishing takes seconds while the job forks on every core.
        ended_s = time.monotonic()
        self._recording.doorway.refuse_newcomers()
        load_extension().SpoolReader.leave_all()
        with self._lock:
            if self._recorded:
                return
            profile = self._recording.finish(ended_s)
            at = f"{profile.elapsed_s:.1f} s"
            profile.warnings.insert(0, f"{STOPPED_AFTER} {at}, since {shortage}.")
            self._recorded = self._noted(replace(profile, complete=False))
        when_recorded()

    def _noted(self, profile: Profile, was_cut: bool = False) -> Profile:
        parts = [f"the first {self._settings.delay_s:g} s (--delay)"] * self._has_skipped
        if was_cut:
            parts.append(f"what came after {self._settings.duration_s:g} s more (--duration)")
        if parts:
            text = " and ".join(parts) if self._has_skipped else parts[0].replace(" more", "")
            profile.warnings.append(f"This profile leaves out {text}.")
        return profile
