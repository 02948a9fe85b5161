"""`scaleprof merge`: joins the profiles of several hosts or ranks."""

import contextlib
import functools
import gc
from typing import Any

from scaleprof._cli.options import Parser
from scaleprof._cli.saved import outputs_beside, refuse_to_lose_result, show_and_save
from scaleprof._merge import Merger
from scaleprof._merge.forks import Fork, usable_cores
from scaleprof._merge.reading import load_profiles
from scaleprof._model import Profile
from scaleprof._profile_json import WrittenAhead, json_text

_LEAST_COSTS_FOR_A_FORK = 20_000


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
    with contextlib.ExitStack() as ending:
        is_saved = options.json or any(output.is_whole_profile for output in outputs)
        write_ahead = functools.partial(_write_ahead, ending) if is_saved else None
        profile = merger.finish(when_costs_joined=write_ahead)
        del merger  # the parts' own lines and timelines
        show_and_save(profile, outputs, options)
    return 0


def _write_ahead(ending: contextlib.ExitStack, profile: Profile) -> None:
    """The JSON of these two takes about as long as all else that is left to do."""

    def written_ahead(values: list[Any]) -> WrittenAhead:
        writer = ending.enter_context(contextlib.closing(Fork(map(json_text, [values]))))
        ahead = WrittenAhead(values)
        ahead.text = functools.cache(lambda: writer.next() or json_text(values))
        return ahead

    if len(profile.stack_costs) >= _LEAST_COSTS_FOR_A_FORK and usable_cores() > 1:
        profile.stack_costs = written_ahead(profile.stack_costs)
        profile.devices = written_ahead(profile.devices)
