"""Folds rare calls inside libraries, which a longer run would keep finding more of.

No frame of the user's is touched, so their lines keep their exact figures.
"""

from collections import defaultdict
from collections.abc import Collection

from scaleprof._activity import LineKey
from scaleprof._landmarks import BRIEF_CALLS
from scaleprof._record.fold import Group
from scaleprof._record.stacks import Function, StackNode

# Of the process's time. Imports, short lives and the libraries' own threads are mostly machinery,
# with no end of rare calls.
_LEAST_CALL_SHARE = 0.005
_LEAST_MACHINERY_CALL_SHARE = 0.05
_LEAST_LINE_SHARE = 0.005  # of the job's

_BRIEF = Function(BRIEF_CALLS, BRIEF_CALLS, in_user_file=False)


class Thinner:
    def __init__(self, all_groups: list[Group], needed_lines: Collection[LineKey]) -> None:
        line_s: defaultdict[LineKey, float] = defaultdict(float)
        for group in all_groups:
            for node, cost in group.costs.items():
                line_s[node.charged_line] += cost.wall_s
        least_s = _LEAST_LINE_SHARE * _busy_s(all_groups)
        self._kept_lines = {line for line in line_s if line_s[line] >= least_s} | {*needed_lines}
        self._made: dict[tuple[StackNode | None, Function, int], StackNode] = {}

    def thinned(
        self, group: Group, of_process: list[Group], is_merged: bool
    ) -> dict[StackNode, StackNode]:
        """For each of the group's stacks, the one that the profile lists in its place."""
        process_s = _busy_s(of_process)
        under_s: defaultdict[StackNode, float] = defaultdict(float)
        for leaf, cost in group.costs.items():
            node: StackNode | None = leaf
            seconds = cost.cpu_s + cost.wait_s
            while node and not node.is_user_code:
                under_s[node] += seconds
                node = node.own_caller

        stacks = {}
        for leaf in group.costs:
            is_machinery = is_merged or leaf.is_importing or not (group.is_main or leaf.user_frame)
            share = _LEAST_MACHINERY_CALL_SHARE if is_machinery else _LEAST_CALL_SHARE
            node = leaf
            while node and not node.is_user_code and under_s[node] < share * process_s:
                node = node.own_caller
            is_own_line = leaf.user_frame is None and (
                not is_machinery or leaf.charged_line in self._kept_lines
            )
            if node is leaf or (is_own_line and node is leaf.own_caller):
                stacks[leaf] = leaf
            else:
                brief = self._node(node, _BRIEF, 1)
                stacks[leaf] = self._node(brief, leaf.function, leaf.line) if is_own_line else brief
        return stacks

    def _node(self, caller: StackNode | None, function: Function, line: int) -> StackNode:
        if (caller, function, line) not in self._made:
            self._made[caller, function, line] = StackNode(caller, function, line)
        return self._made[caller, function, line]


def _busy_s(groups: list[Group]) -> float:
    costs = (group.costs.values() for group in groups if not group.is_idle_daemon)
    return sum(cost.ranked_s for of_group in costs for cost in of_group)
