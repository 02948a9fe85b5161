"""The source of code that has no file, which only the program knows."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scaleprof._api.wire import Cells


def notebook() -> object:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def cells_in_memory(known: Cells) -> Cells:
    """A notebook's cells, and whatever else has been put in `linecache`, less those `known`."""
    name_of = getattr(getattr(notebook(), "compile", None), "format_code_name", lambda file: None)
    cells = {}
    for file, entry in getattr(sys.modules.get("linecache"), "cache", {}).copy().items():
        if type(file) is not str or file in known or len(entry) < 4 or entry[1] is not None:
            continue  # a real file has a time
        text = "".join(entry[2])
        if text.startswith("get_ipython().run_cell_magic("):  # all that is left of such a cell
            cells[file] = "<cell magic>", text
        else:
            cells[file] = " ".join(name_of(file) or [file]), text
    return cells
