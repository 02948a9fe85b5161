"""The readings of one NVIDIA GPU."""

import time
from collections.abc import Collection, Mapping
from typing import Any

from scaleprof._devices import nvml_calls
from scaleprof._devices.backend import (
    GAP,
    DeviceIdentity,
    DeviceLostError,
    ProcessUse,
    Reading,
    Trouble,
)
from scaleprof._devices.cuda_visibility import names_mig_instance
from scaleprof._devices.nvidia_processes import MemoryByPid, ProcessList, ProcessUtilization
from scaleprof._devices.nvml_bindings import bindings
from scaleprof._devices.nvml_calls import MigInstance, Query, ask

_MAIN_READINGS = {"utilization", "memory reading", "power reading", "energy counter"}
_TELLS_NOTHING = Trouble(
    "gave no utilization, memory or power",
    "; NVML does not support them on some GPUs, such as Jetson Orin's",
)
# A GPU's largest MIG instance has a little less memory than the GPU.
_WHOLE_GPU_SHARE = 0.9


class NvidiaGpu:
    def __init__(self, device_id: str, handle: Any) -> None:
        self._id, self._handle, self._nvml = device_id, handle, bindings()
        self.uuid: str | None = ask(self._nvml.nvmlDeviceGetUUID, handle)
        self.name: str | None = ask(self._nvml.nvmlDeviceGetName, handle)
        self._power_limit_w = nvml_calls.power_limit_w(handle)
        # There the counter includes the CPU and its memory, and the power reading does not.
        self._counts_own_energy = not nvml_calls.shares_a_module_with_the_cpu(handle)
        self._utilization_pct = nvml_calls.utilization_query()
        self._memory = nvml_calls.memory_query()
        self._power_mw = nvml_calls.power_query()
        self._temperature_c = nvml_calls.temperature_query()
        self._process_utilization = ProcessUtilization(handle)
        self._has_worked: set[str] = set()
        self._errors: dict[str, Any] = {}  # of the current read, by the reading's name
        self._used_bytes: int | None = None
        self._has_been_busy = False
        self._instances = nvml_calls.mig_instances(handle)
        self.mig_uuids = tuple(each.uuid for each in self._instances or () if each.uuid)
        self._watch(self._instances)

    def narrow_to(self, environment: Mapping[str, str]) -> None:
        """Leaves out the MIG instances that are hidden from a program with this environment."""
        named = [
            each
            for each in self._instances or ()
            if names_mig_instance(environment, each.uuid, self.uuid, each.gpu_instance)
        ]
        if named:
            self._watch(named)

    def _watch(self, instances: list[MigInstance] | None) -> None:
        # Under MIG the parent tells memory and processes only to a privileged user.
        parts = instances or [MigInstance(self._handle, None, None)]
        self._memory_handles = list({part.gpu_instance: part.handle for part in parts}.values())
        self._lists = [(part.gpu_instance, ProcessList(part.handle)) for part in parts]
        sizes = [ask(self._memory, handle) for handle in self._memory_handles]
        total_bytes = sum(size.total_bytes for size in sizes if size)
        whole = ask(self._memory, self._handle) if instances else None
        is_whole = self._instances is None or bool(
            whole and total_bytes >= _WHOLE_GPU_SHARE * whole.total_bytes
        )
        self.identity = DeviceIdentity(
            id=self._id,
            uuid=self.uuid,
            name=self.name,
            total_memory_bytes=total_bytes or None,
            power_limit_w=self._power_limit_w,
            shares_power=not is_whole,
        )

    def read(self, full: bool) -> Reading:
        nvml, handle = self._nvml, self._handle
        self._errors = {}
        memory_by_pid = energy_mj = temperature_c = utilization_pct = cost_s = None
        # The slow calls come first, since a reading is stamped when the last one returns.
        if full:
            memory_by_pid = self._ask("process list", self._list_processes)
            cost_s = None if memory_by_pid is None else self._sample_processes(memory_by_pid)
            temperature_c = self._ask("temperature", self._temperature_c, handle)
            if self._counts_own_energy:
                counter = nvml.nvmlDeviceGetTotalEnergyConsumption
                energy_mj = self._ask("energy counter", counter, handle)
        if self._instances is None:
            utilization_pct = self._ask("utilization", self._utilization_pct, handle)
            self._has_been_busy |= bool(utilization_pct)
        power_mw = self._ask("power reading", self._power_mw, handle)
        self._used_bytes = self._ask("memory reading", self._sum_memory)
        has_answered = (utilization_pct, power_mw, self._used_bytes) != (None, None, None)
        return Reading(
            utilization_pct=utilization_pct,
            memory_bytes=self._used_bytes,
            power_w=None if power_mw is None else power_mw / 1000,
            temperature_c=temperature_c,
            energy_counter_j=None if energy_mj is None else energy_mj / 1000,
            processes=self._uses(memory_by_pid, is_idle=utilization_pct == 0),
            troubles=self._troubles(has_answered) if self._errors else (),
            listing_cost_s=cost_s,
        )

    def _ask(self, name: str, query: Query, *arguments: Any) -> Any:
        try:
            answer = query(*arguments)
        except self._nvml.NVMLError as error:
            nvml_calls.raise_if_lost(error)
            self._errors[name] = error
            return None
        if answer is not None:
            self._has_worked.add(name)
        return answer

    def _troubles(self, has_answered: bool) -> tuple[Trouble, ...]:
        """A call that never worked is unsupported. One that has worked is lost."""
        errors = self._errors
        if not has_answered:
            for name, error in errors.items():
                # A dead GPU often gives the unknown error, to every call.
                if name in self._has_worked or error.value == self._nvml.NVML_ERROR_UNKNOWN:
                    raise DeviceLostError(f"NVML says '{error}'")
            if self._has_worked.isdisjoint(_MAIN_READINGS):
                return (_TELLS_NOTHING,)
        lost = errors.keys() & self._has_worked
        if "power reading" not in errors:
            lost.discard("energy counter")  # power stands in for it
        return tuple(
            Trouble(f"lost its {name}", f" (NVML says '{errors[name]}'){GAP}")
            for name in sorted(lost)
        )

    def _sum_memory(self) -> int | None:
        used_bytes = 0
        for handle in self._memory_handles:
            if (memory := self._memory(handle)) is None:
                return None
            used_bytes += memory.used_bytes
        return used_bytes

    def _list_processes(self) -> MemoryByPid:
        by_instance: dict[object, MemoryByPid] = {}
        for gpu_instance, process_list in self._lists:
            listed = process_list.read(self._used_bytes, self._has_been_busy)
            by_instance.setdefault(gpu_instance, {}).update(listed)
        memory_by_pid: MemoryByPid = {}
        for listed in by_instance.values():
            for pid, memory_bytes in listed.items():
                memory_by_pid[pid] = (memory_by_pid.get(pid) or 0) + (memory_bytes or 0) or None
        return memory_by_pid

    def _sample_processes(self, listed_pids: Collection[int]) -> float:
        """Gives the time that this took, with that of the lists before it."""
        began_s = time.monotonic()
        if listed_pids and self._instances is None:
            self._process_utilization.sample()
        return time.monotonic() - began_s + sum(each.cost_s for _, each in self._lists)

    def _uses(
        self, memory_by_pid: MemoryByPid | None, is_idle: bool
    ) -> tuple[ProcessUse, ...] | None:
        if memory_by_pid is None:
            return None
        mps_clients = self._lists[0][1].mps_clients  # only a GPU with one list has samples
        pct_by_pid = self._process_utilization.by_pid(memory_by_pid, mps_clients, is_idle)
        return tuple(
            ProcessUse(pid=pid, memory_bytes=memory_bytes, utilization_pct=pct_by_pid.get(pid))
            for pid, memory_bytes in memory_by_pid.items()
        )
