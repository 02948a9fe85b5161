"""The public description of a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Accelerator:
    """One device, as `scaleprof devices` lists it. What the driver does not tell is None."""

    index: int
    id: str
    name: str | None
    uuid: str | None
    total_memory_bytes: int | None
