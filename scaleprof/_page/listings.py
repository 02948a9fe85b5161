"""The source text that goes into the page, within a bound on its size and on the lexer's time."""

from collections.abc import Iterable, Sequence

from scaleprof._model import Line
from scaleprof._page.highlight import Pieces, highlighted, plain

_WHOLE_FILES_CHARS = 120_000
_SINGLE_ROWS_CHARS = 30_000
_CONTEXT_ROWS = 2
_LINES_WITH_CONTEXT = 500

Listing = dict[int, Pieces]  # by line number

# Lexing is most of a page's cost, and each checkpoint shows much the same text as the last.
_in_last_page: dict[tuple[str, ...], list[Pieces]] = {}


def listings(lines: Sequence[Line], sources: dict[str, str]) -> dict[str, Listing]:
    """By file, for lines that come in order of importance.

    The first files are whole. The others have their sampled lines, the first of them with a
    little context and in colour.
    """
    global _in_last_page
    earlier, lexed = _in_last_page, dict[tuple[str, ...], list[Pieces]]()

    def coloured(*text: str) -> list[Pieces]:
        return lexed.setdefault(text, earlier.get(text) or highlighted(text))

    rows = {file: text.removesuffix("\n").split("\n") for file, text in sources.items()}
    found: dict[str, Listing] = {line.file: {} for line in lines}
    for file in _whole_files(found, sources):
        found[file] = dict(enumerate(coloured(*rows[file]), 1))
    chars_left = _SINGLE_ROWS_CHARS
    for rank, line in enumerate(lines):
        listing = found[line.file]
        context = _CONTEXT_ROWS if rank < _LINES_WITH_CONTEXT else 0
        for number, text in _around(line, rows.get(line.file, []), context):
            if number not in listing:
                listing[number] = coloured(text)[0] if chars_left > 0 else plain(text)
                chars_left -= len(text)
    _in_last_page = lexed
    return found


def _whole_files(files: Iterable[str], sources: dict[str, str]) -> Iterable[str]:
    chars_left = _WHOLE_FILES_CHARS
    for file in files:
        if file in sources and len(sources[file]) <= chars_left:
            chars_left -= len(sources[file])
            yield file


def _around(line: Line, rows: list[str], context: int) -> list[tuple[int, str]]:
    if not 0 < line.line <= len(rows):
        return [] if line.source is None else [(line.line, line.source)]
    numbers = range(max(1, line.line - context), min(len(rows), line.line + context) + 1)
    return [(number, rows[number - 1]) for number in numbers]
