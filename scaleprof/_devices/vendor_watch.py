"""Enters what one vendor's helper process tells into the ledger."""

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from scaleprof._devices.attribution import load_fit
from scaleprof._devices.backend import DeviceIdentity, ProcessUse, Reading, vendor_of
from scaleprof._devices.driver_users import DriverUsers
from scaleprof._devices.holders import in_initial_pid_namespace, is_local_process
from scaleprof._devices.inference import Inference
from scaleprof._devices.ledger import Ledger
from scaleprof._devices.messages import CHECK_PERIOD_S, Discovery, unpack
from scaleprof._devices.ownership import Ownership
from scaleprof._devices.supervisor import Outcome, Supervisor
from scaleprof._devices.vendors import Vendor
from scaleprof._threads import start_thread

# Readings wait for their spans, but not for ever.
_LONGEST_SPAN_SILENCE_S = 30.0
# It is shorter than any gap that gets a warning.
SHORTEST_PAUSE_S = 3 * CHECK_PERIOD_S


class Books:
    """What the vendors' threads share. The lock guards it, and is never held during a wait."""

    def __init__(
        self,
        started_s: float,
        job_process_of: Callable[[int], int | None] | None,
        assigned_device: Callable[[int], str | None],
        job_started_earlier: bool,
    ) -> None:
        self.lock = threading.Lock()
        self.job_process_of = job_process_of
        self.ownership = None if job_process_of is None else Ownership(job_process_of)
        self.is_stopping = self.is_finished = False
        self._assigned_device = assigned_device
        self._inference = Inference(started_s, in_initial_pid_namespace(), is_local_process)
        self._inference.job_started_earlier = job_started_earlier
        self._awake_s = math.inf
        self.begin(started_s)

    def begin(self, started_s: float) -> None:
        self.started_s = started_s
        self.ledger = Ledger(
            started_s,
            pids_are_comparable=in_initial_pid_namespace(),
            assigned_device=self._assigned_device,
            inference=self._inference,
            has_job=self.ownership is not None,
        )

    def note_awake(self) -> None:
        """Tells a silent device from a stop of our own: Ctrl-Z, or a call that keeps the GIL."""
        now_s = time.monotonic()
        if now_s - self._awake_s > SHORTEST_PAUSE_S:
            self.ledger.add_pause(self._awake_s, now_s)
        self._awake_s = now_s


