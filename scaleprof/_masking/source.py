"""Finds credentials in the string literals of Python source.

It has its own lexer, since `tokenize` refuses a lone line, a file with an error and the syntax
of a later Python. Masked code keeps its lines, and still parses if it did before.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from scaleprof._masking.names import Suspicion, suspicion_of
from scaleprof._masking.text import (
    Span,
    compiled,
    credential_in,
    credential_spans,
    hint_positions,
    masked,
    may_hold_credentials,
    unmistakable_spans,
)

_LANDMARK = r"""[][(){}\n]|\\\n|#[^\n]*(?:\n[ \t]*#[^\n]*)*|'''|\"\"\"|['"]"""
_PREFIX = r"(?i)(?<!\w)(?:[bft]r?|r[bft]?|u)\Z"
_FIELD = r"""\{(?:[^{}'"]|'[^'\n]*'|"[^"\n]*"|\{[^{}]*\})*\}"""
_LONGEST_FIELD = 500
_PLACEHOLDER = r"(?<![{$])\{(?:[A-Za-z_.]*|\d)(?:![rs])?\}|%(?:\(\w{1,64}\))?[sr]|%d\b"
_TOKEN = r"\w[\w.]*|[-=!<>+*/|:]?=|[^\s\\]"
_DEEPEST = 2  # code within a comment or an f-string's field, within another

# Calls whose result is their first argument, and calls that take a name and then its value.
_WRAPPERS = r"(?i)str|bytes|bytearray|secret(?:str|bytes)?|\w*b64decode|fromhex|dedent|field|option"
_ACCESSORS = r"get|getenv|putenv|setenv|setdefault|pop|[gs]etattr|set|env|\w*header|DEFINE_string"
_LOGINS = r"\w*(?:Basic|Digest|Proxy)Auth|login|basic_auth|(?:\w*_)?auth"  # a user, then a password
_OPTION_DECLARATIONS = r"(?i)\w*(?:argument|option)"
_KEYWORDS = ("and", "for", "in", "is", "lambda", "not", "return")


def mask_source(text: str) -> str:
    """For a whole file, or any part of one."""
    return masked(text, _spans)


class _Piece(NamedTuple):
    """A string literal or a comment."""

    start: int
    end: int
    body: Span | None  # between a literal's quotes
    fields: tuple[Span, ...] = ()  # the code in an f-string


@dataclass
class _String:
    """Literals that are joined, by standing side by side or by a plus."""

    pieces: list[_Piece]
    texts: list[str]  # of each one's body, with asterisks for what is filled in later

    @property
    def text(self) -> str:
        return "".join(self.texts)


def _spans(text: str, depth: int = 0) -> Iterator[Span]:
    hints = hint_positions(text)
    for start, end, pieces in _statements(text) if hints else ():
        if bisect_left(hints, start) == bisect_left(hints, end):
            continue
        if any(piece.body for piece in pieces):
            yield from _Reader().spans(_tokens(text, start, end, pieces))
        for piece in pieces:
            yield from _outside_literals(text, start, piece.start)
            start = piece.end
            if piece.body is None:
                yield from _outside_literals(text, piece.start, piece.end)
            if depth < _DEEPEST:
                for inner_start, inner_end in _code_within(text, piece):
                    inner = _spans(text[inner_start:inner_end], depth + 1)
                    yield from _shifted(inner, inner_start)
        yield from _outside_literals(text, start, end)


def _outside_literals(text: str, start: int, end: int) -> Iterator[Span]:
    """A comment, or what only seems to be code, as a lone line of a long literal does."""
    if end - start > 8:
        yield from _shifted(unmistakable_spans(_with_blanks(text[start:end])), start)


def _code_within(text: str, piece: _Piece) -> Iterator[Span]:
    """A line that is commented out holds its credential as the line did."""
    yield from piece.fields
    if piece.body is None:
        commented_out = compiled(r"""(?<!#)#+ *(?![ #])([^"'\n#]*[=(\[{:] ?[bfru]?["'].*|["'].*)""")
        for line in commented_out.finditer(text[piece.start : piece.end]):
            yield from _shifted([line.span(1)], piece.start)


def _shifted(spans: Iterable[Span], offset: int) -> Iterator[Span]:
    return ((start + offset, end + offset) for start, end in spans)


def _statements(text: str) -> Iterator[tuple[int, int, list[_Piece]]]:
    """The start, the end and the pieces of each logical line."""
    search = compiled(_LANDMARK).search
    start = position = depth = 0
    pieces: list[_Piece] = []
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
            pieces.append(_Piece(match.start(), position, None))
        elif mark[0] != "\\":
            pieces.append(_literal(text, match.start(), mark))
            position = pieces[-1].end
    yield start, len(text), pieces


def _literal(text: str, start: int, quote: str) -> _Piece:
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
    return _Piece(start - len(prefix), closed, (start + len(quote), end), tuple(fields))


