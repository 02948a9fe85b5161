"""Turns a line of neuron-monitor's output into a reading for each NeuronCore."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from scaleprof._devices.backend import ProcessUse, Reading
from scaleprof._devices.neuron_tags import Tags

# The first line covers a few milliseconds, which say nothing of the load.
_SHORTEST_PERIOD_S = 0.1
_MOST_CORES = 4096
# Trainium2 has four banks of memory. With eight logical cores, either of two can fill their bank.
_MOST_BANKS = 4
_LONGEST_MESSAGE = 200
# Most of a line is loaded models, and the zeros that each process lists for every other core.
# Cutting them out takes about a third of the time that parsing them would.
_UNUSED_CORE_ENTRIES = (
    b'{"constants":0,"model_code":0,"model_shared_scratchpad":0,"runtime_memory":0,"tensors":0}',
    b'{"neuroncore_utilization":0,"flops":0,"effective_flops":0}',
    b'{"neuroncore_utilization":0}',
)
_RUNS_OF_UNUSED_CORES = [
    re.compile(rb'%b(?:,"\d+":%b)*' % (re.escape(entry), re.escape(entry)))
    for entry in _UNUSED_CORE_ENTRIES
]
# Were the closing bracket required, each list that lacks it would be searched to the line's end.
_LOADED_MODELS = re.compile(rb'"loaded_models":\[[^]]*]?')

_Figure = TypeVar("_Figure", int, float)


@dataclass(frozen=True, slots=True, kw_only=True)
class Hardware:
    core_count: int
    cores_per_device: int
    core_name: str | None
    core_memory_bytes: int | None  # the size of its bank
    device_memory_bytes: int | None
    error: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    hardware: Hardware
    readings: dict[int, Reading]  # by core, for those that a process is seen to hold
    other_cores: Reading


def parse_report(
    line: bytes,
    *,
    our_tag: str | None,
    is_first: bool,
    arrived_s: float | None = None,
    tags: Tags | None = None,
) -> Report | None:
    """Gives None for a line that is not a report.

    `our_tag` is the job's NEURON_PROCESS_TAG. `is_first` is true until a new monitor has reported.
    """
    # A bracket in a model's name spoils the shortened line.
    whole = _decoded(_shortened(line)) or _decoded(line)
    if not isinstance(_at(whole, "neuron_hardware_info"), dict):
        return None
    hardware = _hardware(whole["neuron_hardware_info"])
    runtimes = whole.get("neuron_runtime_data")
    if hardware.error or not isinstance(runtimes, list):
        return Report(hardware=hardware, readings={}, other_cores=Reading())
    return _report_of_runtimes(hardware, runtimes, our_tag, tags or Tags(), is_first, arrived_s)


def as_clause(message: str) -> str:
    """Makes the tool's own words fit to quote in a warning."""
    printable = "".join(character if character.isprintable() else " " for character in message)
    return " ".join(printable.split())[:_LONGEST_MESSAGE].rstrip(".")


def _shortened(line: bytes) -> bytes:
    line = _LOADED_MODELS.sub(b'"loaded_models":0', line)
    for run in _RUNS_OF_UNUSED_CORES:
        line = run.sub(b"0", line)
    return line


