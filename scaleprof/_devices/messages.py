"""What passes between a vendor's helper process and its owner.

Commands go down a socket. Messages come up a pipe, which the owner empties a few times a second,
since waking it for each reading would cost more than the reading. For one that cannot wait, the
helper also sends a byte up the socket.
"""

import pickle
import struct
from collections.abc import Iterator
from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

from scaleprof._devices.backend import DeviceIdentity, ProcessUse, Reading, Visibility

SOCKET_DESCRIPTOR, PIPE_DESCRIPTOR = 3, 4  # in the helper
# How often the helper shows that it is alive, and the owner looks.
CHECK_PERIOD_S = 0.25

# Each is a tuple of its kind and the values that the comment names.
Message = tuple[Any, ...]
OPEN = "open"  # the environment whose slices to read, or None for whole devices
READ = "read"  # device ids
STOP = "stop"

FOUND = "found"  # a Discovery; it comes again when the devices change
ABSENT = "absent"  # why there are no devices, and whether that is routine
OUTCOME = "outcome"  # device id, time, and a packed reading, the cause of a loss or None
ALIVE = "alive"  # for how long every device has been stuck in a read
DONE = "done"  # the ids of the devices that owe their last reading
FAULT = "fault"  # why it gives up, as the rest of a clause about the driver

Packed = tuple[Any, ...]

_LENGTH = struct.Struct("=I")
_LONGEST_BYTES = 128 << 20
_of_reading, _of_use = (
    attrgetter(*(each.name for each in fields(kind) if each.name != "processes"))
    for kind in (Reading, ProcessUse)
)


class Discovery(NamedTuple):
    identities: list[DeviceIdentity]
    visibility: Visibility
    poll_period_s: float
    driver_file_name: str | None  # of a GatedBackend
    earlier_readings: dict[str, list[Packed]] | None  # of a ReportingBackend, for new devices


def pack(reading: Reading) -> Packed:
    """Plain tuples are pickled several times faster than dataclasses."""
    uses = reading.processes
    return _of_reading(reading), uses and tuple(map(_of_use, uses))


def unpack(packed: Packed) -> Reading:
    values, uses = packed
    return Reading(*values, processes=uses and tuple(ProcessUse(*use) for use in uses))


def encode(message: Message) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[Message]:
        """The messages that are now whole. Garbage can raise any exception, as in pickle."""
        buffer = self._buffer
        buffer += chunk
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if end > _LONGEST_BYTES:
                raise ValueError("no message is that long")
            if end > len(buffer):
                return
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            yield message
