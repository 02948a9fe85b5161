"""Opens and polls each vendor on a thread of its own, and keeps the ledger of what they tell."""

import math
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from scaleprof._activity import SPAN_DELAY_S, Span
from scaleprof._devices.assignment import assigned_device
from scaleprof._devices.attribution import load_fit
from scaleprof._devices.backend import (
    FULL_POLL_PERIOD_S,
    Backend,
    BackendError,
    DeviceIdentity,
    DeviceLostError,
    GatedBackend,
    ProcessUse,
    Reading,
    ReportingBackend,
    SlicingBackend,
    vendor_of,
)
from scaleprof._devices.driver_users import DriverUsers
from scaleprof._devices.holders import in_initial_pid_namespace, is_local_process
from scaleprof._devices.inference import Inference
from scaleprof._devices.ledger import Ledger
from scaleprof._devices.ownership import Ownership
from scaleprof._devices.poller import LAST_READING_WAIT_S, Outcome, Poller
from scaleprof._devices.report import DeviceReport
from scaleprof._record import procfs
from scaleprof._threads import start_thread

_CLOSE_WAIT_S = 0.5
# Readings wait for their spans, but not for ever.
_LONGEST_SPAN_SILENCE_S = 30.0
# Three of the poller's checks. It is shorter than any gap that gets a warning.
_SHORTEST_PAUSE_S = 0.75


@dataclass(slots=True)
class _Vendor:
    backend: Backend
    rank: int
    found_ids: list[str] = field(default_factory=list)
    watched: list[DeviceIdentity] = field(default_factory=list)
    why_unwatched: str | None = None
    driver_users: DriverUsers | None = None
    opened: threading.Event = field(default_factory=threading.Event)
    closed: threading.Event = field(default_factory=threading.Event)


