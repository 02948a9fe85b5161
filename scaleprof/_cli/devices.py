"""`scaleprof devices`: lists the accelerators of all vendors."""

import dataclasses
import json
import sys

from scaleprof._cli.options import Parser
from scaleprof._delivery import print_guarded
from scaleprof._devices.inventory import open_inventory
from scaleprof._errors import UsageError
from scaleprof._messages import tell


def devices(arguments: list[str]) -> int:
    parser = Parser(
        prog="scaleprof devices",
        usage="%(prog)s [--json]",
        description="List the accelerators of all vendors, and say why a vendor has none.",
    )
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    options = parser.parse_args(arguments)

    with open_inventory() as inventory:
        accelerators, absences = inventory.accelerators, inventory.absences
    if options.json:
        for absence in absences:
            tell(f"{absence}.")
        text = json.dumps([dataclasses.asdict(each) for each in accelerators], indent=2)
        failures = print_guarded(sys.stdout, "the list", lambda stream: print(text, file=stream))
    else:
        from scaleprof._reports.device_tables import print_inventory

        failures = print_guarded(
            sys.stdout, "the list", lambda stream: print_inventory(accelerators, absences, stream)
        )
    if failures:
        raise UsageError(failures[0])
    return 0
