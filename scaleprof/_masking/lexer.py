"""Splits Python source into statements, string literals and other tokens.

`tokenize` will not do: it refuses a lone line, a file with an error and a later Python's syntax.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from scaleprof._masking.text import Span, compiled

_LANDMARK = r"""[][(){}\n]|\\\n|#[^\n]*(?:\n[ \t]*#[^\n]*)*|'''|\"\"\"|['"]"""
_PREFIX = r"(?i)(?<!\w)(?:[bft]r?|r[bft]?|u)\Z"
_FIELD = r"""\{(?:[^{}'"]|'[^'\n]*'|"[^"\n]*"|\{[^{}]*\})*\}"""
_LONGEST_FIELD = 500
_PLACEHOLDER = r"(?<![{$])\{(?:[A-Za-z_.]*|\d)(?:![rs])?\}|%(?:\(\w{1,64}\))?[sr]|%d\b"
_TOKEN = r"\w[\w.]*|[-=!<>+*/|:]?=|[^\s\\]"


class Piece(NamedTuple):
    """A string literal or a comment."""

    start: int
    end: int
    body: Span | None  # between a literal's quotes
    fields: tuple[Span, ...] = ()  # the code in an f-string


@dataclass
class String:
    """Literals that are joined, by standing side by side or by a plus."""

    pieces: list[Piece]
    texts: list[str]  # of each one's body, with asterisks for what is filled in later

    @property
    def text(self) -> str:
        return "".join(self.texts)


def shifted(spans: Iterable[Span], offset: int) -> Iterator[Span]:
    return ((start + offset, end + offset) for start, end in spans)


def statements(text: str) -> Iterator[tuple[int, int, list[Piece]]]:
    """The start, the end and the pieces of each logical line."""
    search = compiled(_LANDMARK).search
    start = position = depth = 0
    pieces: list[Piece] = []
    while match := search(text, position):
        position, mark = match.end(), match[0]
        if mark == "\n":
            if not depth:
                yield start, position, pieces
                start, pieces = position, []
        elif mark in "([{":
            depth += 1
        elif mark in ")]}":
            depth = max(0, depth - 1)
        elif mark[0] == "#":
            pieces.append(Piece(match.start(), position, None))
        elif mark[0] != "\\":
            pieces.append(_literal(text, match.start(), mark))
            position = pieces[-1].end
    yield start, len(text), pieces


def _literal(text: str, start: int, quote: str) -> Piece:
    """One that is not closed ends with its line or, with three quotes, with the text."""
    found = compiled(_PREFIX).search(text, max(0, start - 2), start)
    prefix = found[0].lower() if found else ""
    has_fields = "f" in prefix or "t" in prefix
    body = compiled(_body_pattern(quote, has_fields))
    fields, end = [], start + len(quote)
    while True:
        match = body.match(text, end)
        end = match.end() if match else end
        if not (has_fields and text.startswith("{", end)):
            break
        if code := compiled(_FIELD).match(text, end, end + _LONGEST_FIELD):
            fields.append(code.span())
        end = code.end() if code else end + 1
    closed = end + len(quote) * text.startswith(quote, end)
    return Piece(start - len(prefix), closed, (start + len(quote), end), tuple(fields))


def _body_pattern(quote: str, has_fields: bool) -> str:
    ends = quote[0] + "\n" * (len(quote) == 1) + "{" * has_fields
    inner_quote = f"|{quote[0]}(?!{quote[1:]})" if len(quote) == 3 else ""
    escapes = r"\\N\{[\w -]*\}|\\[^{]?|\{\{" if has_fields else r"\\.?"
    return rf"(?s)(?:[^\\{ends}]+|{escapes}{inner_quote})*"


def tokens_of(text: str, start: int, end: int, pieces: list[Piece]) -> list[str | String]:
    tokens: list[str | String] = []
    for piece in pieces:
        tokens += compiled(_TOKEN).findall(text, start, piece.start)
        start = piece.end
        if piece.body is None:
            continue
        if tokens[-1:] == ["+"] and len(tokens) > 1 and isinstance(tokens[-2], String):
            tokens.pop()
        if not tokens or not isinstance(string := tokens[-1], String):
            tokens.append(string := String([], []))
        string.pieces.append(piece)
        string.texts.append(_searchable(text, piece.body, piece.fields))
    return [*tokens, *compiled(_TOKEN).findall(text, start, end)]


def _searchable(text: str, body: Span, fields: Iterable[Span]) -> str:
    """Of the same length as the body, so that what is found in it has the same place."""
    parts, (done, end) = [], body
    for start, field_end in fields:
        parts += [text[done:start], "*" * (field_end - start)]
        done = field_end
    return with_blanks("".join([*parts, text[done:end]]))


def with_blanks(text: str) -> str:
    """With asterisks for the placeholders of a template, and white space for its escapes."""
    text = compiled(_PLACEHOLDER).sub(lambda match: "*" * len(match[0]), text)
    escapes = {r"\n": "\n\n", r"\r": "\n\n", r"\t": "  "}
    return compiled(r"\\.").sub(lambda match: escapes.get(match[0], match[0]), text)


def placed(spans: Iterable[Span], strings: list[String], separator: str = "") -> Iterator[Span]:
    """Takes spans in the strings' texts, each after the separator, to spans in the source."""
    marks = bytearray()
    for start, end in spans:
        marks += bytes(max(0, end - len(marks)))
        marks[start:end] = b"\1" * (end - start)
    offset = 0
    for string in strings if marks else ():
        offset += len(separator)
        for piece in string.pieces:
            assert piece.body is not None
            first, last = piece.body
            edges = [first, *(edge for code in piece.fields for edge in code), last]
            shift = first - offset
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                runs = re.compile(b"\1+").finditer(marks, start - shift, end - shift)
                yield from shifted((run.span() for run in runs), shift)
            offset += last - first
