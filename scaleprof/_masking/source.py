"""Finds credentials in the string literals of Python source.

Masked code keeps its lines, and still parses if it did before.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

from scaleprof._masking.lexer import (
    Piece,
    String,
    placed,
    shifted,
    statements,
    tokens_of,
    with_blanks,
)
from scaleprof._masking.names import Suspicion, is_plural, suspicion_of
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

_AT_SIGN_OR_LONG_WORD = r"@|[\w/|:+=.-]{16}"  # nothing is unmistakable without one
_DEEPEST = 2  # code within a comment or an f-string's field, within another

# Calls whose result is their first argument, and calls that take a name and then its value.
_WRAPPERS = (
    r"(?i)str|bytes|bytearray|secret(?:str|bytes)?|\w*b64decode|fromhex|dedent|field|option"
    r"|quote(?:_plus)?"
)
_ACCESSORS = (
    r"[gs]et(?:attr|env|Property)?|putenv|setdefault|pop|config|env|option|\w*header|DEFINE_string"
)
# Calls whose `key` or `token` is secret.
_CLIENTS = r"(?i)\w*(?:login|client|api|connect|from_pretrained)"
_TAKES_A_KEY = r"\w*(?:Key|Sas)Credential|Fernet"
_SETTERS = r"(?:set|with)[_A-Z]\w*"
_LOGINS = r"\w*(?:Basic|Digest|Proxy)Auth|login|basic_auth|(?:\w*_)?auth"  # a user, then a password
_OPTION_DECLARATIONS = r"(?i)\w*(?:argument|option)"
_KEYWORDS = ("and", "for", "in", "is", "lambda", "not", "return")


def mask_source(text: str) -> str:
    """For a whole file, or any part of one."""
    return masked(text, _spans)


def _spans(text: str, depth: int = 0) -> Iterator[Span]:
    hints = hint_positions(text)
    for start, end, pieces in statements(text) if hints else ():
        if start > hints[-1]:
            break
        if bisect_left(hints, start) == bisect_left(hints, end):
            continue
        if any(piece.body for piece in pieces):
            yield from _Reader().spans(tokens_of(text, start, end, pieces))
        for piece in pieces:
            yield from _outside_literals(text, start, piece.start)
            start = piece.end
            if piece.body is None:
                yield from _outside_literals(text, piece.start, piece.end)
            if depth < _DEEPEST:
                for inner_start, inner_end in _code_within(text, piece):
                    inner = _spans(text[inner_start:inner_end], depth + 1)
                    yield from shifted(inner, inner_start)
        yield from _outside_literals(text, start, end)


def _outside_literals(text: str, start: int, end: int) -> Iterator[Span]:
    """A comment, or what only seems to be code, as a lone line of a long literal does."""
    if compiled(_AT_SIGN_OR_LONG_WORD).search(text, start, end):
        yield from shifted(unmistakable_spans(with_blanks(text[start:end])), start)


def _code_within(text: str, piece: Piece) -> Iterator[Span]:
    """A line that is commented out holds its credential as the line did."""
    yield from piece.fields
    if piece.body is None:
        commented_out = compiled(r"""(?<!#)#+ *(?![ #])([^"'\n#]*[=(\[{:] ?[bfru]?["'].*|["'].*)""")
        for line in commented_out.finditer(text[piece.start : piece.end]):
            yield from shifted([line.span(1)], piece.start)


@dataclass
class _Level:
    """A statement, or what stands between a pair of brackets in it."""

    bracket: str = ""
    name: str = ""  # of what is called or subscripted, or of what the brackets are assigned to
    is_applied: bool = False  # a call or a subscript
    outer: Suspicion = Suspicion.NONE  # that of the name which its result is assigned to
    outer_name: str = ""
    key: str = ""  # the last name among its strings, as in getenv("NAME", …) or environ["NAME"]
    index: int = 0  # of the present element
    target: Suspicion = Suspicion.NONE  # for the strings of the present element
    target_name: str = ""
    annotated: str = ""
    in_condition: bool = False
    unpacked: list[str] = field(default_factory=list)  # as in `user, password = …`
    words: list[String] = field(default_factory=list)  # strings with only commas between them

    @property
    def callee(self) -> str:
        return self.name.rpartition(".")[2] if self.is_applied and self.bracket == "(" else ""

    def begin_element(self) -> None:
        self.target, self.target_name = self._inherited(), ""
        self.annotated, self.in_condition = "", False

    def _inherited(self) -> Suspicion:
        if self.bracket == "{" or (self.is_applied and self.bracket == "["):
            return Suspicion.NONE
        if self.bracket == "(" and re.fullmatch(_LOGINS, self.name.rpartition(".")[2]):
            return Suspicion.PASSWORD if self.index == 1 else Suspicion.SLIGHT
        if not self.is_applied:  # a pair such as ("password", "…"), or else a list of names
            is_pair = self.index == 1 and suspicion_of(self.key) >= Suspicion.KEY
            return max(self.outer, Suspicion.FAIR if is_pair else Suspicion.NONE)
        if not self.index and re.fullmatch(_WRAPPERS, self.callee):
            return self.outer
        if re.fullmatch(_TAKES_A_KEY, self.callee):
            return Suspicion.KEY
        if re.fullmatch(_SETTERS, self.callee) and suspicion_of(self.callee) >= Suspicion.KEY:
            return suspicion_of(self.callee)
        # The name is the first argument, or the second in getattr and setattr.
        follows_name = self.index > self.callee.endswith("attr")
        is_help = self.callee == "DEFINE_string" and self.index > 1
        is_alias = self.key.startswith("-")  # as in click.option("--password", "secret")
        if follows_name and re.fullmatch(_ACCESSORS, self.callee) and not (is_help or is_alias):
            return self.of_default()
        return min(self.of_default(), Suspicion.SLIGHT)

    def of_entries(self) -> Suspicion:
        """The entries of API_KEYS are keys, but those of a schema's "password" are not."""
        return self.outer if is_plural(self.outer_name) else min(self.outer, Suspicion.SLIGHT)

    def of_default(self) -> Suspicion:
        return max(self.outer, suspicion_of(self.key, self.key.startswith("-")))


class _Reader:
    """Follows one statement, to find the name that each of its strings is the value of."""

    def __init__(self) -> None:
        self._levels = [_Level()]
        self._operand = ""  # the name of the latest one: a variable's, or a string's text

    def spans(self, tokens: list[str | String]) -> Iterator[Span]:
        padded = ["", "", *tokens, "", "", ""]
        for index, token in enumerate(tokens):
            earlier, later = padded[index : index + 2], padded[index + 3 : index + 6]
            level = self._levels[-1]
            if isinstance(token, String):
                yield from self._string(token, level, earlier[1], later)
                continue
            if level.words and (token != "," or not isinstance(earlier[1], String)):
                yield from _searched(level)
            self._step(token, level, earlier, later)
        yield from _searched(self._levels[-1])

    def _string(
        self, string: String, level: _Level, previous: str | String, later: list[str | String]
    ) -> Iterator[Span]:
        text = string.text
        if previous in ("==", "!="):
            suspicion = _when_compared(self._operand)
        elif later[0] in ("==", "!=") and isinstance(later[1], str):
            suspicion = _when_compared(later[1])
        elif level.in_condition or later[0] == "in" or later[:2] == [".", "join"]:
            suspicion = Suspicion.NONE
        else:
            suspicion = level.target
        if (start := credential_in(text, suspicion)) is not None:
            yield from placed([(start, len(text))], [string])
        self._operand = text if re.fullmatch(r"[\w.-]{1,200}", text) else ""
        may_be_name = previous in ("(", "[", ",") and later[0] != ":"
        may_be_name |= level.target_name.lower() == "name"  # as in {"name": …, "value": …}
        if may_be_name and (not level.key or suspicion_of(self._operand)):
            level.key = self._operand
        level.words.append(string)

    def _step(
        self, token: str, level: _Level, earlier: list[str | String], later: list[str | String]
    ) -> None:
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
            self._assign(level, has_two_strings=later[1] == "," and isinstance(later[2], String))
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

    def _open(self, bracket: str, level: _Level, previous: str | String) -> None:
        follows_operand = isinstance(previous, String) or (
            previous not in (*_KEYWORDS, "if", "else", "or")
            and (previous[:1].isidentifier() or previous in (")", "]"))
        )
        is_applied = follows_operand and bracket != "{"
        name = self._operand if is_applied else level.target_name
        outer = Suspicion.NONE if level.in_condition else level.target
        if previous == "in":
            outer = _when_compared(self._operand)
        self._levels.append(_Level(bracket, name, is_applied, outer, level.target_name))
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

    def _assign(self, level: _Level, has_two_strings: bool) -> None:
        name = level.annotated or self._operand
        if level.unpacked and not level.target_name and not level.annotated:
            level.unpacked.append(name)
            level.index, first = 0, level.unpacked[0]
            # `host, password="…"` may also be a lone line of a call's arguments.
            name = first if has_two_strings else max(first, name, key=suspicion_of)
        suspicion = suspicion_of(name)
        if level.callee and name in ("default", "value", "fallback"):
            suspicion = level.of_default()
        elif name in ("key", "token") and re.fullmatch(_CLIENTS, level.callee):
            suspicion = Suspicion.KEY
        elif level.callee == "dict":
            suspicion = max(suspicion, level.of_entries())
        elif not level.bracket and level.target_name:  # as in `a = b = …`
            suspicion = max(suspicion, level.target)
        level.target, level.target_name = suspicion, name or "?"
        level.annotated, level.in_condition = "", False

    def _colon(self, level: _Level, earlier: list[str | String]) -> None:
        starts_element = earlier[0] in ("", ",", ";", ":", "(", "{", "*")
        level.target, level.in_condition = Suspicion.NONE, False
        if level.bracket == "{" or (starts_element and isinstance(earlier[1], String)):
            own = suspicion_of if isinstance(earlier[1], String) else _when_compared
            name = level.key if self._operand.lower() == "value" else self._operand
            level.target = max(level.of_entries(), own(name))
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
        yield from placed(credential_spans("\0".join(["", *texts])), strings, "\0")
        return
    for string, text in zip(strings, texts, strict=True):
        if may_hold_credentials(text):
            yield from placed(credential_spans(text), [string])
