"""AMD GPUs: from amdgpu's files in sysfs, or from rocm-smi where those cannot be read."""

import dataclasses
import re
import time
from collections.abc import Sequence

from scaleprof._devices import amd_visibility
from scaleprof._devices.amd_card import SysfsCard
from scaleprof._devices.amd_clients import CardClients, client_index
from scaleprof._devices.amd_kfd import Kfd, KfdNode
from scaleprof._devices.amd_pinning import FIRST_AFFECTED_GFX_VERSION, PinDetector
from scaleprof._devices.amd_visibility import Agent
from scaleprof._devices.backend import (
    POLL_PERIOD_S,
    BackendError,
    DeviceIdentity,
    Reading,
    Visibility,
)
from scaleprof._devices.drm_cards import find_cards, why_no_cards
from scaleprof._devices.presence import AMD_PCI_ID
from scaleprof._devices.rocm_smi import (
    ROCM_SMI_POLL_PERIOD_S,
    RocmSmi,
    RocmSmiCard,
    RocmSmiError,
    find_rocm_smi,
)
from scaleprof._devices.sysfs import procfs_root

_DRIVERS = ("amdgpu",)
_UNIQUE_ID = re.compile(r"(0x)?[0-9a-f]{1,16}", re.IGNORECASE)


class AmdBackend:
    def __init__(self) -> None:
        self.poll_period_s = POLL_PERIOD_S
        self._cards: dict[str, SysfsCard | RocmSmiCard] = {}
        self._rocm_smi: RocmSmi | None = None
        self._kfd: Kfd | None = None
        self._nodes: dict[str, list[KfdNode]] = {}
        self._agents: list[Agent] = []
        self._clients: dict[str, CardClients] = {}
        self._pin_detectors: dict[str, PinDetector] = {}

    def open(self) -> list[DeviceIdentity]:
        self._cards = {f"amd:{index}": card for index, card in enumerate(self._find_cards())}
        if not self._cards:
            return []
        self._kfd = Kfd()
        owners = [(node, self._owner_of(node)) for node in self._kfd.nodes]
        self._nodes = {
            device_id: [node for node, owner in owners if owner == device_id]
            for device_id in self._cards
        }
        if any(self._nodes.values()) or (self._kfd.refuses_nodes and not owners):
            self._agents = [
                Agent(owner, _uuid(node.unique_id) or (self._uuid_of(owner) if owner else None))
                for node, owner in owners
            ]
        else:
            self._agents = [Agent(device_id, self._uuid_of(device_id)) for device_id in self._cards]
        index = client_index(procfs_root(), _DRIVERS)
        for device_id, card in self._cards.items():
            nodes = self._nodes[device_id]
            # A card that only rocm-smi knows may be reached some other way, as under WSL.
            if isinstance(card, SysfsCard):
                minors = [*card.render_minors, *filter(None, (node.render_minor for node in nodes))]
                self._clients[device_id] = CardClients(
                    index, card.address, minors, card.uses_host_memory
                )
            if not any(0 < (node.gfx_version or 0) < FIRST_AFFECTED_GFX_VERSION for node in nodes):
                self._pin_detectors[device_id] = PinDetector()
        return [
            DeviceIdentity(
                id=device_id,
                uuid=self._uuid_of(device_id),
                name=card.name,
                total_memory_bytes=card.total_memory_bytes,
            )
            for device_id, card in self._cards.items()
        ]

    def read(self, device_id: str, *, full: bool) -> Reading:
        card = self._cards[device_id]
        reading = card.read(full=full)
        if detector := self._pin_detectors.get(device_id):
            memory_busy_pct = card.memory_busy_pct() if reading.utilization_pct == 100 else None
            if fault := detector.fault(time.monotonic(), reading, memory_busy_pct):
                reading = dataclasses.replace(reading, utilization_fault=fault)
        if not (full and self._kfd):
            return reading
        gpu_ids = [node.gpu_id for node in self._nodes[device_id]]
        processes = self._kfd.processes(gpu_ids, uses_host_memory=card.uses_host_memory)
        unlisted_pids = None
        if clients := self._clients.get(device_id):
            processes, unlisted_pids = clients.joined_with(processes)
        return dataclasses.replace(reading, processes=processes, unlisted_pids=unlisted_pids)

    def visibility(self) -> Visibility:
        return Visibility.of(amd_visibility, self._agents)

    def close(self) -> None:
        if self._rocm_smi:
            self._rocm_smi.close()

    def _find_cards(self) -> Sequence[SysfsCard | RocmSmiCard]:
        cards = [SysfsCard(card) for card in find_cards(AMD_PCI_ID, _DRIVERS)]
        obstacles = [obstacle for card in cards if (obstacle := card.obstacle())]
        if len(obstacles) < len(cards):
            return cards
        error = BackendError(obstacles[0]) if cards else why_no_cards(AMD_PCI_ID, _DRIVERS)
        if executable := find_rocm_smi():
            self._rocm_smi = RocmSmi(executable)
            self.poll_period_s = ROCM_SMI_POLL_PERIOD_S
            try:
                return self._rocm_smi.cards()
            except RocmSmiError as failure:
                reason = f"{error}, and {failure}" if error else str(failure)
                error = BackendError(reason, is_routine=error is None or error.is_routine)
        if error:
            raise error
        return []

    def _owner_of(self, node: KfdNode) -> str | None:
        for device_id, card in self._cards.items():
            if node.render_minor in card.render_minors:
                return device_id
            if node.address and node.address == card.address:
                return device_id
        # KFD puts a partition's number where the PCI function would be.
        for device_id, card in self._cards.items():
            if node.address and node.address._replace(function=0) == card.address:
                return device_id
        return None

    def _uuid_of(self, device_id: str) -> str | None:
        unique_id = self._cards[device_id].unique_id
        if unique_id and _UNIQUE_ID.fullmatch(unique_id):
            return _uuid(int(unique_id, 16))
        return next((_uuid(node.unique_id) for node in self._nodes[device_id]), None)


def _uuid(unique_id: int | None) -> str | None:
    """As ROCr spells it. A card without an id gives 0."""
    return f"GPU-{unique_id:016x}" if unique_id else None
