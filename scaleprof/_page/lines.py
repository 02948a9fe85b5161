"""The page's lines: their order, their names, and which of them the HTML itself holds."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._model import Frame, Line, LineDevice, Profile
from scaleprof._page.highlight import Pieces
from scaleprof._page.listings import listings
from scaleprof._reports import figures, labels, selection

MOST_DEVICE_COLUMNS = 8

_SUMMED = ("kernel_s", "kernel_count", "memory_growth_bytes")
_COSTLIEST_LINES = 50
_MOST_RESOLVED_LINES = 1000
_MOST_OTHER_DEVICE_LINES = 150
_LEAST_LIBRARY_SHARE_OF_HOTTEST = 0.001


class DeviceCell(NamedTuple):
    heading: str
    device: str | None
    figure: LineDevice | None


class PageLines:
    def __init__(self, profile: Profile, frames: Iterable[Frame], busy: Iterable[Line]) -> None:
        """`busy` are the lines that keep the devices busy."""
        times_s = [line.steady_s for line in profile.lines]
        order = sorted(range(len(times_s)), key=times_s.__getitem__, reverse=True)
        self.ranked = [profile.lines[index] for index in order]
        linked = _linked_places(profile)
        # A line that only calls other code of the user's has no entry in the profile.
        by_place = {(line.file, line.line): line for line in self.ranked}
        library_frames = []
        for frame in frames:
            if not frame.is_user_code:
                library_frames.append(frame)
            elif (frame.file, frame.line) not in by_place:
                caller = Line(file=frame.file, line=frame.line, function=frame.function)
                by_place[frame.file, frame.line] = caller
        for file, number in linked:
            by_place.setdefault((file, number), Line(file=file, line=number))
        self.all = list(by_place.values())
        self.index = {place: index for index, place in enumerate(by_place)}
        self.file_names = labels.short_file_names([*library_frames, *self.all])
        self.listings = listings([*(by_place[each] for each in linked), *self.all], profile.sources)
        self.device_ids = selection.device_columns(profile, self.ranked)
        self.group_letters = labels.group_letters(self.ranked)
        # A trace has the time that threads spent in calls, and no CPU time.
        self.running_label = "Active" if profile.from_trace else "CPU"
        # These are shown however cheap they are. In a trace every line is resolved.
        kept = linked.keys() | {(line.file, line.line) for line in busy}
        self.kept = [line for line in self.ranked if (line.file, line.line) in kept]
        resolved = [] if profile.from_trace else list(filter(_is_resolved, self.ranked))
        self.pinned = self.kept + resolved[:_MOST_RESOLVED_LINES]
        self.in_html = self._in_html()
        self._anchored = {(line.file, line.line) for line in self.in_html}

    def _in_html(self) -> list[Line]:
        """The costliest and, however cheap, those that tell about a device or are linked to."""
        costly = [line for line in self.ranked[:_COSTLIEST_LINES] if self._costs_enough(line)]
        others = islice(filter(_is_own_with_figure, self.ranked), _MOST_OTHER_DEVICE_LINES)
        kept = {id(line) for line in (*costly, *self.pinned, *others)}
        return [line for line in self.ranked if id(line) in kept]

    def _costs_enough(self, line: Line) -> bool:
        share = 0.0 if line.is_user_code else _LEAST_LIBRARY_SHARE_OF_HOTTEST
        return line.steady_s > share * self.ranked[0].steady_s

    def anchor(self, file: str, number: int) -> str | None:
        """The id of the line's row, if the HTML has one."""
        return f"line-{self.index[file, number]}" if (file, number) in self._anchored else None

    @cached_property
    def device_totals(self) -> dict[str, list[float | None]]:
        """By field and then for each of `all`: the sum over the devices that have the figure."""
        totals: dict[str, list[float | None]] = {name: [None] * len(self.all) for name in _SUMMED}
        summed, nothing = attrgetter(*_SUMMED), (None,) * len(_SUMMED)
        for index, line in enumerate(self.all):
            if known := [each for each in map(summed, _on(line)) if each != nothing]:
                for name, values in zip(_SUMMED, zip(*known, strict=True), strict=True):
                    if values.count(None) < len(values):
                        totals[name][index] = sum(filter(None, values))
        return totals

    def energies_j(self) -> tuple[list[float | None], list[float | None]]:
        """For each of `all`: over the devices on which it is resolved, and over the others."""
        own: list[float | None] = [None] * len(self.all)
        shared = own.copy()
        for index, line in enumerate(self.all):
            for figure in _on(line):
                if figure.energy_j is not None:
                    sums = own if figure.resolved else shared
                    sums[index] = (sums[index] or 0.0) + figure.energy_j
        return own, shared

    def line_name(self, line: Line) -> str:
        return labels.location(line, self.file_names)

    def place_name(self, file: str, number: int) -> str:
        return self.line_name(Line(file=file, line=number))

    def code(self, file: str, number: int) -> Pieces:
        """Without its indentation."""
        first, *rest = self.listings.get(file, {}).get(number, [""])
        return [first.lstrip(), *rest]

    @property
    def device_headings(self) -> list[str]:
        is_summary = len(self.device_ids) > MOST_DEVICE_COLUMNS
        return ["least busy", "most busy"] if is_summary else self.device_ids

    def device_cells(self, line: Line) -> list[DeviceCell]:
        """One for each device or, for too many, the least and the most busy."""
        if len(self.device_ids) <= MOST_DEVICE_COLUMNS:
            return [DeviceCell(id_, id_, line.devices.get(id_)) for id_ in self.device_ids]
        pcts = {
            id_: figure.utilization_pct
            for id_ in self.device_ids
            if (figure := line.devices.get(id_)) and figure.utilization_pct is not None
        }
        ids = [pick(pcts, key=pcts.__getitem__) if pcts else None for pick in (min, max)]
        return [
            DeviceCell(heading, id_, None if id_ is None else line.devices[id_])
            for heading, id_ in zip(self.device_headings, ids, strict=True)
        ]

    def remark(self, device: str, figure: LineDevice) -> str:
        """A resolved figure's error bar, or the letter of an unresolved one's group."""
        if figure.resolved:
            return figures.error_bar(figure)
        return self.group_letters.get((device, figure.group), "")


def _on(line: Line) -> Iterable[LineDevice]:
    return line.devices.values()


def _is_resolved(line: Line) -> bool:
    return any(each.utilization_pct is not None for each in _on(line) if each.resolved)


def _is_own_with_figure(line: Line) -> bool:
    return line.is_user_code and any(each.utilization_pct is not None for each in _on(line))


def _linked_places(profile: Profile) -> dict[LineKey, None]:
    """An ordered set."""
    places = (each for finding in profile.findings for each in (finding, finding.cause) if each)
    return {
        (each.file, each.line): None
        for each in places
        if each.file is not None and each.line is not None
    }
