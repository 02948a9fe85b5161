"""What a vendor's backend gives the companion thread: devices and plain readings."""

from dataclasses import dataclass
from typing import Protocol

POLL_PERIOD_S = 0.05
FULL_POLL_PERIOD_S = 0.5


class BackendError(Exception):
    """A driver is present but cannot be used. The message is a whole warning."""


class DeviceLostError(Exception):
    """The driver can no longer reach a device."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceIdentity:
    id: str
    uuid: str | None = None
    name: str | None = None
    total_memory_bytes: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """One look at one device. None is whatever the driver did not tell or was not asked."""

    utilization_pct: float | None = None  # averaged by the driver over a past window
    memory_bytes: int | None = None
    power_w: float | None = None
    energy_counter_j: float | None = None  # since an arbitrary moment
    pids: frozenset[int] | None = None  # the processes that hold the device


class Backend(Protocol):
    """One vendor's devices. All calls come from one thread, and any of them may hang."""

    def open(self) -> list[DeviceIdentity]:
        """Finds the devices: none without a driver, BackendError with a broken one."""

    def read(self, device_id: str, *, full: bool) -> Reading:
        """Reads a device or raises DeviceLostError. Only a full read has energy and pids."""

    def close(self) -> None:
        """Lets go of the driver."""