def _body_pattern(quote: str, has_fields: bool) -> str:
    ends = quote[0] + "\n" * (len(quote) == 1) + "{" * has_fields
    inner_quote = f"|{quote[0]}(?!{quote[1:]})" if len(quote) == 3 else ""
    escapes = r"\\N\{[\w -]*\}|\\[^{]?|\{\{" if has_fields else r"\\.?"
    return rf"(?s)(?:[^\\{ends}]+|{escapes}{inner_quote})*"


def _tokens(text: str, start: int, end: int, pieces: list[_Piece]) -> list[str | _String]:
    tokens: list[str | _String] = []
    for piece in pieces:
        tokens += compiled(_TOKEN).findall(text, start, piece.start)
        start = piece.end
        if piece.body is None:
            continue
        if tokens[-1:] == ["+"] and len(tokens) > 1 and isinstance(tokens[-2], _String):
            tokens.pop()
        if not tokens or not isinstance(string := tokens[-1], _String):
            tokens.append(string := _String([], []))
        string.pieces.append(piece)
        string.texts.append(_searchable(text, piece.body, piece.fields))
    return [*tokens, *compiled(_TOKEN).findall(text, start, end)]


def _searchable(text: str, body: Span, fields: Iterable[Span]) -> str:
    """Of the same length as the body, so that what is found in it has the same place."""
    parts, (done, end) = [], body
    for start, field_end in fields:
        parts += [text[done:start], "*" * (field_end - start)]
        done = field_end
    return _with_blanks("".join([*parts, text[done:end]]))


def _with_blanks(text: str) -> str:
    text = compiled(_PLACEHOLDER).sub(lambda match: "*" * len(match[0]), text)
    escapes = {r"\n": "\n\n", r"\r": "\n\n", r"\t": "  "}
    return compiled(r"\\.").sub(lambda match: escapes.get(match[0], match[0]), text)


def _placed(spans: Iterable[Span], strings: list[_String], separator: str = "") -> Iterator[Span]:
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
                yield from _shifted((run.span() for run in runs), shift)
            offset += last - first


@dataclass
class _Level:
    """A statement, or what stands between a pair of brackets in it."""

    bracket: str = ""
    name: str = ""  # of what is called or subscripted, or of what the brackets are assigned to
    is_applied: bool = False  # a call or a subscript
    outer: Suspicion = Suspicion.NONE  # that of the name which its result is assigned to
    key: str = ""  # the last name among its strings, as in getenv("NAME", …) or environ["NAME"]
    index: int = 0  # of the present element
    target: Suspicion = Suspicion.NONE  # for the strings of the present element
    target_name: str = ""
    annotated: str = ""
    in_condition: bool = False
    unpacked: list[str] = field(default_factory=list)  # as in `user, password = …`
    words: list[_String] = field(default_factory=list)  # strings with only commas between them

    @property
    def callee(self) -> str:
        return self.name.rpartition(".")[2] if self.is_applied and self.bracket == "(" else ""

    def begin_element(self) -> None:
        self.target, self.target_name = self._inherited(), ""
        self.annotated, self.in_condition = "", False

    def _inherited(self) -> Suspicion:
        slight = min(self.outer, Suspicion.SLIGHT)
        if self.bracket == "{" or (self.is_applied and self.bracket == "["):
            return Suspicion.NONE
        if self.bracket == "(" and re.fullmatch(_LOGINS, self.name.rpartition(".")[2]):
            return Suspicion.PASSWORD if self.index == 1 else Suspicion.SLIGHT
        if not self.is_applied or (not self.index and re.fullmatch(_WRAPPERS, self.callee)):
            return max(self.outer, min(suspicion_of(self.key), Suspicion.SLIGHT))
        is_help = self.callee == "DEFINE_string" and self.index > 1
        has_name = self.index > self.callee.endswith("attr")  # which follows the object
        if has_name and re.fullmatch(_ACCESSORS, self.callee) and not is_help:
            return self.of_default()
        return max(slight, min(suspicion_of(self.key), Suspicion.SLIGHT))

    def of_default(self) -> Suspicion:
        return max(self.outer, suspicion_of(self.key, self.key.startswith("-")))


