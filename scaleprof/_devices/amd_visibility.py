"""Which AMD cards a program can use. ROCr filters first, then HIP filters what is left."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scaleprof._errors import UsageError

_ROCR = "ROCR_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
_CUDA = "CUDA_VISIBLE_DEVICES"


class Agent(NamedTuple):
    """A GPU in ROCr's list. A partitioned card is there several times."""

    device_id: str | None
    uuid: str | None


def visible_ids(agents: Sequence[Agent], environment: Mapping[str, str]) -> set[str]:
    for selection in (environment.get(_ROCR), environment.get(_HIP, environment.get(_CUDA))):
        if selection is not None:
            agents = _selected(agents, selection)
    return {agent.device_id for agent in agents if agent.device_id}


def confinement(agents: Sequence[Agent], device_ids: Sequence[str]) -> dict[str, str | None]:
    entries = []
    uuids = [agent.uuid for agent in agents]
    for device_id in dict.fromkeys(device_ids):
        indices = [index for index, agent in enumerate(agents) if agent.device_id == device_id]
        if not indices:
            raise UsageError(
                f"ROCm cannot use {device_id}, so choose another device or watch it with --device"
            )
        for index in indices:
            uuid = uuids[index]
            entries.append(uuid if uuid and uuids.count(uuid) == 1 else str(index))
    return {
        _ROCR: ",".join(entries),
        # Unset, HIP would obey CUDA's variable, which is for NVIDIA's backend to set.
        _HIP: ",".join(map(str, range(len(entries)))) or None,
        "GPU_DEVICE_ORDINAL": None,
    }


def _selected(agents: Sequence[Agent], selection: str) -> list[Agent]:
    """The first entry that names no GPU, or names one again, ends the list."""
    chosen: list[int] = []
    for entry in selection.split(","):
        entry = entry.strip().lower()
        matches = [
            index
            for index, agent in enumerate(agents)
            if entry == str(index)
            or (entry.startswith("gpu-") and (agent.uuid or "").lower().startswith(entry))
        ]
        if len({agents[index].device_id for index in matches}) != 1 or matches[0] in chosen:
            break
        chosen.append(matches[0])
    return [agents[index] for index in chosen]
