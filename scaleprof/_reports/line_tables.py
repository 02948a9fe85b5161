"""The part of the terminal report that needs lines."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from scaleprof._job import Job
from scaleprof._model import Line, Profile
from scaleprof._reports import figures, labels
from scaleprof._reports.by_process import ByProcess
from scaleprof._reports.columns import Members, Place, Section, plan_layout, table_rows
from scaleprof._reports.device_rows import DeviceRow
from scaleprof._reports.process_table import process_parts
from scaleprof._reports.screen import table_title
from scaleprof._reports.sections import Sections
from scaleprof._reports.step_table import step_parts
from scaleprof._reports.text import encodable


def line_parts(
    profile: Profile, top: int | None, width: int, encoding: str, way_to_more: str
) -> Iterator[RenderableType]:
    job = Job(profile)
    by_process = ByProcess(job)
    sections = Sections(job, top, by_process, width, encoding)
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

    def places_of(section: Section) -> list[Place]:
        rows = zip(section.lines, section.remarks or [""] * len(section.lines), strict=True)
        return [place(line)._replace(remark=encodable(text, encoding)) for line, text in rows]

    def members(row: DeviceRow) -> Members:
        others = row.others(lambda line: labels.location(line, file_names))
        return Members(list(map(place, row.quoted)), encodable(others, encoding))

    places = list(map(places_of, sections))
    layout = plan_layout(
        [each for of_section in places for each in of_section],
        [section.columns for section in sections],
        width,
        max((section.heading for section in sections), key=len),
    )
    for section, of_section in zip(sections, places, strict=True):
        yield table_title(section.title, section.meaning)
        joint = {index: members(row) for index, row in section.joint_rows.items()}
        yield from table_rows(of_section, section.columns, layout, section.heading, joint)
        yield Text()
