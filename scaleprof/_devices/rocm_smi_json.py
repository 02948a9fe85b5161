"""Understands what the releases of `rocm-smi --json` print."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from scaleprof._devices.backend import Reading
from scaleprof._devices.drm_cards import PciAddress, parse_pci_address, pci_order

_OBJECT_START = re.compile(r'\{(?=\s*")')
_CARD_KEY = re.compile(r"card([0-9]{1,9})")
_JOULES_PER_ENERGY_COUNT = 15.3e-6
_MOST_FALSE_STARTS = 100  # each can cost a pass over the whole output


@dataclass(frozen=True, slots=True, kw_only=True)
class CardReport:
    number: int
    address: PciAddress | None
    name: str | None
    unique_id: str | None
    total_memory_bytes: int | None
    reading: Reading


def parse_reports(output: str) -> list[CardReport]:
    """The cards in PCI order. Warnings may stand before and after the JSON."""
    values_by_card: dict[int, dict[str, str]] = {}
    for document in _documents(output):
        for key, values in document.items():
            if (match := _CARD_KEY.fullmatch(key)) and isinstance(values, dict):
                # Releases differ in the case of their keys.
                values_by_card.setdefault(int(match[1]), {}).update(
                    (name.lower(), str(value).strip())
                    for name, value in values.items()
                    if value is not None
                )
    reports = [_report(number, values) for number, values in values_by_card.items()]
    return sorted(reports, key=lambda report: pci_order(report.address, report.number))


def _documents(output: str) -> Iterator[dict[str, Any]]:
    decoder, end, false_starts = json.JSONDecoder(strict=False), 0, 0
    while false_starts < _MOST_FALSE_STARTS and (start := _OBJECT_START.search(output, end)):
        try:
            document, end = decoder.raw_decode(output, start.start())
        except (ValueError, RecursionError):
            end, false_starts = start.end(), false_starts + 1
        else:
            yield document


def _report(number: int, values: Mapping[str, str]) -> CardReport:
    voltage_mv = _number(values, "voltage (mv)")
    return CardReport(
        number=number,
        address=parse_pci_address(values.get("pci bus")),
        name=_name(values),
        unique_id=values.get("unique id"),
        total_memory_bytes=_bytes(values, "vram total memory (b)"),
        reading=Reading(
            utilization_pct=_number(values, "gpu use (%)"),
            # The percentages are no substitute: before ROCm 6.1 they tell traffic, not fullness.
            memory_bytes=_bytes(values, "vram total used memory (b)"),
            power_w=_number(
                values,
                "average graphics package power (w)",
                "current socket graphics package power (w)",
            ),
            voltage_v=None if voltage_mv is None else voltage_mv / 1000,
            temperature_c=_number(
                values, "temperature (sensor edge) (c)", "temperature (sensor junction) (c)"
            ),
            energy_counter_j=_energy_j(values),
        ),
    )


def _name(values: Mapping[str, str]) -> str:
    for key in ("card series", "device name"):
        # Without a list of PCI names, rocm-smi gives a number instead.
        if (name := values.get(key)) and not name.startswith(("N/A", "0x")):
            return name
    device_id = values.get("device id") or values.get("gpu id") or ""
    return f"AMD GPU {device_id}" if device_id.startswith("0x") else "AMD GPU"


def _energy_j(values: Mapping[str, str]) -> float | None:
    # A card without a counter gives 0.
    if microjoules := _number(values, "accumulated energy (uj)"):
        return microjoules / 1e6
    count = _number(values, "energy counter")
    return count * _JOULES_PER_ENERGY_COUNT if count else None


def _bytes(values: Mapping[str, str], key: str) -> int | None:
    size = _number(values, key)
    return int(size) if size is not None and 0 <= size < 2**63 else None


def _number(values: Mapping[str, str], *spellings: str) -> float | None:
    for key in spellings:
        try:
            return float(values[key])
        except (KeyError, ValueError):
            continue
    return None
