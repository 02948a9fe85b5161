"""The processes that hold an NVIDIA GPU, and how busy each keeps it."""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from scaleprof._devices.backend import NOTABLE_BYTES
from scaleprof._devices.nvml_bindings import bindings
from scaleprof._devices.nvml_calls import ask, symbol

MemoryByPid = dict[int, int | None]

_NOT_AVAILABLE = (1 << 64) - 1
_FIRST_CAPACITY = 64
_LISTS_BETWEEN_FURTHER = 10
# The driver takes a sample at least once a second.
_FRESH_US = 1_500_000


class _ProcessV1(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("memory_bytes", ctypes.c_ulonglong))


class _ProcessV2(ctypes.Structure):
    _fields_ = (*_ProcessV1._fields_, ("instance_ids", ctypes.c_uint * 2))


class _ProcessEarly535(ctypes.Structure):
    _fields_ = (*_ProcessV2._fields_, ("protected_bytes", ctypes.c_ulonglong))


class _ListCall:
    """The newest call that the driver has for one kind of process. pynvml would try only one."""

    def __init__(self, kind: str) -> None:
        # Early libraries of driver 535 fill a longer entry, and only these symbols give them away.
        is_early_535 = symbol("nvmlDeviceGetConfComputeMemSizeInfo") and not symbol(
            "nvmlDeviceGetRunningProcessDetailList"
        )
        versions: dict[str, Any] = {
            "_v3": _ProcessEarly535 if is_early_535 else _ProcessV2,
            "_v2": _ProcessV2,
            "": _ProcessV1,
        }
        stem = f"nvmlDeviceGet{kind}RunningProcesses"
        suffix = next((suffix for suffix in versions if symbol(stem + suffix)), "")
        self._function, self._entry_type = symbol(stem + suffix), versions[suffix]
        # Kept, since asking for the count first would take as long as the list.
        self._entries = (self._entry_type * _FIRST_CAPACITY)()

    def __call__(self, handle: Any) -> MemoryByPid:
        nvml = bindings()
        if self._function is None:
            raise nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        count = ctypes.c_uint(len(self._entries))
        status = self._function(handle, ctypes.byref(count), self._entries)
        if status == nvml.NVML_ERROR_INSUFFICIENT_SIZE:
            count.value = 2 * max(count.value, len(self._entries))  # more may start meanwhile
            self._entries = (self._entry_type * count.value)()
            status = self._function(handle, ctypes.byref(count), self._entries)
        if status != nvml.NVML_SUCCESS:
            raise nvml.NVMLError(status)
        # A context is never 0 bytes: that is what some drivers say inside a container.
        return {
            entry.pid: None if entry.memory_bytes in (0, _NOT_AVAILABLE) else entry.memory_bytes
            for entry in self._entries[: count.value]
        }


class ProcessList:
    """The processes on a GPU or a MIG instance.

    Renderers and clients of the MPS server are listed apart. Each list holds the driver's lock,
    so theirs are asked for rarely, and whenever something hints at a change.
    """

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._compute, self._graphics, self._mps = map(
            _ListCall, ("Compute", "Graphics", "MPSCompute")
        )
        self.cost_s = 0.0  # of the last list of compute processes
        self.mps_clients: MemoryByPid = {}
        self._renderers: MemoryByPid = {}
        # As they were when those two were last listed.
        self._compute_pids: set[int] = set()
        self._other_bytes = 0
        self._has_been_busy = False
        self._lists_since = math.inf

    def read(self, used_bytes: int | None, has_been_busy: bool) -> MemoryByPid:
        """Takes what the GPU's latest readings have shown."""
        began_s = time.monotonic()
        computing = self._compute(self._handle)
        self.cost_s = time.monotonic() - began_s
        other_bytes = (used_bytes or 0) - sum(filter(None, computing.values()))
        self._lists_since += 1
        if (
            self._lists_since >= _LISTS_BETWEEN_FURTHER
            or computing.keys() != self._compute_pids
            or has_been_busy != self._has_been_busy
            or (used_bytes is not None and abs(other_bytes - self._other_bytes) >= NOTABLE_BYTES)
        ):
            self._renderers = ask(self._graphics, self._handle) or {}
            self.mps_clients = ask(self._mps, self._handle) or {}
            self._compute_pids, self._other_bytes = set(computing), other_bytes
            self._has_been_busy, self._lists_since = has_been_busy, 0
        # A process in two lists has its whole memory in each.
        for further in (self._renderers, self.mps_clients):
            for pid, memory_bytes in further.items():
                computing[pid] = computing.get(pid) or memory_bytes
        return computing


class ProcessUtilization:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._newest_us = 0
        self._pct_by_pid: dict[int, float] = {}
        self._is_fresh = False

    def sample(self) -> None:
        now_us = time.time_ns() // 1000
        # The lower bound also recovers from a clock that was set back.
        since_us = self._newest_us if 0 <= now_us - self._newest_us < _FRESH_US else 0
        since_us = since_us or now_us - _FRESH_US
        # With nothing new the driver raises NotFound, and it may repeat old samples instead.
        samples = ask(bindings().nvmlDeviceGetProcessUtilization, self._handle, since_us) or []
        fresh = [sample for sample in samples if sample.timeStamp > since_us]
        self._is_fresh = bool(fresh)
        if fresh:
            self._newest_us = max(sample.timeStamp for sample in fresh)
            self._pct_by_pid = _means_by_pid(fresh)
        elif since_us != self._newest_us:
            self._pct_by_pid = {}

    def by_pid(
        self, listed_pids: Collection[int], mps_clients: Collection[int], is_idle: bool
    ) -> dict[int, float]:
        """After sample(): the utilization of those listed processes for which it is known."""
        if is_idle and not self._is_fresh:
            self._pct_by_pid = {}
        # In a container the samples may be under host pids and the list under the container's.
        if not any(pid in self._pct_by_pid for pid in listed_pids):
            return {}
        # Idle processes have no sample. Nor have MPS clients, whose work is booked to the server.
        return {pid: 0.0 for pid in listed_pids if pid not in mps_clients} | self._pct_by_pid


def _means_by_pid(samples: list[Any]) -> dict[int, float]:
    by_pid: defaultdict[int, list[int]] = defaultdict(list)
    for sample in samples:
        by_pid[sample.pid].append(sample.smUtil)
    means = {}
    for pid, values in by_pid.items():
        # Where all are impossible they are passed on, so that the run warns of them.
        possible = [value for value in values if value <= 100] or values
        means[pid] = sum(possible) / len(possible)
    return means
