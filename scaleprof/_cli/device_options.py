"""--device and --run-on."""

import argparse
import contextlib
import os
from typing import NamedTuple

from scaleprof._errors import DeviceError
from scaleprof._variables import set_variables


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
    from scaleprof._devices.inventory import split_choices

    # Ids name their vendors, so another's driver, which may be slow or hung, is left alone.
    words = split_choices([*options.device, *options.run_on])
    if all(":" in word for word in words) or (words == ["none"] and not options.run_on):
        with contextlib.suppress(DeviceError):  # a refusal lists the devices of all vendors
            return _choose(options, words)
    return _choose(options, None)


def _choose(options: argparse.Namespace, only_vendors_of: list[str] | None) -> DeviceChoice:
    from scaleprof._devices.inventory import open_inventory

    environment = dict(os.environ)
    with open_inventory(only_vendors_of) as inventory:
        confined = inventory.choose(options.run_on)
        watched = inventory.choose(options.device) if options.device else confined
        if options.run_on:
            set_variables(environment, inventory.confinement(confined))
    return DeviceChoice([each.id for each in watched], environment)
