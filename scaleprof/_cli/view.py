"""`scaleprof view`: shows or converts a saved profile."""

import os
import sys

from scaleprof._cli.deliver import deliver
from scaleprof._cli.options import Parser
from scaleprof._errors import UsageError
from scaleprof._outputs import Output
from scaleprof._profile_json import load_profile
from scaleprof._reports.narrowing import narrowed


def view(arguments: list[str]) -> int:
    parser = Parser(
        prog="scaleprof view",
        usage="%(prog)s PROFILE [-o FILE]... [--process WHICH]...",
        description="Show or convert a saved profile, without the program or its sources.",
    )
    parser.add_report_options()
    parser.add_process_option()
    parser.add_argument("profile", metavar="PROFILE", help="a .json file that scaleprof wrote")
    options = parser.parse_args(arguments)

    outputs = [Output(name, is_recording=False) for name in options.output]
    if any(output.path == os.path.realpath(options.profile) for output in outputs):
        raise UsageError(
            f"-o would replace {options.profile}, which is being read; pick a new name"
        )
    profile = load_profile(options.profile)
    profile.focus = options.process
    narrowed(profile)  # a wrong choice is refused before anything is written
    tables_to = None if options.quiet or options.json else sys.stdout
    if failures := deliver(profile, outputs, options.json, tables_to):
        raise UsageError(" and ".join(failures))
    return 0
