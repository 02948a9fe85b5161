"""The terminal's tables of lines: which there are, and the columns that fit."""

from collections.abc import Callable

from scaleprof._model import Line, Profile
from scaleprof._reports import figures, labels, selection
from scaleprof._reports.by_process import ByProcess, rank_cells
from scaleprof._reports.columns import Column, Section, figures_fit, spare_width
from scaleprof._reports.device_tables import DEVICE_STYLE
from scaleprof._reports.side_sections import side_sections
from scaleprof._reports.text import encodable

_RANK_LINES = 4
_LEAST_NAME_WIDTH = 12
_UNRESOLVED_LEGEND = (
    f"{figures.UNRESOLVED_MARK} marks the average around a line too brief for the driver to "
    "tell apart."
)


class Sections:
    def __init__(
        self,
        profile: Profile,
        top: int | None,
        by_process: ByProcess,
        width: int,
        encoding: str,
    ) -> None:
        self.legends: list[str] = []
        self._profile = profile
        self._top = top
        self._seconds = figures.seconds_of(profile)
        self._by_process = by_process
        self._width = width
        self._encoding = encoding
        self._sign = "±" if encodable("±", encoding) == "±" else "+-"

        screen = selection.first_screen(profile, top)
        cpu = (self._traced if profile.from_trace else self._cpu)(screen.by_cpu)
        waits = self._waits(screen.by_wait)
        ranked = [_waste(screen.by_waste, self._seconds), cpu, waits]
        if not profile.from_trace:  # there the kernels' launchers say it better
            ranked.append(_other(screen.by_device))
        ranked = [section for section in ranked if section.lines]
        self._add_devices(ranked)
        runners = [encodable(by_process.runner(line), encoding) for line in cpu.lines]
        in_column = Column("mostly in", runners, "dim", is_text=True)
        if any(runners) and figures_fit([*cpu.columns, in_column], width):
            cpu.columns.append(in_column)
        imports = _imports(screen.by_import, selection.import_s(profile))
        apart = [*side_sections(profile, top), self._ranks(), imports]
        self.tables = ranked + [section for section in apart if section.lines]
        shown = {(line.file, line.line): line for each in self.tables for line in each.lines}
        self.left_out = sum((line.file, line.line) not in shown for line in profile.lines)
        if any(line.stands_for_function for line in shown.values()):
            self.legends.append(labels.FUNCTION_LEGEND)

    def _traced(self, lines: list[Line]) -> Section:
        """A trace does not tell whether a thread was on a CPU, or in the kernel."""
        splits = [figures.cpu_split(line) for line in lines]
        shares = [figures.share(line.steady_cpu_s, self._profile.elapsed_s) for line in lines]
        columns = [
            Column("time", [self._seconds(line.steady_cpu_s) for line in lines], "bold"),
            Column("of trace", shares, "bold"),
            *(Column(kind, [split[kind] for split in splits]) for kind in figures.CPU_KINDS[:2]),
        ]
        return Section(
            "Hottest lines", "wall time on the host, summed over threads", lines, columns
        )

    def _cpu(self, lines: list[Line]) -> Section:
        splits = [figures.cpu_split(line) for line in lines]
        shares = [figures.share(line.steady_cpu_s, self._profile.cpu_s) for line in lines]
        columns = [
            Column("CPU", [figures.seconds(line.steady_cpu_s) for line in lines], "bold"),
            Column("of job", shares, "bold"),
            *(Column(kind, [split[kind] for split in splits]) for kind in figures.CPU_KINDS),
        ]
        return Section("Hottest lines", "time on a CPU", lines, columns)

    def _waits(self, lines: list[Line]) -> Section:
        columns = [Column("wait", [self._seconds(line.steady_wait_s) for line in lines], "bold")]
        waiters = [waiter for line in lines if (waiter := self._by_process.waiter(line))]
        if len(waiters) < len(lines):  # a profile with no threads
            shares = [figures.share(line.steady_wait_s, self._profile.elapsed_s) for line in lines]
            columns.append(Column("of run", shares, "bold"))
        else:
            kinds = [encodable(figures.wait_kind(line), self._encoding) for line in lines]
            columns.append(Column("for", kinds, is_text=True))
            columns.append(Column("share", [waiter.share for waiter in waiters], "bold"))
            device_ids = selection.device_columns(self._profile, lines)[:1]
            room = spare_width(columns + self._device_columns(lines, device_ids, {}), self._width)
            names = [encodable(waiter.name, self._encoding) for waiter in waiters]
            names = [labels.shortened(name, max(room, _LEAST_NAME_WIDTH)) for name in names]
            columns.append(Column("of thread", names, is_text=True))
        kind = "wall time" if self._profile.from_trace else "time off the CPU"
        return Section("Longest waits", f"{kind}, summed over threads", lines, columns)

    def _ranks(self) -> Section:
        rows = self._by_process.rank_rows(self._top or _RANK_LINES)
        columns: list[Column] = []
        for is_summary in (False, True):
            cells = [rank_cells(row, is_summary) for row in rows]
            columns = [Column(name, [row[name] for row in cells]) for name in next(iter(cells), ())]
            if figures_fit(columns, self._width):
                break
        meaning = "share of each rank's time, largest difference first"
        return Section("Ranks", meaning, [row.line for row in rows], columns)

    def _add_devices(self, sections: list[Section]) -> None:
        shown = [line for section in sections for line in section.lines]
        ids = selection.device_columns(self._profile, shown)
        if not ids:
            return
        letters = labels.group_letters(shown)

        def fits(columns: list[list[Column]]) -> bool:
            pairs = zip(sections, columns, strict=True)
            return all(
                figures_fit(section.columns + added, self._width) for section, added in pairs
            )

        detailed = [self._device_columns(section.lines, ids, letters) for section in sections]
        plain = [self._device_columns(section.lines, ids, None) for section in sections]
        if fits(detailed):
            chosen = detailed
        elif len(ids) == 1 or fits(plain):
            chosen = plain
        else:
            chosen = [[_range_column(section.lines)] for section in sections]
        for section, added in zip(sections, chosen, strict=True):
            section.columns.extend(added)

        if chosen is detailed or chosen is plain:
            self.legends.append(
                "A device's column says how busy it was while the line ran or waited."
            )
        else:
            self.legends.append(
                f"devices: the least and most busy of {len(ids)} while the line ran or waited."
            )
        if chosen is detailed and selection.any_error_bar(shown):
            self.legends.append(f"{self._sign} says within how many points the true figure lies.")
        if selection.any_unresolved(shown):
            self.legends.append(_UNRESOLVED_LEGEND)
        if chosen is detailed and letters:
            self.legends.append(figures.GROUP_LEGEND)

    def _device_columns(
        self, lines: list[Line], ids: list[str], letters: dict[tuple[str, int | None], str] | None
    ) -> list[Column]:
        """With error bars and groups, unless `letters` is None."""
        columns = []
        for id_ in ids:
            figures_of = [line.devices.get(id_) for line in lines]
            cells = [figures.line_utilization(figure) for figure in figures_of]
            if letters is not None:
                remarks = [
                    letters.get((id_, figure.group), "")
                    if figure and not figure.resolved
                    else figures.error_bar(figure, self._sign)
                    for figure in figures_of
                ]
                if width := max(map(len, remarks), default=0):
                    cells = [f"{a} {b:<{width}}" for a, b in zip(cells, remarks, strict=True)]
            columns.append(Column(encodable(id_, self._encoding), cells, DEVICE_STYLE))
        return columns