class _Reader:
    """Follows one statement, to find the name that each of its strings is the value of."""

    def __init__(self) -> None:
        self._levels = [_Level()]
        self._operand = ""  # the name of the latest one: a variable's, or a string's text

    def spans(self, tokens: list[str | _String]) -> Iterator[Span]:
        padded = ["", "", *tokens, "", ""]
        for index, token in enumerate(tokens):
            earlier, later = padded[index : index + 2], padded[index + 3 : index + 5]
            level = self._levels[-1]
            if isinstance(token, _String):
                yield from self._string(token, level, earlier[1], later)
                continue
            if level.words and (token != "," or not isinstance(earlier[1], _String)):
                yield from _searched(level)
            self._step(token, level, earlier)
        yield from _searched(self._levels[-1])

    def _string(
        self, string: _String, level: _Level, previous: str | _String, later: list[str | _String]
    ) -> Iterator[Span]:
        text = string.text
        if previous in ("==", "!="):
            suspicion = _when_compared(self._operand)
        elif later[0] in ("==", "!=") and isinstance(later[1], str):
            suspicion = _when_compared(later[1])
        elif level.in_condition or later in ([".", "join"], ["in", later[1]]):
            suspicion = Suspicion.NONE
        else:
            suspicion = level.target
        if (start := credential_in(text, suspicion)) is not None:
            yield from _placed([(start, len(text))], [string])
        self._operand = text if re.fullmatch(r"[\w.-]{1,200}", text) else ""
        is_positional = previous in ("(", "[", ",")
        if is_positional and (not level.key or suspicion_of(self._operand)):
            level.key = self._operand
        level.words.append(string)

    def _step(self, token: str, level: _Level, earlier: list[str | _String]) -> None:
        previous = earlier[1]
        if token in ("(", "[", "{"):
            self._open(token, level, previous)
        elif token in (")", "]", "}"):
            if len(self._levels) > 1:
                self._levels.pop()
            is_lookup = level.bracket == "[" or re.fullmatch(_ACCESSORS, level.callee)
            self._operand = level.key if level.is_applied and is_lookup else ""
        elif token == ",":
            self._next_element(level)
        elif token == ";":
            self._levels[:] = [_Level()]
        elif token in ("=", ":=", "+="):
            self._assign(level)
        elif token == ":":
            self._colon(level, earlier)
        elif token in ("if", "else"):
            level.in_condition = token == "if"
        elif token == "or":
            level.target = max(level.target, _when_compared(self._operand))
        elif token in _KEYWORDS:
            level.target = level.target if level.in_condition else Suspicion.NONE
        elif token not in ("==", "!="):
            self._operand = token if token[0].isidentifier() else ""

    def _open(self, bracket: str, level: _Level, previous: str | _String) -> None:
        follows_operand = isinstance(previous, _String) or (
            previous not in (*_KEYWORDS, "if", "else", "or")
            and (previous[:1].isidentifier() or previous in (")", "]"))
        )
        is_applied = follows_operand and bracket != "{"
        name = self._operand if is_applied else level.target_name
        outer = Suspicion.NONE if level.in_condition else level.target
        self._levels.append(_Level(bracket, name, is_applied, outer))
        self._levels[-1].begin_element()

    def _next_element(self, level: _Level) -> None:
        level.index += 1
        if level.bracket:
            level.begin_element()
        elif not level.target_name:
            level.unpacked.append(self._operand)
        elif level.index < len(level.unpacked):
            level.target = suspicion_of(level.unpacked[level.index])
        else:  # a lone line of keyword arguments or of a dict's entries
            level.unpacked = []
            level.begin_element()

    def _assign(self, level: _Level) -> None:
        name = level.annotated or self._operand
        if level.unpacked and not level.target_name and not level.annotated:
            level.unpacked.append(name)
            level.index = 0
        suspicion = suspicion_of(name)
        if level.callee and name in ("default", "value", "fallback"):
            suspicion = level.of_default()
        elif not level.bracket and level.target_name:  # as in `a = b = …`
            suspicion = max(suspicion, level.target)
        level.target, level.target_name = suspicion, name or "?"
        level.annotated, level.in_condition = "", False

    def _colon(self, level: _Level, earlier: list[str | _String]) -> None:
        starts_element = earlier[0] in ("", ",", ";", "(", "{", "*")
        level.target, level.in_condition = Suspicion.NONE, False
        if level.bracket == "{" or (starts_element and isinstance(earlier[1], _String)):
            is_named = isinstance(earlier[1], _String)
            # The entries of API_KEYS are keys, but those of a schema's "password" are not.
            outer = level.outer if level.name.lower().endswith("s") else min(level.outer, 1)
            level.target = Suspicion(max(outer, suspicion_of(self._operand) * is_named))
            level.target_name = self._operand or "?"
        elif starts_element:
            level.annotated = self._operand


def _when_compared(name: str) -> Suspicion:
    """Parsers compare a `token` with all sorts of text."""
    suspicion = suspicion_of(name)
    return suspicion if suspicion >= Suspicion.KEY else min(suspicion, Suspicion.SLIGHT)


def _searched(level: _Level) -> Iterator[Span]:
    """Searches the strings that have gathered: as the words of a command, if they may be one."""
    strings, level.words = level.words, []
    texts = [string.text for string in strings]
    has_options = len(texts) > 1 and any(text.startswith("-") for text in texts)
    if has_options and not re.fullmatch(_OPTION_DECLARATIONS, level.callee):
        yield from _placed(credential_spans("\0".join(["", *texts])), strings, "\0")
        return
    for string, text in zip(strings, texts, strict=True):
        if may_hold_credentials(text):
            yield from _placed(credential_spans(text), [string])
