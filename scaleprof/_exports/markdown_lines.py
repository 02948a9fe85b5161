"""The tables of lines in the Markdown report."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from scaleprof._exports.call_paths import unmeasured
from scaleprof._exports.markdown_text import LONGEST_NAME, code, prose, short_code, table
from scaleprof._job import Job
from scaleprof._model import Line, Profile
from scaleprof._reports import figures, labels, selection
from scaleprof._reports.device_rows import DeviceTable
from scaleprof._reports.shares import OF_KERNEL_TIME, Share, Shares, kernel_share

_MOST_DEVICE_COLUMNS = 2
_MOST_EXTRA_LINES = 4
_LEAST_SHARE_OF_LARGEST = 0.01
_LEAST_BYTES = 1 << 20
_LONGEST_LIST = 1000

_Column = tuple[str, Callable[[Line], str]]


class LineTables:
    def __init__(self, profile: Profile, top: int | None) -> None:
        self._profile = profile
        self._top = top
        self._shares = Shares(Job(profile))
        self._seconds = figures.seconds_of(profile)
        self._file_names = labels.short_file_names(profile.lines)
        self.shown: dict[int, Line] = {}

    def blocks(self) -> Iterator[str]:
        yield from self._times()
        for title, heading, figure, least, write in (
            ("Longest awaits, summed over tasks", "Await", "await_s", 0, self._seconds),
            ("Memory at the peak", "Held", "memory_at_peak_bytes", _LEAST_BYTES, figures.size),
            ("Resident memory gained", "Gained", "memory_growth_bytes", _LEAST_BYTES, figures.size),
            ("Mapped pages gained", "Gained", "mapped_growth_bytes", _LEAST_BYTES, figures.size),
        ):
            yield from self._largest(title, heading, figure, least, write)
        shown = self.shown.values()
        if selection.device_columns(self._profile, shown):
            unresolved = " `~` marks the average around the line."
            yield "A device's column says how busy it was while the line ran or waited." + (
                unresolved if selection.any_unresolved(shown) else ""
            )
        if any(line.stands_for_function for line in shown):
            yield prose(labels.FUNCTION_LEGEND)

    def _times(self) -> Iterator[str]:
        screen = selection.first_screen(self._profile, self._top)
        yield from self._of_devices("Where devices idle", screen.idle)
        yield from self._of_devices(screen.busy.title, screen.busy)
        yield from self._table(
            "Kernel time, by the line that launched it",
            selection.launchers(self._profile, self._top),
            ("Time", lambda line: self._seconds(_kernel_s(line))),
            (_heading(OF_KERNEL_TIME), lambda line: kernel_share(self._profile, _kernel_s(line))),
        )
        yield from self._table("Hottest lines", screen.by_cpu, *self._cpu_columns())
        shares = self._shares
        yield from self._table(
            "Longest waits, summed over threads",
            screen.by_wait,
            ("Wait", lambda line: self._seconds(line.steady_wait_s)),
            ("For", lambda line: prose(labels.shortened(figures.wait_kind(line), LONGEST_NAME))),
            (_heading(shares.wall_heading), lambda line: _share(shares.waiting(line))),
        )
        blockers = selection.loop_blockers(self._profile, self._top)
        is_timed = any(line.longest_block_s for line in blockers)
        yield from self._table(
            "Event loop blocked",
            blockers,
            ("Blocked", lambda line: self._seconds(line.loop_blocked_s)),
            *[("Longest", figures.longest_block)] * is_timed,
            (
                _heading(shares.wall_heading),
                lambda line: _share(shares.wall(line, "loop_blocked_s")),
            ),
        )
        yield from self._table("Other lines with busy devices", screen.by_device)
        yield from self._table(
            "Slowest imports",
            screen.by_import,
            ("Time", lambda line: self._seconds(line.import_s)),
        )

    def _of_devices(self, title: str, ranking: DeviceTable) -> Iterator[str]:
        rows = {id(row.line): row for row in ranking.rows}

        def time(line: Line) -> str:
            return ranking.time_text(rows[id(line)], self._seconds).replace("~", r"\~")

        def source(line: Line) -> str:
            """A joint row has the names of its lines in this place."""
            row = rows[id(line)]
            text = short_code(labels.source_text(line))
            if row.is_joint:
                self.shown.update((id(each), each) for each in (*row.quoted, *row.listed))
                names = f"{', '.join(map(self._location, row.quoted))} {row.others(self._location)}"
                text = prose(labels.shortened(names, _LONGEST_LIST))
            remark = prose(labels.shortened(ranking.remark(row), 2 * LONGEST_NAME))
            return f"{text} ({remark})" if text and remark else text or remark

        return self._table(
            title,
            [row.line for row in ranking.rows],
            (_heading(ranking.heading), time),
            (_heading(ranking.share_heading), lambda line: ranking.share(rows[id(line)])),
            source=source,
        )

    def _cpu_columns(self) -> Iterator[_Column]:
        shares = self._shares

        def time(line: Line) -> str:
            text, remark = self._seconds(line.steady_cpu_s), figures.helper_remark(shares.cpu(line))
            return f"{text} ({remark})" if remark else text

        yield "Time" if self._profile.from_trace else "CPU", time
        yield _heading(shares.running_heading), lambda line: _share(shares.running(line))
        unknown = unmeasured(self._profile)
        kinds = [kind for kind in figures.CPU_KINDS if f"{kind}_s" not in unknown]
        yield (
            " / ".join(kinds),
            lambda line: " / ".join(figures.cpu_split(shares.cpu(line))[k] for k in kinds),
        )

    def _largest(
        self, title: str, heading: str, figure: str, least: int, write: Callable[[int], str]
    ) -> Iterator[str]:
        amount = attrgetter(figure)
        lines = [line for line in self._profile.lines if (amount(line) or 0) > least]
        lines = sorted(lines, key=amount, reverse=True)[: self._top or _MOST_EXTRA_LINES]
        lines = [
            each for each in lines if amount(each) >= _LEAST_SHARE_OF_LARGEST * amount(lines[0])
        ]
        return self._table(title, lines, (heading, lambda line: write(amount(line))))

    def _table(
        self,
        title: str,
        lines: Sequence[Line],
        *own: _Column,
        source: Callable[[Line], str] = lambda line: short_code(labels.source_text(line)),
    ) -> Iterator[str]:
        if not lines:
            return
        self.shown.update((id(line), line) for line in lines)
        columns = [("Line", [self._place(line) for line in lines])]
        if any(sources := list(map(source, lines))):
            columns.append(("Source", sources))
        text_columns = len(columns)
        columns += [(heading, list(map(cell, lines))) for heading, cell in own]
        ids = selection.device_columns(self._profile, lines)
        if len(ids) <= _MOST_DEVICE_COLUMNS:
            columns += [(short_code(id_), [_busy(line, [id_]) for line in lines]) for id_ in ids]
        else:
            columns.append((f"{len(ids)} devices", [_busy(line, ids) for line in lines]))
        yield f"#### {title}"
        yield table(columns, text_columns)

    def _place(self, line: Line) -> str:
        return f"{code(self._location(line))} {short_code(labels.function_beside(line))}".rstrip()

    def _location(self, line: Line) -> str:
        location = labels.location(line, self._file_names)
        return location if len(location) <= LONGEST_NAME else "..." + location[3 - LONGEST_NAME :]


def _heading(words: str) -> str:
    return words[0].upper() + words[1:]


def _share(share: Share) -> str:
    return prose(share.in_words(LONGEST_NAME))


def _kernel_s(line: Line) -> float:
    return selection.on_devices(line, "kernel_s") or 0.0


def _busy(line: Line, ids: list[str]) -> str:
    """The least and the most busy of the devices."""
    found = (line.devices[id_] for id_ in ids if id_ in line.devices)
    known = [each for each in found if each.utilization_pct is not None]
    known.sort(key=lambda each: each.utilization_pct or 0.0)
    ends = dict.fromkeys(figures.line_utilization(each) for each in known[:1] + known[-1:])
    return " to ".join(ends).replace("~", r"\~") or figures.UNKNOWN  # two would strike through
