"""What to record."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    device_ids: list[str] | None = None  # None for all that the program can see
    memory: bool = False
    delay_s: float = 0.0
    duration_s: float | None = None
