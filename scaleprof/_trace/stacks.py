"""The threads, stacks, costs and moments of a trace's profile."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from scaleprof._model import Frame, Moment, Profile, Stack, StackCost, ThreadGroup
from scaleprof._trace.calls import ROOT, Call, Node
from scaleprof._trace.host import Host
from scaleprof._trace.tables import Floats
from scaleprof._trace.window import Window

_LEAST_SHARE = 0.0005  # of the window: a library call with less counts towards its caller
_MOST_SLICES = 100
_SHORTEST_SLICE_NS = 100_000
_STACKS_PER_SLICE = 2


class Stacks:
    """Fills in a profile. Nodes in `needed` get a stack even if no time is spent in them."""

    def __init__(self, profile: Profile, host: Host, window: Window, needed: Iterable[int]) -> None:
        self._profile, self._host, self._window = profile, host, window
        self._nodes = host.tree.nodes
        self._lengths = [track.lengths_by_node(window.start, window.end) for track in host.tracks]
        self.node_of_stack: list[Node] = []
        self.stack_of_node = self._list_stacks(needed)

    def _list_stacks(self, needed: Iterable[int]) -> list[int | None]:
        totals = np.zeros(len(self._nodes))
        for lengths in self._lengths:
            totals[: len(lengths)] += lengths
        totals[list(needed)] += 1
        inclusive = totals.tolist()
        for number in range(len(self._nodes) - 1, ROOT, -1):
            inclusive[self._nodes[number].parent] += inclusive[number]
        least = _LEAST_SHARE * (self._window.end - self._window.start)
        frames: dict[Call, int] = {}
        links: dict[tuple[int, int | None], int] = {}
        stacks: list[int | None] = [None]
        for node, total in zip(self._nodes[1:], inclusive[1:], strict=True):
            stack = stacks[node.parent]
            if total and (total >= least or node.call.is_user_code or stack is None):
                link = frames.setdefault(node.call, len(frames)), stack
                if (stack := links.setdefault(link, len(links))) == len(self.node_of_stack):
                    self.node_of_stack.append(node)
            stacks.append(stack)
        self._profile.frames = [Frame(**call._asdict()) for call in frames]
        self._profile.stacks = [Stack(frame=frame, caller=caller) for frame, caller in links]
        return stacks

    def add_threads(self, names: dict[str, str]) -> None:
        groups: dict[str, list[int]] = {}
        for number, lengths in enumerate(self._lengths):
            if lengths[1:].any():
                groups.setdefault(self._thread_name(number, names), []).append(number)
        for index, (name, members) in enumerate(groups.items()):
            is_main = members == [self._host.main]
            costs = self._costs(index, is_main, (self._lengths[member] for member in members))
            wall_s = sum(cost.wall_s for cost in costs)
            self._profile.stack_costs += costs
            self._profile.threads.append(
                ThreadGroup(
                    process=0, name=name, count=len(members), is_main=is_main, wall_s=wall_s
                )
            )
        self._profile.moments = list(self._moments(list(groups.values())))

    def _thread_name(self, number: int, names: dict[str, str]) -> str:
        if number == self._host.main:
            return "MainThread"
        if self._host.is_autograd[number]:
            return "autograd"
        name = names.get(self._host.threads[number].tid, "")
        return re.sub(r"^thread \S+ \((.*)\)$", r"\1", name).rstrip("0123456789-_ ") or "thread"

    def _costs(self, thread: int, is_main: bool, members: Iterable[Floats]) -> list[StackCost]:
        costs: dict[tuple[int, str | None], StackCost] = {}
        for lengths in members:
            for number in np.flatnonzero(lengths).tolist():
                node, stack = self._nodes[number], self.stack_of_node[number]
                if stack is not None:
                    if (key := (stack, node.waits_for)) not in costs:
                        costs[key] = StackCost(thread=thread, stack=stack, waits_for=node.waits_for)
                    self._charge(costs[key], node, float(lengths[number]) / 1e9, is_main)
        return list(costs.values())

    def _charge(self, cost: StackCost, node: Node, seconds: float, is_main: bool) -> None:
        if node.waits_for in ("lock", "io") and not is_main and not node.has_user_code:
            cost.wait_s += seconds
            cost.parked_s += seconds
        elif node.waits_for:
            cost.wait_s += seconds
            cost.waits_s[node.waits_for] = cost.waits_s.get(node.waits_for, 0.0) + seconds
        elif node.waits_for_backward:
            cost.wait_s += seconds
        elif node.is_python:
            cost.python_s += seconds
        else:
            cost.native_s += seconds

    def _moments(self, groups: list[list[int]]) -> Iterator[Moment]:
        window, tracks = self._window, self._host.tracks
        length = window.end - window.start
        count = max(1, min(_MOST_SLICES, length // _SHORTEST_SLICE_NS))
        for start, end in pairwise(window.start + length * n // count for n in range(count + 1)):
            costs = []
            for index, members in enumerate(groups):
                lengths = (_longest(tracks[each].lengths_by_node(start, end)) for each in members)
                costs += self._costs(index, self._profile.threads[index].is_main, lengths)
            costs.sort(key=lambda cost: -cost.ranked_s)
            for cost in costs[:_STACKS_PER_SLICE]:
                if cost.ranked_s:
                    yield Moment(
                        start_s=window.seconds(start),
                        end_s=window.seconds(end),
                        thread=cost.thread,
                        stack=cost.stack,
                        cpu_s=cost.cpu_s,
                        wait_s=cost.blocked_s,
                    )


def _longest(lengths: Floats) -> Floats:
    """Without the many nodes that are too brief to be among a slice's few."""
    return np.where(lengths >= lengths[1:].max(initial=0) / 20, lengths, 0.0)