class Watch:
    """The companion's work where there is a vendor. Its threads pass their faults to on_fault."""

    def __init__(
        self,
        started_s: float,
        job_process_of: Callable[[int], int | None] | None,
        environment: Mapping[str, str],
        device_ids: frozenset[str] | None,
        stopping: threading.Event,
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._job_process_of = job_process_of
        self._ownership = None if job_process_of is None else Ownership(job_process_of)
        self._environment = environment
        self._device_ids = device_ids
        self._stopping = stopping
        self._on_fault = on_fault
        self._started_s = self._last_delivery_s = self._driving_known_until_s = started_s
        self._awake_s = math.inf
        self._inference = Inference(started_s, in_initial_pid_namespace(), is_local_process)
        self._ledger = self._new_ledger()
        self._lock = threading.Lock()  # guards the ledger; never held during a driver call
        self._vendors: list[_Vendor] = []
        self._is_finished = False
        self._driving_pids: set[int] | None = set()

    def start(self, backends: list[Backend], spans_so_far: list[Span]) -> None:
        self._note_own_process()
        self.add_spans(spans_so_far)
        self._vendors = [_Vendor(backend, rank) for rank, backend in enumerate(backends)]
        for vendor in self._vendors:
            start_thread(partial(self._watch, vendor), "scaleprof-vendor")

    def restart(self, started_s: float) -> None:
        with self._lock:
            self._note_own_process()
            self._started_s = self._last_delivery_s = started_s
            self._ledger = self._new_ledger()
            for vendor in self._vendors:
                self._add_devices(vendor)

    def wait_until_open(self, deadline_s: float) -> None:
        for vendor in self._vendors:
            vendor.opened.wait(deadline_s - time.monotonic())

    def watched(self) -> list[DeviceIdentity]:
        return [identity for vendor in self._vendors for identity in vendor.watched]

    def latest(self) -> dict[str, tuple[float, Reading]]:
        with self._lock:
            return self._ledger.latest()

    @property
    def may_have_devices(self) -> bool:
        return any(not vendor.opened.is_set() or vendor.watched for vendor in self._vendors)

    def is_driven_by(self, pid: int) -> bool:
        if time.monotonic() >= self._driving_known_until_s:
            self._driving_known_until_s = time.monotonic() + FULL_POLL_PERIOD_S
            with self._lock:
                self._driving_pids = self._ledger.driving_pids()
        return self._driving_pids is None or pid in self._driving_pids

    def add_spans(self, spans: list[Span]) -> None:
        with self._lock:
            self._ledger.add_spans(spans)
            # One delivery behind, so that a collector that stalled can catch up first.
            self._ledger.advance(self._last_delivery_s - SPAN_DELAY_S)
            self._last_delivery_s = time.monotonic()

    def finish(self, ended_s: float) -> None:
        """Once `stopping` is set: waits for the last readings, and closes the books."""
        deadline_s = time.monotonic() + LAST_READING_WAIT_S + _CLOSE_WAIT_S
        for vendor in self._vendors:
            if vendor.opened.is_set():
                vendor.closed.wait(deadline_s - time.monotonic())
            else:
                vendor.why_unwatched = "its driver did not answer"
                if isinstance(vendor.backend, ReportingBackend):
                    vendor.backend.close()
        with self._lock:
            self._is_finished = True
            self._ledger.finish(ended_s)

    def report(self) -> DeviceReport:
        with self._lock:
            report = self._ledger.report()
        watched_ids = {device.id for device in report.devices}
        # A vendor that nobody asked for is not missed.
        if self._device_ids is None or self._device_ids - watched_ids:
            report.warnings[:0] = [
                f"{vendor.backend.vendor} devices are not watched: {vendor.why_unwatched}."
                for vendor in self._vendors
                if vendor.why_unwatched
            ]
        return report

    def _watch(self, vendor: _Vendor) -> None:
        self._guarded(partial(self._open, vendor))
        if vendor.watched:
            self._guarded(partial(self._poll, vendor))
        vendor.opened.set()
        with suppress(Exception):
            vendor.backend.close()
        vendor.closed.set()

    def _poll(self, vendor: _Vendor) -> None:
        if self._ownership:
            start_thread(_load_fit_quietly, "scaleprof-import")
        device_ids = [identity.id for identity in vendor.watched]
        poller = Poller(vendor.backend, device_ids, self._take, self._stopping)
        poller.start()
        # On the host the lists tell all, and there are many more processes to look through.
        backend, is_contained = vendor.backend, not in_initial_pid_namespace()
        if isinstance(backend, GatedBackend) and self._job_process_of and is_contained:
            vendor.driver_users = DriverUsers(backend.driver_file_name, self._job_process_of)
        # Only now: the Python API's sampler would take a half-started thread for the program's.
        vendor.opened.set()
        on_check = partial(self._guarded, partial(self._check, vendor, poller, set(device_ids)))
        for device_id in poller.supervise(on_check):
            with self._lock:
                if self._ledger.has_device(device_id):
                    self._ledger.add_silence(device_id)

    def _check(self, vendor: _Vendor, poller: Poller, polled_ids: set[str]) -> None:
        with self._lock:
            self._note_awake()
        self._fold_readings_without_spans()
        if vendor.driver_users and (may_include_job := vendor.driver_users.look()) is not None:
            with self._lock:
                self._ledger.add_driver_use(vendor_of(vendor.found_ids[0]), may_include_job)
        if isinstance(vendor.backend, ReportingBackend):
            identities = vendor.backend.current_devices()
            if [identity.id for identity in identities] != vendor.found_ids:
                self._take_devices(vendor, identities)
                if new_ids := [each.id for each in vendor.watched if each.id not in polled_ids]:
                    polled_ids.update(new_ids)
                    poller.add(new_ids)

    def _open(self, vendor: _Vendor) -> None:
        try:
            identities = vendor.backend.open()
        except BackendError as error:
            vendor.why_unwatched = None if error.is_routine else str(error)
            return
        if isinstance(vendor.backend, SlicingBackend):
            identities = vendor.backend.narrow_to(self._environment)
        self._take_devices(vendor, identities)

    def _take_devices(self, vendor: _Vendor, identities: list[DeviceIdentity]) -> None:
        wanted: Collection[str] | None = self._device_ids
        if wanted is None:
            wanted = vendor.backend.visible_ids(self._environment) if identities else ()
        with self._lock:
            if not self._is_finished:
                vendor.found_ids = [identity.id for identity in identities]
                watched = [identity for identity in identities if identity.id in wanted]
                for gone_id in {each.id for each in vendor.watched} - {each.id for each in watched}:
                    self._ledger.remove_device(gone_id)
                    if self._device_ids is not None:
                        self._ledger.add_absence(gone_id, time.monotonic())
                vendor.watched = watched
                self._add_devices(vendor)

    def _new_ledger(self) -> Ledger:
        return Ledger(
            self._started_s,
            pids_are_comparable=in_initial_pid_namespace(),
            assigned_device=self._assigned_device,
            inference=self._inference,
            has_job=self._ownership is not None,
        )

    def _note_own_process(self) -> None:
        if self._job_process_of and self._job_process_of(os.getpid()):
            self._inference.job_started_earlier = True

    def _note_awake(self) -> None:
        """Tells a silent device from a stop of our own: Ctrl-Z, or a call that keeps the GIL."""
        now_s = time.monotonic()
        if now_s - self._awake_s > _SHORTEST_PAUSE_S:
            self._ledger.add_pause(self._awake_s, now_s)
        self._awake_s = now_s

    def _add_devices(self, vendor: _Vendor) -> None:
        for identity in vendor.watched:
            if not self._ledger.has_device(identity.id):
                self._ledger.add_device(identity, vendor.backend.poll_period_s, vendor.rank)
                if isinstance(vendor.backend, ReportingBackend):
                    self._add_earlier_readings(identity.id, vendor.backend)

    def _add_earlier_readings(self, device_id: str, backend: ReportingBackend) -> None:
        self._ledger.add_nothing_new(device_id)
        for reading in backend.earlier_readings(device_id):
            if reading.arrived_s and reading.arrived_s > self._started_s:
                self._ledger.add_reading(device_id, reading.arrived_s, reading)

    def _take(self, device_id: str, time_s: float, outcome: Outcome) -> None:
        try:
            job_pids = self._job_pids(outcome, time_s) if isinstance(outcome, Reading) else None
            is_unlisted = self._is_unlisted(outcome, time_s)
            with self._lock:
                if self._is_finished or time_s <= self._started_s:
                    return
                if not self._ledger.has_device(device_id):
                    return
                self._note_awake()
                if is_unlisted is not None:
                    self._ledger.add_unlisted(device_id, time_s, is_unlisted)
                if outcome is None:
                    self._ledger.add_nothing_new(device_id)
                elif isinstance(outcome, Reading):
                    self._ledger.add_reading(device_id, time_s, outcome, job_pids)
                else:
                    cause = str(outcome) if isinstance(outcome, DeviceLostError) else repr(outcome)
                    self._ledger.add_loss(device_id, time_s, cause)
        except Exception as error:
            self._on_fault(error)

    def _job_pids(self, reading: Reading, time_s: float) -> dict[int, int | None] | None:
        if reading.processes is None or self._ownership is None:
            return None
        job_pids = self._ownership.job_pids(reading.processes, time_s)
        # A process of the job that has just ended can no longer be told from another tenant.
        if self._stopping.is_set() and set(job_pids.values()) == {None}:
            return None
        return job_pids

    def _is_unlisted(self, outcome: Outcome, time_s: float) -> bool | None:
        """Whether the job may use the device without being listed, if the backend can tell."""
        pids = outcome.unlisted_pids if isinstance(outcome, Reading) else None
        if pids is None or self._ownership is None:
            return None
        uses = tuple(ProcessUse(pid=pid, own_pid=pid) for pid in pids)
        return any(self._ownership.job_pids(uses, time_s).values())

    def _assigned_device(self, pid: int) -> str | None:
        vendor = next((vendor for vendor in self._vendors if vendor.watched), None)
        if vendor is None:
            return None
        return assigned_device(procfs.environment(pid) or {}, vendor.backend, vendor.found_ids)

    def _fold_readings_without_spans(self) -> None:
        with self._lock:
            self._ledger.advance(time.monotonic() - _LONGEST_SPAN_SILENCE_S)

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            self._on_fault(error)


def _load_fit_quietly() -> None:
    with suppress(Exception):  # the fit's first use reports it
        load_fit()
