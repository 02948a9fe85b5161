"""Parses the records of a spool, which src/native/spool_format.h lays out."""

import os
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

SPOOL_VERSION = 7

NO_STACK = 0
TRUNCATED_STACK = 1

SAMPLE_NATIVE = 1
SAMPLE_STANDING = 2
SAMPLE_FAULTED = 4
SAMPLE_HOLDS_GIL = 8
SAMPLE_NEVER_BLOCKED = 16
SAMPLE_RUN_DELAY = 32

THREAD_IS_MAIN = 1
THREAD_IS_JOINED = 2

REFUSED_OBSERVER = 1
REFUSED_READS = 2
REFUSED_FINE_TIMERS = 4

OWN_WORK = "the observer thread used it"
NO_TIMER = "the kernel refused a timer (see `ulimit -i`)"
# In the order of the header's lost_cpu_ns.
LOSS_CAUSES = (
    "the program took SIGURG, the sampler's signal, for itself",
    "a thread blocked SIGURG, the sampler's signal",
    NO_TIMER,
    "the launcher did not keep up",
    OWN_WORK,
)


class Kind(IntEnum):
    FUNCTION = 1  # id, fingerprint, first line, name, file
    STACK = 2  # id, caller, function, line
    SAMPLE = 3  # time_ns, stack, thread, flags, user_ns, system_ns, wait_ns
    THREAD_START = 4  # thread, flags, name
    THREAD_END = 5  # thread, cpu_ns, wait_ns
    POOLS = 6  # bytes, for helper_callers.py
    HEAP = 7  # bytes, for heap.py
    TASKS = 8  # bytes, for event_loops.py
    LAST_RESIDENT = 9  # resident_bytes, shared_bytes
    LOAD = 10  # stack, fingerprint, LoadKind, flags, file, text


class LoadKind(IntEnum):
    TEXT = 0  # a text was compiled
    PARSED = 1  # a text was parsed into a syntax tree
    TREE = 2  # a syntax tree was compiled, perhaps after it was rewritten
    CACHED = 3  # a module came from its .pyc file
    MISSED = 4  # from here on, some loads are not reported


LOAD_TEXT_IS_UTF8 = 1
LOAD_TEXT_LEFT_OUT = 2

CODE_KINDS = frozenset({Kind.FUNCTION, Kind.LOAD})  # for the table of stacks

_TAG = struct.Struct("<HH4x")
_LAYOUTS: dict[int, struct.Struct] = {
    Kind.FUNCTION: struct.Struct("<QQqHHHH"),
    Kind.STACK: struct.Struct("<QQQq"),
    Kind.SAMPLE: struct.Struct("<qQIIqqq"),
    Kind.THREAD_START: struct.Struct("<II120s"),
    Kind.THREAD_END: struct.Struct("<Qqq"),
    Kind.POOLS: struct.Struct(""),
    Kind.HEAP: struct.Struct(""),
    Kind.TASKS: struct.Struct(""),
    Kind.LAST_RESIDENT: struct.Struct("<qq"),
    Kind.LOAD: struct.Struct("<QQIHBB"),
}
_MOST_AMOUNT = 1 << 55  # over a year, or 32 PiB
_ENCODING_BY_WIDTH = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}


def parse_records(data: bytes) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yields each record's kind and fields. Raises ValueError at a damaged one."""
    start, sample_kind, stack_kind = 0, Kind.SAMPLE.value, Kind.STACK.value
    try:
        while start < len(data):
            kind, words = _TAG.unpack_from(data, start)
            layout = _LAYOUTS[kind]
            fields_end, end = start + _TAG.size + layout.size, start + 8 * words
            if not fields_end <= end <= len(data):
                raise ValueError("a record has the wrong length")
            fields = layout.unpack_from(data, start + _TAG.size)
            if kind == sample_kind:
                check_amount(fields[4] | fields[5] | fields[6])
            elif kind == stack_kind:
                check_amount(fields[3])
            elif kind == Kind.THREAD_END:
                check_amount(fields[1] | fields[2])
            elif kind == Kind.LAST_RESIDENT:
                check_amount(fields[0] | fields[1])
            elif kind == Kind.FUNCTION:
                fields = _function_fields(fields, data[fields_end:end])
            elif kind == Kind.LOAD:
                fields = _load_fields(fields, data[fields_end:end])
            elif not fields:
                fields = (data[fields_end:end],)
            yield kind, fields
            start = end
    except (struct.error, KeyError):
        raise ValueError("a record is damaged") from None


def check_amount(amount: int) -> None:
    """Of nanoseconds, bytes or lines; several can be joined with `|`.

    One that is negative, or whose sums overflow, would keep the whole profile from loading.
    """
    if not 0 <= amount < _MOST_AMOUNT:
        raise ValueError("a record holds an impossible figure")


def _function_fields(fields: tuple[int, ...], text: bytes) -> tuple[Any, ...]:
    *numbers, name_bytes, file_bytes, name_width, file_width = fields
    name = _decode(text[:name_bytes], name_width)
    return *numbers, name, _decode(text[name_bytes : name_bytes + file_bytes], file_width)


def _load_fields(fields: tuple[int, ...], rest: bytes) -> tuple[Any, ...]:
    stack, fingerprint, text_bytes, file_bytes, kind, flags = fields
    text_start = file_bytes + -file_bytes % 8
    file, text = os.fsdecode(rest[:file_bytes]), rest[text_start : text_start + text_bytes]
    return stack, fingerprint, LoadKind(kind), flags, file, text


def _decode(characters: bytes, width: int) -> str:
    return characters.decode(_ENCODING_BY_WIDTH[width], "surrogatepass")
