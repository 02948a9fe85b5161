"""Prints what rich has drawn."""

import io
from collections.abc import Callable, Iterable
from typing import TextIO

from rich.console import Console, RenderableType
from rich.text import Text


def print_parts(
    parts: Callable[[int, str], Iterable[RenderableType]], stream: TextIO, width: int | None = None
) -> None:
    """`parts` takes the width and the encoding. A fixed `width` is for a file, so has no colour.

    An OSError from the stream is the caller's to handle.
    """
    target = Console(file=stream, force_jupyter=False, width=width)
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