def _decoded(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None


def _hardware(info: dict[str, Any]) -> Hardware:
    cores_per_device = _positive(info.get("neuroncore_per_device_count")) or 0
    core_count = (_positive(info.get("neuron_device_count")) or 0) * cores_per_device
    device_bytes = _positive(info.get("neuron_device_memory_size"))
    kind = info.get("neuron_device_type")
    # The four cores of the first Inferentia borrow from each other.
    banks = 1 if info.get("neuroncore_version") == "v1" else min(cores_per_device, _MOST_BANKS)
    return Hardware(
        core_count=core_count if core_count <= _MOST_CORES else 0,
        cores_per_device=cores_per_device,
        core_name=(
            f"AWS {as_clause(kind).capitalize()} NeuronCore"
            if kind and isinstance(kind, str)
            else None
        ),
        core_memory_bytes=device_bytes // banks if device_bytes and core_count else None,
        device_memory_bytes=device_bytes,
        error=as_clause(str(info.get("error") or "")),
    )


def _report_of_runtimes(
    hardware: Hardware,
    runtimes: list[Any],
    our_tag: str | None,
    tags: Tags,
    is_first: bool,
    arrived_s: float | None,
) -> Report:
    holders: dict[int, list[ProcessUse]] = {}
    disputed_pids: dict[int, set[int]] = {}
    claims = tags.claims(_numeric_tags(runtimes))
    all_tell_utilization = all_tell_memory = True
    for runtime in runtimes:
        pid = _positive(_at(runtime, "pid"))
        groups = _at(runtime, "report") if pid and not runtime.get("error") else None
        utilization = _utilization_by_core(_at(groups, "neuroncore_counters"), is_first)
        memory = _memory_by_core(_at(groups, "memory_used"))
        all_tell_utilization &= utilization is not None
        all_tell_memory &= memory is not None
        if pid is None:
            continue
        tag, claim = runtime.get("neuron_runtime_tag"), claims.get(pid)
        for core in {*(utilization or ()), *(memory or ())}:
            use = ProcessUse(
                pid=pid,
                own_pid=claim.local_pid if claim and not claim.is_disputed else None,
                is_tagged_as_ours=bool(our_tag) and tag == our_tag,
                memory_bytes=None if memory is None else memory.get(core, 0),
                utilization_pct=None if utilization is None else utilization.get(core, 0.0),
            )
            holders.setdefault(core, []).append(use)
            if claim and claim.is_disputed:
                disputed_pids.setdefault(core, set()).add(claim.local_pid)
    # A process that did not tell may be on any core but those that another is seen to hold:
    # the runtime gives a core to one process at a time.
    other_cores = Reading(
        utilization_pct=0.0 if all_tell_utilization else None,
        memory_bytes=0 if all_tell_memory else None,
        processes=() if all_tell_memory else None,
        arrived_s=arrived_s,
    )
    readings = {
        core: _reading(uses, disputed_pids.get(core), arrived_s) for core, uses in holders.items()
    }
    return Report(hardware=hardware, readings=readings, other_cores=other_cores)


def _numeric_tags(runtimes: list[Any]) -> dict[int, int]:
    return {
        pid: tag
        for runtime in runtimes
        if (pid := _positive(_at(runtime, "pid")))
        and (tag := _decimal(runtime.get("neuron_runtime_tag")))
    }


def _reading(
    uses: list[ProcessUse], disputed_pids: set[int] | None, arrived_s: float | None
) -> Reading:
    return Reading(
        utilization_pct=_total([use.utilization_pct for use in uses]),
        memory_bytes=_total([use.memory_bytes for use in uses]),
        processes=tuple(uses),
        unlisted_pids=tuple(disputed_pids) if disputed_pids else None,
        arrived_s=arrived_s,
    )


def _utilization_by_core(group: Any, is_first: bool) -> dict[int, float | None] | None:
    period_s = _number(_at(group, "period")) or 0.0
    if _at(group, "error") or (is_first and period_s < _SHORTEST_PERIOD_S):
        return None
    entries = _at(group, "neuroncores_in_use")
    return _figures_by_core(entries, lambda entry: _number(_at(entry, "neuroncore_utilization")))


def _memory_by_core(group: Any) -> dict[int, int | None] | None:
    if _at(group, "error"):
        return None
    entries = _at(group, "neuron_runtime_used_bytes", "usage_breakdown", "neuroncore_memory_usage")
    return _figures_by_core(entries, _bytes_in_categories)


def _figures_by_core(
    entries: Any, figure_of: Callable[[Any], _Figure | None]
) -> dict[int, _Figure | None] | None:
    """Leaves out the cores whose figure is zero."""
    if not isinstance(entries, dict):
        return None
    return {
        core: figure
        for key, entry in entries.items()
        if entry != 0 and (figure := figure_of(entry)) != 0 and (core := _decimal(key)) is not None
    }


def _bytes_in_categories(categories: Any) -> int | None:
    if not isinstance(categories, dict):
        return None
    total = _total([_number(size) for size in categories.values()])
    return int(total) if total is not None and math.isfinite(total) else None


def _total(figures: list[_Figure | None]) -> _Figure | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) if len(known) == len(figures) else None


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _number(value: Any) -> float | None:
    if type(value) is float or (type(value) is int and value.bit_length() <= 64):
        return float(value)
    return None


def _positive(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 1 << 63 else None


def _decimal(text: Any) -> int | None:
    return int(text) if isinstance(text, str) and text.isdecimal() and len(text) < 10 else None
