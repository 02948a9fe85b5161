"""`scaleprof merge`: joins the profiles of several hosts or ranks."""

import contextlib
import gc
import os
import sys

from scaleprof._cli.deliver import deliver
from scaleprof._cli.options import Parser
from scaleprof._errors import UsageError
from scaleprof._merge import Merger
from scaleprof._merge.reading import load_profiles
from scaleprof._outputs import Output
from scaleprof._reports.narrowing import narrowed


def merge(arguments: list[str]) -> int:
    parser = Parser(
        prog="scaleprof merge",
        usage="%(prog)s PROFILE... [-o FILE]... [--process WHICH]...",
        description="Join the profiles of several hosts or ranks into one.",
    )
    parser.add_report_options()
    parser.add_process_option()
    parser.add_argument(
        "profiles", nargs="+", metavar="PROFILE", help="a .json file that scaleprof wrote"
    )
    options = parser.parse_intermixed_args(arguments)

    outputs = [Output(name, is_recording=False) for name in dict.fromkeys(options.output)]
    if options.quiet and not outputs and not options.json:
        parser.error("with --quiet the result would go nowhere, so give -o FILE")
    written = {output.path for output in outputs}
    for name in options.profiles:
        if os.path.realpath(name) in written:
            raise UsageError(f"-o would replace {name}, which is being read; pick a new name")

    gc.disable()  # millions of objects and no cycles: it would only scan them again and again
    merger = Merger()
    with contextlib.closing(load_profiles(options.profiles)) as loaded:
        for name, (part, stacks) in zip(options.profiles, loaded, strict=True):
            merger.add(name, part, stacks)
    profile = merger.finish()
    del merger  # the parts' own lines and timelines
    profile.focus = options.process
    narrowed(profile)  # a wrong choice is refused before anything is written

    tables_to = None if options.quiet or options.json else sys.stdout
    if failures := deliver(profile, outputs, options.json, tables_to):
        raise UsageError(" and ".join(failures))
    return 0
