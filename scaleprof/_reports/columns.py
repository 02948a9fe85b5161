"""Lays out a table of source lines for a terminal.

A rich table cannot give a cell the whole width, which source text needs in a narrow terminal.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from scaleprof._model import Line
from scaleprof._reports.device_rows import DeviceRow

_GAP = "  "
_LEAST_PLACE_WIDTH = 18
_LEAST_SOURCE_WIDTH = 10
_ENOUGH_SOURCE_WIDTH = 60
_SOURCE_ROWS = 2
_SOURCE_INDENT = "  "


class Column(NamedTuple):
    heading: str
    cells: list[str]
    style: str = ""
    is_text: bool = False  # set flush left
    cell_styles: Sequence[str] = ()  # in place of `style`

    @property
    def width(self) -> int:
        return max(map(cell_len, [self.heading, *self.cells]))


class Section(NamedTuple):
    title: str
    meaning: str
    lines: list[Line]
    columns: list[Column]
    heading: str = "line"
    remarks: Sequence[str] = ()  # none, or one for each line
    joint_rows: Mapping[int, DeviceRow] = {}  # by index, those whose lines are to be named


class Place(NamedTuple):
    """What a row says about its line, apart from the figures."""

    location: str
    function: str
    source: str
    remark: str = ""  # goes under the source


class Members(NamedTuple):
    """The lines that a joint row stands for."""

    quoted: list[Place]
    others: str


class Layout(NamedTuple):
    """The measures that the tables of one report share, so that they line up."""

    width: int
    place_width: int
    source_start: int | None  # None: the source goes under the figures


def figures_fit(columns: Sequence[Column], width: int) -> bool:
    return _LEAST_PLACE_WIDTH + _figures_width(columns) <= width


def spare_width(columns: Sequence[Column], width: int) -> int:
    """What one more column could take."""
    return width - _LEAST_PLACE_WIDTH - _figures_width(columns) - len(_GAP)


def plan_layout(
    places: Sequence[Place], tables: Sequence[Sequence[Column]], width: int, heading: str = "line"
) -> Layout:
    figures_width = max(map(_figures_width, tables))
    wanted = max(cell_len(f"{place.location} {place.function}".rstrip()) for place in places)
    place_width = max(len(heading), min(wanted, width - figures_width))
    source_start = place_width + figures_width + len(_GAP)
    longest_source = max(
        cell_len(text) for place in places for text in (place.source, place.remark)
    )
    is_wide = width - source_start >= min(longest_source, _ENOUGH_SOURCE_WIDTH)
    return Layout(width, place_width, source_start if is_wide else None)


def table_rows(
    places: Sequence[Place],
    columns: Sequence[Column],
    layout: Layout,
    heading: str = "line",
    members: Mapping[int, Members] | None = None,
) -> Iterator[Text]:
    widths = [column.width for column in columns]
    headings = "".join(
        _cell(each.heading, each, width) for each, width in zip(columns, widths, strict=True)
    )
    yield Text(heading.ljust(layout.place_width) + headings, "dim")
    for index, place in enumerate(places):
        row = Text.assemble((place.location, "cyan"))
        if row.cell_len > layout.place_width:
            # Cutting the name could make two files look alike.
            yield row
            row = Text()
        elif row.cell_len + 1 + cell_len(place.function) <= layout.place_width:
            row.append(f" {place.function}", "dim")
        row.align("left", layout.place_width)
        for column, width in zip(columns, widths, strict=True):
            style = column.cell_styles[index] if column.cell_styles else column.style
            row.append(_cell(column.cells[index], column, width), style)
        yield from _with_source(row, place, layout)
        if members and index in members:
            yield from _members(members[index], layout.width - len(_SOURCE_INDENT))


def _members(members: Members, width: int) -> Iterator[Text]:
    name_width = max((cell_len(member.location) for member in members.quoted), default=0)
    for member in members.quoted:
        row = Text(member.location, "cyan")
        row.align("left", name_width + len(_GAP))
        room = width - row.cell_len
        is_cut = cell_len(member.source) > room
        source = _head(member.source, max(0, room - 3)) + "..." if is_cut else member.source
        yield Text.assemble(_SOURCE_INDENT, row, source)
    if members.others:
        import textwrap

        rows = textwrap.wrap(
            members.others, max(width, _LEAST_SOURCE_WIDTH), break_on_hyphens=False
        )
        yield from (Text(_SOURCE_INDENT + each, "dim") for each in rows)


def _with_source(row: Text, place: Place, layout: Layout) -> Iterator[Text]:
    indent = len(_SOURCE_INDENT) if layout.source_start is None else layout.source_start
    texts = (place.source, ""), (place.remark, "dim")
    pieces = [
        Text(piece, style)
        for text, style in texts
        for piece in _folded(text, layout.width - indent)
    ]
    if layout.source_start is not None and pieces:
        row.align("left", indent)
        row.append(pieces.pop(0))
    yield row
    for piece in pieces:
        yield Text(" " * indent) + piece


def _folded(source: str, width: int) -> list[str]:
    """The source in a few rows, broken at spaces where that wastes little."""
    width = max(width, _LEAST_SOURCE_WIDTH)
    pieces: list[str] = []
    while cell_len(source) > width:
        if len(pieces) == _SOURCE_ROWS - 1:
            return [*pieces, _head(source, width - 3) + "..."]
        head = _head(source, width)
        last_space = head.rfind(" ")
        if last_space > len(head) * 2 // 3:
            head = head[:last_space]
        pieces.append(head)
        source = source[len(head) :].lstrip()
    return [*pieces, source] if source else pieces


def _head(text: str, width: int) -> str:
    head = text[:width]
    while cell_len(head) > width:
        head = head[:-1]
    return head


def _cell(text: str, column: Column, width: int) -> str:
    padding = " " * (width - cell_len(text))
    return _GAP + (text + padding if column.is_text else padding + text)


def _figures_width(columns: Sequence[Column]) -> int:
    return sum(len(_GAP) + column.width for column in columns)
