"""The terminal report: one short screen."""

from collections.abc import Iterator
from typing import TextIO

from rich.console import RenderableType
from rich.text import Text

from scaleprof._model import Profile
from scaleprof._reports import figures, labels, summary
from scaleprof._reports.device_tables import device_parts
from scaleprof._reports.screen import print_parts
from scaleprof._reports.text import encodable

_COMMAND_ROWS = 2
_MOST_FINDINGS = 8
_LEAST_TEXT_WIDTH = 20


def print_report(
    profile: Profile,
    stream: TextIO,
    width: int | None = None,
    top: int | None = None,
    way_to_more: str = "--top N or --all",
) -> None:
    """Writes the report in one piece. An OSError from the stream is the caller's to handle.

    `top` is the most rows for each table, however little they cost.
    """
    print_parts(
        lambda width, encoding: _Report(profile, width, encoding, top, way_to_more).parts(),
        stream,
        width,
    )


class _Report:
    """Builds Text and never str, in which rich would look for markup."""

    def __init__(
        self, profile: Profile, width: int, encoding: str, top: int | None, way_to_more: str
    ) -> None:
        self._profile = profile
        self._top = top
        self._way_to_more = way_to_more
        self._width = width
        self._encoding = encoding

    def parts(self) -> Iterator[RenderableType]:
        yield from self._header()
        yield from self._findings()
        yield from device_parts(self._profile, self._encoding, self._top)
        if self._profile.sampled_lines:
            yield Text()
            yield from self._lines() if self._profile.lines else [Text(summary.NO_LINES)]

    def _lines(self) -> Iterator[RenderableType]:
        from scaleprof._reports.line_tables import line_parts  # most of the report's modules

        return line_parts(self._profile, self._top, self._width, self._encoding, self._way_to_more)

    def _safe(self, text: str) -> str:
        return encodable(text, self._encoding)

    def _header(self) -> Iterator[Text]:
        command = self._safe(labels.title(self._profile))
        title = labels.shortened(f"scaleprof: {command}", _COMMAND_ROWS * self._width)
        yield Text(title, "bold")
        yield from self._facts()
        if not self._profile.complete:
            yield Text(summary.INCOMPLETE, "yellow")
        if self._profile.focus:
            yield Text(self._safe(summary.narrowing(self._profile)), "yellow")
        for warning in self._profile.warnings:
            yield Text.assemble(("warning: ", "yellow"), self._safe(warning))

    def _facts(self) -> Iterator[Text]:
        """Breaks rows between facts, never between a number and its unit."""
        row = Text()
        for fact in summary.run_facts(self._profile):
            text = Text.assemble(
                f"{fact.label} ",
                (fact.value, "bold red" if fact.is_alarming else "bold"),
                f" ({fact.remark})" if fact.remark else "",
            )
            joined = Text("   ").join([row, text]) if row else text
            if row and joined.cell_len > self._width:
                yield row
                joined = text
            row = joined
        yield row

    def _findings(self) -> Iterator[Text]:
        findings = self._profile.findings
        if not findings:
            return
        import textwrap

        yield Text()
        yield Text("Findings", "bold")
        shown = findings[: max(self._top or 0, _MOST_FINDINGS)]
        indent = len(f"{len(shown)}. ")
        width = max(self._width - indent, _LEAST_TEXT_WIDTH)
        for number, finding in enumerate(shown, 1):
            rows = textwrap.wrap(self._safe(finding.text), width, break_on_hyphens=False)
            for index, row in enumerate(rows):
                text = Text.assemble((("" if index else f"{number}. ").rjust(indent), "bold"), row)
                text.highlight_regex(r"\S+\.\w+:\d+", "cyan")
                yield text
        if len(findings) > len(shown):
            left_out = figures.counted(len(findings) - len(shown), "more finding")
            yield Text(f"{left_out} left out.", "dim")
        if not self._profile.devices:
            yield Text()
