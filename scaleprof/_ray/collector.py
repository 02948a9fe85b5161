"""The process that records all of a job's workers on one node, and reports to the driver."""

import contextlib
import json
import os
import socket
import sys
import threading
import time

from scaleprof._errors import UsageError
from scaleprof._model import Profile
from scaleprof._profile_json import to_json
from scaleprof._ray import door
from scaleprof._ray.mailbox import FINAL, STOP, Mailbox
from scaleprof._record.checkpoints import FIRST_AFTER_S, PERIOD_S
from scaleprof._record.extension import load_extension
from scaleprof._record.settings import Settings

_POLL_PERIOD_S = 0.5
# It ends once it has had no worker for this long, as when the driver was killed.
_LONGEST_VACANCY_S = 10.0
_LONGEST_FAREWELL_S = 40.0

# A launcher records for as long as its program runs. This one tells how to join, and waits.
_PLACEHOLDER = ["/bin/sh", "-c", 'printf "%s\\n" "$SCALEPROF_LAUNCHER" "$PYTHONPATH"; read -r _']


class _Collector:
    def __init__(
        self, listener: socket.socket, job: str, node: str, gcs_address: str, settings_json: str
    ) -> None:
        load_extension()  # says why, where the modules below would fail to import

        from scaleprof._record.border import Border
        from scaleprof._record.launcher import Launcher

        self._listener = listener
        self._job = job
        self._name = f"{node}-{os.urandom(4).hex()}"
        self._gcs_address = gcs_address
        self._placeholder, its_end = socket.socketpair()
        with its_end:
            for descriptor in (0, 1):
                os.dup2(its_end.fileno(), descriptor)
        settings = json.loads(settings_json)
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        border = Border(settings["include"], settings["exclude"], settings["script"])
        recording = Settings(**settings["recording"])
        self._launcher = Launcher(_PLACEHOLDER, environment, border, recording)
        self._final: Profile | None = None
        self._has_ended = threading.Event()
        self._reporting = threading.Thread(target=self._report, daemon=True)

    def run(self) -> None:
        def start_threads() -> None:
            threading.Thread(target=self._admit_workers, daemon=True).start()
            self._reporting.start()

        self._final = self._launcher.run(stdout_to_stderr=False, when_started=start_threads)
        self._has_ended.set()
        self._reporting.join(_LONGEST_FAREWELL_S)

    def _end(self) -> None:
        self._placeholder.sendall(b"\n")

    def _admit_workers(self) -> None:
        try:
            with self._listener, self._placeholder.makefile("rb") as told:
                launcher, bootstrap = (os.fsdecode(told.readline().rstrip(b"\n")) for _ in "12")
                welcome = {"collector": self._name, "launcher": launcher, "bootstrap": bootstrap}
                self._serve(json.dumps(welcome).encode())
        finally:
            self._end()

    def _serve(self, welcome: bytes) -> None:
        self._listener.settimeout(_POLL_PERIOD_S)
        workers: set[int] = set()
        occupied_s = time.monotonic()
        while time.monotonic() - occupied_s < _LONGEST_VACANCY_S and not self._has_ended.is_set():
            with contextlib.suppress(OSError), self._listener.accept()[0] as link:
                workers.add(door.peer_pid(link))
                link.send(welcome)
            if workers := {pid for pid in workers if os.path.exists(f"/proc/{pid}")}:
                occupied_s = time.monotonic()

    def _report(self) -> None:
        from ray._raylet import GcsClient  # here, so that no worker waits for the import

        mailbox = Mailbox(GcsClient(address=self._gcs_address), self._job)
        answered, due_s = "", time.monotonic() + FIRST_AFTER_S
        while not self._has_ended.wait(_POLL_PERIOD_S):
            with contextlib.suppress(Exception):  # the store may be back at the next try
                request = mailbox.request()
                if request == STOP:
                    self._end()
                elif request != answered or time.monotonic() >= due_s:  # the node may be lost
                    profile = self._launcher.snapshot()
                    mailbox.answer(self._name, request, to_json(profile), profile.restrictions)
                    answered, due_s = request, time.monotonic() + PERIOD_S
        assert self._final is not None
        mailbox.answer(self._name, FINAL, to_json(self._final), self._final.restrictions)


def main() -> None:
    descriptor, *arguments = sys.argv[1:]
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    try:
        _Collector(listener, *arguments).run()
    except UsageError as error:
        listener.settimeout(_LONGEST_VACANCY_S)
        while True:  # until no worker has come for that long
            with listener.accept()[0] as link:
                link.send(json.dumps({"refusal": str(error)}).encode())


if __name__ == "__main__":
    try:
        main()
    finally:
        os._exit(0)  # Ray's client can hold up the exit once the cluster has gone
