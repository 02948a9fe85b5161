"""Parses the records of a spool, which src/native/spool_format.h lays out.

Each public integer here is the C constant of that name. `layout_differences` checks that, and
every field of every record, against the compiled sampler.
"""

import os
import struct
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

NO_STACK = 0
OUTER_FRAMES = 1
REPEATED_FRAMES = 2

SAMPLE_NATIVE = 1
SAMPLE_STANDING = 2
SAMPLE_FAULTED = 4
SAMPLE_HOLDS_GIL = 8
SAMPLE_NEVER_BLOCKED = 16
SAMPLE_RUN_DELAY = 32

THREAD_IS_MAIN = 1
THREAD_IS_JOINED = 2

POOLS_CPU, POOLS_LIBRARY, POOLS_HELPER_IN, POOLS_RUNS_IN, POOLS_BLOCKED_IN = range(1, 6)
TASKS_AWAIT, TASKS_LOOP, TASKS_WAIT, TASKS_LONG_STEP, TASKS_CALLBACK_WAITS = range(1, 6)

HEAP_IS_WHOLE = 1
HEAP_IS_LAST = 2
SAMPLE_BYTES = 512 << 10

REFUSED_OBSERVER = 1
REFUSED_READS = 2
REFUSED_FINE_TIMERS = 4

OWN_WORK = "the observer thread used it"
NO_TIMER = "the kernel refused a timer (see `ulimit -i`)"
# In the order of the header's lost_cpu_ns.
_LOSSES = {
    "LOSS_SIGNAL_TAKEN": "the program took SIGURG, the sampler's signal, for itself",
    "LOSS_SIGNAL_BLOCKED": "a thread blocked SIGURG, the sampler's signal",
    "LOSS_NO_TIMER": NO_TIMER,
    "LOSS_RING_FULL": "the launcher did not keep up",
    "LOSS_OBSERVER": OWN_WORK,
}
LOSS_CAUSES = tuple(_LOSSES.values())

# In the order of their bits.
_TROUBLES = {
    "TROUBLE_HEAP_LOCK": "a thread stalled while it noted an allocation, so others went unseen",
    "TROUBLE_LOADER_LOCK": "the dynamic loader stayed locked, so some allocations may be unseen",
    "TROUBLE_LINGERING_THREAD": "a thread of the sampler was slow to end before a fork or unshare",
    "TROUBLE_HEAP_TABLE": "the table of its allocations was full, so some went unseen",
    "TROUBLE_MANY_THREADS": "it had over 16,384 Python threads at once, and the rest went unseen",
    "TROUBLE_MANY_HELPERS": "it had over 4,096 native threads, and the rest were not told apart",
    "TROUBLE_MANY_LIBRARIES": "it had over 16,384 libraries, and the rest were not told apart",
    "TROUBLE_LOST_AWAITS": "the launcher did not keep up, so some await time is missing",
}


class Kind(IntEnum):
    FUNCTION = 1  # id, fingerprint, first line, name, file
    STACK = 2  # id, bytes of STACK_FRAMEs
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

_FIELD_LAYOUT: dict[str, str] = {}


def _record(name: str, fields: str) -> struct.Struct:
    """Declares a C struct. Each field is a name and a `struct` type, and there is no padding."""
    types = "<"
    for field in fields.split():
        field_name, field_type = field.split(":")
        _FIELD_LAYOUT[f"{name}.{field_name}"] = f"{struct.calcsize(types)}{field_type[-1]}"
        types += field_type
    _FIELD_LAYOUT[name] = str(struct.calcsize(types))
    return struct.Struct(types)


STACK_FRAME = _record("StackFrame", "function:Q line:q")
POOL_FACT = _record("PoolFact", "kind:Q first:Q second:Q third:Q fourth:Q")
TASK_FACT = _record("TaskFact", "kind:I thread:I first:Q second:Q")
HEAP_HEADER = _record("HeapRecord", "time_ns:q flags:Q")
HEAP_CHANGE = _record("HeapChange", "origin.stack:Q origin.thread:I origin.is_borrowed:I bytes:q")

_TAG = struct.Struct("<HH4x")
_LAYOUTS: dict[int, struct.Struct] = {
    Kind.FUNCTION: _record(
        "FunctionRecord",
        "id:Q fingerprint:Q first_line:q name_bytes:H file_bytes:H name_width:H file_width:H",
    ),
    Kind.STACK: _record("StackRecord", "id:Q"),
    Kind.SAMPLE: _record(
        "SampleRecord", "time_ns:q stack:Q thread:I flags:I user_ns:q system_ns:q wait_ns:q"
    ),
    Kind.THREAD_START: _record("ThreadStartRecord", "thread:I flags:I name:120s"),
    Kind.THREAD_END: _record("ThreadEndRecord", "thread:Q cpu_ns:q wait_ns:q"),
    Kind.POOLS: struct.Struct(""),
    Kind.HEAP: struct.Struct(""),
    Kind.TASKS: struct.Struct(""),
    Kind.LAST_RESIDENT: _record("LastResidentRecord", "resident_bytes:q shared_bytes:q"),
    Kind.LOAD: _record(
        "LoadRecord", "stack:Q fingerprint:Q text_bytes:I file_bytes:H kind:B flags:B"
    ),
}
_MOST_AMOUNT = 1 << 55  # over a year, or 32 PiB
_ENCODING_BY_WIDTH = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}


def layout_differences(compiled: Mapping[str, str]) -> list[str]:
    """The names on which this module and `SpoolReader.layout()` disagree."""
    constants = {
        **{name: value for name, value in globals().items() if name[0] != "_"},
        **{f"RECORD_{kind.name}": kind.value for kind in Kind},
        **{f"LOAD_{kind.name}": kind.value for kind in LoadKind},
        **{name: index for index, name in enumerate([*_LOSSES, "LOSS_COUNT"])},
        **{name: 1 << index for index, name in enumerate(_TROUBLES)},
    }
    expected = {name: str(value) for name, value in constants.items() if isinstance(value, int)}
    return sorted({name for name, _ in (expected | _FIELD_LAYOUT).items() ^ compiled.items()})


def describe_troubles(bits: int, lost_records: int) -> str | None:
    """Why a process is only partly profiled, from `SpoolReader.troubles()`."""
    reasons = [text for index, text in enumerate(_TROUBLES.values()) if bits >> index & 1]
    if lost_records:
        reasons.append(f"at least {lost_records} of its records went unfinished or were damaged")
    return "; ".join(reasons) or None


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
                if end == fields_end or (end - fields_end) % STACK_FRAME.size:
                    raise ValueError("a record has the wrong length")
                fields = fields[0], data[fields_end:end]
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
