"""Calls into NVML that hold across the versions of the driver and of pynvml."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from scaleprof._devices.backend import DeviceLostError
from scaleprof._devices.nvml_bindings import bindings

Query = Callable[..., Any]

_MEMORY_VERSION_2 = 0x02000028
_POWER_INSTANT_FIELD = 186


class _Utilization(ctypes.Structure):
    _fields_ = (("gpu", ctypes.c_uint), ("memory", ctypes.c_uint))


class _MemoryV1(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_ulonglong) for name in ("total", "free", "used"))


class _MemoryV2(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        *((name, ctypes.c_ulonglong) for name in ("total", "reserved", "free", "used")),
    )


class _FieldValue(ctypes.Structure):
    _fields_ = (
        ("field_id", ctypes.c_uint),
        ("scope_id", ctypes.c_uint),
        ("times_us", ctypes.c_longlong * 2),
        ("value_type", ctypes.c_int),
        ("status", ctypes.c_int),
        ("unsigned_int", ctypes.c_uint),
        ("rest_of_value", ctypes.c_uint),
    )


class Memory(NamedTuple):
    total_bytes: int
    used_bytes: int


class MigInstance(NamedTuple):
    handle: Any
    uuid: str | None
    # Compute instances of one GPU instance share its memory.
    gpu_instance: object


def ask(query: Query, *arguments: Any) -> Any:
    """The driver's answer, or None: each query can be unsupported or missing on its own."""
    try:
        return query(*arguments)
    except bindings().NVMLError as error:
        raise_if_lost(error)
    except UnicodeDecodeError:  # driver 555 under WSL2 gives garbage for the name
        pass
    return None


def raise_if_lost(error: Any) -> None:
    if error.value == bindings().NVML_ERROR_GPU_IS_LOST:
        raise DeviceLostError from error
    if error.value == bindings().NVML_ERROR_RESET_REQUIRED:
        raise DeviceLostError("it needs a reset") from error


def symbol(name: str) -> Any:
    """A function of the library itself, or None. pynvml knows one version of each at most."""
    return getattr(bindings().nvmlLib, name, None)


class FirstThatWorks:
    """Keeps to the first query that answers, since each measures a little differently."""

    def __init__(self, *queries: Query) -> None:
        self._queries = queries

    def __call__(self, handle: Any) -> Any:
        if len(self._queries) == 1:
            return self._queries[0](handle)
        for query in self._queries[:-1]:
            if (answer := ask(query, handle)) is not None:
                self._queries = (query,)
                return answer
        answer = self._queries[-1](handle)
        self._queries = self._queries[-1:]
        return answer


def _filling(name: str, answer: ctypes.Structure, *arguments: int) -> Query:
    """For the calls of every poll, where pynvml's wrappers would be most of the cost.

    The query fills the same structure each time.
    """
    nvml, function, pointer = bindings(), symbol(name), ctypes.byref(answer)

    def query(handle: Any) -> Any:
        if function is None:
            raise nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        if status := function(handle, *arguments, pointer):
            raise nvml.NVMLError(status)
        return answer

    return query


def utilization_query() -> Query:
    rates = _filling("nvmlDeviceGetUtilizationRates", _Utilization())
    return lambda handle: float(rates(handle).gpu)


def memory_query() -> Query:
    """It gives None for a GPU that shares the host's memory, which reports a total of 0."""
    newest = FirstThatWorks(
        # Version 2 leaves the driver's own reserve out of `used`.
        _filling("nvmlDeviceGetMemoryInfo_v2", _MemoryV2(version=_MEMORY_VERSION_2)),
        _filling("nvmlDeviceGetMemoryInfo", _MemoryV1()),
    )

    def memory(handle: Any) -> Memory | None:
        info = newest(handle)
        return Memory(info.total, info.used) if info.total else None

    return memory


def power_query() -> Query:
    """In milliwatts. The older call gives a mean over a second on most GPUs since Ampere."""
    entry = _FieldValue(field_id=_POWER_INSTANT_FIELD)
    fill = _filling("nvmlDeviceGetFieldValues", entry, 1)

    def instant_power_mw(handle: Any) -> int | None:
        entry.status = entry.unsigned_int = 0
        fill(handle)
        if entry.status:
            raise bindings().NVMLError(entry.status)
        return entry.unsigned_int or None  # no GPU that answers draws nothing

    return FirstThatWorks(instant_power_mw, bindings().nvmlDeviceGetPowerUsage)


def temperature_query() -> Query:
    # Newer pynvml may lack the first call, and older pynvml lacks the second.
    nvml, names = bindings(), ("nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV")

    def of_core(query: Query) -> Query:
        return lambda handle: query(handle, nvml.NVML_TEMPERATURE_GPU)

    return FirstThatWorks(*(of_core(getattr(nvml, name)) for name in names if hasattr(nvml, name)))


def power_limit_w(handle: Any) -> float | None:
    """A laptop's enforced limit moves with its load, so the highest that can be set counts too."""
    nvml = bindings()
    settable_mw = ask(nvml.nvmlDeviceGetPowerManagementLimitConstraints, handle) or [0]
    current = FirstThatWorks(
        nvml.nvmlDeviceGetEnforcedPowerLimit, nvml.nvmlDeviceGetPowerManagementLimit
    )
    return float(max(*settable_mw, ask(current, handle) or 0)) / 1000 or None


def shares_a_module_with_the_cpu(handle: Any) -> bool:
    """As on Grace Hopper, where the two have a chip-to-chip link."""
    query, is_linked = symbol("nvmlDeviceGetC2cModeInfoV"), ctypes.c_uint(0)
    return bool(query and query(handle, ctypes.byref(is_linked)) == 0 and is_linked.value)


def mig_instances(handle: Any) -> list[MigInstance] | None:
    """None if the GPU is not partitioned."""
    nvml = bindings()
    modes = ask(nvml.nvmlDeviceGetMigMode, handle)
    if modes is None or modes[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return None
    instances = []
    for slot in range(ask(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if (instance := ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)) is not None:
            uuid = ask(nvml.nvmlDeviceGetUUID, instance)
            number = ask(nvml.nvmlDeviceGetGpuInstanceId, instance)
            instances.append(
                MigInstance(instance, uuid, ("slot", slot) if number is None else number)
            )
    return instances
