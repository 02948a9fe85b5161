"""--device and --run-on."""

import argparse
import os
from typing import NamedTuple

from scaleprof._api import set_variables

DEVICE_OPTIONS = ("--device", "--run-on")


class DeviceChoice(NamedTuple):
    ids: list[str] | None  # to watch; None for all that the program can see
    environment: dict[str, str]  # for the program


def add_device_options(parser: argparse.ArgumentParser) -> None:
    effects = (
        "watch only D: an index or id from `scaleprof devices`, or none; can be repeated",
        "as --device, and also confine the program to D",
    )
    for name, effect in zip(DEVICE_OPTIONS, effects, strict=True):
        parser.add_argument(name, action="append", default=[], metavar="D", help=effect)


def choose_devices(options: argparse.Namespace) -> DeviceChoice:
    environment = dict(os.environ)
    if not options.device and not options.run_on:
        return DeviceChoice(None, environment)
    from scaleprof._devices.inventory import open_inventory, split_choices

    if not options.run_on and split_choices(options.device) == ["none"]:
        return DeviceChoice([], environment)  # the way round a driver that hangs
    with open_inventory() as inventory:
        confined = inventory.choose(options.run_on)
        watched = inventory.choose(options.device) if options.device else confined
        if options.run_on:
            set_variables(environment, inventory.confinement(confined))
    return DeviceChoice([each.id for each in watched], environment)
