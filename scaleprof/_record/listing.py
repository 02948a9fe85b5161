"""Chooses the form in which the profile lists each stack, now that all of their costs are known.

The table has admitted many stacks that were merely the first to come. Each gets the fullest of the
forms in folding.py that is hot, so that the profile's size follows the job's code.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from operator import attrgetter

from scaleprof._activity import LineKey
from scaleprof._model import Cost
from scaleprof._record.folding import CUTS, GAPS, RARE, RARE_GENERATED, Forms, Path, Site, StackTree
from scaleprof._record.frames import Function, StackNode
from scaleprof._record.groups import Group

_HOT_SHARE = 0.01
_HOT_CUT_SHARE = 0.05  # cuts say little, and how many are hot varies much between runs
# Up to here, the user's stacks are about as many as their lines, and all are listed whole.
_FEW_NODES, _FEW_NODES_PER_LINE = 100, 4
# A caller that is on no more stacks than this tells them from the rest, as a test's own lines do.
_MOST_STACKS_OF_A_TELLING_CALLER = 16
_MOST_RARE_UNITS = 32  # of generated code

# Each with the least total to divide by, or a job's few stray amounts would all count as hot.
_MEASURES: tuple[tuple[Callable[[Cost], float | None], float], ...] = (
    (attrgetter("cpu_s"), 1.0),
    (attrgetter("ranked_s"), 1.0),
    (attrgetter("await_s"), 1.0),
    (attrgetter("memory_at_peak_bytes"), 100 << 20),
    (lambda cost: abs(cost.memory_growth_bytes or 0), 100 << 20),
)


class Listing:
    def __init__(self, groups: Iterable[Group], needed_lines: Collection[LineKey]) -> None:
        shares = _shares(groups)
        self._rare_units = _rare_units(shares, needed_lines)
        self._new_site = functools.cache(Site)
        self._stand_ins = {site.function: site for site in (*GAPS, *RARE_GENERATED.values())}
        self._sites: dict[StackNode, Site] = {}
        self._tree = StackTree()
        self._listed: dict[StackNode, StackNode] = {}
        by_user_frame: defaultdict[StackNode, float] = defaultdict(float)
        for node, share in shares.items():
            if node.user_frame:
                by_user_frame[node.user_frame] += share
        if not _are_few(by_user_frame):
            self._fold(by_user_frame)

    def listed(self, leaf: StackNode) -> StackNode:
        """The library frames beneath the user's line all stay, for thinning.py to choose from."""
        if not self._listed and not self._rare_units:
            return leaf
        if leaf not in self._listed:
            user_frame = leaf.user_frame if leaf.user_frame in self._listed else None
            caller = self._listed[user_frame] if user_frame else None
            return self._tree.add(self._path(leaf, above=user_frame), caller)
        return self._listed[leaf]

    def _fold(self, shares: Mapping[StackNode, float]) -> None:
        left = {node: Forms(self._path(node)) for node in shares}

        def hot(
            stacks: Iterable[StackNode], form_of: Callable[[Forms], Path], is_cut: bool = False
        ) -> list[StackNode]:
            found = []
            for form, nodes in _by_form({node: left[node] for node in stacks}, form_of).items():
                least = _HOT_CUT_SHARE if is_cut or RARE in form else _HOT_SHARE
                if sum(map(shares.__getitem__, nodes)) >= least:
                    found += nodes
            return found

        def list_as(stacks: list[StackNode], form_of: Callable[[Forms], Path]) -> None:
            for form, nodes in _by_form({node: left.pop(node) for node in stacks}, form_of).items():
                self._listed |= dict.fromkeys(nodes, self._tree.add(form))

        whole, without_recursion = attrgetter("whole"), attrgetter("without_recursion")
        all_have_callers = not any(RARE in forms.whole for forms in left.values())
        list_as(hot(left, whole), whole)
        # pytest's hooks recur beneath every test. Folded, they would part cool tests from hot ones.
        plain = set(filter(_has_no_own_recursion, map(whole, left.values())))
        telling = plain and plain & _with_a_telling_line(set(map(whole, left.values())))
        list_as([n for n in left if left[n].whole in telling], whole)
        telling = _with_a_telling_line(set(map(without_recursion, left.values())), end=-1)
        list_as([n for n in left if left[n].without_recursion in telling], without_recursion)
        list_as(hot(left, without_recursion), without_recursion)
        if all_have_callers:  # the table had room for them, so they are in proportion to the code
            list_as([n for n in left if left[n].whole in plain], without_recursion)
        for count in CUTS:
            # Few stacks pass this first test, which is much quicker than a cut.
            likely = hot(left, functools.partial(_ends, count=count), is_cut=True)
            cut = functools.partial(Forms.cut, count=count)
            list_as(hot(likely, cut, is_cut=True), cut)
        for nodes in _by_form(left, lambda forms: forms.cut(0)).values():
            count = _common_length([left[node].without_recursion for node in nodes])
            self._listed |= dict.fromkeys(nodes, self._tree.add(left[nodes[0]].cut(count)))

    def _path(self, leaf: StackNode, above: StackNode | None = None) -> Path:
        sites, path = self._sites, []
        node: StackNode | None = leaf
        while node and node is not above:
            path.append(sites.get(node) or sites.setdefault(node, self._site(node)))
            node = node.caller
        return tuple(reversed(path))

    def _site(self, node: StackNode) -> Site:
        function = node.function
        if function.generated_unit in self._rare_units:
            return RARE_GENERATED[function.in_user_file]
        return self._stand_ins.get(function) or self._new_site(function, node.line)


