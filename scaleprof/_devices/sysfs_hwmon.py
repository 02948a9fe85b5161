"""A card's hwmon sensors, in watts, joules, volts and degrees."""

from scaleprof._devices.sysfs import numbered_entries, read_integer, read_text


class Hwmon:
    def __init__(self, device_folder: str) -> None:
        parent = f"{device_folder}/hwmon"
        folders = [f"{parent}/hwmon{number}" for number in numbered_entries(parent, "hwmon")]
        # i915's per-tile devices repeat a part of the card's total.
        self._folders = [
            folder
            for folder in folders
            if not (read_text(f"{folder}/name") or "").startswith("i915_gt")
        ]

    def paths(self, *names: str) -> list[str]:
        return [f"{folder}/{name}" for name in names for folder in self._folders]

    def power_w(self) -> float | None:
        return self._read(1e6, "power1_average", "power1_input")

    def energy_j(self) -> float | None:
        """The card's counter, or else the package's. xe leaves one that the card lacks at 0."""
        return self._read(1e6, "energy1_input") or self._read(1e6, "energy2_input") or None

    def voltage_v(self, *names: str) -> float | None:
        return self._read(1e3, *names)

    def temperature_c(self) -> float | None:
        """The edge's, or else the chip's own, which is all that MI300 and xe have."""
        return self._read(1e3, "temp1_input", "temp2_input")

    def _read(self, counts_per_unit: float, *names: str) -> float | None:
        count = read_integer(*self.paths(*names))
        return None if count is None else count / counts_per_unit
