"""What to record."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from scaleprof._errors import UsageError
from scaleprof._record.extension import load_extension

BOOTSTRAP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")

DEFAULT_RATE_HZ = 250
RATES_HZ = range(10, 10_001)
RATES_IN_WORDS = f"a whole number from {RATES_HZ[0]} to {RATES_HZ[-1]}"


def checked_rate(rate: object) -> int | None:
    if rate is not None and not (isinstance(rate, int) and rate in RATES_HZ):
        raise UsageError(f"the rate {rate!r} is not {RATES_IN_WORDS}")
    return rate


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

    def joining_variables(
        self, address: str, secret: str, environment: Mapping[str, str]
    ) -> dict[str, str]:
        """Those that make a new Python process greet the doorway at `address`."""
        paths = filter(None, [BOOTSTRAP_FOLDER, environment.get("PYTHONPATH")])
        fields = address, secret, self.for_sampler(), os.path.abspath(load_extension().__file__)
        return {"PYTHONPATH": os.pathsep.join(paths), "SCALEPROF_LAUNCHER": ":".join(fields)}
