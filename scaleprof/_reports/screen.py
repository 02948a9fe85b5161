"""The pieces that all terminal reports share, and the printing of what rich has drawn."""

import io
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TextIO

from rich.console import Console, RenderableType
from rich.text import Text

if TYPE_CHECKING:
    from rich.table import Table


def table_title(title: str, meaning: str) -> Text:
    return Text.assemble((title, "bold"), (f" ({meaning})", "dim"))


def plain_table(text_headings: list[str], figure_headings: list[str]) -> "Table":
    from rich.table import Table  # slow to import, and many reports have none

    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in text_headings:
        table.add_column(heading, overflow="fold")
    for heading in figure_headings:
        table.add_column(heading, justify="right", overflow="fold")
    table.columns[0].style = "cyan"
    return table


def print_parts(
    parts: Callable[[int, str], Iterable[RenderableType]], stream: TextIO, width: int | None = None
) -> None:
    """`parts` takes the width and the encoding. A fixed `width` is for a file, so has no colour.

    An OSError from the stream is the caller's to handle.
    """
    # An empty FORCE_COLOR means nothing, but rich 13 takes it for on and rich 14 for off.
    is_terminal = stream.isatty() if os.environ.get("FORCE_COLOR") == "" else None
    target = Console(file=stream, force_terminal=is_terminal, force_jupyter=False, width=width)
    # Rich never writes to the stream: on a broken pipe it redirects stdout and exits.
    drawn = io.StringIO()
    has_colour = target.color_system and not target.no_color and width is None
    canvas = Console(
        file=drawn,
        width=target.width,
        height=target.height,
        color_system="standard" if has_colour else None,
        force_terminal=target.is_terminal,
        force_jupyter=False,
    )
    columns = target.width
    for part in parts(columns, target.encoding):
        if not has_colour and isinstance(part, Text) and part.cell_len <= columns:
            drawn.write(f"{part.plain}\n")  # many times faster, which --all needs
        else:
            canvas.print(part)
    text = "".join(f"{row.rstrip(' ')}\n" for row in drawn.getvalue().splitlines())
    # Rich ends a cell that it has to cut with an ellipsis, which not every encoding has.
    stream.write(text.encode(target.encoding, "replace").decode(target.encoding))
    stream.flush()
