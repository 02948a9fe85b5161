"""What to record."""

from typing import NamedTuple

DEFAULT_RATE_HZ = 250
RATES_HZ = range(10, 10_001)


class Settings(NamedTuple):
    device_ids: list[str] | None = None  # None for all that the program can see
    memory: bool = False
    delay_s: float = 0.0
    duration_s: float | None = None
    rate_hz: int | None = None  # None if the user has not asked for one
    filter_flags: str = ""  # what the extension's probe_filter() has found

    def for_sampler(self) -> str:
        """As src/native/settings.c reads it."""
        return f"{self.rate_hz or DEFAULT_RATE_HZ}{'m' * self.memory}{self.filter_flags}"
