"""Keeps the ledger of what the vendors' helper processes tell, so that no crash can lose it."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from scaleprof._activity import SPAN_DELAY_S, Span
from scaleprof._devices.assignment import assigned_device
from scaleprof._devices.backend import FULL_POLL_PERIOD_S, DeviceIdentity, Reading
from scaleprof._devices.helper import NO_ANSWER
from scaleprof._devices.report import DeviceReport
from scaleprof._devices.supervisor import LONGEST_STOP_S
from scaleprof._devices.vendor_watch import SHORTEST_PAUSE_S, Books, VendorWatch
from scaleprof._devices.vendors import Vendor
from scaleprof._record import procfs
from scaleprof._threads import start_thread

# For a helper that gives no last reading to be killed and reaped.
_LONGEST_ENDING_S = 1.0


class Watch:
    """The companion's work where there is a vendor."""

    def __init__(
        self,
        vendors: list[Vendor],
        started_s: float,
        job_process_of: Callable[[int], int | None] | None,
        environment: Mapping[str, str],
        device_ids: frozenset[str] | None,
        job_started_earlier: bool,
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._device_ids = device_ids
        self._books = Books(
            started_s,
            job_process_of and partial(self._unless_a_helper, job_process_of),
            self._assigned_device,
            job_started_earlier,
        )
        self._vendors = [
            VendorWatch(vendor, rank, self._books, environment, device_ids, on_fault)
            for rank, vendor in enumerate(vendors)
        ]
        self._last_delivery_s = self._driving_known_until_s = started_s
        self._driving_pids: set[int] | None = set()

    def start(self, spans_so_far: list[Span]) -> None:
        self.add_spans(spans_so_far)
        for vendor in self._vendors:
            try:
                start_thread(vendor.run, "scaleprof-vendor")
            except RuntimeError as error:
                vendor.take_fault(f"could not be given a thread ({error})", has_cost_readings=True)
                vendor.is_over.set()

    def restart(self, started_s: float) -> None:
        with self._books.lock:
            self._last_delivery_s = started_s
            self._books.begin(started_s)
            for vendor in self._vendors:
                vendor.add_devices()

    def wait_until_open(self, deadline_s: float) -> None:
        for vendor in self._vendors:
            vendor.has_answered.wait(deadline_s - time.monotonic())

    def watched(self) -> list[DeviceIdentity]:
        return [identity for vendor in self._vendors for identity in vendor.watched]

    def latest(self) -> dict[str, tuple[float, Reading]]:
        self._catch_up()
        with self._books.lock:
            return self._books.ledger.latest()

    @property
    def may_have_devices(self) -> bool:
        return any(vendor.watched or not vendor.is_over.is_set() for vendor in self._vendors)

    def is_driven_by(self, pid: int) -> bool:
        if time.monotonic() >= self._driving_known_until_s:
            self._driving_known_until_s = time.monotonic() + FULL_POLL_PERIOD_S
            with self._books.lock:
                self._driving_pids = self._books.ledger.driving_pids()
        return self._driving_pids is None or pid in self._driving_pids

    def add_spans(self, spans: list[Span]) -> None:
        self._catch_up(SHORTEST_PAUSE_S)  # after a pause, readings must not come too late
        with self._books.lock:
            self._books.ledger.add_spans(spans)
            # One delivery behind, so that a collector that stalled can catch up first.
            self._books.ledger.advance(self._last_delivery_s - SPAN_DELAY_S)
            self._last_delivery_s = time.monotonic()

    def ask_for_last_readings(self) -> None:
        self._catch_up()
        self._books.is_stopping = True
        for vendor in self._vendors:
            vendor.supervisor.stop()

    def finish(self, ended_s: float) -> None:
        """Waits for the last readings and for the helpers' end, and closes the books."""
        for vendor in self._vendors:
            if not vendor.has_answered.is_set():
                vendor.why_unwatched = f"its driver {NO_ANSWER}"
            vendor.supervisor.abandon()
        deadline_s = time.monotonic() + LONGEST_STOP_S + _LONGEST_ENDING_S
        for vendor in self._vendors:
            vendor.is_over.wait(deadline_s - time.monotonic())
        with self._books.lock:
            self._books.is_finished = True
            self._books.ledger.finish(ended_s)

    def report(self) -> DeviceReport:
        self._catch_up()
        with self._books.lock:
            report = self._books.ledger.report(time.monotonic())
        # A vendor that nobody asked for is not missed.
        is_missed = self._device_ids is None or self._device_ids - {d.id for d in report.devices}
        report.warnings[:0] = [
            warning
            for vendor in self._vendors
            if (is_missed or vendor.watched) and (warning := vendor.warning())
        ]
        return report

    def _catch_up(self, older_than_s: float = 0.0) -> None:
        for vendor in self._vendors:
            vendor.supervisor.catch_up(older_than_s)

    def _unless_a_helper(self, job_process_of: Callable[[int], int | None], pid: int) -> int | None:
        """Its owner may descend from the job, as the Python API's collector does."""
        is_helper = any(vendor.supervisor.helper_pid == pid for vendor in self._vendors)
        return None if is_helper else job_process_of(pid)

    def _assigned_device(self, pid: int) -> str | None:
        discovery = next((vendor.discovery for vendor in self._vendors if vendor.watched), None)
        if discovery is None:
            return None
        device_ids = [identity.id for identity in discovery.identities]
        return assigned_device(procfs.environment(pid) or {}, discovery.visibility, device_ids)
