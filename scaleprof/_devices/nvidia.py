"""NVIDIA GPUs, through NVML."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from scaleprof._devices import cuda_visibility
from scaleprof._devices.backend import (
    POLL_PERIOD_S,
    BackendError,
    DeviceIdentity,
    DeviceLostError,
    Reading,
    Visibility,
)
from scaleprof._devices.cuda_visibility import CudaGpu
from scaleprof._devices.nvidia_gpu import NvidiaGpu
from scaleprof._devices.nvml_bindings import bindings

_NO_PERMISSION = "this user has no permission to open /dev/nvidia*"


class NvidiaBackend:
    poll_period_s = POLL_PERIOD_S
    driver_file_name = "nvidiactl"

    def __init__(self) -> None:
        self._gpus: dict[str, NvidiaGpu] = {}
        self._cuda_gpus: dict[str, CudaGpu] = {}
        self._being_read: set[str] = set()
        self._is_initialized = False

    def open(self) -> list[DeviceIdentity]:
        nvml = bindings()
        try:
            nvml.nvmlInit()
            self._is_initialized = True
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError_LibraryNotFound:
            return []
        except nvml.NVMLError as error:
            raise _why_not_started(error) from error
        for index in range(count):
            self._identify(index)
        if count and not self._cuda_gpus:
            raise BackendError(_NO_PERMISSION)
        return self._identities()

    def narrow_to(self, environment: Mapping[str, str]) -> list[DeviceIdentity]:
        for gpu in self._gpus.values():
            with suppress(DeviceLostError):  # its first read tells of that
                gpu.narrow_to(environment)
        return self._identities()

    def read(self, device_id: str, *, full: bool) -> Reading:
        gpu = self._gpus.get(device_id)
        if gpu is None:
            raise DeviceLostError
        self._being_read.add(device_id)
        try:
            return gpu.read(full)
        finally:
            self._being_read.discard(device_id)

    def visibility(self) -> Visibility:
        return Visibility.of(cuda_visibility, list(self._cuda_gpus.values()))

    def close(self) -> None:
        # Shutting down under a call that hangs would free what that call is using.
        if self._is_initialized and not self._being_read:
            self._is_initialized = False
            with suppress(bindings().NVMLError):
                bindings().nvmlShutdown()

    def _identify(self, index: int) -> None:
        nvml, device_id = bindings(), f"nvidia:{index}"
        try:
            gpu = NvidiaGpu(device_id, nvml.nvmlDeviceGetHandleByIndex(index))
        except nvml.NVMLError_NoPermission:
            pass  # fenced off from this user, and so from the job
        except (nvml.NVMLError, DeviceLostError):
            self._cuda_gpus[device_id] = CudaGpu(device_id, None, None)  # it reads as lost
        else:
            self._gpus[device_id] = gpu
            self._cuda_gpus[device_id] = CudaGpu(device_id, gpu.name, gpu.uuid, gpu.mig_uuids)

    def _identities(self) -> list[DeviceIdentity]:
        return [
            gpu.identity if (gpu := self._gpus.get(device_id)) else DeviceIdentity(id=device_id)
            for device_id in self._cuda_gpus
        ]


def _why_not_started(error: Any) -> BackendError:
    nvml = bindings()
    if error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED:
        return BackendError("its driver is not loaded", is_routine=True)
    reasons = {
        nvml.NVML_ERROR_NO_PERMISSION: _NO_PERMISSION,
        nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
            "its driver and library have a version mismatch, which a reboot usually mends"
        ),
    }
    return BackendError(reasons.get(error.value) or f"NVML says '{error}'")
