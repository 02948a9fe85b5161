"""Source text as coloured pieces, which both the templates and the script turn into elements."""

import functools
from typing import TYPE_CHECKING

from pygments.token import (
    Comment,
    Keyword,
    Name,
    Number,
    Operator,
    String,
    _TokenType,
    is_token_subtype,
)

from scaleprof._reports import labels
from scaleprof._reports.text import printable

if TYPE_CHECKING:
    from pygments.lexer import Lexer

# Plain text, then any number of (style class, its text, plain text).
Pieces = list[str]

_LONGEST_ROW = 400  # generated code can hold megabytes on one line
_CLASSES = (
    (Comment, "c"),
    (String, "s"),
    (Number, "n"),
    (Keyword, "k"),
    (Operator.Word, "k"),
    (Name.Function, "f"),
    (Name.Class, "f"),
    (Name.Decorator, "f"),
    (Name.Builtin, "b"),
)


def plain(row: str) -> Pieces:
    return [labels.shortened(_shown(row), _LONGEST_ROW)]


def highlighted(rows: list[str]) -> list[Pieces]:
    """Consecutive rows of Python. An overlong one is cut, so the lexer does not see it."""
    shown = [_shown(row) for row in rows]
    text = "".join("\n" if len(row) > _LONGEST_ROW else row + "\n" for row in shown)
    done: list[Pieces] = [[""]]
    for _, token, value in _lexer().get_tokens_unprocessed(text):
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
def _lexer() -> "Lexer":
    from pygments.lexers.python import PythonLexer  # slow, and of no use without source text

    return PythonLexer()


@functools.cache
def _class_of(token: _TokenType) -> str:
    return next((style for kind, style in _CLASSES if is_token_subtype(token, kind)), "")
