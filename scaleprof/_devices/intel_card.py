"""One Intel card: its sensors, joined with the usage of its clients."""

import os
import time
from collections.abc import Iterable

from scaleprof._devices.backend import DeviceLostError, Reading
from scaleprof._devices.drm_cards import INTEL_INTEGRATED_ADDRESS, Card
from scaleprof._devices.drm_descriptors import Descriptor, DescriptorIndex
from scaleprof._devices.drm_usage import UsageMeter
from scaleprof._devices.intel_hidden_work import FAULT, HiddenWork
from scaleprof._devices.sysfs import numbered_entries, read_integer
from scaleprof._devices.sysfs_hwmon import Hwmon


class IntelCard:
    def __init__(self, card: Card, index: DescriptorIndex) -> None:
        self._card = card
        self._hwmon = Hwmon(card.device_folder)
        self._usage = UsageMeter()
        self._hidden_work = HiddenWork(card, index)
        self._last_energy: tuple[float, int] | None = None  # joules, and since when
        self.name = card.name("Intel")
        self.address = card.address
        self.driver = card.driver
        self.is_integrated = card.address == INTEL_INTEGRATED_ADDRESS

    def tile_count(self) -> int:
        xe_tiles = numbered_entries(self._card.device_folder, "tile")
        # The second GT of an integrated GPU is its media engine, not a tile.
        i915_tiles = [] if self.is_integrated else numbered_entries(f"{self._card.folder}/gt", "gt")
        return len(xe_tiles or i915_tiles) or 1

    def total_memory_bytes(self) -> int | None:
        """Only some releases of the drivers tell it."""
        tile_sizes = (
            read_integer(f"{self._card.device_folder}/tile{tile}/physical_vram_size_bytes") or 0
            for tile in range(self.tile_count())
        )
        return sum(tile_sizes) or read_integer(f"{self._card.folder}/lmem_total_bytes") or None

    def read(self, descriptors: Iterable[Descriptor], *, is_complete: bool, full: bool) -> Reading:
        now_ns = time.monotonic_ns()
        energy_j = self._hwmon.energy_j()
        if energy_j is None:
            if not os.path.isdir(self._card.device_folder):
                raise DeviceLostError("it is gone from sysfs")
            if full:
                self._hwmon = Hwmon(self._card.device_folder)  # it may be back under a new number
        usage = self._usage.look(descriptors, now_ns, is_complete=is_complete)
        self._hidden_work.look(usage, now_ns)
        is_partial = self._hidden_work.was_seen
        return Reading(
            utilization_pct=usage.utilization_pct,
            utilization_fault=FAULT if is_partial else None,
            memory_bytes=None if is_partial else usage.memory_bytes,
            power_w=None if energy_j is None else self._power_w(energy_j, now_ns),
            voltage_v=self._hwmon.voltage_v("in0_input", "in1_input") if full else None,
            temperature_c=self._hwmon.temperature_c() if full else None,
            energy_counter_j=energy_j,
            processes=usage.processes,
        )

    def _power_w(self, energy_j: float, now_ns: int) -> float | None:
        last_j, last_ns = self._last_energy or (None, now_ns)
        if energy_j == last_j:  # between two steps of the counter, which is not 0 W
            return None
        self._last_energy = energy_j, now_ns
        if last_j is None or energy_j < last_j or now_ns <= last_ns:
            return None
        return (energy_j - last_j) / (now_ns - last_ns) * 1e9
