"""What the monitor records at each interval, and who takes it."""

from typing import NamedTuple, Protocol

from scaleprof._devices.backend import DeviceIdentity, Reading

READINGS = ("utilization_pct", "memory_bytes", "power_w", "voltage_v", "temperature_c")


class Row(NamedTuple):
    unix_s: float
    time_s: float  # from the start
    device: DeviceIdentity
    reading: Reading


class RowSink(Protocol):
    """A sink that raises gets no more rows, and its failure becomes a warning."""

    @property
    def name(self) -> str: ...

    def start(self) -> None: ...

    def add(self, rows: list[Row], elapsed_s: float) -> None:
        """Takes one interval's rows: one for each device that has a new reading."""

    def close(self) -> None: ...