def _waste(wastes: list[selection.Waste], seconds: Callable[[float], str]) -> Section:
    idle = [
        ("" if waste.is_resolved else figures.UNRESOLVED_MARK) + seconds(waste.idle_s)
        for waste in wastes
    ]
    shares = [figures.share(waste.idle_s, waste.watched_s) for waste in wastes]
    columns = [Column("idle", idle, "bold"), Column("of device time", shares, "bold")]
    lines = [waste.line for waste in wastes]
    return Section("Device time wasted", "idle while the line ran or waited", lines, columns)


def _other(lines: list[Line]) -> Section:
    columns = [
        Column("CPU", [figures.seconds(line.cpu_s) for line in lines]),
        Column("wait", [figures.seconds(line.blocked_s) for line in lines]),
    ]
    return Section("Other lines", "highest device utilization first", lines, columns)


def _imports(lines: list[Line], total_s: float) -> Section:
    columns = [
        Column("CPU", [figures.seconds(line.import_cpu_s) for line in lines]),
        Column("wait", [figures.seconds(line.import_wait_s) for line in lines]),
    ]
    meaning = f"{figures.seconds(total_s)} over all threads, not counted as hot lines or waits"
    return Section("Imports", meaning, lines, columns)


def _range_column(lines: list[Line]) -> Column:
    return Column("devices", [_utilization_range(line) for line in lines], DEVICE_STYLE)


def _utilization_range(line: Line) -> str:
    reported = (each.utilization_pct for each in line.devices.values())
    percents = [pct for pct in reported if pct is not None]
    if not percents:
        return figures.UNKNOWN
    span = figures.percent_range(percents)
    return figures.UNRESOLVED_MARK + span if selection.any_unresolved([line]) else span
