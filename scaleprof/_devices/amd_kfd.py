"""What KFD, the driver under ROCm, tells: its order of GPUs, and who holds their memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from scaleprof._devices.backend import ProcessUse
from scaleprof._devices.drm_cards import PciAddress
from scaleprof._devices.sysfs import (
    numbered_entries,
    parse_integer,
    read_or_raise,
    sysfs_path,
)


@dataclass(frozen=True, slots=True)
class KfdNode:
    """A GPU as ROCm sees it: a whole card, or one partition of it."""

    gpu_id: int
    address: PciAddress | None
    render_minor: int | None
    unique_id: int | None
    gfx_version: int | None


class Kfd:
    def __init__(self) -> None:
        self._folder = sysfs_path("class/kfd/kfd")
        topology = f"{self._folder}/topology/nodes"
        self.nodes: list[KfdNode] = []
        # A container or a Slurm job is refused the GPUs that it was not given. ROCm skips them too.
        self.refuses_nodes = False
        for number in numbered_entries(topology):
            try:
                if node := _read_node(f"{topology}/{number}"):
                    self.nodes.append(node)
            except OSError:
                self.refuses_nodes = True

    def processes(
        self, gpu_ids: Sequence[int], *, uses_host_memory: bool
    ) -> tuple[ProcessUse, ...] | None:
        """The processes with memory on these nodes. None if they cannot be listed."""
        if not gpu_ids:
            return None
        try:
            pids = sorted(filter(None, map(parse_integer, os.listdir(f"{self._folder}/proc"))))
            sizes_by_pid = {pid: self._vram_sizes(pid, gpu_ids) for pid in pids}
        except OSError:
            return None
        uses = []
        for pid, sizes in sizes_by_pid.items():
            vram_bytes = None if None in sizes else sum(filter(None, sizes))
            # A process has a file for each GPU that it can see, used or not. On an APU, though,
            # all its memory may be the host's, which KFD does not count.
            if vram_bytes != 0 or (sizes and uses_host_memory):
                uses.append(ProcessUse(pid=pid, memory_bytes=vram_bytes or None))
        return tuple(uses)

    def _vram_sizes(self, pid: int, gpu_ids: Sequence[int]) -> list[int | None]:
        sizes = []
        for gpu_id in gpu_ids:
            try:
                text = read_or_raise(f"{self._folder}/proc/{pid}/vram_{gpu_id}")
            except PermissionError:
                raise
            except OSError:  # it has ended, or cannot see this GPU
                continue
            sizes.append(parse_integer(text))
        return sizes


def _read_node(folder: str) -> KfdNode | None:
    """None for a CPU."""
    gpu_id = parse_integer(read_or_raise(f"{folder}/gpu_id"))
    if not gpu_id:
        return None
    try:
        text = read_or_raise(f"{folder}/properties")
    except FileNotFoundError:
        text = ""
    lines = (line.split() for line in text.splitlines())
    properties = {words[0]: parse_integer(words[1]) for words in lines if len(words) == 2}
    address = None
    if location := properties.get("location_id"):
        domain = properties.get("domain") or 0
        address = PciAddress(domain, location >> 8 & 0xFF, location >> 3 & 0x1F, location & 7)
    return KfdNode(
        gpu_id,
        address,
        properties.get("drm_render_minor"),
        properties.get("unique_id"),
        properties.get("gfx_target_version"),
    )
