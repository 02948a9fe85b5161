"""The companion thread keeps a backend's faults away from its caller."""

import subprocess
import sys
import threading
import time

from scaleprof._devices import companion as companion_module
from scaleprof._devices.backend import DeviceIdentity, Reading
from scaleprof._devices.companion import Companion


class SteadyBackend:
    def open(self):
        return [DeviceIdentity(id="test:0"), DeviceIdentity(id="test:1")]

    def read(self, device_id, *, full):
        return Reading(utilization_pct=25, pids=frozenset([7]) if full else None)

    def close(self):
        pass


def watch_briefly(backend):
    companion = Companion(time.monotonic(), {7: 7}.get, lambda: [backend])
    companion.start()
    companion.stop(time.monotonic())
    return companion


def test_a_run_that_ends_at_once_still_gets_a_reading():
    companion = watch_briefly(SteadyBackend())
    devices = companion.report().devices
    assert [
        (device.id, round(device.utilization_pct), device.used_by_job) for device in devices
    ] == [
        ("test:0", 25, True),
        ("test:1", 25, True),
    ]
    assert companion.wants_spans


def test_a_pid_seen_only_after_the_end_is_not_taken_for_another_tenant():
    ended = threading.Event()

    class Lingering(SteadyBackend):
        def open(self):
            ended.wait(30)
            return super().open()

    companion = Companion(time.monotonic(), lambda pid: None, lambda: [Lingering()])
    companion.start()
    threading.Timer(0.2, ended.set).start()
    companion.stop(time.monotonic())
    assert [device.used_by_job for device in companion.report().devices] == [None, None]


def test_no_spans_are_wanted_without_devices():
    class Empty(SteadyBackend):
        def open(self):
            return []

    companion = watch_briefly(Empty())
    assert not companion.wants_spans
    assert companion.report().warnings == []


def test_a_fault_on_one_device_is_a_warning_and_spares_the_other():
    class Faulty(SteadyBackend):
        def read(self, device_id, *, full):
            if device_id == "test:0":
                raise KeyError("broken")
            return super().read(device_id, full=full)

    report = watch_briefly(Faulty()).report()
    assert [device.utilization_pct is None for device in report.devices] == [True, False]
    [warning] = report.warnings
    assert "KeyError('broken')" in warning


def test_a_driver_that_hangs_at_discovery_does_not_hang_the_exit(monkeypatch):
    release = threading.Event()

    class Hung(SteadyBackend):
        def open(self):
            release.wait(30)
            return super().open()

    monkeypatch.setattr(companion_module, "DISCOVERY_WAIT_S", 0.05)
    report = watch_briefly(Hung()).report()
    release.set()
    assert report.devices == []
    assert report.warnings == ["A device driver did not answer; devices may be missing."]


def test_importing_the_companion_loads_no_vendor_library():
    code = "import sys, scaleprof._devices.companion; print('pynvml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
