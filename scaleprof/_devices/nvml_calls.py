"""Calls into NVML that hold across the versions of the driver and of pynvml."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from scaleprof._devices.backend import DeviceLostError

_NOT_AVAILABLE = (1 << 64) - 1
# Renderers and clients of the MPS server hold the GPU too, but are listed apart.
_FURTHER_PROCESS_KINDS = ("Graphics", "MPSCompute")

# pynvml's own attribute access runs in Python, and costs as much as the call that it follows.
field: Callable[[Any, str], Any] = ctypes.Structure.__getattribute__


class Memory(NamedTuple):
    total_bytes: int
    used_bytes: int


class _ProcessV1(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("memory_bytes", ctypes.c_ulonglong))


class _ProcessV2(ctypes.Structure):
    _fields_ = (*_ProcessV1._fields_, ("instance_ids", ctypes.c_uint * 2))


def ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """The driver's answer, or None: each query can be unsupported or missing on its own."""
    try:
        return query(*arguments)
    except pynvml.NVMLError_GpuIsLost as error:
        raise DeviceLostError from error
    except pynvml.NVMLError:
        return None


def memory(handle: Any) -> Memory | None:
    # Version 2 leaves the driver's own reserve out of `used`.
    info = ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    if info is None:
        info = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    # A GPU that shares the host's memory reports a total of 0.
    total_bytes = 0 if info is None else field(info, "total")
    return Memory(total_bytes, field(info, "used")) if total_bytes else None


def temperature_c(handle: Any) -> int | None:
    # Newer pynvml may lack the first call, and older pynvml lacks the second.
    for name in ("nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV"):
        query = getattr(pynvml, name, None)
        if query and (degrees := ask(query, handle, pynvml.NVML_TEMPERATURE_GPU)) is not None:
            return int(degrees)
    return None


def mig_instances(handle: Any) -> list[Any] | None:
    """The handles of a GPU's MIG instances, or None if it is not partitioned."""
    modes = ask(pynvml.nvmlDeviceGetMigMode, handle)
    if modes is None or modes[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slots = range(ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    instances = (ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [instance for instance in instances if instance is not None]


class ProcessLister:
    """Lists processes with the newest call that the driver has. pynvml would try only one."""

    def __init__(self) -> None:
        self._compute = _newest_list_call("Compute")
        self._further = [
            call for kind in _FURTHER_PROCESS_KINDS if (call := _newest_list_call(kind))
        ]

    def memory_by_pid(self, handle: Any) -> dict[int, int | None] | None:
        processes = ask(_list, *self._compute, handle) if self._compute else None
        if processes is None:
            return None
        for call in self._further:
            processes += ask(_list, *call, handle) or []
        memory_by_pid: dict[int, int | None] = {}
        for process in processes:
            # A process in two lists has its whole memory in each. A context is never 0 bytes:
            # that is what some drivers say inside a container.
            told = process.memory_bytes not in (0, _NOT_AVAILABLE)
            memory_by_pid[process.pid] = (
                process.memory_bytes if told else memory_by_pid.get(process.pid)
            )
        return memory_by_pid


def _newest_list_call(kind: str) -> tuple[Any, type[ctypes.Structure]] | None:
    for suffix, entry_type in (("_v3", _ProcessV2), ("_v2", _ProcessV2), ("", _ProcessV1)):
        symbol = f"nvmlDeviceGet{kind}RunningProcesses{suffix}"
        if (function := getattr(pynvml.nvmlLib, symbol, None)) is not None:
            return function, entry_type
    return None


def _list(function: Any, entry_type: type[ctypes.Structure], handle: Any) -> list[Any]:
    count, entries = ctypes.c_uint(0), None
    status = function(handle, ctypes.byref(count), None)
    if status == pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
        count.value = 2 * count.value + 8  # more may start between the two calls
        entries = (entry_type * count.value)()
        status = function(handle, ctypes.byref(count), entries)
    if status != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(status)
    return [] if entries is None else list(entries[: count.value])
