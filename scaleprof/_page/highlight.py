"""Source text as coloured pieces, which both the templates and the script turn into elements."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from scaleprof._reports import labels
from scaleprof._reports.text import printable

if TYPE_CHECKING:
    from pygments.lexer import Lexer
    from pygments.token import _TokenType

# Plain text, then any number of (style class, its text, plain text).
Pieces = list[str]

_LONGEST_ROW = 400  # generated code can hold megabytes on one line
# By the first parts of the name of a token's type.
_CLASSES = {
    ("Comment",): "c",
    ("Literal", "String"): "s",
    ("Literal", "Number"): "n",
    ("Keyword",): "k",
    ("Operator", "Word"): "k",
    ("Name", "Function"): "f",
    ("Name", "Class"): "f",
    ("Name", "Decorator"): "f",
    ("Name", "Builtin"): "b",
}


def plain(row: str) -> Pieces:
    return [labels.shortened(_shown(row), _LONGEST_ROW)]


def highlighted(rows: Sequence[str]) -> list[Pieces]:
    """Consecutive rows of Python. An overlong one is cut, so the lexer does not see it."""
    shown = [_shown(row) for row in rows]
    text = "".join("\n" if len(row) > _LONGEST_ROW else row + "\n" for row in shown)
    done: list[Pieces] = [[""]]
    for _, token, value in lexer().get_tokens_unprocessed(text):
        first, *rest = value.split("\n")
        _append(done[-1], _class_of(token), first)
        for part in rest:
            done.append([""])
            _append(done[-1], _class_of(token), part)
    return [
        plain(row) if len(row) > _LONGEST_ROW else pieces
        for row, pieces in zip(shown, done, strict=False)
    ]


def _shown(row: str) -> str:
    return printable(row[: 2 * _LONGEST_ROW].rstrip().expandtabs(4))


def _append(pieces: Pieces, style: str, text: str) -> None:
    if not style or not text:
        pieces[-1] += text
    elif len(pieces) > 1 and pieces[-3] == style and not pieces[-1]:
        pieces[-2] += text
    else:
        pieces += [style, text, ""]


@functools.cache
def lexer() -> "Lexer":
    """Takes as long to make as all else that a small page needs, so only source text asks."""
    from pygments.lexers.python import PythonLexer

    return PythonLexer()


def _class_of(token: "_TokenType") -> str:
    return _CLASSES.get(token[:1]) or _CLASSES.get(token[:2], "")
