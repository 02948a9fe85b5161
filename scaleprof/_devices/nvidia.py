"""NVIDIA GPUs, through NVML."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pynvml

from scaleprof._devices import nvml_calls
from scaleprof._devices.backend import (
    POLL_PERIOD_S,
    BackendError,
    DeviceIdentity,
    DeviceLostError,
    ProcessUse,
    Reading,
)
from scaleprof._devices.cuda_visibility import VARIABLE, CudaGpu, visible_gpu_ids
from scaleprof._devices.nvidia_processes import ProcessUtilization
from scaleprof._devices.nvml_calls import ProcessLister, ask
from scaleprof._errors import UsageError

_NO_PERMISSION = "this user has no permission to open /dev/nvidia*"
_REASONS = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "its driver is not loaded",
    pynvml.NVML_ERROR_NO_PERMISSION: _NO_PERMISSION,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "its driver and library have a version mismatch, which a reboot usually mends"
    ),
}


class NvidiaBackend:
    vendor = "NVIDIA"
    poll_period_s = POLL_PERIOD_S

    def __init__(self) -> None:
        self._gpus: dict[str, _Gpu] = {}
        self._cuda_gpus: dict[str, CudaGpu] = {}
        self._being_read: set[str] = set()
        self._is_initialized = False

    def open(self) -> list[DeviceIdentity]:
        try:
            pynvml.nvmlInit()
            self._is_initialized = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError_LibraryNotFound:
            return []
        except pynvml.NVMLError as error:
            reason = _REASONS.get(error.value) or f"NVML says '{error}'"
            is_routine = error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED
            raise BackendError(reason, is_routine=is_routine) from error
        lister = ProcessLister()
        identities = [found for index in range(count) if (found := self._identify(index, lister))]
        if count and not identities:
            raise BackendError(_NO_PERMISSION)
        return identities

    def read(self, device_id: str, *, full: bool) -> Reading:
        gpu = self._gpus.get(device_id)
        if gpu is None:
            raise DeviceLostError
        self._being_read.add(device_id)
        try:
            return gpu.read(full)
        finally:
            self._being_read.discard(device_id)

    def visible_ids(self, environment: Mapping[str, str]) -> set[str]:
        return visible_gpu_ids(list(self._cuda_gpus.values()), environment)

    def confinement(self, device_ids: Sequence[str]) -> dict[str, str | None]:
        # By UUID, since CUDA's indices need not be NVML's.
        uuids: list[str] = []
        for device_id in dict.fromkeys(device_ids):  # a repeated entry would hide all GPUs
            gpu = self._cuda_gpus[device_id]
            if gpu.uuid is None:
                raise UsageError(f"{device_id} does not answer its driver; choose another device")
            uuids += gpu.mig_uuids or [gpu.uuid]
        return {VARIABLE: ",".join(uuids)}

    def close(self) -> None:
        # Shutting down under a call that hangs would free what that call is using.
        if self._is_initialized and not self._being_read:
            self._is_initialized = False
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _identify(self, index: int, lister: ProcessLister) -> DeviceIdentity | None:
        device_id = f"nvidia:{index}"
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpu = _Gpu(handle, lister)
            identity = DeviceIdentity(
                id=device_id,
                uuid=ask(pynvml.nvmlDeviceGetUUID, handle),
                name=ask(pynvml.nvmlDeviceGetName, handle),
                total_memory_bytes=gpu.total_memory_bytes(),
            )
            mig_uuids = gpu.mig_uuids()
            self._gpus[device_id] = gpu
        except pynvml.NVMLError_NoPermission:
            return None  # fenced off from this user, and so from the job
        except (pynvml.NVMLError, DeviceLostError):
            identity, mig_uuids = DeviceIdentity(id=device_id), ()  # it reads as lost
        self._cuda_gpus[device_id] = CudaGpu(device_id, identity.name, identity.uuid, mig_uuids)
        return identity


class _Gpu:
    def __init__(self, handle: Any, lister: ProcessLister) -> None:
        self._handle = handle
        self._lister = lister
        self._instances = nvml_calls.mig_instances(handle)
        # Under MIG the parent tells memory and processes only to a privileged user.
        self._parts = self._instances or [handle]
        self._process_utilization = ProcessUtilization(handle)

    def total_memory_bytes(self) -> int | None:
        if whole := nvml_calls.memory(self._handle):
            return whole.total_bytes
        parts = filter(None, map(nvml_calls.memory, self._instances or ()))
        return sum(part.total_bytes for part in parts) or None

    def mig_uuids(self) -> tuple[str, ...]:
        uuids = (ask(pynvml.nvmlDeviceGetUUID, instance) for instance in self._instances or ())
        return tuple(filter(None, uuids))

    def read(self, full: bool) -> Reading:
        handle, utilization_pct, energy_mj, processes = self._handle, None, None, None
        if self._instances is None and (rates := ask(pynvml.nvmlDeviceGetUtilizationRates, handle)):
            utilization_pct = float(nvml_calls.field(rates, "gpu"))
        power_mw = ask(pynvml.nvmlDeviceGetPowerUsage, handle)
        if full:
            energy_mj = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
            processes = self._processes(is_idle=utilization_pct == 0)
        return Reading(
            utilization_pct=utilization_pct,
            memory_bytes=self._used_bytes(),
            power_w=None if power_mw is None else power_mw / 1000,
            temperature_c=nvml_calls.temperature_c(handle) if full else None,
            energy_counter_j=None if energy_mj is None else energy_mj / 1000,
            processes=processes,
        )

    def _used_bytes(self) -> int | None:
        used_bytes = 0
        for part in self._parts:
            if (memory := nvml_calls.memory(part)) is None:
                return None
            used_bytes += memory.used_bytes
        return used_bytes

    def _processes(self, is_idle: bool) -> tuple[ProcessUse, ...] | None:
        memory_by_pid: dict[int, int | None] = {}
        for part in self._parts:
            if (listed := self._lister.memory_by_pid(part)) is None:
                return None
            for pid, memory_bytes in listed.items():
                memory_by_pid[pid] = (memory_by_pid.get(pid) or 0) + (memory_bytes or 0) or None
        pct_by_pid = {}
        if memory_by_pid and self._instances is None:
            pct_by_pid = self._process_utilization.read(memory_by_pid, is_idle)
        return tuple(
            ProcessUse(pid=pid, memory_bytes=memory_bytes, utilization_pct=pct_by_pid.get(pid))
            for pid, memory_bytes in memory_by_pid.items()
        )
