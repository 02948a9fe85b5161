"""AWS Neuron (Trainium, Inferentia): each NeuronCore, as neuron-monitor reports it."""

import os
import re
import threading
import time
from collections.abc import Mapping, Sequence

from scaleprof._devices.backend import BackendError, DeviceIdentity, DeviceLostError, Reading
from scaleprof._devices.neuron_monitor import Monitor
from scaleprof._devices.neuron_report import Hardware, parse_report
from scaleprof._devices.presence import NEURON_TOOLS_FOLDER, find_tool
from scaleprof._errors import UsageError

FIRST_REPORT_WAIT_S = 4.5

_VISIBLE_CORES = "NEURON_RT_VISIBLE_CORES"
_CORE_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?")


class NeuronBackend:
    vendor = "AWS Neuron"
    # Reports come once a second. This only bounds how late one is picked up.
    poll_period_s = 0.1

    def __init__(self) -> None:
        self._monitor: Monitor | None = None
        self._our_tag: str | None = None
        self._has_answered = threading.Event()
        self._hardware: Hardware | None = None
        self._core_by_id: dict[str, int] = {}
        # The monitor's thread replaces these two whole, so that read() needs no lock.
        self._unread: dict[str, Reading] = {}
        self._failure: str | None = None

    def open(self) -> list[DeviceIdentity]:
        tool = find_tool("neuron-monitor", NEURON_TOOLS_FOLDER)
        if tool is None:
            return []
        self._our_tag = os.environ.get("NEURON_PROCESS_TAG")
        self._monitor = Monitor(os.path.abspath(tool), self._take_line, self._take_failure)
        self._monitor.start()
        self._has_answered.wait(FIRST_REPORT_WAIT_S)
        hardware = self._hardware
        if hardware is None:
            self.close()
            silence = f"neuron-monitor gave no report for {FIRST_REPORT_WAIT_S:g} s"
            raise BackendError(self._failure or silence)
        if hardware.error or not hardware.core_count:
            self.close()
            detail = f" ({hardware.error})" if hardware.error else ""
            # Models are often compiled on machines that have the tools and no device.
            raise BackendError(f"neuron-monitor finds no usable device{detail}", is_routine=True)
        return [
            DeviceIdentity(
                id=device_id, name=hardware.core_name, total_memory_bytes=hardware.core_memory_bytes
            )
            for device_id in self._core_by_id
        ]

    def read(self, device_id: str, *, full: bool) -> Reading | None:
        # A last report is handed over even if the monitor ended right after it.
        reading = self._unread.pop(device_id, None)
        if reading is None and (failure := self._failure):
            raise DeviceLostError(failure)
        return reading

    def visible_ids(self, environment: Mapping[str, str]) -> set[str]:
        setting = environment.get(_VISIBLE_CORES)
        ranges = None if setting is None else _core_ranges(setting)
        return {
            device_id
            for device_id, core in self._core_by_id.items()
            if ranges is None or any(core in cores for cores in ranges)
        }

    def confinement(self, device_ids: Sequence[str]) -> dict[str, str | None]:
        cores = sorted({self._core_by_id[device_id] for device_id in device_ids})
        if len(cores) <= 1:
            return {_VISIBLE_CORES: "".join(map(str, cores))}
        if cores[-1] - cores[0] >= len(cores):
            missing = min(set(range(cores[0], cores[-1])).difference(cores))
            raise UsageError(
                f"The Neuron runtime takes only consecutive cores and neuron:{missing} is left "
                "out; choose cores without a gap"
            )
        return {_VISIBLE_CORES: f"{cores[0]}-{cores[-1]}"}

    def close(self) -> None:
        if self._monitor:
            self._monitor.stop()

    def _take_line(self, line: bytes) -> bool:
        is_first = self._hardware is None or self._failure is not None
        report = parse_report(
            line, our_tag=self._our_tag, is_first=is_first, arrived_s=time.monotonic()
        )
        if report is None:
            return False
        hardware = report.hardware
        if self._hardware is None:
            self._core_by_id = {f"neuron:{core}": core for core in range(hardware.core_count)}
            self._hardware = hardware
        if hardware.error:
            self._failure = f"neuron-monitor reports an error ({hardware.error})"
        else:
            self._failure = None
            self._unread = {
                device_id: report.readings.get(core, report.other_cores)
                for device_id, core in self._core_by_id.items()
            }
        self._has_answered.set()
        return True

    def _take_failure(self, cause: str, is_final: bool) -> None:
        self._failure = cause
        if is_final:
            self._has_answered.set()


def _core_ranges(setting: str) -> list[range] | None:
    """Reads `3`, `3-6` or `3-5,6`. None if it cannot, since it is safer to watch every core."""
    ranges = []
    for part in filter(str.strip, setting.split(",")):
        match = _CORE_RANGE.fullmatch(part)
        cores = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not cores:
            return None
        ranges.append(cores)
    return ranges
