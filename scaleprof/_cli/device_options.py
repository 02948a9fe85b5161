"""--device and --run-on."""

import argparse
import os
from typing import TYPE_CHECKING, NamedTuple

from scaleprof._errors import DeviceError
from scaleprof._messages import tell
from scaleprof._variables import set_variables

if TYPE_CHECKING:
    from scaleprof._devices.inventory import Inventory


class DeviceChoice(NamedTuple):
    ids: list[str] | None  # to watch; None for all that the program can see
    environment: dict[str, str]  # for the program


def add_device_options(parser: argparse.ArgumentParser) -> None:
    watch = "watch only D: an index or id from `scaleprof devices`, or none; can be repeated"
    confine = "as --device, and also confine the program to D"
    for name, effect in (("--device", watch), ("--run-on", confine)):
        parser.add_argument(name, action="append", default=[], metavar="D", help=effect)


def choose_devices(options: argparse.Namespace) -> DeviceChoice:
    if not options.device and not options.run_on:
        return DeviceChoice(None, dict(os.environ))
    from scaleprof._devices.companion import DISCOVERY_WAIT_S
    from scaleprof._devices.inventory import LONGEST_OPENING_S, open_inventory, split_choices

    # Ids name their vendors, so another's driver, which may be slow or hung, is left alone.
    words = split_choices([*options.device, *options.run_on])
    if all(":" in word for word in words) or (words == ["none"] and not options.run_on):
        # A job that is only watched need not wait long to have its ids checked.
        wait_s = LONGEST_OPENING_S if options.run_on else DISCOVERY_WAIT_S
        with open_inventory(words, wait_s) as inventory:
            try:
                return _choose(options, inventory)
            except DeviceError:  # a refusal lists the devices of all vendors
                if inventory.has_failures:
                    raise
    with open_inventory() as inventory:
        return _choose(options, inventory)


def _choose(options: argparse.Namespace, inventory: "Inventory") -> DeviceChoice:
    environment = dict(os.environ)
    confined = inventory.choose(options.run_on)
    ids = inventory.ids_to_watch(options.device or options.run_on)
    if options.run_on:
        set_variables(environment, inventory.confinement(confined))
    if ids is None:
        reasons = "; ".join(inventory.absences)
        tell(f"all devices are watched, since their indexes are not known ({reasons}).")
    return DeviceChoice(ids, environment)
