"""`scaleprof merge`: joins the profiles of several hosts or ranks."""

import contextlib
import gc

from scaleprof._cli.options import Parser
from scaleprof._cli.saved import outputs_beside, refuse_to_lose_result, show_and_save
from scaleprof._merge import Merger
from scaleprof._merge.reading import load_profiles


def merge(arguments: list[str]) -> int:
    parser = Parser(
        prog="scaleprof merge",
        usage="%(prog)s PROFILE... [-o FILE]... [OPTIONS]",
        description="Join the profiles of several hosts or ranks into one.",
    )
    parser.add_report_options()
    parser.add_process_option()
    parser.add_argument(
        "profiles", nargs="+", metavar="PROFILE", help="a .json file that scaleprof wrote"
    )
    options = parser.parse_intermixed_args(arguments)

    refuse_to_lose_result(parser, options)
    outputs = outputs_beside(options.profiles, options)

    gc.disable()  # millions of objects and no cycles: it would only scan them again and again
    merger = Merger()
    with contextlib.closing(load_profiles(options.profiles)) as loaded:
        for name, (part, stacks) in zip(options.profiles, loaded, strict=True):
            merger.add(name, part, stacks)
    profile = merger.finish()
    del merger  # the parts' own lines and timelines
    show_and_save(profile, outputs, options)
    return 0
