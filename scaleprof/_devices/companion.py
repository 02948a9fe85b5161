"""Watches the devices while the program runs, and loads the code for it only if any may exist."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from scaleprof._activity import Span
from scaleprof._devices.report import DeviceReport
from scaleprof._devices.vendors import installed_vendors
from scaleprof._threads import start_thread

if TYPE_CHECKING:
    from scaleprof._devices.backend import DeviceIdentity, Reading
    from scaleprof._devices.watch import Watch

# From the start of the run. A driver that is not kept loaded takes seconds to start.
DISCOVERY_WAIT_S = 5.0


class Companion:
    """Watches the devices for one run. Its faults become a warning, never an exception.

    Times are time.monotonic() seconds. job_process_of(pid) gives the process of the job
    whose lines answer for that pid, or None if the pid is not the job's; without it there is
    no job. It watches device_ids, or else what a program with the environment can see.
    Drivers are loaded only in helper processes, one for each vendor.
    """

    def __init__(
        self,
        started_s: float,
        job_process_of: Callable[[int], int | None] | None,
        *,
        environment: Mapping[str, str],
        device_ids: Collection[str] | None = None,
        job_started_earlier: bool = False,
    ) -> None:
        self._started_s = self._discovery_deadline_s = started_s
        self._job_process_of = job_process_of
        self._environment = dict(environment)
        self._device_ids = None if device_ids is None else frozenset(device_ids)
        self._job_started_earlier = job_started_earlier
        self._watch: Watch | None = None
        self._early_spans: list[Span] = []
        self._lock = threading.Lock()  # guards the handover to the watch
        self._has_looked = threading.Event()
        self._faults: list[str] = []

    def start(self) -> None:
        self._discovery_deadline_s = time.monotonic() + DISCOVERY_WAIT_S
        if self._device_ids is None or self._device_ids:
            with self._faults_as_warning():
                start_thread(self._look_for_vendors, "scaleprof-devices")
                return
        self._has_looked.set()

    def restart(self, started_s: float) -> None:
        """Forgets the readings and spans so far, unless it counts from that time already."""
        if started_s == self._started_s:
            return
        with self._faults_as_warning(), self._lock:
            self._started_s, self._early_spans = started_s, []
            if self._watch:
                self._watch.restart(started_s)

    def wait_for_discovery(self) -> list[DeviceIdentity]:
        """The watched devices, less those of a vendor that takes too long to open."""
        self._has_looked.wait(self._discovery_deadline_s - time.monotonic())
        if self._watch:
            self._watch.wait_until_open(self._discovery_deadline_s)
        return self.watched()

    def watched(self) -> list[DeviceIdentity]:
        """The watched devices of the vendors that have opened so far."""
        return self._watch.watched() if self._watch else []

    def latest(self) -> dict[str, tuple[float, Reading]]:
        """Each device's newest reading and its time. That of a lost device is empty."""
        return self._watch.latest() if self._watch else {}

    @property
    def wants_spans(self) -> bool:
        return not self._has_looked.is_set() or bool(self._watch and self._watch.may_have_devices)

    def is_driven_by(self, pid: int) -> bool:
        """Whether the process may hold a device that has been busy."""
        return bool(self._watch and self._watch.is_driven_by(pid))

    def add_spans(self, spans: list[Span]) -> None:
        with self._faults_as_warning(), self._lock:
            if self._watch:
                self._watch.add_spans(spans)
            elif time.monotonic() < self._discovery_deadline_s:
                self._early_spans += spans

    def stop(self, ended_s: float) -> None:
        """Takes a last reading and closes the books. All spans must have been added."""
        with self._faults_as_warning():
            self._has_looked.wait(self._discovery_deadline_s - time.monotonic())
            if self._watch:
                self._watch.ask_for_last_readings()
                self._watch.wait_until_open(self._discovery_deadline_s)
                self._watch.finish(ended_s)

    def report(self) -> DeviceReport:
        """The figures so far. Before stop(), those of the lines may be 30 s behind."""
        report = DeviceReport([], {}, [])
        with self._faults_as_warning():
            if self._watch:
                report = self._watch.report()
        report.warnings[:0] = self._faults
        return report

    def _look_for_vendors(self) -> None:
        with self._faults_as_warning():
            if vendors := installed_vendors(self._device_ids):
                from scaleprof._devices.watch import Watch

                with self._lock:
                    self._watch = Watch(
                        vendors,
                        self._started_s,
                        self._job_process_of,
                        self._environment,
                        self._device_ids,
                        self._job_started_earlier,
                        self._warn_of_fault,
                    )
                    self._watch.start(self._early_spans)
        self._early_spans = []
        self._has_looked.set()

    def _warn_of_fault(self, error: Exception) -> None:
        self._faults = self._faults or [
            f"Device figures may be incomplete: watching the devices failed with {error!r}."
        ]

    @contextmanager
    def _faults_as_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn_of_fault(error)
