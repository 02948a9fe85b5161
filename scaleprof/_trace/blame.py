"""Which call launched each kernel, and where the CPU was while a device worked or stood idle."""

from array import array

import numpy as np

from scaleprof._trace.calls import ROOT
from scaleprof._trace.host import Host, Origins
from scaleprof._trace.intervals import Coverage, look_up
from scaleprof._trace.tables import NO_ID, Floats, Ints, columns
from scaleprof._trace.tracks import Nodes, Track
from scaleprof._trace.window import Window

_MOST_DRIVING_THREADS = 4
_EDGES_AT_ONCE = 1 << 18


class Blame:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._has_user_code = host.tree.flags("has_user_code")
        self._in_operator = host.tree.flags("in_operator")
        # A launch can be missing, or be listed under a thread that has nothing but launches.
        at_launch, at_operator = self._nodes_at(host.launches), self._nodes_at(host.operators)
        parents = np.array([node.parent for node in host.tree.nodes])
        by_operator = (parents[at_launch] == ROOT) & (at_operator != ROOT)
        self._threads = np.where(by_operator, host.operators.thread, host.launches.thread)
        self._times = np.where(by_operator, host.operators.start, host.launches.start)
        self.launchers: Nodes = np.where(by_operator, at_operator, at_launch)
        if self._has_user_code.any() and len(self.launchers):
            self._follow_backward_passes()

    def busy_and_all(self, work: Ints, busy: Coverage, window: Window) -> tuple[Floats, Floats]:
        """Nanoseconds by node, for the device that did this work."""
        count = len(self._host.tree.nodes)
        busy_ns, all_ns = np.zeros(count), np.zeros(count)
        if tracks := self._driving_tracks(work):
            cuts = np.concatenate([track.times[::_EDGES_AT_ONCE] for track in tracks])
            inside = sorted(cuts[(cuts > window.start) & (cuts < window.end)].tolist())
            for start, end in zip([window.start, *inside], [*inside, window.end], strict=True):
                times, nodes = self._overlaid([track.part(start, end) for track in tracks])
                busy_ns += np.bincount(nodes, busy.between(times), count)
                all_ns += np.bincount(nodes, np.diff(times), count)
        return busy_ns, all_ns

    def _driving_tracks(self, work: Ints) -> list[Track]:
        """First the thread that launches the most, other than autograd's, and then its helpers."""
        host, threads = self._host, self._threads[work]
        counts = np.bincount(threads[threads != NO_ID], minlength=len(host.tracks))
        launching = sorted(np.flatnonzero(counts).tolist(), key=lambda thread: -counts[thread])
        own = [thread for thread in launching if not host.is_autograd[thread]]
        order = dict.fromkeys([*(own[:1] or [host.main]), *launching, host.main])
        return [host.tracks[thread] for thread in order if thread != NO_ID][:_MOST_DRIVING_THREADS]

    def _overlaid(self, parts: list[Track]) -> Track:
        """Where the first is in no line and no operator, the next tells more."""
        times = np.sort(np.concatenate([part.times for part in parts]), kind="stable")
        nodes = np.zeros(len(times) - 1, np.int32)
        for part in parts:
            other = part.nodes[np.minimum(part.index_at(times[:-1]), len(part.nodes) - 1)]
            is_vague = ~(self._has_user_code[nodes] | self._in_operator[nodes])
            nodes = np.where((nodes == ROOT) | (is_vague & self._in_operator[other]), other, nodes)
        return Track(times, nodes)

    def _nodes_at(self, origins: Origins) -> Nodes:
        nodes = np.full(len(origins.thread), ROOT, np.int32)
        for number, track in enumerate(self._host.tracks):
            is_here = origins.thread == number
            nodes[is_here] = track.at(origins.start[is_here])
        return nodes

    def _follow_backward_passes(self) -> None:
        """To the forward operator or else, from autograd's thread, to the line that called it."""
        host = self._host
        is_own = host.tree.flags("user_code_in_operator")
        links = [
            (backward, *self._forward_nodes(forward))
            for backward, forward in (("backward", "forward"), ("flow_ends", "flow_starts"))
        ]
        for number, track in enumerate(host.tracks):
            work = np.flatnonzero((self._threads == number) & ~is_own[self.launchers])
            if host.is_autograd[number]:
                self._prefer(work, host.tracks[host.main].at(self._times[work]))
            # All that happens within one outermost operator has the same number here.
            outermost = np.cumsum(~self._in_operator[track.nodes], dtype=np.int32)
            wanted = outermost[track.index_at(self._times[work])].astype(np.int64)
            for backward, keys, nodes in links:  # flows come last, since they know of threads
                times, own_keys = _by_time(getattr(host.threads[number], backward))[:, ::-1]
                forward = look_up(keys, nodes, own_keys, ROOT)
                operators = outermost[track.index_at(times)].astype(np.int64)
                self._prefer(work, look_up(operators, forward, wanted, ROOT))

    def _forward_nodes(self, table: str) -> tuple[Ints, Nodes]:
        """Of the operators with one sequence number, the last made the backward function."""
        keys, nodes = [], []
        for thread, track in zip(self._host.threads, self._host.tracks, strict=True):
            times, own_keys = _by_time(getattr(thread, table))
            keys.append(own_keys)
            nodes.append(track.at(times))
        return np.concatenate(keys), np.concatenate(nodes)

    def _prefer(self, work: Ints, nodes: Nodes) -> None:
        is_better = self._has_user_code[nodes]
        self.launchers[work[is_better]] = nodes[is_better]


def _by_time(rows: "array[int]") -> Ints:
    table = columns(rows, 2)
    return table[:, np.argsort(table[0], kind="stable")]
