"""What is kept of a trace: a few numbers for each event. Times are whole nanoseconds."""

from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

NO_ID = -1
NO_TIME = -(2**62)  # before any that can be read
COPY, MEMSET = -1, -2  # in place of a kernel's name


class Kind(IntEnum):
    """Of two spans with the same start and end, the one of the lower kind is the outer."""

    STEP = 0
    PYTHON = 1
    ANNOTATION = 2
    OPERATOR = 3
    RUNTIME = 4
    BLOCKING_COPY = 5  # a runtime call that waits, although its name says that it does not


class Label(NamedTuple):
    kind: Kind
    name: str
    call_stack: str = ""  # in old traces


def _integers() -> "array[int]":
    return array("q")


def columns(rows: "array[Any]", width: int) -> NDArray[Any]:
    """Without a copy."""
    return np.frombuffer(rows, rows.typecode).reshape(-1, width).T


@dataclass
class Thread:
    pid: str
    tid: str
    # Rows of start, end, label, and a runtime call's correlation or an operator's external id.
    spans: "array[int]" = field(default_factory=_integers)
    # Rows of a time and a key, which pair a backward operator with its forward one.
    forward: "array[int]" = field(default_factory=_integers)
    backward: "array[int]" = field(default_factory=_integers)
    flow_starts: "array[int]" = field(default_factory=_integers)
    flow_ends: "array[int]" = field(default_factory=_integers)


class Work(NamedTuple):
    """Columns with an entry for each kernel, copy and memset."""

    start: Ints
    end: Ints
    name: Ints
    device: Ints
    stream: Ints
    correlation: Ints
    external_id: Ints
    lacks_occupancy: Ints  # Kineto wrote 0, since the kernel has much shared memory
    blocks_per_sm: Floats  # NaN where unknown, as is the next
    occupancy_pct: Floats

    def where(self, chosen: NDArray[Any]) -> "Work":
        return Work(*(column[chosen] for column in self))


@dataclass
class Trace:
    threads: list[Thread]
    thread_names: dict[str, str]  # by tid
    labels: list[Label]
    work: Work
    kernel_names: list[str]
    blocking_copies: Ints  # their correlations
    steps: list[tuple[int, int, int]]  # start, end and number
    memory: "array[int]"  # rows of a time, a device or NO_ID, and what the allocator reserves
    recordings: list[tuple[int, int]]  # the start and end of the profiler's own spans
    other_times: dict[str, "array[int]"]  # of the remaining events, by what they are called
    vendor_hint: str | None
    unknown_runtimes: list[str]  # the categories of the calls to accelerators of other vendors
    unknown_launches: Ints  # those calls' correlations
    is_whole: bool  # or else any event may be missing
    metadata: dict[str, Any]
    warnings: list[str]
