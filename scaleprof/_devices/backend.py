"""What a vendor's backend gives: devices and plain readings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from types import ModuleType
from typing import NamedTuple, Protocol, runtime_checkable

POLL_PERIOD_S = 0.05
FULL_POLL_PERIOD_S = 0.5
LONGEST_FULL_POLL_PERIOD_S = 5.0  # for a driver whose process lists are slow
LAST_READING_WAIT_S = 1.5
# Memory that changes by this much may be a process coming or going.
NOTABLE_BYTES = 16 << 20
GAP = "; device figures leave out the gap"


def vendor_of(device_id: str) -> str:
    return device_id.partition(":")[0]


class BackendError(Exception):
    """Why a vendor has no devices, as a clause: "its driver is not loaded".

    `devices` always shows it. A run warns of it too, unless `is_routine`: many machines have a
    vendor's software and none of its hardware.
    """

    def __init__(self, reason: str, *, is_routine: bool = False) -> None:
        super().__init__(reason)
        self.is_routine = is_routine


class DeviceLostError(Exception):
    """A device cannot be read, now or for good. The message, if any, is the cause as a clause."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceIdentity:
    id: str
    uuid: str | None = None
    name: str | None = None
    total_memory_bytes: int | None = None
    memory_limit_bytes: int | None = None  # where it can borrow more memory than its total
    power_limit_w: float | None = None  # the highest that it can be set to
    # It is a slice of a device, and power is metered only for the whole.
    shares_power: bool = False


class Trouble(NamedTuple):
    """A warning, once for each device: "<device> <what> at <time><consequence>"."""

    what: str
    consequence: str


# These two are made twice for each reading, which takes four times as long for a frozen class.
@dataclass(slots=True, unsafe_hash=True)
class ProcessUse:
    """One process that holds a device, and its part where the driver tells."""

    pid: int  # as the driver has it, which in a container may be the host's
    own_pid: int | None = None  # as the process sees itself, where the driver tells that too
    is_tagged_as_ours: bool = False  # it carries a tag that the job's environment sets
    memory_bytes: int | None = None
    utilization_pct: float | None = None


@dataclass(slots=True, unsafe_hash=True)
class Reading:
    """One look at one device. None is whatever the driver did not tell or was not asked.

    Values are passed on as the driver gave them. Impossible ones are weeded out later.
    """

    utilization_pct: float | None = None  # averaged by the driver over a past window
    memory_bytes: int | None = None
    power_w: float | None = None
    voltage_v: float | None = None
    temperature_c: float | None = None
    energy_counter_j: float | None = None  # since an arbitrary moment
    # The local pids that may use the device without being recognizable in `processes`. A backend
    # that gives them vouches that no other local process does. None if it cannot tell.
    unlisted_pids: tuple[int, ...] | None = field(default=None, compare=False)
    # Why none of the run's utilization can be believed, as a clause. The last reading decides.
    utilization_fault: str | None = None
    troubles: tuple[Trouble, ...] = ()
    # How long listing the processes took, where that holds up the driver's other users.
    listing_cost_s: float | None = field(default=None, compare=False)
    # From a driver that reports at its own pace: when, in time.monotonic() seconds.
    arrived_s: float | None = field(default=None, compare=False)
    _: KW_ONLY
    processes: tuple[ProcessUse, ...] | None = None  # None if they cannot be listed


class Visibility(NamedTuple):
    """How a vendor's variables choose among its devices. It needs no driver, and can be pickled."""

    # The devices that a program with this environment can use.
    visible_ids: Callable[[Mapping[str, str]], set[str]]
    # The variables that leave a program just these devices, perhaps none. None removes a variable.
    # It raises UsageError if the vendor cannot express the choice.
    confinement: Callable[[Sequence[str]], dict[str, str | None]]

    @classmethod
    def of(cls, rules: ModuleType, devices: object) -> "Visibility":
        """`rules` has the two functions, each with the devices as its first parameter."""
        return cls(partial(rules.visible_ids, devices), partial(rules.confinement, devices))


class Backend(Protocol):
    """One vendor's devices, in that vendor's helper process. Any call may hang or crash.

    The thread that calls open() lives until close(). Each device is read by one thread at a time,
    but different devices may be read at once, and close() may come while a read hangs.
    """

    poll_period_s: float  # how often a read is worth it; may be set by open()

    def open(self) -> list[DeviceIdentity]:
        """Finds the devices, in the order of their ids. Raises BackendError with a reason why
        there are none, and gives an empty list where there is no trace of the vendor."""

    def read(self, device_id: str, *, full: bool) -> Reading | None:
        """Reads a device or raises DeviceLostError. None means nothing new since the last read,
        from a driver that reports at its own pace. Costly figures are left to full reads."""

    def visibility(self) -> Visibility:
        """After open()."""

    def close(self) -> None:
        """Lets go of the driver, and ends any process of its own."""


@runtime_checkable
class ReportingBackend(Protocol):
    """A backend that learns its devices from a tool's reports."""

    def current_devices(self) -> list[DeviceIdentity]:
        """After open(): the devices as the reports so far show them. It never blocks."""

    def has_news(self) -> bool:
        """Whether a read of any device would give more than None."""

    def earlier_readings(self, device_id: str) -> Sequence[Reading]:
        """Once, for a device that open() did not find: what the reports until then imply for it."""


@runtime_checkable
class SlicingBackend(Protocol):
    """A backend whose devices can be cut into slices, of which a program may see only some."""

    def narrow_to(self, environment: Mapping[str, str]) -> list[DeviceIdentity]:
        """After open(): limits the readings to the visible slices, and gives the devices anew."""


@runtime_checkable
class GatedBackend(Protocol):
    """A backend whose devices no process can use without opening one file."""

    driver_file_name: str
