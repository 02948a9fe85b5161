"""NVIDIA GPUs, through NVML."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from scaleprof._devices.backend import BackendError, DeviceIdentity, DeviceLostError, Reading


class NvidiaBackend:
    def __init__(self) -> None:
        self._handles: dict[str, Any] = {}

    def open(self) -> list[DeviceIdentity]:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            return []
        except pynvml.NVMLError as error:
            raise BackendError(f"NVIDIA GPUs are not watched: NVML says '{error}'.") from error
        return [identity for index in range(count) if (identity := self._identify(index))]

    def read(self, device_id: str, *, full: bool) -> Reading:
        handle = self._handles.get(device_id)
        if handle is None:
            raise DeviceLostError
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        memory = _memory_info(handle)
        power_mw = _ask(pynvml.nvmlDeviceGetPowerUsage, handle)
        energy_mj = _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle) if full else None
        return Reading(
            utilization_pct=None if rates is None else float(rates.gpu),
            memory_bytes=None if memory is None else memory.used,
            power_w=None if power_mw is None else power_mw / 1000,
            energy_counter_j=None if energy_mj is None else energy_mj / 1000,
            pids=_holder_pids(handle) if full else None,
        )

    def close(self) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def _identify(self, index: int) -> DeviceIdentity | None:
        device_id = f"nvidia:{index}"
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            memory = _memory_info(handle)
            identity = DeviceIdentity(
                id=device_id,
                uuid=_ask(pynvml.nvmlDeviceGetUUID, handle),
                name=_ask(pynvml.nvmlDeviceGetName, handle),
                total_memory_bytes=None if memory is None else memory.total,
            )
        except pynvml.NVMLError_NoPermission:
            return None  # fenced off from this user, and so from the job
        except (pynvml.NVMLError, DeviceLostError):
            return DeviceIdentity(id=device_id)  # has no handle, so it reads as lost
        self._handles[device_id] = handle
        return identity


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """The driver's answer, or None: each query can be unsupported or missing on its own."""
    try:
        return query(*arguments)
    except pynvml.NVMLError_GpuIsLost as error:
        raise DeviceLostError from error
    except pynvml.NVMLError:
        return None


def _memory_info(handle: Any) -> Any:
    # Version 2 leaves the driver's own reserve out of `used`.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    if memory is None:
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    # A GPU that shares the host's memory reports a total of 0.
    return memory if memory is not None and memory.total else None


def _holder_pids(handle: Any) -> frozenset[int] | None:
    # The names without a version turn a missing symbol into an error that is no NVMLError.
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    if processes is None:
        return None
    # Renderers and clients of the MPS server hold the GPU too, but are listed apart.
    processes += _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle) or []
    processes += _ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, handle) or []
    return frozenset(process.pid for process in processes)
