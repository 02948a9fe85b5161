"""Tells a deadlock from idleness, where one stack cannot.

A thread on an event, a future or a join is usually idle. It is stuck if the main thread waits for
other threads meanwhile, none of them gets any further, and its own wait never ends.
"""

import functools

from scaleprof._record.frames import StackNode
from scaleprof._record.parking import has_time_limit, takes_a_lock
from scaleprof._record.service_loops import Position
from scaleprof._record.wait_kinds import ALONE, library_calls, waits_for

_LEAST_STANDSTILL_NS = 500_000_000
# Heartbeats and the handling of Ctrl-C use a little CPU in a process that is stuck.
_CPU_ALLOWANCE_NS = 50_000_000
_CPU_SHARE = 0.02
# And a heartbeat is now and then seen on its way, waiting briefly for the GIL or a core.
_BRIEF_WAIT_NS = 200_000_000
_BRIEF_WAITS_SHARE = 0.1

_THREAD_FILES = ("threading.py", "queue.py", "concurrent/futures/_base.py")


class Standstill:
    """The time for which a process's main thread has waited for its other threads in vain."""

    def __init__(self) -> None:
        self._waited_ns = self._cpu_ns = self._ended_ns = 0
        self._expects_an_end = False  # unlike a server, which may wait on an event for ever
        self._waits_for_threads = functools.cache(_waits_for_threads)
        self._has_time_limit = functools.cache(has_time_limit)

    def note_main_wait(self, node: StackNode, wait_ns: int) -> None:
        if self._waits_for_threads(node):
            self._waited_ns += wait_ns
            self._expects_an_end = self._expects_an_end or _expects_an_end(node)

    def note_cpu(self, cpu_ns: int) -> None:
        if self._waited_ns:
            self._cpu_ns += cpu_ns
            if self._cpu_ns > _CPU_ALLOWANCE_NS + _CPU_SHARE * self._waited_ns:
                self.note_progress()

    def note_wait_ended(self, node: StackNode, wait_ns: int) -> None:
        """Of another thread than the main one."""
        if self._waited_ns and not self._has_time_limit(node):
            self._ended_ns += wait_ns
            allowance_ns = _BRIEF_WAIT_NS + _BRIEF_WAITS_SHARE * self._waited_ns
            if wait_ns > _BRIEF_WAIT_NS or self._ended_ns > allowance_ns:
                self.note_progress()

    def note_progress(self) -> None:
        self._waited_ns = self._cpu_ns = self._ended_ns = 0
        self._expects_an_end = False

    def stuck_among(self, waits: list[StackNode]) -> set[StackNode]:
        """From the waits in which the other threads stand now."""
        if self._waited_ns < _LEAST_STANDSTILL_NS:
            return set()
        kinds = {node: waits_for(node, ALONE) for node in waits}
        awaits_input = any(kind == "io" and node.user_frame for node, kind in kinds.items())
        is_sure = self._expects_an_end and not awaits_input
        return {node for node, kind in kinds.items() if _is_stuck(node, kind, is_sure)}


def _is_stuck(node: StackNode, kind: str | None, is_sure: bool) -> bool:
    if takes_a_lock(node):
        return True
    if node.user_frame is None or kind == "io" or has_time_limit(node):
        return False
    # A worker whose loop waits for the next task is the victim of a deadlock, and no part of it.
    return not Position(node).comes_back or (is_sure and kind != "queue")


def _waits_for_threads(node: StackNode) -> bool:
    return node.function.library_path in _THREAD_FILES or takes_a_lock(node)


def _expects_an_end(node: StackNode) -> bool:
    return takes_a_lock(node) or any(call.short_name != "wait" for call in library_calls(node))
