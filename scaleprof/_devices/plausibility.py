"""Weeds out the values that no device can have."""

import dataclasses
import sys
from typing import Any, TypeVar

from scaleprof._devices.backend import ProcessUse, Reading

_Record = TypeVar("_Record", Reading, ProcessUse)
_Limits = tuple[tuple[str, float], ...]
Impossible = list[tuple[str, float]]  # each value's name, and the value
# A card overshoots its power limit for moments. Some laptops claim 593 W while they idle.
_POWER_SPIKE = 2


class Plausibility:
    def __init__(self, total_memory_bytes: int | None, power_limit_w: float | None = None) -> None:
        self._process_limits: _Limits = (
            ("utilization_pct", 100),
            ("memory_bytes", total_memory_bytes or 1 << 60),
        )
        self._device_limits: _Limits = (
            *self._process_limits,
            ("power_w", _POWER_SPIKE * power_limit_w if power_limit_w else 20_000),
            ("voltage_v", 100),
            ("temperature_c", 200),
            ("energy_counter_j", sys.float_info.max),
        )

    def weed(self, reading: Reading) -> tuple[Reading, Impossible]:
        """The reading with None for each impossible value, and what was taken out."""
        impossible: Impossible = []
        if reading.processes:
            limits = self._process_limits
            uses = [_weeded(use, limits, "process ", impossible) for use in reading.processes]
            if impossible:
                reading = dataclasses.replace(reading, processes=tuple(uses))
        return _weeded(reading, self._device_limits, "", impossible), impossible


def _weeded(record: _Record, limits: _Limits, prefix: str, impossible: Impossible) -> _Record:
    for name, highest in limits:
        value = getattr(record, name)
        if value is not None and not 0 <= value <= highest:  # NaN fails too
            unknown: dict[str, Any] = {name: None}
            record = dataclasses.replace(record, **unknown)
            impossible.append((prefix + name, value))
    return record
