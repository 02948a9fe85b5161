"""The CPU's side of a trace: each thread's track, and the calls that start work on a device."""

from array import array
from typing import NamedTuple

import numpy as np

from scaleprof._trace.border import Border
from scaleprof._trace.calls import CallTree
from scaleprof._trace.intervals import look_up
from scaleprof._trace.tables import NO_ID, Ints, Kind, Thread, Trace, columns
from scaleprof._trace.tracks import Track, follow


class Origins(NamedTuple):
    """For each piece of device work, a span on the CPU. Its thread is NO_ID where there is none."""

    thread: Ints
    start: Ints
    end: Ints


class Host:
    """Uses up the threads' spans, which are the bulk of a trace."""

    def __init__(self, trace: Trace, border: Border) -> None:
        self.threads = trace.threads
        _mark_blocking_copies(trace)
        self.tree = CallTree(trace.labels, border)
        self.launches = find_launches(trace)
        # Where there is no operator, some versions repeat the correlation in its place.
        external_ids = trace.work.external_id
        external_ids = np.where(external_ids == trace.work.correlation, NO_ID, external_ids)
        self.operators = _origins(trace, external_ids, Kind.STEP, Kind.OPERATOR)
        self.operator_extent = self._operator_extent()
        self.tracks: list[Track] = []
        for thread in self.threads:
            starts, ends, labels, _ = columns(thread.spans, 4)
            self.tracks.append(follow(starts, ends, labels, self.tree))
            thread.spans = array("q")
        self.is_autograd = [_is_autograd(thread) for thread in self.threads]
        self.main = max(range(len(self.threads)), key=self._likeness_to_main, default=NO_ID)
        for number in np.flatnonzero(self.is_autograd).tolist():
            if number != self.main:
                self._mark_waits_for(self.tracks[number])

    def _mark_waits_for(self, autograd: Track) -> None:
        """While that thread runs a backward pass, the main one sleeps in the call."""
        main, tree = self.tracks[self.main], self.tree
        waiting = np.array([tree.waiting_for_backward(node) for node in range(len(tree.nodes))])
        # A stretch of the main thread in which autograd's starts anything is taken for a wait.
        has_starts = np.diff(np.searchsorted(autograd.times[:-1], main.times)) > 0
        stretches = np.flatnonzero(has_starts)
        main.nodes[stretches] = waiting[main.nodes[stretches]]

    def _likeness_to_main(self, number: int) -> tuple[bool, bool, int]:
        thread = self.threads[number]
        is_first = thread.tid == thread.pid != "0"  # the Python tracer's id for unknown threads
        return is_first, not self.is_autograd[number], len(self.tracks[number].times)

    def _operator_extent(self) -> tuple[int, int] | None:
        times = []
        for thread in self.threads:
            starts, ends, labels, _ = columns(thread.spans, 4)
            if (is_operator := (self.tree.kinds == Kind.OPERATOR)[labels]).any():
                times += [int(starts[is_operator].min()), int(ends[is_operator].max())]
        return (min(times), max(times)) if times else None


def find_launches(trace: Trace) -> Origins:
    return _origins(trace, trace.work.correlation, Kind.RUNTIME, Kind.BLOCKING_COPY)


def _origins(trace: Trace, wanted: Ints, lowest: Kind, highest: Kind) -> Origins:
    origins = Origins(*np.full((3, len(wanted)), NO_ID))
    is_wanted = np.array([lowest <= label.kind <= highest for label in trace.labels], bool)
    for number, thread in enumerate(trace.threads if len(wanted) else ()):
        starts, ends, labels, ids = columns(thread.spans, 4)
        rows = np.flatnonzero(is_wanted[labels])
        found = look_up(ids[rows], rows, wanted, NO_ID)
        is_here = found != NO_ID
        origins.thread[is_here] = number
        origins.start[is_here] = starts[found[is_here]]
        origins.end[is_here] = ends[found[is_here]]
    return origins


def _is_autograd(thread: Thread) -> bool:
    """Whether it runs backward passes for another. With checkpoints, they run forward ones."""
    forward = thread.forward[::2] + thread.flow_starts[::2]
    backward = thread.backward[::2] + thread.flow_ends[::2]
    if not backward or thread.tid == thread.pid:
        return False
    return not forward or min(backward) < min(forward)


def _mark_blocking_copies(trace: Trace) -> None:
    """A copy into pageable memory holds its caller until the device has caught up."""
    copies = trace.blocking_copies
    for number, label in enumerate(list(trace.labels) if len(copies) else ()):
        if label.kind == Kind.RUNTIME and "Memcpy" in label.name:
            for thread in trace.threads:
                _, _, labels, ids = columns(thread.spans, 4)
                rows = np.flatnonzero(labels == number)
                labels[rows[np.isin(ids[rows], copies)]] = len(trace.labels)
            trace.labels.append(label._replace(kind=Kind.BLOCKING_COPY))
