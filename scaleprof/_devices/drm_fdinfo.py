"""Parses what a DRM driver tells of one client in /proc/PID/fdinfo/FD."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from scaleprof._devices.drm_cards import PciAddress, parse_pci_address

_LINE = re.compile(r"^drm-([^:\s]+):[ \t]*(\S+)[ \t]*(\S*)", re.MULTILINE)
_BYTES_PER_UNIT = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_DEVICE_REGIONS = ("local", "vram")
_HOST_REGIONS = ("system", "gtt")
_SIZE_FIGURES = ("resident", "memory", "total")


class EngineCounter(NamedTuple):
    """The work of one client on one class of engines."""

    busy: int  # in cycles where there is a clock, else in nanoseconds
    clock: int | None
    capacity: int


@dataclass(frozen=True, slots=True)
class Client:
    driver: str
    address: PciAddress | None
    id: str | None
    engines: dict[str, EngineCounter]
    device_bytes: list[int]  # in the card's own memory, for each tile
    host_bytes: int | None
    shared_bytes: int  # the part of memory_bytes that other clients count too

    @property
    def memory_bytes(self) -> int | None:
        """The card's own memory, or the host's on an integrated GPU, which has no other."""
        return sum(self.device_bytes) if self.device_bytes else self.host_bytes


def parse_client(fdinfo: str) -> Client | None:
    """None if the text is not that of a DRM descriptor."""
    words: dict[str, str] = {}
    counts: dict[str, int] = {}
    for key, value, unit in _LINE.findall(fdinfo):
        words[key] = value
        scale = 1 if unit == "ns" else _BYTES_PER_UNIT.get(unit)
        if scale and value.isdecimal() and len(value) <= 20:
            counts[key] = int(value) * scale
    if "driver" not in words:
        return None
    address = parse_pci_address(words.get("pdev"))
    device_sizes, host_sizes = _sizes(counts, _DEVICE_REGIONS), _sizes(counts, _HOST_REGIONS)
    shared_sizes = _sizes(counts, _DEVICE_REGIONS if device_sizes else _HOST_REGIONS, ("shared",))
    return Client(
        driver=words["driver"],
        address=address,
        id=words.get("client-id"),
        engines=_engines(counts),
        device_bytes=device_sizes,
        host_bytes=sum(host_sizes) if host_sizes else None,
        shared_bytes=min(sum(shared_sizes), sum(device_sizes or host_sizes)),
    )


def _engines(counts: Mapping[str, int]) -> dict[str, EngineCounter]:
    engines = {}
    for key, busy in counts.items():
        kind, _, name = key.partition("-")
        if kind == "engine" and not name.startswith("capacity-"):
            clock = None
        elif kind == "cycles" and f"total-cycles-{name}" in counts:
            clock = counts[f"total-cycles-{name}"]
        else:
            continue
        engines[name] = EngineCounter(busy, clock, counts.get(f"engine-capacity-{name}") or 1)
    return engines


def _sizes(
    counts: Mapping[str, int], regions: tuple[str, ...], figures: tuple[str, ...] = _SIZE_FIGURES
) -> list[int]:
    """Each region's size, by the first of the figures that the driver gives."""
    for figure in figures:
        prefixes = tuple(f"{figure}-{region}" for region in regions)
        if sizes := [size for key, size in counts.items() if key.startswith(prefixes)]:
            return sizes
    return []
