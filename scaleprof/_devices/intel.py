"""Intel GPUs under the i915 and xe drivers: from DRM fdinfo and hwmon."""

import dataclasses
import os

from scaleprof._devices import intel_visibility
from scaleprof._devices.backend import DeviceIdentity, Reading, Visibility
from scaleprof._devices.drm_cards import find_cards, why_no_cards
from scaleprof._devices.drm_descriptors import Descriptor, DescriptorIndex
from scaleprof._devices.intel_card import IntelCard
from scaleprof._devices.intel_visibility import Layout
from scaleprof._devices.presence import INTEL_PCI_ID
from scaleprof._devices.sysfs import procfs_root

_DRIVERS = ("i915", "xe")
# Utilization is a difference of counters that move in steps: shorter periods are mostly noise.
_POLL_PERIOD_S = 0.2


class IntelBackend:
    def __init__(self, proc_root: str | os.PathLike[str] | None = None) -> None:
        self.poll_period_s = _POLL_PERIOD_S
        self._index = DescriptorIndex(os.path.abspath(proc_root or procfs_root()), _DRIVERS)
        self._cards: dict[str, IntelCard] = {}
        self._layouts: list[Layout] = []

    def open(self) -> list[DeviceIdentity]:
        cards = find_cards(INTEL_PCI_ID, _DRIVERS)
        if not cards and (error := why_no_cards(INTEL_PCI_ID, _DRIVERS)):
            raise error
        self._cards = {
            f"intel:{index}": IntelCard(card, self._index) for index, card in enumerate(cards)
        }
        self._layouts = [
            Layout(device_id, card.tile_count(), card.is_integrated)
            for device_id, card in self._cards.items()
        ]
        return [
            DeviceIdentity(
                id=device_id, name=card.name, total_memory_bytes=card.total_memory_bytes()
            )
            for device_id, card in self._cards.items()
        ]

    def read(self, device_id: str, *, full: bool) -> Reading:
        card = self._cards[device_id]
        own_descriptors = []
        descriptors = self._index.descriptors()
        is_complete = self._index.is_complete
        unlisted_pids = set(self._index.silent_nodes)
        for descriptor in descriptors:
            owners = self._possible_owners(descriptor)
            if owners == [card]:
                own_descriptors.append(descriptor)
            elif card in owners:
                is_complete = False
                unlisted_pids.add(descriptor.pid)
        reading = card.read(own_descriptors, is_complete=is_complete, full=full)
        if not self._index.sees_processes:
            return reading
        return dataclasses.replace(reading, unlisted_pids=tuple(unlisted_pids))

    def visibility(self) -> Visibility:
        return Visibility.of(intel_visibility, self._layouts)

    def close(self) -> None:
        """Nothing is held open between reads."""

    def _possible_owners(self, descriptor: Descriptor) -> list[IntelCard]:
        """The card at its address. Where either address is unknown, the cards of its driver."""
        cards = self._cards.values()
        return [card for card in cards if card.address and card.address == descriptor.address] or [
            card
            for card in cards
            if not (card.address and descriptor.address)
            and card.driver in (None, descriptor.driver)
        ]
