"""`scaleprof diff`: what got slower or faster, by line."""

import argparse
import gc
import math
import sys
from typing import TextIO

from scaleprof._cli.options import Parser
from scaleprof._cli.saved import outputs_beside
from scaleprof._delivery import hand_over
from scaleprof._diff.change import DEFAULT_NOISE_PCT
from scaleprof._diff.comparison import compare, without_text
from scaleprof._diff.documents import RENDERERS, to_json
from scaleprof._diff.inputs import check_is_latest, read_side
from scaleprof._diff.verdict import judge
from scaleprof._errors import UsageError
from scaleprof._messages import tell
from scaleprof._outputs import Output

_EPILOG = """\
--fail-above judges the rise in the job's elapsed time, and in its CPU time if the
run got no shorter. For traces, it judges the steps. The status is 0 if the rise
is within PCT percent, 1 if it is above, 2 for bad input or a job that failed or
was not profiled, and 3 if it is above but noise could explain it. A folder of
about four runs for each side, recorded in turn, settles most of those."""


def diff(arguments: list[str]) -> int:
    options = _parse(arguments)
    gc.disable()  # millions of objects and no cycles
    old, new = read_side(options.old), read_side(options.new)
    if options.fail_above is not None:
        check_is_latest(new.side)
    outputs = outputs_beside([*old.files, *new.files], options, tuple(RENDERERS))

    comparison = compare(old.side, new.side, options.noise)
    comparison.notes.extend(dict.fromkeys([*old.notes, *new.notes]))
    if options.no_source:  # only now, since the text tells where lines went
        comparison = without_text(comparison)
    verdict = judge(comparison, options.fail_above)

    def save(output: Output) -> None:
        output.replace_with(RENDERERS[output.extension](comparison, verdict, options.top).encode())

    def print_tables(stream: TextIO) -> None:
        from scaleprof._diff.terminal import print_comparison  # rich is slow to import

        print_comparison(comparison, verdict, options.top, stream)

    tables_to = None if options.quiet or options.json else sys.stdout
    make_json = (lambda: to_json(comparison, verdict, None)) if options.json else None
    if failures := hand_over(outputs, save, make_json, tables_to, print_tables):
        raise UsageError(" and ".join(failures))
    if verdict.status and tables_to is None:
        tell(verdict.text)
    return verdict.status


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="scaleprof diff",
        usage="%(prog)s OLD NEW [--fail-above PCT] [-o FILE]... [OPTIONS]",
        description="Show what got slower or faster between two profiles, by line.",
        epilog=_EPILOG,
    )
    parser.add_argument(
        "old", metavar="OLD", help="a profile from before the change, or a folder of them"
    )
    parser.add_argument("new", metavar="NEW", help="the same from after it")
    parser.add_argument(
        "--fail-above",
        type=_percentage,
        metavar="PCT",
        help="exit 0 only if the job got at most PCT percent slower; see below",
    )
    parser.add_argument(
        "--noise",
        type=_percentage,
        metavar="PCT",
        help=f"how much the machine's speed varies between runs (default: {DEFAULT_NOISE_PCT:g}, "
        "or what repeated runs show)",
    )
    parser.add_report_options("FILE.html, FILE.md, FILE.txt or FILE.json", subject="comparison")
    return parser.parse_intermixed_args(arguments)


def _percentage(text: str) -> float:
    try:
        pct = float(text.removesuffix("%"))
    except ValueError:
        pct = math.nan
    if not 0 <= pct <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more, such as 10")
    return pct