def _shares(groups: Iterable[Group]) -> dict[StackNode, float]:
    """Each stack's share of the job, by the measure in which it is largest."""
    costs = [pair for group in groups for pair in group.costs.items() if not pair[1].is_blank]
    largest = [0.0] * len(costs)
    for measure, least_total in _MEASURES:
        amounts = [measure(cost) or 0.0 for _, cost in costs]
        total = max(sum(amounts), least_total)
        largest = [max(old, each / total) for old, each in zip(largest, amounts, strict=True)]
    shares: defaultdict[StackNode, float] = defaultdict(float)
    for (node, _), share in zip(costs, largest, strict=True):
        shares[node] += share
    return shares


def _with_callers(leaves: Iterable[StackNode]) -> Iterator[StackNode]:
    """Each once, and after its caller."""
    seen: set[StackNode] = set()
    for leaf in leaves:
        unseen = []
        node: StackNode | None = leaf
        while node and node not in seen:
            unseen.append(node)
            node = node.caller
        seen.update(unseen)
        yield from reversed(unseen)


def _are_few(leaves: Iterable[StackNode]) -> bool:
    lines: list[tuple[Function, int]] = [(n.function, n.line) for n in _with_callers(leaves)]
    return len(lines) <= _FEW_NODES + _FEW_NODES_PER_LINE * len(set(lines))


def _rare_units(shares: Mapping[StackNode, float], needed_lines: Collection[LineKey]) -> set[str]:
    """Those of generated code that are neither hot nor among the hottest."""
    on_stack: dict[StackNode | None, frozenset[str]] = {None: frozenset()}
    for node in _with_callers(shares):
        unit, outer = node.function.generated_unit, on_stack[node.caller]
        on_stack[node] = outer | {unit} if unit and unit not in outer else outer
    unit_shares: defaultdict[str, float] = defaultdict(float)
    needed = set()
    for node, share in shares.items():
        for unit in on_stack[node]:
            unit_shares[unit] += share
        if on_stack[node] and node.charged_line in needed_lines:
            needed.add(node.charged_frame.function.generated_unit)
    cool = sorted(unit_shares, key=lambda unit: -unit_shares[unit])[_MOST_RARE_UNITS:]
    return {unit for unit in cool if unit_shares[unit] < _HOT_SHARE and unit not in needed}


def _by_form(
    stacks: Mapping[StackNode, Forms], form_of: Callable[[Forms], Path]
) -> dict[Path, list[StackNode]]:
    alike = defaultdict(list)
    for node, forms in stacks.items():
        alike[form_of(forms)].append(node)
    return alike


def _ends(forms: Forms, count: int) -> Path:
    return *forms.without_recursion[:count], forms.whole[-1]


def _has_no_own_recursion(path: Path) -> bool:
    names = [site.name for site in path if site.function.in_user_file]
    return len(names) == len(set(names))


def _with_a_telling_line(paths: Collection[Path], end: int | None = None) -> set[Path]:
    """With an `end` of -1, only callers count."""
    uses = Counter(site for path in paths for site in set(path))
    telling = {site for site, count in uses.items() if count <= _MOST_STACKS_OF_A_TELLING_CALLER}
    return {path for path in paths if not telling.isdisjoint(path[:end])}


def _common_length(paths: list[Path]) -> int:
    levels = enumerate(zip(*paths, strict=False))
    return next((depth for depth, sites in levels if len(set(sites)) > 1), min(map(len, paths)))
