"""Finds a vendor's cards in sysfs, or the reason why there are none."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from scaleprof._devices.backend import BackendError
from scaleprof._devices.presence import ACCELERATOR_CLASS, DISPLAY_CLASS
from scaleprof._devices.sysfs import list_folder, numbered_entries, read_text, sysfs_path

_PCI_ADDRESS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])", re.IGNORECASE)


class PciAddress(NamedTuple):
    domain: int
    bus: int
    slot: int
    function: int

    def __str__(self) -> str:
        return f"{self.domain:04x}:{self.bus:02x}:{self.slot:02x}.{self.function}"


INTEL_INTEGRATED_ADDRESS = PciAddress(0, 0, 2, 0)


def parse_pci_address(text: str | None) -> PciAddress | None:
    match = _PCI_ADDRESS.fullmatch(text or "")
    return PciAddress(*(int(part, 16) for part in match.groups())) if match else None


def pci_order(address: PciAddress | None, number: int) -> tuple[bool, tuple[int, ...], int]:
    """A sort key. Cards with no known address come last, by their number."""
    return address is None, address or (), number


@dataclass(frozen=True, slots=True)
class Card:
    folder: str
    driver: str | None
    address: PciAddress | None

    @property
    def device_folder(self) -> str:
        return f"{self.folder}/device"

    def name(self, vendor: str) -> str:
        """Few cards tell their name. The others go by their PCI device id."""
        if product_name := read_text(f"{self.device_folder}/product_name"):
            return product_name
        return f"{vendor} GPU {read_text(f'{self.device_folder}/device') or ''}".strip()


def find_cards(vendor_id: str, drivers: tuple[str, ...]) -> list[Card]:
    """The cards that one of the drivers runs, in PCI order."""
    drm = sysfs_path("class/drm")
    found = []
    for number in numbered_entries(drm, "card"):
        folder = f"{drm}/card{number}"
        device = f"{folder}/device"
        driver = _driver_of(device)
        if driver in drivers or (driver is None and _is_made_by(device, vendor_id)):
            address = _address_of(device)
            found.append((pci_order(address, number), Card(folder, driver, address)))
    return [card for _, card in sorted(found, key=lambda entry: entry[0])]


def why_no_cards(vendor_id: str, drivers: tuple[str, ...]) -> BackendError | None:
    """What is wrong with the vendor's GPUs on the PCI bus. None if there are none."""
    bus = sysfs_path("bus/pci/devices")
    errors = []
    for name in sorted(list_folder(bus)):
        device = f"{bus}/{name}"
        if not _is_made_by(device, vendor_id):
            continue
        pci_class = (read_text(f"{device}/class") or "")[:4]
        if pci_class not in (DISPLAY_CLASS, ACCELERATOR_CLASS):
            continue
        driver, wanted = _driver_of(device), " or ".join(drivers)
        if driver is None:
            # Many servers leave the graphics in their processor without a driver.
            is_routine = parse_pci_address(name) == INTEL_INTEGRATED_ADDRESS
            reason = f"the {wanted} driver is not loaded for its device at {name}"
            errors.append(BackendError(reason, is_routine=is_routine))
        elif driver in drivers:
            reason = f"its device at {name} cannot be read under {sysfs_path('class/drm')}"
            errors.append(BackendError(reason))
        elif pci_class == DISPLAY_CLASS:
            reason = f"its device at {name} is bound to {driver}, not to {wanted}"
            errors.append(BackendError(reason, is_routine=True))
    return min(errors, key=lambda error: error.is_routine, default=None)


def _is_made_by(device: str, vendor_id: str) -> bool:
    vendor = read_text(f"{device}/vendor") or _uevent(device, "PCI_ID") or ""
    return vendor.lower().removeprefix("0x").partition(":")[0] == vendor_id


def _driver_of(device: str) -> str | None:
    try:
        return os.path.basename(os.readlink(f"{device}/driver").rstrip("/"))
    except OSError:
        return _uevent(device, "DRIVER")


def _address_of(device: str) -> PciAddress | None:
    linked = parse_pci_address(os.path.basename(os.path.realpath(device)))
    return linked or parse_pci_address(_uevent(device, "PCI_SLOT_NAME"))


def _uevent(device: str, key: str) -> str | None:
    match = re.search(rf"^{key}=(\S+)", read_text(f"{device}/uevent") or "", re.MULTILINE)
    return match[1] if match else None
