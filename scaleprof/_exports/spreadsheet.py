"""CSV whose text stays text in a spreadsheet."""

import csv
import io
from collections.abc import Iterable

from scaleprof._reports.text import printable

# East Asian editions of Excel also take the full-width forms.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def inert(text: str | None) -> str:
    """A spreadsheet runs a cell that starts like a formula; some start a cell at a semicolon."""
    parts = printable(text or "").split(";")
    return ";".join("'" * part.lstrip(' "').startswith(_FORMULA_STARTS) + part for part in parts)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """None is an empty cell."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
