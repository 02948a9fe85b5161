"""One AMD card, read from amdgpu's files in sysfs."""

import errno
import os

from scaleprof._devices.backend import DeviceLostError, Reading
from scaleprof._devices.drm_cards import Card
from scaleprof._devices.sysfs import numbered_entries, read_integer, read_or_raise, read_text
from scaleprof._devices.sysfs_hwmon import Hwmon

# What a card answers while it is runtime-suspended or being reset.
_ASLEEP_ERRORS = (errno.EPERM, errno.EBUSY)
_LARGEST_CARVE_OUT_BYTES = 512 * 2**20


class SysfsCard:
    def __init__(self, card: Card) -> None:
        self._folder = card.device_folder
        self._hwmon = Hwmon(self._folder)
        self.address = card.address
        self.name: str | None = card.name("AMD")
        self.unique_id = read_text(f"{self._folder}/unique_id")
        self.render_minors = numbered_entries(f"{self._folder}/drm", "renderD")
        self.uses_host_memory = self._is_apu()
        self.total_memory_bytes = self._memory_bytes("total")

    def read(self, *, full: bool) -> Reading:
        utilization_pct = read_integer(f"{self._folder}/gpu_busy_percent")
        memory_bytes = self._memory_bytes("used")
        if utilization_pct is None and memory_bytes is None:
            self._hwmon = Hwmon(self._folder)  # a card that comes back gets a new number
            if obstacle := self.obstacle():
                raise DeviceLostError(obstacle)
        return Reading(
            utilization_pct=utilization_pct,
            memory_bytes=memory_bytes,
            power_w=self._hwmon.power_w(),
            voltage_v=self._hwmon.voltage_v("in0_input") if full else None,
            temperature_c=self._hwmon.temperature_c() if full else None,
        )

    def memory_busy_pct(self) -> int | None:
        return read_integer(f"{self._folder}/mem_busy_percent")

    def obstacle(self) -> str | None:
        """Why not one of the card's readings can be had, as a clause."""
        sensors = ("power1_average", "power1_input", "in0_input", "temp1_input", "temp2_input")
        obstacle = f"there are no readings in {self._folder}"
        for path in (
            f"{self._folder}/gpu_busy_percent",
            f"{self._folder}/mem_info_vram_used",
            *self._hwmon.paths(*sensors),
        ):
            try:
                read_or_raise(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                if error.errno not in _ASLEEP_ERRORS:
                    cause = (error.strerror or "no reason given").lower()
                    obstacle = f"the files in {self._folder} cannot be read ({cause})"
                    continue
            return None
        return obstacle

    def _is_apu(self) -> bool:
        if not read_integer(f"{self._folder}/mem_info_gtt_total"):
            return False
        vram_bytes = read_integer(f"{self._folder}/mem_info_vram_total")
        if vram_bytes is not None and vram_bytes <= _LARGEST_CARVE_OUT_BYTES:
            return True
        # Only APUs have a northbridge, whose voltage this is.
        return any(map(os.path.exists, self._hwmon.paths("in1_input")))

    def _memory_bytes(self, figure: str) -> int | None:
        vram_bytes = read_integer(f"{self._folder}/mem_info_vram_{figure}")
        if vram_bytes is None or not self.uses_host_memory:
            return vram_bytes
        gtt_bytes = read_integer(f"{self._folder}/mem_info_gtt_{figure}")
        return None if gtt_bytes is None else vram_bytes + gtt_bytes
