"""The terminal's tables of lines: which there are, and the columns that fit."""

from scaleprof._job import Job
from scaleprof._model import Line
from scaleprof._reports import figures, labels, selection
from scaleprof._reports.by_process import ByProcess, rank_cells
from scaleprof._reports.columns import Column, Section, figures_fit, spare_width
from scaleprof._reports.device_rows import DeviceTable
from scaleprof._reports.device_tables import DEVICE_STYLE
from scaleprof._reports.shares import Share, Shares
from scaleprof._reports.side_sections import memory_legends, side_sections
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
        job: Job,
        top: int | None,
        by_process: ByProcess,
        width: int,
        encoding: str,
    ) -> None:
        self.legends: list[str] = []
        profile = self._profile = job.profile
        self._shares = Shares(job)
        self._top = top
        self._seconds = figures.seconds_of(profile)
        self._by_process = by_process
        self._width = width
        self._encoding = encoding
        self._sign = "±" if encodable("±", encoding) == "±" else "+-"

        screen = selection.first_screen(profile, top)
        cpu = (self._traced if profile.from_trace else self._cpu)(screen.by_cpu)
        waits = self._waits(screen.by_wait)
        ranked = [
            self._of_devices(screen.idle),
            self._of_devices(screen.busy),
            cpu,
            waits,
        ]
        if not profile.from_trace:  # there the kernels' launchers say it better
            ranked.append(_other(screen.by_device))
        ranked = [section for section in ranked if section.lines]
        self._add_devices(ranked)
        runners = [encodable(self._shares.runner(line), encoding) for line in cpu.lines]
        in_column = Column("mostly in", runners, "dim", is_text=True)
        if (
            any(runners)
            and not profile.from_trace
            and figures_fit([*cpu.columns, in_column], width)
        ):
            cpu.columns.append(in_column)
        imports = _imports(screen.by_import, selection.import_s(profile))
        apart = [*side_sections(profile, top, self._blockers()), self._ranks(), imports]
        self.tables = ranked + [section for section in apart if section.lines]
        self.legends += memory_legends(profile, self.tables)
        shown = {(line.file, line.line): line for each in self.tables for line in each.lines}
        for row in (*screen.idle.rows, *screen.busy.rows):
            shown.update(((line.file, line.line), line) for line in (*row.quoted, *row.listed))
        self.left_out = sum((line.file, line.line) not in shown for line in profile.lines)
        if any(line.stands_for_function for line in shown.values()):
            self.legends.append(labels.FUNCTION_LEGEND)

    def _of_devices(self, table: DeviceTable) -> Section:
        rows = table.rows
        columns = [
            Column(table.heading, [table.time_text(row, self._seconds) for row in rows], "bold"),
            Column(table.share_heading, list(map(table.share, rows)), "bold"),
        ]
        remarks = list(map(table.remark, rows))
        joint = {at: row for at, row in enumerate(rows) if row.is_joint}
        lines = [row.line for row in rows]
        return Section(
            table.title, table.meaning, lines, columns, remarks=remarks, joint_rows=joint
        )

    def _traced(self, lines: list[Line]) -> Section:
        """A trace does not tell whether a thread was on a CPU, or in the kernel."""
        splits = [figures.cpu_split(self._shares.cpu(line)) for line in lines]
        time = Column("time", [self._seconds(line.steady_cpu_s) for line in lines], "bold")
        kinds = [Column(kind, [split[kind] for split in splits]) for kind in figures.CPU_KINDS[:2]]
        shares = list(map(self._shares.running, lines))
        columns = [time, *self._share_columns(lines, shares, [time, *kinds]), *kinds]
        return Section(
            "Hottest lines", "wall time on the host, summed over threads", lines, columns
        )

    def _cpu(self, lines: list[Line]) -> Section:
        splits = [figures.cpu_split(self._shares.cpu(line)) for line in lines]
        shares = [self._shares.running(line).text for line in lines]
        columns = [
            Column("CPU", [figures.seconds(line.steady_cpu_s) for line in lines], "bold"),
            Column(self._shares.running_heading, shares, "bold"),
            *(Column(kind, [split[kind] for split in splits]) for kind in figures.CPU_KINDS),
        ]
        remarks = [figures.helper_remark(self._shares.cpu(line)) for line in lines]
        return Section("Hottest lines", "time on a CPU", lines, columns, remarks=remarks)

    def _waits(self, lines: list[Line]) -> Section:
        columns = [Column("wait", [self._seconds(line.steady_wait_s) for line in lines], "bold")]
        if self._profile.stack_costs:
            kinds = [encodable(figures.wait_kind(line), self._encoding) for line in lines]
            columns.append(Column("for", kinds, is_text=True))
        columns += self._share_columns(lines, list(map(self._shares.waiting, lines)), columns)
        kind = "wall time" if self._profile.from_trace else "time off the CPU"
        return Section("Longest waits", f"{kind}, summed over threads", lines, columns)

    def _blockers(self) -> Section:
        lines = selection.loop_blockers(self._profile, self._top)
        shares = [self._shares.wall(line, "loop_blocked_s") for line in lines]
        columns = [
            Column("blocked", [self._seconds(each.loop_blocked_s) for each in lines], "bold")
        ]
        if any(line.longest_block_s for line in lines):
            columns.append(Column("longest", list(map(figures.longest_block, lines))))
        columns += self._share_columns(lines, shares, columns)
        return Section("Event loop blocked", "no other task could run", lines, columns)

    def _share_columns(
        self, lines: list[Line], shares: list[Share], others: list[Column]
    ) -> list[Column]:
        """Shares of wall time, and whose they are in the room that the other columns leave."""
        column = Column(self._shares.wall_heading, [share.text for share in shares], "bold")
        if not any(share.thread for share in shares):
            return [column]
        device_ids = selection.device_columns(self._profile, lines)[:1]
        taken = [*others, column, *self._device_columns(lines, device_ids, {})]
        room = max(spare_width(taken, self._width), _LEAST_NAME_WIDTH)
        names = [labels.shortened(encodable(each.thread, self._encoding), room) for each in shares]
        return [column, Column("thread", names, is_text=True)]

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
    cells = [figures.utilization_range(line.devices.values()) for line in lines]
    return Column("devices", cells, DEVICE_STYLE)
