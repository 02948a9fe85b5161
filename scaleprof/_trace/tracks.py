"""Where a thread was at each moment, from its spans."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scaleprof._trace.calls import ROOT, CallTree
from scaleprof._trace.tables import Floats, Ints

Nodes = NDArray[np.int32]

_NEVER = 2**63 - 1
_ROUNDING_NS = 1000  # in early traces, a call can seem to outlast its caller by this much
_DEEPEST = 1000
_MOST_OUTLASTING = 50
_CHUNK = 8192


class Track(NamedTuple):
    """From each time until the next, the thread is in that node. It starts and ends in none."""

    times: Ints
    nodes: Nodes

    def index_at(self, times: Ints) -> Ints:
        return np.searchsorted(self.times, times, side="right") - 1

    def at(self, times: Ints) -> Nodes:
        return self.nodes[self.index_at(times)]  # index -1, before its start, is the root too

    def part(self, start: int, end: int) -> "Track":
        """With one time more than nodes."""
        first, last = np.searchsorted(self.times, [start, end], side="right")
        times = np.concatenate([[start], self.times[first:last], [end]])
        return Track(times, np.concatenate([self.nodes[[first - 1]], self.nodes[first:last]]))

    def lengths_by_node(self, start: int, end: int) -> Floats:
        part = self.part(start, end)
        return np.bincount(part.nodes, np.diff(part.times)).astype(float)


def follow(starts: Ints, ends: Ints, labels: Ints, tree: CallTree) -> Track:
    """Spans need not nest: an annotation starts inside `__enter__` and ends inside `__exit__`."""
    times, nodes = array("q"), array("i")
    # Each open span's end, label and node, and the soonest end of it and those beneath it.
    stack = [(_NEVER, -1, ROOT, _NEVER)]

    def push(end: int, label: int) -> None:
        _, _, parent, soonest = stack[-1]
        stack.append((end, label, tree.child(parent, label), end if end < soonest else soonest))

    def close_until(time: int) -> None:
        while (now := stack[-1][3]) <= time:
            outlasting = []
            while (top := stack.pop())[0] > now:
                if top[0] > now + _ROUNDING_NS:
                    outlasting.append(top)
            for end, label, _, _ in outlasting[: -_MOST_OUTLASTING - 1 : -1]:
                push(end, label)
            times.append(now)
            nodes.append(stack[-1][2])

    for start, end, label in _outermost_first(starts, ends, labels, tree):
        close_until(start)
        if len(stack) <= _DEEPEST:
            push(end, label)
            times.append(start)
            nodes.append(stack[-1][2])
    close_until(_NEVER - 1)
    return Track(np.frombuffer(times, np.int64), np.frombuffer(nodes, np.int32))


def _outermost_first(
    starts: Ints, ends: Ints, labels: Ints, tree: CallTree
) -> Iterator[tuple[int, int, int]]:
    order = np.lexsort((tree.kinds[labels], -ends, starts))
    for first in range(0, len(order), _CHUNK):
        chunk = order[first : first + _CHUNK]
        yield from zip(
            starts[chunk].tolist(), ends[chunk].tolist(), labels[chunk].tolist(), strict=True
        )
