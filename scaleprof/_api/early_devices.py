"""Starts to watch a running block's devices before the rest of its collector is imported."""

import importlib
import os
import threading
from collections.abc import Callable

from scaleprof._devices.companion import Companion
from scaleprof._devices.vendors import installed_vendors


class EarlyDevices:
    def __init__(self, began_s: float) -> None:
        self._job_process_of: Callable[[int], int | None]
        self._has_job = threading.Event()
        self.companion = Companion(
            began_s, self._wait_and_look_up, environment=os.environ, job_started_earlier=True
        )
        if installed_vendors():  # on the companion's thread, it would take turns with the rest
            importlib.import_module("scaleprof._devices.watch")
        self.companion.start()

    def follow(self, job_process_of: Callable[[int], int | None]) -> None:
        """Until this is called, readings wait in the helpers' pipes with their own times."""
        self._job_process_of = job_process_of
        self._has_job.set()

    def _wait_and_look_up(self, pid: int) -> int | None:
        self._has_job.wait()
        return self._job_process_of(pid)
