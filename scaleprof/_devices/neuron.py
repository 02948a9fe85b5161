"""AWS Neuron (Trainium, Inferentia): each NeuronCore, as neuron-monitor reports it."""

import os
import threading
import time
from collections import deque
from collections.abc import Sequence

from scaleprof._devices import neuron_visibility
from scaleprof._devices.backend import (
    BackendError,
    DeviceIdentity,
    DeviceLostError,
    Reading,
    Visibility,
)
from scaleprof._devices.neuron_monitor import Monitor
from scaleprof._devices.neuron_report import Hardware, Report, parse_report
from scaleprof._devices.neuron_tags import Tags
from scaleprof._devices.presence import NEURON_TOOLS_FOLDER, find_tool

# An hour of reports, which stand for the past of a core that is found late.
_KEPT_REPORTS = 3600


class NeuronBackend:
    # Reports come once a second. This only bounds how late one is picked up.
    poll_period_s = 0.1

    def __init__(self) -> None:
        self._monitor: Monitor | None = None
        self._our_tag: str | None = None
        self._has_answered = threading.Event()
        self._hardware: Hardware | None = None
        self._tags = Tags()
        self._held_cores: set[int] = set()  # those that a process has been seen on
        self._of_other_cores: deque[Reading] = deque(maxlen=_KEPT_REPORTS)
        self._earlier: dict[int, tuple[Reading, ...]] = {}
        # The monitor's thread replaces these four whole, so that read() needs no lock.
        self._core_by_id: dict[str, int] = {}
        self._identities: list[DeviceIdentity] = []
        self._unread: dict[str, Reading] = {}
        self._failure: str | None = None

    def open(self) -> list[DeviceIdentity]:
        tool = find_tool("neuron-monitor", NEURON_TOOLS_FOLDER)
        if tool is None:
            return []
        self._our_tag = os.environ.get("NEURON_PROCESS_TAG")
        self._monitor = Monitor(os.path.abspath(tool), self._take_line, self._take_failure)
        self._monitor.start()
        self._has_answered.wait()
        hardware = self._hardware
        if hardware is None:
            self.close()
            raise BackendError(self._failure or "neuron-monitor gave no report")
        if hardware.error or not hardware.core_count:
            self.close()
            detail = f" ({hardware.error})" if hardware.error else ""
            # Models are often compiled on machines that have the tools and no device.
            raise BackendError(f"neuron-monitor finds no usable device{detail}", is_routine=True)
        return self.current_devices()

    def current_devices(self) -> list[DeviceIdentity]:
        return self._identities

    def has_news(self) -> bool:
        return bool(self._unread or self._failure)

    def earlier_readings(self, device_id: str) -> Sequence[Reading]:
        return self._earlier.pop(int(device_id.rpartition(":")[2]), ())

    def read(self, device_id: str, *, full: bool) -> Reading | None:
        # A last report is handed over even if the monitor ended right after it.
        reading = self._unread.pop(device_id, None)
        if reading is None and (failure := self._failure):
            raise DeviceLostError(failure)
        return reading

    def visibility(self) -> Visibility:
        return Visibility.of(neuron_visibility, self._core_by_id)

    def close(self) -> None:
        if self._monitor:
            self._monitor.stop()

    def _take_line(self, line: bytes) -> bool:
        is_first = self._hardware is None or self._failure is not None
        report = parse_report(
            line,
            our_tag=self._our_tag,
            is_first=is_first,
            arrived_s=time.monotonic(),
            tags=self._tags,
        )
        if report is None:
            return False
        hardware = report.hardware
        if self._hardware is None:
            self._set_cores(range(hardware.core_count), hardware)
            self._hardware = hardware
        if hardware.error:
            self._failure = f"neuron-monitor reports an error ({hardware.error})"
        else:
            self._failure = None
            self._follow_numbering(report, self._hardware)
            self._of_other_cores.append(report.other_cores)
            self._unread = {
                device_id: report.readings.get(core, report.other_cores)
                for device_id, core in self._core_by_id.items()
            }
        self._has_answered.set()
        return True

    def _follow_numbering(self, report: Report, hardware: Hardware) -> None:
        """The report tells only how many cores there are, so they are first taken to count from 0.

        A process on any other core disproves that. A container's cores can keep the host's numbers,
        and a script can choose smaller logical cores. Then only the devices in use are known.
        """
        self._held_cores.update(report.readings)
        known, cores_per_device = set(self._core_by_id.values()), hardware.cores_per_device
        if self._held_cores <= known or not cores_per_device:
            return
        firsts = sorted({core - core % cores_per_device for core in self._held_cores})
        cores = [first + offset for first in firsts for offset in range(cores_per_device)]
        self._earlier.update(dict.fromkeys(set(cores) - known, tuple(self._of_other_cores)))
        self._set_cores(cores, hardware)

    def _set_cores(self, cores: Sequence[int], hardware: Hardware) -> None:
        self._core_by_id = {f"neuron:{core}": core for core in cores}
        self._identities = [
            DeviceIdentity(
                id=device_id,
                name=hardware.core_name,
                total_memory_bytes=hardware.core_memory_bytes,
                memory_limit_bytes=hardware.device_memory_bytes,
            )
            for device_id in self._core_by_id
        ]

    def _take_failure(self, cause: str, is_final: bool) -> None:
        self._failure = cause
        if is_final:
            self._has_answered.set()
