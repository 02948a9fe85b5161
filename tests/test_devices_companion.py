"""The companion keeps a device's faults away from its caller and from the other devices."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from helpers import wait_until

from scaleprof._devices import companion as companion_module
from scaleprof._devices import poller, supervisor
from scaleprof._devices.backend import (
    BackendError,
    DeviceIdentity,
    DeviceLostError,
    ProcessUse,
    Reading,
    Visibility,
)
from scaleprof._devices.companion import Companion
from scaleprof._devices.helper import Helper
from scaleprof._devices.notices import compact_ids
from scaleprof._devices.reader import Channel, Reader
from scaleprof._devices.vendors import Vendor
from scaleprof._threads import start_thread

OUR_PROCESS = ProcessUse(pid=7, memory_bytes=100, utilization_pct=20)


class Steady:
    poll_period_s = 0.01

    def __init__(self, vendor="test", count=2, process=OUR_PROCESS, on_open=None, on_read=None):
        self.vendor = vendor
        self.ids = [f"{vendor}:{index}" for index in range(count)]
        self.reads = Counter()
        self.readers = {}
        self.is_closed = False
        self._process, self._on_open, self._on_read = process, on_open, on_read

    def open(self):
        if self._on_open:
            self._on_open()
        return [DeviceIdentity(id=device_id) for device_id in self.ids]

    def read(self, device_id, *, full):
        self.readers[device_id] = threading.current_thread()
        if self._on_read:
            self._on_read(device_id)
        self.reads[device_id] += 1
        return Reading(
            utilization_pct=25,
            power_w=-1 if self.vendor == "odd" else 10,
            voltage_v=0.8 if full else None,
            processes=(self._process,) if full else None,
        )

    def visibility(self):
        return Visibility(functools.partial(all_but_hidden, self.ids), None)

    def close(self):
        self.is_closed = True


def all_but_hidden(ids, environment):
    return set(ids) - {environment.get("HIDDEN")}


class HelperInAThread(Helper):
    """So that a test can reach into the backend. test_driver_faults.py has real processes."""

    def _start(self, vendor):
        self._socket, far_socket = socket.socketpair()
        self._socket.settimeout(0.05)
        self._pipe, far_pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        self.pid = -1

        def serve():
            with contextlib.suppress(OSError):
                channel = Channel(far_socket.detach(), far_pipe)
                Reader(vendor.backend, channel, lambda: False).run()
                self._has_ended = True

        threading.Thread(target=serve, daemon=True).start()

    def has_ended(self):
        return self._has_ended

    def close(self):
        self._has_ended = True
        self._socket.close()


BACKENDS = []


@pytest.fixture(autouse=True)
def stand_in_vendors(monkeypatch):
    def vendors(device_ids):
        return [Vendor(each.vendor, each.vendor, each, bool, {}) for each in BACKENDS]

    monkeypatch.setattr(companion_module, "installed_vendors", vendors)
    monkeypatch.setattr(supervisor, "Helper", HelperInAThread)


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def started(*backends, job_process_of={7: 7}.get, environment=None, device_ids=None):
    BACKENDS[:] = backends
    companion = Companion(
        time.monotonic(), job_process_of, environment=environment or {}, device_ids=device_ids
    )
    companion.start()
    return companion


def stopped(companion):
    companion.stop(time.monotonic())
    return companion.report()


def ids_of(devices):
    return [device.id for device in devices]


def test_a_run_that_ends_at_once_still_gets_a_reading():
    backend = Steady()
    companion = started(backend)
    devices = stopped(companion).devices
    assert [(round(d.utilization_pct), d.used_by_job) for d in devices] == [(25, True)] * 2
    assert companion.wants_spans
    assert backend.is_closed


def test_a_pid_seen_only_after_the_end_is_not_taken_for_another_tenant(release):
    companion = started(Steady(on_open=release.wait), job_process_of={}.get)
    threading.Timer(0.2, release.set).start()
    assert [device.used_by_job for device in stopped(companion).devices] == [None, None]


@pytest.mark.parametrize(
    ("process", "job_process_of", "expected"),
    [
        ({"pid": 7}, {7: 7}.get, (True, 20, 100)),
        ({"pid": 900, "own_pid": 7}, {7: 7}.get, (True, 20, 100)),
        ({"pid": 900, "is_tagged_as_ours": True}, {7: 7}.get, (True, 20, 100)),
        ({"pid": 7, "is_tagged_as_ours": True}, None, (None, None, None)),
    ],
)
def test_the_job_is_known_by_either_pid_or_by_its_tag(process, job_process_of, expected):
    backend = Steady(count=1, process=ProcessUse(**process, memory_bytes=100, utilization_pct=20))
    [device] = stopped(started(backend, job_process_of=job_process_of)).devices
    figures = (device.used_by_job, device.job_utilization_pct, device.job_peak_memory_bytes)
    assert figures == pytest.approx(expected)


def test_chosen_devices_are_watched_even_if_hidden():
    hidden = {"HIDDEN": "test:0"}
    assert ids_of(stopped(started(Steady(), environment=hidden)).devices) == ["test:1"]
    chosen = started(Steady(), environment=hidden, device_ids=["test:0"])
    assert ids_of(stopped(chosen).devices) == ["test:0"]


def test_a_chosen_device_that_the_driver_lacks_is_warned_of():
    report = stopped(started(Steady(), device_ids=["test:0", "test:7"]))
    [warning] = report.warnings
    assert ids_of(report.devices) == ["test:0"]
    assert warning.startswith("test:7 turned out not to exist")


def test_choosing_no_device_opens_no_backend():
    opened = threading.Event()
    companion = started(Steady(on_open=opened.set), device_ids=[])
    assert (companion.wait_for_discovery(), companion.wants_spans) == ([], False)
    assert (stopped(companion).warnings, opened.is_set()) == ([], False)


def test_no_spans_are_wanted_without_devices():
    companion = started(Steady(count=0))
    assert stopped(companion).warnings == []
    assert not companion.wants_spans


@pytest.mark.parametrize(
    ("is_routine", "device_ids", "warnings"),
    [
        (False, None, ["bad devices are not watched: it is broken."]),
        (True, None, []),
        (False, ["test:0"], []),
    ],
)
def test_a_missing_vendor_is_warned_of_where_it_matters(is_routine, device_ids, warnings):
    def fail():
        raise BackendError("it is broken", is_routine=is_routine)

    companion = started(Steady("bad", on_open=fail), Steady(), device_ids=device_ids)
    assert stopped(companion).warnings == warnings


def test_a_vendor_that_is_slow_to_open_delays_no_other_and_keeps_its_place(release):
    companion = started(Steady("slow", 1, on_open=release.wait), Steady("quick", 1))
    wait_until(companion.latest)
    release.set()
    assert ids_of(companion.wait_for_discovery()) == ["slow:0", "quick:0"]
    assert ids_of(stopped(companion).devices) == ["slow:0", "quick:0"]


def test_a_driver_that_hangs_at_discovery_does_not_hang_the_exit(monkeypatch, release):
    monkeypatch.setattr(companion_module, "DISCOVERY_WAIT_S", 0.3)
    report = stopped(started(Steady("hung", on_open=release.wait)))
    assert report.devices == []
    assert report.warnings == ["hung devices are not watched: its driver did not answer."]


def test_a_fault_on_one_device_is_a_warning_and_spares_the_other():
    def fail(device_id):
        if device_id == "test:0":
            raise KeyError("broken")

    report = stopped(started(Steady(on_read=fail)))
    assert [device.utilization_pct is None for device in report.devices] == [True, False]
    [warning] = report.warnings
    assert warning.startswith("test:0 ")
    assert "KeyError('broken')" in warning


def test_many_devices_lost_at_once_give_one_warning():
    def lose(device_id):
        raise DeviceLostError("the monitor died")

    [warning] = stopped(started(Steady(count=128, on_read=lose))).warnings
    assert warning.startswith("test:0 to test:127 were lost at ")
    assert "(the monitor died)" in warning


def test_ids_are_named_in_runs():
    ids = ["b:10", "a:1", "b:8", "b:9", "a:0", "b:2"]
    assert compact_ids(ids) == "a:0, a:1, b:2, b:8 to b:10"


def test_hung_devices_hold_up_neither_their_neighbours_nor_the_exit(monkeypatch, release):
    monkeypatch.setattr(poller, "LAST_READING_WAIT_S", 0.8)
    hung = ["test:0", "test:1", "test:5"]
    backend = Steady(count=8, on_read=lambda device_id: device_id in hung and release.wait())
    companion = started(backend)
    healthy = sorted(set(backend.ids) - set(hung))
    wait_until(lambda: all(backend.reads[device_id] > 5 for device_id in healthy))
    report = stopped(companion)
    assert [d.id for d in report.devices if d.utilization_pct is not None] == healthy
    [warning] = report.warnings
    assert warning.startswith("test:0, test:1, test:5 stopped answering at 0.0 s")
    assert backend.is_closed


@pytest.mark.timing
def test_a_slow_device_has_its_own_thread_until_it_is_quick_again(release):
    backend = Steady(count=3, on_read=lambda device_id: device_id == "test:1" and release.wait(0.3))
    companion = started(backend)
    wait_until(lambda: backend.reads["test:1"] >= 3)
    assert backend.reads["test:2"] > 3 * backend.reads["test:1"]
    release.set()
    wait_until(lambda: len(set(backend.readers.values())) == 1)
    stopped(companion)


def test_latest_readings_are_weeded_and_keep_the_slow_sensors(monkeypatch):
    monkeypatch.setattr(poller, "_CLOSELY_WATCHED_S", 0)
    began_s, companion = time.monotonic(), started(Steady("odd", 1))
    seen = []

    def has_seen_a_partial_reading():
        seen[:] = companion.latest().values()
        return seen and seen[0][1].processes is None

    wait_until(has_seen_a_partial_reading)
    [(time_s, reading)] = seen
    assert began_s < time_s <= time.monotonic()
    assert reading == Reading(utilization_pct=25, voltage_v=0.8)
    stopped(companion)


def test_threads_are_born_with_signals_blocked():
    def blocked():
        return signal.pthread_sigmask(signal.SIG_BLOCK, [])

    masks, before = [], blocked()
    start_thread(lambda: masks.append(blocked()), "test").join()
    assert {signal.SIGINT, signal.SIGTERM, signal.SIGCHLD} <= masks[0]
    assert blocked() == before


def test_without_a_vendor_the_code_for_watching_is_not_loaded():
    code = (
        "import sys; from scaleprof._devices import companion; "
        "companion.installed_vendors = lambda ids: []; "
        "c = companion.Companion(0, None, environment={}); c.start(); c.stop(1); "
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"pynvml", "ctypes", "scaleprof._devices.backend"}


def test_a_fault_in_the_search_for_vendors_is_a_warning(monkeypatch):
    monkeypatch.setattr(companion_module, "installed_vendors", lambda device_ids: 1 / 0)
    companion = Companion(0, None, environment={})
    companion.start()
    [warning] = stopped(companion).warnings
    assert "ZeroDivisionError" in warning
    assert not companion.wants_spans


@pytest.mark.timing
def test_one_slow_list_does_not_put_off_the_next():
    class HeldUpOnce(Steady):
        def read(self, device_id, *, full):
            is_first = not self.reads
            self.reads[device_id] += full
            return Reading(processes=(), listing_cost_s=0.5 if is_first else 1e-5)

    backend = HeldUpOnce(count=1)
    companion = started(backend)
    started_s = time.monotonic()
    wait_until(lambda: backend.reads["test:0"] >= 3)
    stopped(companion)
    assert time.monotonic() - started_s < poller.LONGEST_FULL_POLL_PERIOD_S
