"""Streams a trace's events through ijson, in batches so that it can go on after a malformed one."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import ijson

from scaleprof._errors import UsageError
from scaleprof._trace.mending import Mender
from scaleprof._trace.source import (
    MAX_EVENT_VALUES,
    MOST_EVENT_BYTES,
    MOST_NESTING,
    PROFILE_START,
    NotATrace,
    Source,
)

_BATCH_BYTES = 1 << 16
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_KINETO_KEY = re.compile(rb'"(schemaVersion|deviceProperties|computeProperties)"\s*:')
_METADATA_KEY = re.compile(
    r'"(baseTimeNanoseconds|deviceProperties|computeProperties|distributedInfo|host_name)"\s*:\s*'
)
# It also matches inside an event that holds a list of objects, which the mender then joins.
_BETWEEN_EVENTS = re.compile(rb'(?<=\})\s*,\s*(?=\{\s*"[\w ]{1,99}"\s*:)')
_END_OF_EVENT = re.compile(rb'\}\s*,\s*(?=\{\s*"[\w ]{1,99}"\s*:)')  # far faster to search for
_PHASE = re.compile(rb'"ph"\s*:')

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_HUGE_NUMBER = b"0" * 600  # ijson's C parser crashes on an integer that int() refuses


class EventStream:
    """Its attributes hold once `batches` has run to its end."""

    def __init__(self, source: Source) -> None:
        self.metadata: dict[str, Any] = {}
        self.is_kineto = False  # by its metadata
        self.has_key = False  # traceEvents
        self.is_cut_off = False
        self.has_all_events = False
        self.unreadable_count = 0
        self._source = source
        self._blocks = source.blocks()
        self._buffer = bytearray()
        self._mender = Mender()

    def batches(self) -> Iterator[list[Any]]:
        """Numbers with a fraction are Decimals, which keep the file's digits."""
        is_bare_list = self._read_head()
        has_ended = False
        while not has_ended and (batch := self._next_batch()) is not None:
            events = None if self._mender.depth else _parsed(batch)
            yield self._one_by_one(batch) if events is None else events
            has_ended = self._mender.after_list is not None
        while self._read_more("metadata"):
            pass
        self._read_metadata(self._buffer)
        self.has_all_events = has_ended
        is_closed = has_ended and (is_bare_list or self._buffer.rstrip().endswith(b"}"))
        self.is_cut_off = not is_closed or self._source.is_damaged

    def _read_more(self, what: str) -> bool:
        if len(self._buffer) > MOST_EVENT_BYTES + _BATCH_BYTES:
            raise self._too_large(what)
        block = next(self._blocks, None)
        self._buffer += block or b""
        return block is not None

    def _read_head(self) -> bool:
        """Leaves the buffer at the first event. Returns whether there is nothing but events."""
        path, buffer = self._source.path, self._buffer
        while not buffer.strip() and self._read_more("a blank start"):
            pass
        first = buffer.lstrip()[:1]
        if first == b"[":
            del buffer[: buffer.index(b"[") + 1]
            return True
        if first != b"{":
            reason = "its gzip data is broken" if self._source.is_damaged else "it is empty"
            raise NotATrace(path, "it is not a JSON object or list" if first else reason)
        if PROFILE_START.match(buffer):
            raise NotATrace(path, "it is a profile already, which `scaleprof view` shows")
        while not (key := _EVENTS_KEY.search(buffer)):
            if len(buffer) > MOST_EVENT_BYTES and not _KINETO_KEY.search(buffer):
                raise NotATrace(path, f"its first {MOST_EVENT_BYTES >> 20} MiB have no traceEvents")
            if not self._read_more("metadata"):
                break
        self.has_key, end = bool(key), key.end() if key else len(buffer)
        self._read_metadata(buffer[:end])
        if not key and not (self.is_kineto and buffer.count(b"{") > buffer.count(b"}")):
            raise NotATrace(path, "it has no list of traceEvents")
        del buffer[:end]
        return False

    def _read_metadata(self, text: bytearray) -> None:
        """Each key by itself, since the log lines among them may be malformed."""
        self._check_values(text, "metadata")
        self._check_nesting(_depths(bytes(text))[0])
        self.is_kineto |= bool(_KINETO_KEY.search(text))
        decoded = text.decode(errors="replace")
        starts = {key[1]: key.end() for key in _METADATA_KEY.finditer(decoded)}
        for name, start in starts.items():
            with contextlib.suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder(strict=False).raw_decode(decoded, start)
                if end < len(decoded):  # or else a number may have lost digits
                    self.metadata[name] = value

    def _next_batch(self) -> bytes | None:
        buffer = self._buffer
        while not (gap := _END_OF_EVENT.search(buffer, _BATCH_BYTES)):
            self._check_values(buffer, "an event")
            if not self._read_more("an event"):
                break
        batch = bytes(buffer[: gap.start() + 1 if gap else None])
        if len(batch) > MOST_EVENT_BYTES + _BATCH_BYTES:
            raise self._too_large("an event")
        del buffer[: gap.end() if gap else None]
        return batch or None

    def _one_by_one(self, batch: bytes) -> list[Any]:
        events = []
        pieces = iter(_BETWEEN_EVENTS.split(batch))
        for piece in pieces:
            if self._mender.depth and _PHASE.search(piece):  # the one before never closed
                self.unreadable_count += 1
                self._mender = Mender()
            whole = None if self._mender.depth else _parsed(piece)
            events += self._mended(piece) if whole is None else whole
            if self._mender.after_list is not None:
                rest = [self._mender.after_list.encode(), *pieces]
                self._buffer[:0] = b",".join([*rest, b""] if self._buffer else rest)
                break
        return events

    def _mended(self, piece: bytes) -> list[Any]:
        mender = self._mender
        items = list(mender.feed("," * bool(mender.depth) + piece.decode(errors="replace")))
        self._check_nesting(mender.deepest)
        if mender.depth and mender.length > MOST_EVENT_BYTES:
            raise self._too_large("an event")
        parsed = [_parsed(item.encode(), is_mended=True) for item in items]
        self.unreadable_count += parsed.count(None)
        return [event for events in parsed for event in events or ()]

    def _check_values(self, text: bytearray, what: str) -> None:
        """Three bytes of `[],` take 64 once they are parsed, so a limit on bytes is not enough."""
        if len(text) > MAX_EVENT_VALUES and sum(map(text.count, b",[{")) > MAX_EVENT_VALUES:
            raise self._too_large(what, f"{MAX_EVENT_VALUES:,} values")

    def _check_nesting(self, depth: int) -> None:
        if depth > MOST_NESTING:
            raise UsageError(
                f"{self._source.path} is nested deeper than the limit of {MOST_NESTING} levels; "
                "give a trace as torch.profiler wrote it"
            )

    def _too_large(self, what: str, limit: str = f"{MOST_EVENT_BYTES >> 20} MiB") -> UsageError:
        return UsageError(
            f"{self._source.path} has {what} larger than the limit of {limit}; "
            "give a trace as torch.profiler wrote it"
        )


def _parsed(items: bytes, is_mended: bool = False) -> list[Any] | None:
    """None unless it is valid JSON within the limits."""
    if not is_mended:
        deepest, last = _depths(items)
        if last or deepest > MOST_NESTING or _HUGE_NUMBER in items.translate(_DIGITS_TO_ZEROS):
            return None
    try:
        # With one buffer for all of it, since the parser reads a split string again and again.
        return list(ijson.items(io.BytesIO(b"[%b]" % items), "item", buf_size=len(items) + 2))
    except (ijson.JSONError, ValueError, ArithmeticError):
        return None


def _depths(text: bytes) -> tuple[int, int]:
    """The deepest nesting of the brackets outside strings, and the nesting at the end."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    # A square bracket's code is one below or one above that of the backslash.
    depths = accumulate(map(ord("\\").__sub__, brackets))
    return max(depths, default=0), 2 * brackets.count(b"[") - len(brackets)
