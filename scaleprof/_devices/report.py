"""What watching the devices gives to a profile."""

from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._model import Device, LineDevice


class DeviceReport(NamedTuple):
    devices: list[Device]
    lines: dict[LineKey, dict[str, LineDevice]]
    warnings: list[str]
