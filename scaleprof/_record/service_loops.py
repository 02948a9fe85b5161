"""Reads from a stack's source whether its thread is in a loop that takes one message after another.

The same call of `recv` waits for the next task at the head of such a loop, and for I/O in its body.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from scaleprof._record.frames import StackNode
from scaleprof._record.wait_kinds import code_of

_MOST_LINES_ABOVE = 200

_LOOP = re.compile(r"(while|for|async for)\b")
_FOR_EVER = re.compile(r"while (True|1)\b|for ")
_OPENS_A_BLOCK = re.compile(r"(try|if|elif|else|with|while)\b.*:$")
_CALL = re.compile(r"\w\(")
# Calls that a loop may make before it waits, as they ask nothing of anyone.
_TRIFLE = re.compile(r"\b(is_\w+|len|time|monotonic|perf_counter|debug|info|log|print|min|max)\(")

_RECEIVES = re.compile(
    r"\b_*(accept|recv\w*|receive\w*|readline|get|select|poll|wait\w*|os\.read)\("
    r"|^for .* in (iter\(|[\w.]*(std(in|out|err)|pipe|sock|conn|rfile|makefile)\w*\b)"
)
# The user's `read` is most often that of a file. A library's own thread reads a pipe or a socket.
_LIBRARY_RECEIVES = re.compile(r"\b_*read\w*\(|^for ")
_REQUESTS = re.compile(r"\b(\w*open|request|send\w*|connect|create_connection)\(")
_TRANSFER_FILES = ("http/client.py", "shutil.py")


class _Statement(NamedTuple):
    """A frame's line, among the lines above it in its function."""

    frame: StackNode
    code: str
    loops: list[str]  # the headers around it, outermost first; it may be the last itself
    before: list[str]  # the lines above the outermost loop, or above the line if there is none
    within: list[str]  # those from that loop's header down to the line


class Position:
    """Where a stack stands in the outermost loop that its thread runs."""

    def __init__(self, leaf: StackNode) -> None:
        self._all = [_statement(frame) for frame in _frames(leaf)][::-1]
        first = next((n for n, each in enumerate(self._all) if each.loops), len(self._all))
        self._inner = self._all[first:]

    @property
    def is_in_bounded_loop(self) -> bool:
        return bool(self._inner) and not self.is_in_endless_loop

    @property
    def is_in_endless_loop(self) -> bool:
        header = self._inner[0].loops[0] if self._inner else ""
        return header.startswith("while") or bool(_RECEIVES.search(header))

    @property
    def comes_back(self) -> bool:
        """Whether the loop goes on after the wait, unlike `while not ready: condition.wait()`."""
        loops = [header for each in self._inner for header in each.loops]
        if not self.is_in_endless_loop:
            return False
        is_in_callee = sum(each.frame.is_user_code for each in self._inner) > 1
        is_predicate = len(loops) == 1 and not is_in_callee and not _FOR_EVER.match(loops[0])
        return not is_predicate

    @property
    def is_loop_itself(self) -> bool:
        """Whether the innermost frame is the one that holds the loop."""
        return len(self._inner) == 1

    @property
    def follows_a_message(self) -> bool:
        """Whether the loop has received something on its way here, and now works on it."""
        return bool(self._inner) and any(map(_is_message, self._inner[0].within))

    @property
    def follows_a_request(self) -> bool:
        """Whether the thread has asked for what it waits for."""
        for each in self._all:
            if each.frame.function.library_path in _TRANSFER_FILES:
                return True
        lines = (line for each in self._all for line in (*each.before, *each.within))
        return any(map(_REQUESTS.search, lines))

    @property
    def awaits_a_message(self) -> bool:
        """Whether it is receiving, and that is the first thing that an endless loop does."""
        if not self.is_in_endless_loop or self.follows_a_request:
            return False
        head, *callees = self._inner
        return (
            _do_nothing(head.within[1:])
            and not any(map(_is_message, head.within[:1]))
            and all(_receives(each) or _do_nothing(each.before + each.within) for each in callees)
        )


def is_receiving(leaf: StackNode) -> bool:
    return _receives(_Statement(leaf, code_of(leaf.source).strip(), [], [], []))


def _receives(statement: _Statement) -> bool:
    if _RECEIVES.search(statement.code):
        return True
    frame = statement.frame
    is_library = not frame.is_user_code
    return is_library and (frame.waits_for_others or bool(_LIBRARY_RECEIVES.search(statement.code)))


def _is_message(code: str) -> bool:
    """A wait with a time limit in the loop's header is a pause between rounds."""
    return bool(_RECEIVES.search(code)) and not re.match(r"while not .*wait\(", code)


def _do_nothing(lines: list[str]) -> bool:
    return all(
        _OPENS_A_BLOCK.match(code) or not _CALL.search(_TRIFLE.sub("", code)) for code in lines
    )


def _frames(leaf: StackNode) -> Iterator[StackNode]:
    frame: StackNode | None = leaf
    while frame:
        yield frame
        frame = frame.own_caller


def _statement(frame: StackNode) -> _Statement:
    """By indentation, which needs neither the whole file nor a parser of its version of Python."""
    own = code_of(frame.source).rstrip()
    code, level = own.lstrip(), len(own) - len(own.lstrip())
    # The standard library's own loops, as in `Queue.get`, are part of one wait.
    if frame.waits_for_others or not code:
        return _Statement(frame, code, [], [], [])
    loops = [code] if _LOOP.match(code) else []
    above: list[str] = []  # the nearest first
    loop_length = 0
    for number in range(frame.line - 1, max(0, frame.line - _MOST_LINES_ABOVE), -1):
        text = code_of(frame.source_at(number)).rstrip()
        if not (line := text.lstrip()):
            continue
        is_header = len(text) - len(line) < level and not line.startswith((")", "]"))
        if is_header and line.startswith(("def ", "async def ", "class ")):
            break
        if "fork(" in line:  # any loop further up is the parent's
            break
        above.append(line)
        if is_header:
            level = len(text) - len(line)
            if _LOOP.match(line):
                loops.append(line)
                loop_length = len(above)
    return _Statement(frame, code, loops[::-1], above[loop_length:], above[:loop_length][::-1])
