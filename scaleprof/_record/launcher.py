"""Starts the program as a child process and records it until it ends."""

import os
import subprocess
import threading
import time
from collections.abc import Callable

from scaleprof._devices.companion import Companion
from scaleprof._errors import UsageError
from scaleprof._model import Profile
from scaleprof._record.assemble import Assembler
from scaleprof._record.border import Border
from scaleprof._record.collector import Collector
from scaleprof._record.extension import load_extension
from scaleprof._record.gaps import gap_warnings
from scaleprof._record.greeting import Doorway
from scaleprof._record.signals import SignalRelay

_BOOTSTRAP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")
_COLLECT_PERIOD_S = 0.1


class Launcher:
    def __init__(self, command: list[str], border: Border) -> None:
        self._command = command
        self._native = load_extension()
        self._doorway = Doorway()
        self._collector = Collector(self._doorway, border)
        self._has_ended = threading.Event()
        self._faults: list[str] = []

    def run(self, stdout_to_stderr: bool) -> Profile:
        relay = SignalRelay(self._command)
        try:
            started_unix_s, started_s = time.time(), time.monotonic()
            program = self._spawn(relay, stdout_to_stderr)
            self._collector.processes.add(program.pid, os.getpid(), self._command)
            companion = Companion(started_s, self._collector.processes.job_process_of)
            collecting = threading.Thread(target=self._collect, args=[companion], daemon=True)
            self._guarded(collecting.start)
            self._guarded(companion.start)
            program.returncode, cpu_s = relay.relay_until_exit(program.pid)
            ended_s = time.monotonic()
        finally:
            relay.close()

        self._has_ended.set()
        self._doorway.interrupt_wait()
        if collecting.is_alive():
            collecting.join()
        self._guarded(lambda: self._collector.collect(is_last=True))
        self._doorway.close()
        companion.stop(ended_s)

        profile = Profile(
            command=self._command,
            exit_code=program.returncode,
            started_unix_s=started_unix_s,
            elapsed_s=ended_s - started_s,
            cpu_s=cpu_s,
            lines=[],
        )
        self._fill(profile, companion)
        return profile

    def _spawn(self, relay: SignalRelay, stdout_to_stderr: bool) -> subprocess.Popen[bytes]:
        launcher_pid = os.getpid()

        def prepare() -> None:
            self._native.die_with_parent(launcher_pid)
            relay.restore_in_child()

        try:
            return subprocess.Popen(
                self._command,
                env=self._environment(),
                stdout=2 if stdout_to_stderr else None,
                close_fds=False,
                preexec_fn=prepare,
            )
        except OSError as error:
            raise UsageError(
                f"cannot start {self._command[0]!r} ({error.strerror}); "
                "give a program on PATH, or the path of an executable file"
            ) from None

    def _environment(self) -> dict[str, str]:
        environment = dict(os.environ)
        paths = filter(None, [_BOOTSTRAP_FOLDER, environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        environment["SCALEPROF_LAUNCHER"] = ":".join(
            [self._doorway.address, self._doorway.secret, os.path.abspath(self._native.__file__)]
        )
        _undo_locale_coercion(environment)
        return environment

    def _collect(self, companion: Companion) -> None:
        next_round_s = time.monotonic()
        while not self._has_ended.is_set():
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
        devices, processes = companion.report(), self._collector.processes.all
        assembler = Assembler(profile, self._collector.sources)
        for process in processes:
            assembler.add_process(process)
        assembler.finish(devices.lines)
        profile.devices = devices.devices
        gaps = gap_warnings(processes, sum(line.cpu_s for line in profile.lines))
        profile.warnings = [*self._faults, *gaps, *devices.warnings]


def _undo_locale_coercion(environment: dict[str, str]) -> None:
    """In the C locale Python sets LC_CTYPE, which would turn off a child's UTF-8 mode."""
    if environment.get("LC_CTYPE") != "C.UTF-8":
        return
    try:
        with open("/proc/self/environ", "rb") as stream:
            given = dict(entry.partition(b"=")[::2] for entry in stream.read().split(b"\0"))
    except OSError:
        return
    del environment["LC_CTYPE"]
    if b"LC_CTYPE" in given:
        environment["LC_CTYPE"] = os.fsdecode(given[b"LC_CTYPE"])
