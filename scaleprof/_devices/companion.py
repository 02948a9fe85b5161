"""The thread that polls the devices while the program runs."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from scaleprof._activity import SPAN_DELAY_S, Span
from scaleprof._devices.backend import (
    FULL_POLL_PERIOD_S,
    POLL_PERIOD_S,
    Backend,
    BackendError,
    DeviceLostError,
    Reading,
)
from scaleprof._devices.holders import in_initial_pid_namespace
from scaleprof._devices.ledger import DeviceReport, Ledger

__all__ = ["Companion", "DeviceReport"]

# A driver that is not kept loaded takes seconds to start.
DISCOVERY_WAIT_S = 5.0
LAST_READING_WAIT_S = 1.5
# At first every poll is full, or a short job could come and go between two process lists.
_CLOSELY_WATCHED_S = 1.0
# Readings wait for their spans, but not for ever.
_LONGEST_SPAN_SILENCE_S = 30.0


def installed_backends() -> list[Backend]:
    # Imported here, so that the program does not wait for the vendors' libraries to load.
    from scaleprof._devices.nvidia import NvidiaBackend

    return [NvidiaBackend()]


class Companion:
    """Watches the devices for one run. Its faults become warnings, never exceptions.

    Times are time.monotonic() seconds. job_process_of(pid) gives the process of the job
    whose lines answer for that pid, or None if the pid is not the job's.
    """

    def __init__(
        self,
        started_s: float,
        job_process_of: Callable[[int], int | None],
        make_backends: Callable[[], list[Backend]] = installed_backends,
    ) -> None:
        self._started_s = started_s
        self._job_process_of = job_process_of
        self._make_backends = make_backends
        self._ledger = Ledger(started_s, pids_are_comparable=in_initial_pid_namespace())
        self._lock = threading.RLock()  # guards the ledger; never held during a driver call
        self._thread = threading.Thread(target=self._run, name="scaleprof-devices", daemon=True)
        self._discovered = threading.Event()
        self._stopping = threading.Event()
        self._backend_by_device: dict[str, Backend] = {}
        self._device_being_read: str | None = None
        self._last_delivery_s = started_s

    def start(self) -> None:
        with self._faults_as_warnings():
            self._thread.start()

    @property
    def wants_spans(self) -> bool:
        return not self._discovered.is_set() or bool(self._backend_by_device)

    def add_spans(self, spans: list[Span]) -> None:
        with self._faults_as_warnings(), self._lock:
            self._ledger.add_spans(spans)
            # One delivery behind, so that a collector that stalled can catch up first.
            self._ledger.advance(self._last_delivery_s - SPAN_DELAY_S)
            self._last_delivery_s = time.monotonic()

    def stop(self, ended_s: float) -> None:
        """Takes a last reading and closes the books. All spans must have been added."""
        with self._faults_as_warnings():
            self._stopping.set()
            if self._thread.is_alive():
                self._wait_for_last_reading()
            with self._lock:
                self._ledger.finish(ended_s)

    def report(self) -> DeviceReport:
        """The figures so far. Before stop(), those of the lines are a few seconds behind."""
        try:
            with self._lock:
                return self._ledger.report()
        except Exception as error:
            return DeviceReport(warnings=[_fault_warning(error)])

    def _wait_for_last_reading(self) -> None:
        if not self._discovered.wait(DISCOVERY_WAIT_S):
            self._warn("drivers", "hung", "A device driver did not answer; devices may be missing.")
            return
        self._thread.join(LAST_READING_WAIT_S)
        if device_id := self._device_being_read:
            warning = f"{device_id} stopped answering; device figures leave out the time after."
            self._warn(device_id, "unreachable", warning)

    def _run(self) -> None:
        backends: list[Backend] = []
        with self._faults_as_warnings():
            backends = self._make_backends()
        for backend in backends:
            with self._faults_as_warnings():
                self._discover(backend)
        self._discovered.set()
        if self._backend_by_device:
            with self._faults_as_warnings():
                self._poll_until_stopped()
        for backend in backends:
            with suppress(Exception):
                backend.close()

    def _discover(self, backend: Backend) -> None:
        try:
            identities = backend.open()
        except BackendError as error:
            self._warn(type(backend).__name__, "unusable", str(error))
            return
        with self._lock:
            for identity in identities:
                self._ledger.add_device(identity)
                self._backend_by_device[identity.id] = backend

    def _poll_until_stopped(self) -> None:
        last_full_s = -math.inf
        while not self._stopping.is_set():
            now_s = time.monotonic()
            is_young = now_s - self._started_s < _CLOSELY_WATCHED_S
            full = is_young or now_s - last_full_s >= FULL_POLL_PERIOD_S
            self._poll(full=full)
            if full:
                last_full_s = now_s
                with self._lock:
                    self._ledger.advance(now_s - _LONGEST_SPAN_SILENCE_S)
            # However slow the driver is, it gets a rest between polls.
            self._stopping.wait(max(now_s + POLL_PERIOD_S - time.monotonic(), POLL_PERIOD_S / 2))
        self._poll(full=True)

    def _poll(self, *, full: bool) -> None:
        for device_id in self._backend_by_device:
            with self._faults_as_warnings():
                reading = self._read(device_id, full=full)
                time_s = time.monotonic()
                with self._lock:
                    self._ledger.add_reading(device_id, time_s, reading)
                if reading.pids is not None:
                    self._add_listing(device_id, time_s, reading.pids)

    def _add_listing(self, device_id: str, time_s: float, pids: frozenset[int]) -> None:
        job_pids = {pid: self._job_process_of(pid) for pid in pids}
        # A process of the job that has just ended can no longer be told from another tenant.
        if self._stopping.is_set() and set(job_pids.values()) == {None}:
            return
        with self._lock:
            self._ledger.add_listing(device_id, time_s, job_pids)

    def _read(self, device_id: str, *, full: bool) -> Reading:
        self._device_being_read = device_id
        try:
            return self._backend_by_device[device_id].read(device_id, full=full)
        except DeviceLostError:
            at_s = time.monotonic() - self._started_s
            warning = f"{device_id} was lost at {at_s:.1f} s; its figures leave out the gap."
            self._warn(device_id, "unreachable", warning)
            return Reading()
        finally:
            self._device_being_read = None

    def _warn(self, source: str, kind: str, warning: str) -> None:
        with self._lock:
            self._ledger.warn_once((source, kind), warning)

    @contextmanager
    def _faults_as_warnings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn("companion", "fault", _fault_warning(error))


def _fault_warning(error: Exception) -> str:
    return f"Device figures may be incomplete: watching the devices failed with {error!r}."
