"""The collector's side of one profiled block: its recording, its files and its tables."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import socket
import threading
import time
from typing import TYPE_CHECKING

from scaleprof._api.profiles import public
from scaleprof._errors import UsageError
from scaleprof._model import Profile
from scaleprof._record.border import Border
from scaleprof._record.checkpoints import Checkpoints
from scaleprof._record.extension import load_extension
from scaleprof._record.greeting import Doorway
from scaleprof._record.headroom import Headroom
from scaleprof._record.recording import Recording, RunningProcess
from scaleprof._record.settings import Settings
from scaleprof._threads import start_thread
from scaleprof._variables import set_variables

if TYPE_CHECKING:
    from scaleprof._api import wire
    from scaleprof._api.early_devices import EarlyDevices
    from scaleprof._api.head_start import HeadStart
    from scaleprof._outputs import Output


class BlockRecording:
    def __init__(
        self, request: wire.Request, doorway: wire.Socket, devices: EarlyDevices | None
    ) -> None:
        self._outputs: list[Output] = pickle.loads(request["outputs"]) if request["outputs"] else []
        self._mistake: str | None = None
        self._early_devices = devices
        self._has_opened_devices = devices is not None
        try:
            device_ids = _device_ids(request["device_words"])
        except UsageError as error:
            self._mistake, device_ids = str(error), []
        with contextlib.suppress(OSError):
            os.chdir(request["folder"])  # the border's patterns are relative to it
        border = Border(request["include"], request["exclude"], request["script"])
        os.chdir("/")
        self._recording = Recording(
            request["command"],
            os.environ,
            border,
            Settings(device_ids, request["memory"], rate_hz=request["rate_hz"]),
            Doorway(socket.socket(fileno=os.dup(doorway.fileno())), request["secret"]),
            job_started_earlier=True,
            companion=devices.companion if devices else None,
        )
        self._doorway = doorway
        self._recording.collector.sources.in_memory = request["cells"]
        self._checkpoints = Checkpoints(self._snapshot, self._outputs)
        self._lock = threading.Lock()  # held while the recording ends
        self._has_ended = threading.Event()
        self._final: Profile | None = None

    def open_devices(self) -> str | None:
        """Waits until they are watched. Returns what is wrong with the choice, if anything."""
        if not self._mistake:
            self._has_opened_devices = True
            self._recording.guarded(self._recording.companion.start)
            self._recording.guarded(self._recording.companion.wait_for_discovery)
        return self._mistake

    def begin(self, pid: int, beginning: wire.Beginning, head_start: HeadStart) -> None:
        recording, began_s = self._recording, beginning["time_s"]
        self._doorway.close()
        _set_umask(beginning["umask"])
        links = [socket.socket(fileno=link.detach()) for link in head_start.links]
        recording.doorway.take_over(links, pid, head_start.readings)
        if head_start.has_ended:
            recording.collector.is_late = True
            recording.doorway.refuse_newcomers()
        process = RunningProcess(
            pid, beginning["parent_pid"], beginning["cpu_s"], beginning["peak_bytes"]
        )
        recording.follow_running(process, began_s, beginning["pids"])
        if self._early_devices:
            self._early_devices.follow(recording.collector.processes.job_process_of)
        if not self._has_opened_devices:
            recording.guarded(recording.companion.start)
        recording.guarded(self._checkpoints.start)
        recording.guarded(lambda: start_thread(self._give_way_in_time, "scaleprof-headroom"))

    def finish(self, ending: wire.Ending) -> wire.Answer:
        self._recording.shown_names = {file: name for file, (name, _) in ending["cells"].items()}
        try:
            profile = self._finish(ending["time_s"], ending["cpu_s"])
            profile.exit_code = ending["exit_code"]
            _set_umask(ending["umask"])
            text = self._deliver(profile, ending["screen"])
            return {"profile": pickle.dumps(public(profile)), "text": text}
        except Exception as error:
            self._checkpoints.stop()
            return {"profile": None, "text": f"scaleprof failed with {type(error).__name__}"}

    def finish_alone(self, warning: str) -> None:
        """Writes the files of a program that cannot ask for them."""
        if self._outputs:
            profile = self._finish(time.monotonic())
            profile.complete = False
            profile.warnings.append(warning)
            self._deliver(profile, screen=None)

    def _snapshot(self) -> Profile:
        return self._final or self._recording.snapshot()

    def _finish(self, ended_s: float, cpu_s: float | None = None, why: str = "") -> Profile:
        """Only the first call counts. `why` is the reason for one that comes early."""
        with self._lock:
            if self._final is None:
                self._has_ended.set()
                self._final = profile = self._recording.finish(ended_s, cpu_s)
                if why:
                    profile.complete = False
                    at = f"{profile.elapsed_s:.1f} s"
                    profile.warnings.insert(0, f"Recording stopped after {at}, since {why}.")
            return self._final

    def _give_way_in_time(self) -> None:
        """The end of the recording ends our threads in every process of the job."""
        headroom, alive = Headroom(), self._recording.collector.processes.alive
        while headroom.is_limited and not self._has_ended.wait(headroom.period_s):
            if why := headroom.shortage(len(alive)):
                self._recording.doorway.refuse_newcomers()
                load_extension().SpoolReader.leave_all()  # at once, as finishing takes a while
                self._finish(time.monotonic(), why=why)

    def _deliver(self, profile: Profile, screen: wire.Screen | None) -> str:
        """Returns what the program is to print."""
        self._checkpoints.stop()
        with contextlib.redirect_stderr(_ProgramsStderr(screen)) as stream:
            if self._outputs:
                from scaleprof._delivery import deliver_in_program

                deliver_in_program(profile, self._outputs, tables_to=None)
            if screen:
                given = os.environ.get("COLUMNS")
                if screen["columns"]:
                    os.environ.setdefault("COLUMNS", str(screen["columns"]))
                public(profile).show(stream)
                set_variables(os.environ, {"COLUMNS": given})  # the next block may be wider
        return stream.getvalue()


class _ProgramsStderr(io.StringIO):
    def __init__(self, screen: wire.Screen | None) -> None:
        super().__init__()
        self._screen = screen

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._screen["encoding"] if self._screen else "utf-8"

    def isatty(self) -> bool:
        return bool(self._screen and self._screen["is_terminal"])


def _device_ids(words: list[str] | None) -> list[str] | None:
    if not words:
        return words
    from scaleprof._devices.inventory import open_inventory

    with open_inventory() as inventory:
        return inventory.ids_to_watch(words)


def _set_umask(umask: int | None) -> None:
    if umask is not None:
        os.umask(umask)
