"""The terminal report: one short screen."""

from collections.abc import Iterator
from typing import NamedTuple, TextIO

from rich.console import RenderableType
from rich.text import Text

from scaleprof._model import Line, Profile
from scaleprof._reports import figures, labels, selection, summary
from scaleprof._reports.columns import Column, Place, figures_fit, plan_layout, table_rows
from scaleprof._reports.device_tables import DEVICE_STYLE, device_parts
from scaleprof._reports.screen import print_parts
from scaleprof._reports.text import encodable

_COMMAND_ROWS = 2
_UNRESOLVED_LEGEND = (
    f"{figures.UNRESOLVED_MARK} marks the average around a line too brief for the driver to "
    "tell apart."
)


class _Section(NamedTuple):
    title: str
    meaning: str
    lines: list[Line]
    columns: list[Column]


def print_report(profile: Profile, stream: TextIO, width: int | None = None) -> None:
    """Writes the report in one piece. An OSError from the stream is the caller's to handle."""
    print_parts(lambda width, encoding: _Report(profile, width, encoding).parts(), stream, width)


class _Report:
    """Builds Text and never str, in which rich would look for markup."""

    def __init__(self, profile: Profile, width: int, encoding: str) -> None:
        self._profile = profile
        self._width = width
        self._encoding = encoding
        self._file_names = labels.short_file_names(profile.lines)

    def parts(self) -> Iterator[RenderableType]:
        yield from self._header()
        yield from device_parts(self._profile, self._encoding)
        if self._profile.sampled_lines:
            yield from self._lines()

    def _safe(self, text: str) -> str:
        return encodable(text, self._encoding)

    def _header(self) -> Iterator[Text]:
        command = self._safe(labels.title(self._profile))
        title = labels.shortened(f"scaleprof: {command}", _COMMAND_ROWS * self._width)
        yield Text(title, "bold")
        yield from self._facts()
        if not self._profile.complete:
            yield Text(summary.INCOMPLETE, "yellow")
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

    def _lines(self) -> Iterator[Text]:
        yield Text()
        if not self._profile.lines:
            yield Text(summary.NO_LINES)
            return
        screen = selection.first_screen(self._profile)
        shown = screen.by_cpu + screen.by_wait + screen.by_device
        device_ids = selection.device_columns(self._profile, shown)
        sections = self._sections(screen)
        has_range = len(device_ids) > 1 and not all(
            figures_fit(each.columns + self._device_columns(each.lines, device_ids), self._width)
            for each in sections
        )
        for section in sections:
            if has_range:
                section.columns.append(_range_column(section.lines))
            else:
                section.columns.extend(self._device_columns(section.lines, device_ids))
        yield from self._tables(sections)
        if device_ids:
            yield Text(_device_legend(len(device_ids), has_range), "dim")
        if selection.any_unresolved(shown):
            yield Text(_UNRESOLVED_LEGEND, "dim")
        if screen.left_out:
            yield Text(f"{figures.counted(screen.left_out, 'more line')} left out.", "dim")

    def _sections(self, screen: selection.FirstScreen) -> list[_Section]:
        sections = [
            _cpu_section(screen.by_cpu, self._profile.cpu_s),
            _wait_section(screen.by_wait, self._profile.elapsed_s),
            _device_section(screen.by_device),
        ]
        return [section for section in sections if section.lines]

    def _device_columns(self, lines: list[Line], device_ids: list[str]) -> list[Column]:
        return [
            Column(
                self._safe(id_),
                [figures.line_utilization(line.devices.get(id_)) for line in lines],
                DEVICE_STYLE,
            )
            for id_ in device_ids
        ]

    def _tables(self, sections: list[_Section]) -> Iterator[Text]:
        if not sections:
            return
        places = [[self._place(line) for line in section.lines] for section in sections]
        layout = plan_layout(
            [place for of_section in places for place in of_section],
            [section.columns for section in sections],
            self._width,
        )
        for index, section in enumerate(sections):
            if index:
                yield Text()
            yield Text.assemble((section.title, "bold"), (f" ({section.meaning})", "dim"))
            yield from table_rows(places[index], section.columns, layout)
        yield Text()

    def _place(self, line: Line) -> Place:
        return Place(
            location=self._safe(f"{self._file_names[line.file]}:{line.line}"),
            function=self._safe(labels.function_name(line)),
            source=self._safe(labels.source_text(line)),
        )


def _cpu_section(lines: list[Line], job_cpu_s: float | None) -> _Section:
    splits = [figures.cpu_split(line) for line in lines]
    columns = [
        Column("CPU", [figures.seconds(line.cpu_s) for line in lines], "bold"),
        Column("of job", [figures.share(line.cpu_s, job_cpu_s) for line in lines], "bold"),
        *(Column(kind, [split[kind] for split in splits]) for kind in figures.CPU_KINDS),
    ]
    return _Section("Hottest lines", "time on a CPU", lines, columns)


def _wait_section(lines: list[Line], elapsed_s: float | None) -> _Section:
    columns = [
        Column("wait", [figures.seconds(line.blocked_s) for line in lines], "bold"),
        Column("of run", [figures.share(line.blocked_s, elapsed_s) for line in lines], "bold"),
    ]
    return _Section("Longest waits", "time off the CPU, summed over threads", lines, columns)


def _device_section(lines: list[Line]) -> _Section:
    columns = [
        Column("CPU", [figures.seconds(line.cpu_s) for line in lines]),
        Column("wait", [figures.seconds(line.blocked_s) for line in lines]),
    ]
    return _Section("Other lines", "highest device utilization first", lines, columns)


def _range_column(lines: list[Line]) -> Column:
    return Column("devices", [_utilization_range(line) for line in lines], DEVICE_STYLE)


def _utilization_range(line: Line) -> str:
    reported = (each.utilization_pct for each in line.devices.values())
    percents = [pct for pct in reported if pct is not None]
    if not percents:
        return figures.UNKNOWN
    lowest, highest = figures.percent(min(percents)), figures.percent(max(percents))
    span = highest if lowest == highest else f"{lowest.removesuffix('%')}-{highest}"
    return figures.UNRESOLVED_MARK + span if selection.any_unresolved([line]) else span


def _device_legend(device_count: int, has_range: bool) -> str:
    if has_range:
        return f"devices: the least and most busy of {device_count} while the line ran or waited."
    return "A device's column says how busy it was while the line ran or waited."
