"""A comparison in the terminal."""

from collections.abc import Iterator
from typing import TextIO

from rich.console import RenderableType
from rich.text import Text

from scaleprof._diff import tables
from scaleprof._diff.comparison import Comparison
from scaleprof._diff.verdict import FAILED, UNDECIDED, Verdict
from scaleprof._reports import figures, labels
from scaleprof._reports.columns import Column, Place, plan_layout, table_rows
from scaleprof._reports.screen import plain_table, print_parts, table_title
from scaleprof._reports.text import encodable

# Not red and green, which many cannot tell apart.
_STYLES = {"worse": "bold red", "better": "bold blue", tables.NOISE: "dim"}
_VERDICT_STYLES = {FAILED: "bold red", UNDECIDED: "bold yellow"}


def print_comparison(
    comparison: Comparison,
    verdict: Verdict,
    top: int | None,
    stream: TextIO,
    width: int | None = None,
) -> None:
    def parts(width: int, encoding: str) -> Iterator[RenderableType]:
        yield from _header(comparison, verdict, width, encoding)
        yield from _totals(tables.total_rows(comparison))
        if line_tables := tables.line_tables(comparison, top):
            yield from _lines(line_tables, width, encoding)
        elif comparison.lines:
            yield Text()
            yield Text(tables.NO_REAL_CHANGE)

    print_parts(parts, stream, width)


def _header(comparison: Comparison, verdict: Verdict, width: int, encoding: str) -> Iterator[Text]:
    for side, run in (("old", comparison.old), ("new", comparison.new)):
        about = f"{run.name}, {tables.runs_text(run)} ({labels.title(run.profile)})"
        about = encodable(about, encoding)
        yield Text.assemble((f"{side}: ", "bold"), labels.shortened(about, 2 * width - 10))
    for note in comparison.notes:
        yield Text.assemble(("note: ", "yellow"), encodable(note, encoding))
    yield Text()
    yield Text(verdict.text, _VERDICT_STYLES.get(verdict.status, "bold"))


def _totals(rows: list[tables.Row]) -> Iterator[RenderableType]:
    if not rows:
        return
    table = plain_table(["whole job"], list(rows[0].cells))
    table.add_column("", overflow="fold")
    for row in rows:
        table.add_row(
            *map(Text, [row.name, *row.cells.values()]), Text(row.word, _STYLES[row.tone])
        )
    yield Text()
    yield table


def _lines(line_tables: list[tables.Table], width: int, encoding: str) -> Iterator[Text]:
    places = [[_place(row, encoding) for row in table.rows] for table in line_tables]
    columns = [_columns(table.rows) for table in line_tables]
    layout = plan_layout([place for of_table in places for place in of_table], columns, width)
    for table, of_table, its_columns in zip(line_tables, places, columns, strict=True):
        yield Text()
        yield table_title(table.title, table.meaning)
        yield from table_rows(of_table, its_columns, layout)
        if table.left_out:
            left_out = figures.counted(table.left_out, "more real change")
            yield Text(f"{left_out} left out; --all shows all.", "dim")


def _place(row: tables.Row, encoding: str) -> Place:
    history = f"{row.history}, from: {row.old_source}" if row.old_source else row.history
    remark = history and f"({history})"
    return Place(
        *(encodable(text, encoding) for text in (row.name, row.function, row.source, remark))
    )


def _columns(rows: list[tables.Row]) -> list[Column]:
    columns = [Column(name, [row.cells[name] for row in rows]) for name in rows[0].cells]
    styles = [_STYLES[row.tone] for row in rows]
    columns.insert(4, Column("", [row.word for row in rows], is_text=True, cell_styles=styles))
    return columns
