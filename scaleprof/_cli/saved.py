"""What the commands that start from saved profiles do alike."""

import argparse
import os
import sys
from collections.abc import Sequence

from scaleprof._cli.options import Parser
from scaleprof._delivery import deliver
from scaleprof._errors import UsageError
from scaleprof._exports import PROFILE_FORMATS
from scaleprof._model import Profile
from scaleprof._outputs import Output
from scaleprof._permissions import restrictions_of
from scaleprof._reports.narrowing import narrowed
from scaleprof._reports.no_source import without_source

_STACK_FORMATS = (".folded", ".pb", ".speedscope")


def outputs_beside(
    inputs: Sequence[str], options: argparse.Namespace, formats: tuple[str, ...] = PROFILE_FORMATS
) -> list[Output]:
    """None of them replaces an input, or is more readable than one."""
    restrictions = restrictions_of(*filter(os.path.isfile, inputs))  # a pipe's mode tells nothing
    outputs = [
        Output(name, formats, is_recording=False, restrictions=restrictions)
        for name in dict.fromkeys(options.output)
    ]
    written = {output.path for output in outputs}
    for name in inputs:
        if os.path.realpath(name) in written:
            raise UsageError(f"-o would replace {name}, which is being read; pick a new name")
    return outputs


def refuse_to_lose_result(parser: Parser, options: argparse.Namespace) -> None:
    """For a command that makes a new profile, which must end up somewhere."""
    if options.quiet and not options.output and not options.json:
        parser.error("with --quiet the result would go nowhere, so give -o FILE")


def show_and_save(profile: Profile, outputs: list[Output], options: argparse.Namespace) -> None:
    if options.no_source:
        profile = without_source(profile)
    profile.focus = options.process
    for output in outputs:
        if not profile.sampled_lines and output.extension.startswith(_STACK_FORMATS):
            raise UsageError(
                f"{output.name} would be empty, since `monitor` records no stacks; "
                "use a name like profile.html or profile.trace.json"
            )
    narrowed(profile)  # a wrong choice is refused before anything is written
    tables_to = None if options.quiet or options.json else sys.stdout
    if failures := deliver(profile, outputs, options.json, tables_to, top=options.top):
        raise UsageError(" and ".join(failures))
