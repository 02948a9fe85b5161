"""Which local process a Neuron runtime is, going by its tag.

The default tag is the runtime's pid in its own container. Containers can share a device, and their
small pids often coincide, so a tag alone proves little.
"""

import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from scaleprof._devices.sysfs import numbered_entries

DEVICE_FOLDER = "/dev"


class Claim(NamedTuple):
    local_pid: int
    is_disputed: bool  # another runtime has the same tag, and either may be the local one


class Tags:
    """A verdict on a runtime stands for as long as the monitor lists it."""

    def __init__(self) -> None:
        self._has_device_nodes = bool(numbered_entries(DEVICE_FOLDER, "neuron"))
        self._claims: dict[int, Claim | None] = {}

    def claims(self, tags: Mapping[int, int]) -> dict[int, Claim | None]:
        """Takes each runtime's numeric tag by its host pid. None for another container's."""
        claims = {
            pid: self._claims[pid] if pid in self._claims else self._first_claim(tag)
            for pid, tag in tags.items()
        }
        counts = Counter(claim.local_pid for claim in claims.values() if claim)
        self._claims = {
            pid: Claim(claim.local_pid, True) if claim and counts[claim.local_pid] > 1 else claim
            for pid, claim in claims.items()
        }
        return self._claims

    def _first_claim(self, tag: int) -> Claim | None:
        is_foreign = self._has_device_nodes and not _may_have_a_device_open(tag)
        return None if is_foreign else Claim(tag, False)


def _may_have_a_device_open(pid: int) -> bool:
    folder = f"/proc/{pid}/fd"
    try:
        numbers = os.listdir(folder)
    except OSError as error:
        return isinstance(error, PermissionError)
    for number in numbers:
        try:
            if os.readlink(f"{folder}/{number}").startswith(f"{DEVICE_FOLDER}/neuron"):
                return True
        except PermissionError:
            return True
        except OSError:  # it was closed meanwhile
            continue
    return False
