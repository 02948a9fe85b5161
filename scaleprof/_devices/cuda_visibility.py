"""Which GPUs CUDA_VISIBLE_DEVICES leaves to a program."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scaleprof._errors import UsageError

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_INDEX = re.compile(r"[+-]?\d{1,9}")  # as with strtoul(), what follows the digits is ignored


class CudaGpu(NamedTuple):
    id: str
    name: str | None
    uuid: str | None
    mig_uuids: tuple[str, ...] = ()


def visible_ids(gpus: Sequence[CudaGpu], environment: Mapping[str, str]) -> set[str]:
    """Takes the GPUs that this user may open, in PCI order."""
    if _VARIABLE not in environment:
        return {gpu.id for gpu in gpus}
    entries = [entry.strip() for entry in environment[_VARIABLE].split(",")]
    by_index = _INDEX.match(entries[0]) is not None
    chosen: list[CudaGpu] = []
    for entry in entries:
        gpu = _at_index(gpus, entry) if by_index else _with_uuid(gpus, entry)
        if gpu is None:
            break
        if gpu in chosen and not entry.upper().startswith("MIG-"):
            return set()
        chosen.append(gpu)
    # CUDA counts the fastest first, so among unlike GPUs an index could mean any of them.
    is_pci_order = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if chosen and by_index and not is_pci_order and len({gpu.name for gpu in gpus} - {None}) > 1:
        chosen = list(gpus)
    return {gpu.id for gpu in chosen}


def confinement(gpus: Sequence[CudaGpu], device_ids: Sequence[str]) -> dict[str, str | None]:
    """By UUID, since CUDA's indices need not be NVML's."""
    by_id = {gpu.id: gpu for gpu in gpus}
    uuids: list[str] = []
    for device_id in dict.fromkeys(device_ids):  # a repeated entry would hide all GPUs
        gpu = by_id[device_id]
        if gpu.uuid is None:
            raise UsageError(f"{device_id} does not answer its driver; choose another device")
        uuids += gpu.mig_uuids or [gpu.uuid]
    return {_VARIABLE: ",".join(uuids)}


def names_mig_instance(
    environment: Mapping[str, str], uuid: str | None, gpu_uuid: str | None, gpu_instance: object
) -> bool:
    """Whether the variable names the instance, by its own UUID or in the older form."""
    entries = [entry.strip().upper() for entry in environment.get(_VARIABLE, "").split(",")]
    older_form = f"MIG-{gpu_uuid}/{gpu_instance}/".upper()
    return any(
        entry.startswith(older_form) or (uuid or "").upper().startswith(entry)
        for entry in entries
        if entry.startswith("MIG-")
    )


def _at_index(gpus: Sequence[CudaGpu], entry: str) -> CudaGpu | None:
    index = _INDEX.match(entry)
    return gpus[int(index[0])] if index and 0 <= int(index[0]) < len(gpus) else None


def _with_uuid(gpus: Sequence[CudaGpu], entry: str) -> CudaGpu | None:
    prefix = entry.upper()
    if prefix.startswith("MIG-GPU-"):  # the older form: MIG-<GPU's UUID>/<instance>/<instance>
        prefix = prefix.removeprefix("MIG-").partition("/")[0]
    if not prefix.startswith(("GPU-", "MIG-")):
        return None
    matches = [
        gpu
        for gpu in gpus
        for uuid in (gpu.uuid or "", *gpu.mig_uuids)
        if uuid.upper().startswith(prefix)
    ]
    return matches[0] if len(matches) == 1 else None
