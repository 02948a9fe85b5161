"""`scaleprof import`: makes a profile from PyTorch's traces."""

import argparse
import gc
import os
import sys

from scaleprof._cli.options import Parser, positive_number
from scaleprof._cli.saved import outputs_beside, refuse_to_lose_result, show_and_save
from scaleprof._masking.profiles import Masker
from scaleprof._messages import tell
from scaleprof._trace.border import Border
from scaleprof._trace.files import find_files
from scaleprof._trace.progress import ProgressBar
from scaleprof._trace.source import MOST_UNPACKED_GB, Source


def import_traces(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    refuse_to_lose_result(parser, options)
    files = find_files(options.traces)
    paths = [file.path for file in files]
    outputs = outputs_beside(paths, options)

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start one for each core
    from scaleprof._trace.importer import import_files

    gc.disable()  # what the parser makes has no cycles
    with ProgressBar(paths, is_wanted=not options.quiet) as bar:
        profile = import_files(
            files,
            Border(options.include, options.exclude),
            lambda path: Source(path, options.max_unpacked_gb, bar.next_file()),
        )
    profile.command = ["scaleprof", "import", *options.traces]
    profile = Masker().masked(profile)
    if not _do_tables_show_warnings(options):
        for warning in profile.warnings:
            tell(warning)
    show_and_save(profile, outputs, options)
    return 0


def _do_tables_show_warnings(options: argparse.Namespace) -> bool:
    """On the same screen, where they would otherwise appear twice."""
    are_seen = all(stream is not None and stream.isatty() for stream in (sys.stdout, sys.stderr))
    return are_seen and not options.quiet and not options.json


def _parser() -> Parser:
    parser = Parser(
        prog="scaleprof import",
        usage="%(prog)s TRACE... [-o FILE]... [OPTIONS]",
        description="Make a profile from the traces of PyTorch's profiler.",
    )
    parser.add_report_options()
    parser.add_process_option()
    parser.add_border_options()
    parser.add_argument(
        "--max-unpacked-gb",
        type=positive_number,
        default=MOST_UNPACKED_GB,
        metavar="GB",
        help="refuse a trace that is larger than this once unpacked (default: %(default)g)",
    )
    parser.add_argument(
        "traces", nargs="+", metavar="TRACE", help="a .json or .json.gz trace, or a folder of them"
    )
    return parser
