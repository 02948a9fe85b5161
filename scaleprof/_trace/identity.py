"""What a trace says of each of its accelerators: vendor, name, size and peak memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from scaleprof._trace.tables import Trace
from scaleprof._trace.values import whole_or_none

UNKNOWN_VENDOR = "accelerator"
_AMD_NAMES = ("AMD", "Radeon", "Instinct")


class Identity(NamedTuple):
    id: str
    name: str | None
    total_memory_bytes: int | None
    peak_memory_bytes: int | None


def identify(
    trace: Trace, numbers: list[int], peaks: Mapping[int, int | None]
) -> dict[int, Identity]:
    """`numbers` are those that the kernels have, in order. `peaks` go by PyTorch's index."""
    listed = _listed_properties(trace.metadata)
    identities = {}
    for number in numbers:
        vendor = _vendor(trace, number, listed.get(number) or _common(listed))
        index = _amd_index(number, numbers, sorted(peaks)) if vendor == "amd" else number
        properties = {} if index is None else listed.get(index, {})
        if vendor == "amd":
            properties = properties or _common(listed)
        elif vendor == UNKNOWN_VENDOR and trace.vendor_hint:
            properties, index = {}, None  # they are those of the known vendor's devices
        name = properties.get("name")
        identities[number] = Identity(
            f"{vendor}:{number if index is None else index}",
            name if name and isinstance(name, str) else None,
            whole_or_none(properties.get("totalGlobalMem")) or None,
            None if index is None else peaks.get(index),
        )
    return identities


def _amd_index(number: int, numbers: list[int], memory_indexes: list[int]) -> int | None:
    """roctracer counts the CPU sockets before the GPUs, and rocprofiler does not."""
    if numbers[0] == 0:
        return number
    offsets = {each - index for each, index in zip(numbers, memory_indexes, strict=False)}
    if len(numbers) == len(memory_indexes) and len(offsets) == 1 and min(offsets) >= 0:
        return number - offsets.pop()
    return None


def _listed_properties(metadata: dict[str, Any]) -> dict[int | None, dict[str, Any]]:
    listed = metadata.get("deviceProperties") or metadata.get("computeProperties")
    return {
        whole_or_none(entry.get("id", position)): entry
        for position, entry in enumerate(listed if isinstance(listed, list) else ())
        if isinstance(entry, dict)
    }


def _common(listed: dict[int | None, dict[str, Any]]) -> dict[str, Any]:
    """The properties that all listed GPUs share."""
    first, *others = listed.values() or [{}]
    return {
        key: value for key, value in first.items() if all(each.get(key) == value for each in others)
    }


def _vendor(trace: Trace, number: int, properties: dict[str, Any]) -> str:
    if trace.unknown_runtimes:
        correlations = trace.work.correlation[trace.work.device == number]
        if not trace.vendor_hint or np.isin(correlations, trace.unknown_launches).any():
            return UNKNOWN_VENDOR
    name = str(properties.get("name"))
    if properties.get("warpSize") == 64 or any(mark in name for mark in _AMD_NAMES):
        return "amd"
    return trace.vendor_hint or "nvidia"
