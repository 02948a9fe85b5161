"""The part of the terminal report that needs lines."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from scaleprof._model import Line, Profile
from scaleprof._reports import figures, labels
from scaleprof._reports.by_process import ByProcess
from scaleprof._reports.columns import Place, Section, plan_layout, table_rows
from scaleprof._reports.process_table import process_parts
from scaleprof._reports.screen import table_title
from scaleprof._reports.sections import Sections
from scaleprof._reports.step_table import step_parts
from scaleprof._reports.text import encodable


def line_parts(
    profile: Profile, top: int | None, width: int, encoding: str, way_to_more: str
) -> Iterator[RenderableType]:
    by_process = ByProcess(profile)
    sections = Sections(profile, top, by_process, width, encoding)
    if sections.tables:
        yield from _tables(sections.tables, labels.short_file_names(profile.lines), width, encoding)
    steps = list(step_parts(profile, top, encoding))
    roles = list(process_parts(by_process, encoding, top)) if profile.threads else []
    for parts in filter(None, (steps, roles)):
        yield from parts
        yield Text()
    for legend in sections.legends:
        yield Text(legend, "dim")
    if sections.left_out:
        hint = "" if top else f"; {way_to_more} shows more"
        yield Text(f"{figures.counted(sections.left_out, 'more line')} left out{hint}.", "dim")


def _tables(
    sections: list[Section], file_names: dict[str, str], width: int, encoding: str
) -> Iterator[Text]:
    def place(line: Line) -> Place:
        return Place(
            location=encodable(labels.location(line, file_names), encoding),
            function=encodable(labels.function_beside(line), encoding),
            source=encodable(labels.source_text(line), encoding),
        )

    places = [list(map(place, section.lines)) for section in sections]
    layout = plan_layout(
        [each for of_section in places for each in of_section],
        [section.columns for section in sections],
        width,
        max((section.heading for section in sections), key=len),
    )
    for section, of_section in zip(sections, places, strict=True):
        yield table_title(section.title, section.meaning)
        yield from table_rows(of_section, section.columns, layout, section.heading)
        yield Text()
