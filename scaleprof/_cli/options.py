"""What the commands share: their report options, and how they speak to the user."""

import argparse
import contextlib
import math
import sys
from typing import NoReturn

import scaleprof
from scaleprof._errors import UsageError

_PROFILE_FILES = (
    "FILE.json, .json.gz, .html, .txt, .md, .csv, .folded, .pb.gz, "
    ".speedscope.json[.gz] or .trace.json[.gz]"
)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, usage: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog=prog,
            usage=usage,
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # a new option would break a script that abbreviates
        )
        version = f"scaleprof {scaleprof.__version__}"
        self.add_argument("--version", action="version", version=version)

    def add_report_options(
        self, files: str = _PROFILE_FILES, has_lines: bool = True, subject: str = "profile"
    ) -> None:
        self.add_argument(
            "-o",
            "--output",
            action="append",
            default=[],
            metavar="FILE",
            help=f"save as {files}; can be repeated",
        )
        self.add_argument(
            "--json", action="store_true", help=f"print the {subject}'s JSON, alone, on stdout"
        )
        self.add_argument(
            "-q", "--quiet", action="store_true", help="print no tables and no messages but errors"
        )
        if has_lines:
            self.add_line_options()

    def add_line_options(self) -> None:
        """`top` is the most rows for a table, or None for a short screen."""
        rows = self.add_mutually_exclusive_group()
        rows.add_argument("--top", type=_count, metavar="N", help="show N rows in each table")
        rows.add_argument(
            "--all",
            action="store_const",
            const=sys.maxsize,
            dest="top",
            help="show every row of each table",
        )
        self.add_argument(
            "--no-source", action="store_true", help="leave all source text out of every output"
        )

    def add_process_option(self) -> None:
        self.add_argument(
            "--process",
            action="append",
            default=[],
            metavar="WHICH",
            help="narrow all but the saved profile to a role, a rank or a pid; can be repeated",
        )

    def add_border_options(self) -> None:
        for name, effect in (("--include", "as your own"), ("--exclude", "as a library")):
            self.add_argument(
                name,
                action="append",
                default=[],
                metavar="CODE",
                help=f"treat a package, folder, file or glob {effect}; can be repeated",
            )

    def takes_a_value(self, word: str) -> bool:
        """Whether the word after this option is its value, as after `-o` or `-qo`."""
        counts = {name: each.nargs for each in self._actions for name in each.option_strings}
        *flags, last = [word] if word.startswith("--") else [f"-{letter}" for letter in word[1:]]
        return all(counts.get(flag) == 0 for flag in flags) and counts.get(last, 0) != 0

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(text)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 30 or 0.5")


def _count(text: str) -> int:
    try:
        count = int(text)
    except ValueError:
        count = 0
    if count < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return min(count, sys.maxsize)
