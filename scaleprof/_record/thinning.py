"""Folds rare calls inside libraries, which a longer run would keep finding more of.

It works beneath the user's line, on the stacks as listing.py has left them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._model import Cost
from scaleprof._record.folding import BRIEF, GAPS
from scaleprof._record.frames import Function, StackNode
from scaleprof._record.groups import Group
from scaleprof._record.listing import Listing

# Each is a share of all time or of the job's CPU time, since long waits must not hide hot code.
# Imports, short lives and the libraries' own threads are mostly machinery, with no end of rare
# calls.
_LEAST_CALL_SHARE = 0.005
_LEAST_MACHINERY_CALL_SHARE = 0.05
_LEAST_LINE_SHARE = 0.005
_LEAST_CPU_S = 0.05  # a few samples are chance, whatever their share

_GAPS = frozenset(gap.function for gap in GAPS)


class _Least(NamedTuple):
    """Any one of these earns a stack an entry of its own."""

    seconds: float
    cpu_s: float
    await_s: float


class Thinner:
    def __init__(self, all_groups: list[Group], needed_lines: Collection[LineKey]) -> None:
        self._listing = Listing(all_groups, needed_lines)
        line_s: defaultdict[LineKey, float] = defaultdict(float)
        line_cpu_s: defaultdict[LineKey, float] = defaultdict(float)
        for group in all_groups:
            for node, cost in group.costs.items():
                line_s[node.charged_line] += cost.wall_s
                if not node.is_importing:
                    line_cpu_s[node.charged_line] += cost.cpu_s
        self._cpu_s = sum(line_cpu_s.values())
        self._busy_s = {group: _busy_s(group) for group in all_groups}
        least_s = _LEAST_LINE_SHARE * sum(self._busy_s.values())
        least_cpu_s = max(_LEAST_CPU_S, _LEAST_LINE_SHARE * self._cpu_s)
        self._kept_lines = {
            *needed_lines,
            *(line for line in line_s if line_s[line] >= least_s),
            *(line for line in line_cpu_s if line_cpu_s[line] >= least_cpu_s),
        }
        self._made: dict[tuple[StackNode | None, Function, int], StackNode] = {}

    def thinned(
        self, group: Group, of_process: list[Group], is_merged: bool
    ) -> dict[StackNode, StackNode]:
        """For each of the group's stacks, the one that the profile lists in its place."""
        process_s = sum(self._busy_s[each] for each in of_process)
        listed: dict[StackNode, StackNode] = {}
        costs: defaultdict[StackNode, Cost] = defaultdict(Cost)
        for leaf, cost in group.costs.items():
            if not cost.is_blank:
                listed[leaf] = self._listing.listed(leaf)
                costs[listed[leaf]].add(cost)
        await_s = sum(cost.await_s or 0.0 for cost in costs.values())
        thinned: dict[StackNode, StackNode] = {}
        leaves: defaultdict[bool, list[StackNode]] = defaultdict(list)
        for leaf in costs:
            if not leaf.is_user_code:
                is_foreign = not (group.is_main or leaf.user_frame)
                leaves[is_merged or is_foreign or leaf.is_importing].append(leaf)
        for is_machinery, alike in leaves.items():
            share = _LEAST_MACHINERY_CALL_SHARE if is_machinery else _LEAST_CALL_SHARE
            least = _Least(
                share * process_s, max(_LEAST_CPU_S, share * self._cpu_s), share * await_s
            )
            for caller, leaf in _gathered(costs, alike, least):
                is_own_line = leaf.user_frame is None and (
                    not is_machinery or leaf.charged_line in self._kept_lines
                )
                if not is_own_line:
                    thinned[leaf] = self._brief_calls(caller)
                elif caller is not leaf.own_caller:
                    brief = self._brief_calls(caller)
                    thinned[leaf] = self._node(brief, leaf.function, leaf.line)
        charged = {leaf.user_frame for leaf in listed if leaf.user_frame}  # for the timeline
        listed |= {frame: self._listing.listed(frame) for frame in charged}
        return {leaf: thinned.get(node, node) for leaf, node in listed.items()}

    def _brief_calls(self, caller: StackNode | None) -> StackNode:
        if caller and caller.function in _GAPS:
            caller = caller.caller
        return self._node(caller, BRIEF.function, BRIEF.line)

    def _node(self, caller: StackNode | None, function: Function, line: int) -> StackNode:
        if (caller, function, line) not in self._made:
            self._made[caller, function, line] = StackNode(caller, function, line)
        return self._made[caller, function, line]


def _gathered(
    costs: Mapping[StackNode, Cost], leaves: list[StackNode], least: _Least
) -> Iterator[tuple[StackNode | None, StackNode]]:
    """Each leaf that is too brief to list, after the caller under which it is listed.

    Brief leaves move outwards until enough of them have gathered. Otherwise every frame of a hot
    stack would sooner or later get an entry for a stray sample of its own.
    """

    def are_enough(some: list[StackNode]) -> bool:
        seconds = sum(costs[leaf].cpu_s + costs[leaf].wait_s for leaf in some)
        cpu_s = sum(costs[leaf].cpu_s for leaf in some if not leaf.is_importing)
        await_s = sum(costs[leaf].await_s or 0.0 for leaf in some)
        return seconds >= least.seconds or cpu_s >= least.cpu_s or await_s > least.await_s

    by_depth: defaultdict[int, defaultdict[StackNode | None, list[StackNode]]]
    by_depth = defaultdict(lambda: defaultdict(list))
    for leaf in leaves:
        if not are_enough([leaf]):
            by_depth[_library_depth(leaf.own_caller)][leaf.own_caller].append(leaf)
    for depth in range(max(by_depth, default=0), -1, -1):
        for caller, brief in by_depth.pop(depth, {}).items():
            if depth and caller and not are_enough(brief):
                by_depth[depth - 1][caller.own_caller] += brief
            else:
                yield from ((caller, leaf) for leaf in brief)


def _library_depth(node: StackNode | None) -> int:
    depth = 0
    while node and not node.is_user_code:
        depth, node = depth + 1, node.own_caller
    return depth


def _busy_s(group: Group) -> float:
    all_s = sum(cost.cpu_s + cost.wait_s for cost in group.costs.values())
    return all_s - sum(group.parked_s().values())
