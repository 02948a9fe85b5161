"""What the processes that a test started are listening on."""

import contextlib
import ipaddress
import os
import sys
from pathlib import Path

_LISTENING = "0A"


def listening_addresses(pids):
    inodes = set()
    for pid in pids:
        for link in Path(f"/proc/{pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                inodes.add(os.readlink(link).removeprefix("socket:[").removesuffix("]"))
    addresses = []
    for table in filter(Path.exists, [Path("/proc/net/tcp"), Path("/proc/net/tcp6")]):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == _LISTENING and row[9] in inodes:
                digits = row[1].partition(":")[0]
                words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
                address = ipaddress.ip_address(
                    b"".join(w.to_bytes(4, sys.byteorder) for w in words)
                )
                addresses.append(getattr(address, "ipv4_mapped", None) or address)
    return addresses


def family_of(pid):
    """The process and its descendants."""
    family = [pid]
    for member in family:
        for listing in Path(f"/proc/{member}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                family += map(int, listing.read_text().split())
    return family
