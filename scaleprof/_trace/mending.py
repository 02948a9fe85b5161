"""Makes JSON of what Kineto writes without escaping or quoting it. Valid JSON keeps its value."""

import json
import re
from collections.abc import Iterator

_TOKEN = re.compile(r'[][{},:"]|[^][{},:"\s][^][{},:"\n]*')
_LITERAL = re.compile(
    r"true|false|null|-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,99})?([eE][-+]?[0-9]{1,3})?"
)
_STRING = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
_NEXT_KEY = r',\s*"(?:[^"\\\n]|\\.){0,999}"\s*:'
# What follows a string's real end, and does not follow a quote inside it.
_AFTER_VALUE = re.compile(rf"\s*(?:{_NEXT_KEY}|,?\s*[]}}]|,?\s*\Z)")
_AFTER_OTHER = re.compile(r"\s*(?:[]},:]|\Z)")
_VALUE_END = re.compile(rf'"(?=\s*(?:{_NEXT_KEY}|[]}}]\s*(?:[]}},]|\Z)))')
_NAME_END = re.compile(r'"(?=,\s*"(?:pid|tid|ts|ph|cat)"\s*:)')
_LONGEST_NAME = 1 << 14


class Mender:
    """Takes the inside of a list in pieces, and gives each item once it is whole."""

    def __init__(self) -> None:
        self.depth = 0
        self.deepest = 0
        self.length = 0  # of the unfinished item
        self.after_list: str | None = None  # the rest of the piece in which the list closed
        self._tokens: list[str] = []

    def feed(self, piece: str) -> Iterator[str]:
        tokens, position = self._tokens, 0
        self.length += len(piece)
        while match := _TOKEN.search(piece, position):
            token, position = match[0], match.end()
            if token == '"':
                token, position = _string(piece, position, tokens[-2:])
            elif token in "[{":
                self.depth += 1
                self.deepest = max(self.deepest, self.depth)
            elif token in "]}," and not self.depth:
                if token == "]":
                    self.after_list = piece[position:]
                    return
                tokens.clear()
                continue
            elif token in "]},":
                _close_value(tokens)
                self.depth -= token != ","
            elif token != ":" and not _LITERAL.fullmatch(token := token.rstrip()):
                token = json.dumps(token)  # N/A, inf or a pointer
            tokens.append(token)
            if not self.depth and token in "]}":
                yield " ".join(tokens)  # two numbers must not become one
                tokens.clear()
                self.length = len(piece) - position


def _close_value(tokens: list[str]) -> None:
    if tokens[-1] == ",":
        tokens.pop()
    elif tokens[-1] == ":":
        tokens.append("null")


def _string(text: str, start: int, before: list[str]) -> tuple[str, int]:
    """The string whose first letter is at `start`, and the position after it."""
    is_value = before[-1:] == [":"]
    end = _STRING.match(text, start)
    if not end or not (_AFTER_VALUE if is_value else _AFTER_OTHER).match(text, end.end()):
        is_name = before == ['"name"', ":"]
        name_end = _NAME_END.search(text, start, start + _LONGEST_NAME) if is_name else None
        end = name_end or _VALUE_END.search(text, start)
    if not end:
        return '""', len(text)
    body = text[start : end.end() - 1]
    try:
        value = json.loads(f'"{body}"', strict=False)
    except ValueError:  # it was not escaped, so each backslash stands for itself
        value = body
    return json.dumps(value.encode(errors="replace").decode()), end.end()
