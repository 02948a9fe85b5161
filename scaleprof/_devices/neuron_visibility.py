"""Which NeuronCores NEURON_RT_VISIBLE_CORES leaves to a program."""

import re
from collections.abc import Mapping, Sequence

from scaleprof._errors import UsageError

_VISIBLE_CORES = "NEURON_RT_VISIBLE_CORES"
_CORE_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?")


def visible_ids(core_by_id: Mapping[str, int], environment: Mapping[str, str]) -> set[str]:
    setting = environment.get(_VISIBLE_CORES)
    ranges = None if setting is None else _core_ranges(setting)
    if ranges is None:
        return set(core_by_id)
    named_ids = {
        device_id
        for device_id, core in core_by_id.items()
        if any(core in cores for cores in ranges)
    }
    # A container is given cores by the host's numbers, which the monitor's need not be.
    asked = sum(map(len, ranges))
    if len(named_ids) < asked and (not named_ids or asked <= len(core_by_id)):
        return set(core_by_id)
    return named_ids


def confinement(core_by_id: Mapping[str, int], device_ids: Sequence[str]) -> dict[str, str | None]:
    cores = sorted({core_by_id[device_id] for device_id in device_ids})
    if len(cores) <= 1:
        return {_VISIBLE_CORES: "".join(map(str, cores))}
    if cores[-1] - cores[0] >= len(cores):
        missing = min(set(range(cores[0], cores[-1])).difference(cores))
        raise UsageError(
            f"The Neuron runtime takes only consecutive cores and neuron:{missing} is left "
            "out; choose cores without a gap"
        )
    return {_VISIBLE_CORES: f"{cores[0]}-{cores[-1]}"}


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
