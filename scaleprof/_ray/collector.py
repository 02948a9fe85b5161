"""The process that records all of a job's workers on one node, and reports to the driver."""

import contextlib
import json
import os
import signal
import socket
import threading
import time

from scaleprof._model import Profile
from scaleprof._profile_json import to_json
from scaleprof._ray import door
from scaleprof._ray.mailbox import FINAL, STOP, Mailbox
from scaleprof._record.border import Border
from scaleprof._record.checkpoints import FIRST_AFTER_S, PERIOD_S
from scaleprof._record.extension import load_extension
from scaleprof._record.recording import Recording
from scaleprof._record.settings import Settings
from scaleprof._threads import start_thread

_POLL_PERIOD_S = 0.5
# It ends once it has had no worker for this long, as when the driver was killed.
_LONGEST_VACANCY_S = 10.0
_LONGEST_FAREWELL_S = 40.0


class _Collector:
    def __init__(self, job: str, node: str, gcs_address: str, settings_json: str) -> None:
        self._job = job
        self._name = f"{node}-{os.urandom(4).hex()}"
        self._gcs_address = gcs_address
        given = json.loads(settings_json)
        self._border = Border(given["include"], given["exclude"], given["script"])
        settings = Settings(**given["recording"])
        settings = settings._replace(filter_flags=load_extension().probe_filter())
        self._recording = Recording(["ray"], os.environ, self._border, settings)
        self._is_asked_to_end = False
        self._final: Profile | None = None
        self._has_ended = threading.Event()

    def run(self, listener: socket.socket) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._end(listener))
        recording = self._recording
        recording.start_collecting()
        recording.guarded(recording.companion.start)
        reporting = start_thread(lambda: self._report(listener), "scaleprof-reports")
        with listener:
            recording.guarded(lambda: self._admit_workers(listener))
        self._final = recording.finish(time.monotonic())
        self._final.warnings += [
            f"--include {pattern} matched no file that was sampled."
            for pattern in self._border.unmatched_includes()
        ]
        self._has_ended.set()
        reporting.join(_LONGEST_FAREWELL_S)

    def _end(self, listener: socket.socket) -> None:
        self._is_asked_to_end = True
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)  # which ends the wait for a worker

    def _admit_workers(self, listener: socket.socket) -> None:
        variables = self._recording.sampling_variables()
        welcome = {"collector": self._name, "launcher": variables["SCALEPROF_LAUNCHER"]}
        listener.settimeout(_POLL_PERIOD_S)
        workers: set[int] = set()
        occupied_s = time.monotonic()
        while time.monotonic() - occupied_s < _LONGEST_VACANCY_S and not self._is_asked_to_end:
            with contextlib.suppress(OSError), listener.accept()[0] as link:
                workers.add(door.peer_pid(link))
                link.send(json.dumps(welcome).encode())
            if workers := {pid for pid in workers if os.path.exists(f"/proc/{pid}")}:
                occupied_s = time.monotonic()

    def _report(self, listener: socket.socket) -> None:
        from ray._raylet import GcsClient  # here, so that no worker waits for the import

        mailbox = Mailbox(GcsClient(address=self._gcs_address), self._job)
        answered, due_s = "", time.monotonic() + FIRST_AFTER_S
        while not self._has_ended.wait(_POLL_PERIOD_S):
            with contextlib.suppress(Exception):  # the store may be back at the next try
                request = mailbox.request()
                if request == STOP:
                    self._end(listener)
                elif request != answered or time.monotonic() >= due_s:  # the node may be lost
                    profile = self._recording.snapshot()
                    mailbox.answer(self._name, request, to_json(profile), profile.restrictions)
                    answered, due_s = request, time.monotonic() + PERIOD_S
        assert self._final is not None
        mailbox.answer(self._name, FINAL, to_json(self._final), self._final.restrictions)


def main(descriptor: int, *arguments: str) -> None:
    os.chdir("/")
    _Collector(*arguments).run(socket.socket(fileno=descriptor))
