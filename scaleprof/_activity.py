"""Where the job's threads were and when: what the recorder tells the device code."""

from typing import NamedTuple

LineKey = tuple[str, int]  # file and line

# Every span that starts earlier than this long ago has been delivered.
SPAN_DELAY_S = 2.0


class ThreadKey(NamedTuple):
    pid: int
    number: int
    is_main: bool


class Span(NamedTuple):
    """A stretch in which one thread ran or waited on one line, in time.monotonic() seconds.

    Running comes in spans of a few milliseconds and waiting in spans of up to about a second.
    One thread's spans can arrive out of order, overlap a little or leave small gaps.
    Parked threads give none.
    """

    start_s: float
    end_s: float
    thread: ThreadKey
    line: LineKey
    waits_for_others: bool  # in a join, queue, future or the like of the standard library
    is_wait: bool = False  # placed by the observer, not by a CPU sample