class VendorWatch:
    """Enters what one vendor's supervisor hands on. Its own faults go to on_fault."""

    def __init__(
        self,
        vendor: Vendor,
        rank: int,
        books: Books,
        environment: Mapping[str, str],
        device_ids: frozenset[str] | None,
        on_fault: Callable[[Exception], None],
    ) -> None:
        self.vendor = vendor
        self.supervisor = Supervisor(vendor, environment, self)
        self.discovery: Discovery | None = None
        self.watched: list[DeviceIdentity] = []
        self.why_unwatched: str | None = None
        self.closing_fault: str | None = None
        self.has_answered = threading.Event()  # with devices, without any, or with a fault
        self.is_over = threading.Event()
        self._rank = rank
        self._books = books
        self._environment = environment
        self._device_ids = device_ids
        self._on_fault = on_fault
        self._loss: str | None = None  # why no helper is reading, since the last fault
        self._is_prepared = False
        self._driver_users: DriverUsers | None = None

    def run(self) -> None:
        try:
            self.supervisor.run()
        except Exception as error:
            self._on_fault(error)
        finally:
            self.has_answered.set()
            self.is_over.set()

    def add_devices(self) -> None:
        """With the lock: gives each watched device an account, if it has none."""
        books, discovery = self._books, self.discovery
        for identity in self.watched:
            if discovery is None or books.ledger.has_device(identity.id):
                continue
            books.ledger.add_device(identity, discovery.poll_period_s, self._rank)
            if self._loss:
                books.ledger.add_loss(identity.id, books.started_s, self._loss)
            if discovery.earlier_readings is not None:
                books.ledger.add_nothing_new(identity.id)
                for reading in map(unpack, discovery.earlier_readings.pop(identity.id, ())):
                    if reading.arrived_s and reading.arrived_s > books.started_s:
                        books.ledger.add_reading(identity.id, reading.arrived_s, reading)

    def take_devices(self, discovery: Discovery, gone_ids: set[str]) -> list[str]:
        books = self._books
        wanted: Collection[str] | None = self._device_ids
        if wanted is None:
            wanted = discovery.visibility.visible_ids(self._environment)
        found = {each.id: each for each in discovery.identities if each.id in wanted}
        with books.lock:
            if books.is_finished:
                return []
            for gone_id in gone_ids.intersection(each.id for each in self.watched):
                books.ledger.remove_device(gone_id)
            # A device that a new helper does not find keeps what was read of it.
            kept = {each.id: each for each in self.watched if each.id not in gone_ids}
            self.discovery, self.why_unwatched = discovery, None
            self.watched = list((found | kept | found).values())
            self.add_devices()
            self._loss = None
            for chosen_id in sorted(self._device_ids or ()):
                is_own = vendor_of(chosen_id) == self.vendor.prefix
                if is_own and not books.ledger.has_device(chosen_id):
                    books.ledger.add_absence(chosen_id, time.monotonic())
        self.has_answered.set()
        return list(found)

    def take_absence(self, reason: str | None) -> None:
        self.why_unwatched = reason or self.why_unwatched

    def take_outcome(self, device_id: str, time_s: float, outcome: Outcome) -> None:
        books = self._books
        try:
            job_pids = is_unlisted = None
            if isinstance(outcome, Reading) and books.ownership:
                job_pids = self._job_pids(books.ownership, outcome, time_s)
                is_unlisted = _is_unlisted(books.ownership, outcome, time_s)
            with books.lock:
                ledger = books.ledger
                if books.is_finished or time_s <= books.started_s:
                    return
                if not ledger.has_device(device_id):
                    return
                if is_unlisted is not None:
                    ledger.add_unlisted(device_id, time_s, is_unlisted)
                if outcome is None:
                    ledger.add_nothing_new(device_id)
                elif isinstance(outcome, Reading):
                    ledger.add_reading(device_id, time_s, outcome, job_pids)
                else:
                    ledger.add_loss(device_id, time_s, outcome)
        except Exception as error:
            self._on_fault(error)

    def take_silence(self, device_ids: list[str] | None) -> None:
        with self._books.lock:
            for identity in self.watched:
                if device_ids is None or identity.id in device_ids:
                    self._books.ledger.add_silence(identity.id)

    def take_fault(self, fault: str, has_cost_readings: bool) -> None:
        if not has_cost_readings:
            self.closing_fault = fault
            return
        with self._books.lock:
            self.why_unwatched, self._loss = f"its driver {fault}", f"the driver {fault}"
            if not self._books.is_finished:
                for identity in self.watched:
                    self._books.ledger.add_loss(identity.id, time.monotonic(), self._loss)
        self.has_answered.set()

    def note_awake(self) -> None:
        with self._books.lock:
            self._books.note_awake()

    def check(self) -> None:
        try:
            if self.watched and not self._is_prepared:
                self._prepare_for_lines()
            may_include_job = self._driver_users.look() if self._driver_users else None
            with self._books.lock:
                ledger = self._books.ledger
                if not self._books.is_finished:
                    ledger.advance(time.monotonic() - _LONGEST_SPAN_SILENCE_S)
                    if may_include_job is not None:
                        ledger.add_driver_use(self.vendor.prefix, may_include_job)
        except Exception as error:
            self._on_fault(error)

    def warning(self) -> str | None:
        name = self.vendor.name
        if self.closing_fault:
            return f"The {name} driver {self.closing_fault} after its last reading."
        if self.why_unwatched and not self.watched:
            return f"{name} devices are not watched: {self.why_unwatched}."
        return None

    def _prepare_for_lines(self) -> None:
        """Only once the first readings have been asked for, since it would hold them up."""
        self._is_prepared, discovery = True, self.discovery
        if discovery is None or (job_process_of := self._books.job_process_of) is None:
            return
        # On the host the lists tell all, and there are many more processes to look through.
        file_name, helper_pid = discovery.driver_file_name, self.supervisor.helper_pid
        if file_name and helper_pid and not in_initial_pid_namespace():
            self._driver_users = DriverUsers(file_name, job_process_of, helper_pid)
        with suppress(RuntimeError):  # no thread can be started
            start_thread(_load_fit_quietly, "scaleprof-import")

    def _job_pids(
        self, ownership: Ownership, reading: Reading, time_s: float
    ) -> dict[int, int | None] | None:
        if reading.processes is None:
            return None
        job_pids = ownership.job_pids(reading.processes, time_s)
        # A process of the job that has just ended can no longer be told from another tenant.
        if self._books.is_stopping and set(job_pids.values()) == {None}:
            return None
        return job_pids


def _is_unlisted(ownership: Ownership, reading: Reading, time_s: float) -> bool | None:
    """Whether the job may use the device without being listed, if the backend can tell."""
    if reading.unlisted_pids is None:
        return None
    uses = tuple(ProcessUse(pid=pid, own_pid=pid) for pid in reading.unlisted_pids)
    return any(ownership.job_pids(uses, time_s).values())


def _load_fit_quietly() -> None:
    with suppress(Exception):  # the fit's first use reports it
        load_fit()
