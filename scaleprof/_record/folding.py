"""The shorter forms in which a rare stack is listed, while recording and in the profile alike.

From the fullest to the shortest:

1. The whole stack.
2. Each function once, with `<recursive calls>` where it came again.
3. Ever fewer of that form's outer frames, with `<rare calls>` for the rest.

Every form keeps the charged line, the innermost frame and the frames that say what kind of time it
is. So a line's figures do not depend on the form.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

from scaleprof._landmarks import (
    BRIEF_CALLS,
    RARE_CALLS,
    RARE_GENERATED_CODE,
    RECURSIVE_CALLS,
    waits_for_others,
)
from scaleprof._record.event_loops import CELL_RUNNERS
from scaleprof._record.frames import COMPREHENSIONS, IMPORT_MACHINERY, Function, StackNode
from scaleprof._record.sources import Sources
from scaleprof._record.wait_kinds import tells_of_waits

# How many outer frames the third form keeps.
CUTS = (256, 192, 128, 96, 80, 64, 56, 48, 40, 32, 28, 24, 20, 16, 12, 10, 8, 6, 5, 4, 3, 2, 1)

_IDLE_LOOP = "asyncio/base_events.py", "_run_once"


class Site:
    """A line of a function. There is one object for each, so paths compare quickly."""

    __slots__ = ("function", "is_border", "landmark", "line", "name")

    def __init__(self, function: Function, line: int) -> None:
        self.function = function
        self.line = line
        self.name = f"{function.file}:{function.name}"
        self.landmark = _landmark(function)
        # Looking outwards for the charged line ends here.
        self.is_border = function.in_user_file or function.starts_a_process


Path = tuple[Site, ...]  # outermost first


def _landmark(function: Function) -> str | None:
    """What the frame tells of the time beneath it. A form keeps one frame for each such thing."""
    path, name = function.library_path or "", function.short_name
    if function.file.startswith(IMPORT_MACHINERY):
        return IMPORT_MACHINERY
    if path.startswith(CELL_RUNNERS):
        return CELL_RUNNERS[0]
    if function.role or tells_of_waits(function) or (path, name) == _IDLE_LOOP:
        return f"{function.file}:{name}"
    return path if waits_for_others(path, name) else None


def _stand_in(name: str, in_user_file: bool = False) -> Site:
    return Site(Function(name, name, in_user_file), 1)


BRIEF, RECURSIVE, RARE = map(_stand_in, (BRIEF_CALLS, RECURSIVE_CALLS, RARE_CALLS))
# By whether it is the user's.
RARE_GENERATED = {is_own: _stand_in(RARE_GENERATED_CODE, is_own) for is_own in (False, True)}
GAPS = RECURSIVE, BRIEF, RARE


class Forms:
    """Of one stack."""

    def __init__(self, whole: Path) -> None:
        self.whole = whole

    def shorter(self) -> Iterator[Path]:
        """The third forms, down to one that keeps no caller that it can do without."""
        length = len(self.without_recursion)
        return (self.cut(count) for count in (*CUTS, 0) if count < length - 1 or not count)

    @cached_property
    def without_recursion(self) -> Path:
        path = self.whole
        kept: list[Site] = []
        start = 0
        for anchor in _anchors(path):
            seen = set()
            for site in path[start:anchor]:
                if site.name in seen:
                    if kept[-1] not in GAPS:
                        kept.append(RECURSIVE)
                elif site in GAPS:
                    _add_gap(kept, site)
                else:
                    seen.add(site.name)
                    kept.append(site)
            kept.append(path[anchor])
            start = anchor + 1
        return tuple(kept)

    def cut(self, count: int) -> Path:
        """With the outermost `count` frames of the form without recursion."""
        path = self.without_recursion
        needed = [index for index in self._needed if index >= count]
        shown = {site.name for site in (*path[:count], *map(path.__getitem__, needed), RECURSIVE)}
        kept, start = list(path[:count]), count
        for index in needed:
            if hidden := path[start:index]:
                is_recursion = all(site.name in shown and site not in GAPS[1:] for site in hidden)
                has_own = any(site.function.in_user_file or site is RARE for site in hidden)
                _add_gap(kept, RECURSIVE if is_recursion else RARE if has_own else BRIEF)
            kept.append(path[index])
            start = index + 1
        return tuple(kept)

    @cached_property
    def _needed(self) -> list[int]:
        """The indexes of the frames that no cut takes."""
        path, needed, start = self.without_recursion, [], 0
        for anchor in _anchors(path):
            inward = reversed(range(start, anchor))
            outermost = {path[index].landmark: index for index in inward if path[index].landmark}
            needed += [*sorted(outermost.values()), anchor]
            start = anchor + 1
        return needed


def _anchors(path: Path) -> list[int]:
    """The indexes of the innermost frame and of the charged one, or else the process's start."""
    last = len(path) - 1
    anchors = {last}
    charged = next((index for index in range(last, -1, -1) if path[index].is_border), None)
    if charged is None or not path[charged].function.in_user_file:
        anchors.add(last if charged is None else charged)
        charged = last
    anchors.add(charged)
    # A comprehension is listed under the function that called it.
    outer = charged
    while outer and charged - outer < 4 and path[outer].function.name.endswith(COMPREHENSIONS):
        outer -= 1
        anchors.add(outer)
    return sorted(anchors)


def _add_gap(kept: list[Site], gap: Site) -> None:
    if kept and kept[-1] in GAPS:
        gap = max(kept.pop(), gap, key=GAPS.index)  # the one that promises the least
    kept.append(gap)


class StackTree:
    """Has one node for each path that it has been given, and for each of their callers."""

    def __init__(self, sources: Sources | None = None) -> None:
        self._sources = sources
        self._nodes: dict[tuple[StackNode | None, Site], StackNode] = {}

    def find(self, path: Path) -> tuple[StackNode | None, int]:
        """The node for as much of the path as there is, and how many frames are missing."""
        node, nodes = None, self._nodes
        for depth, site in enumerate(path):
            if (callee := nodes.get((node, site))) is None:
                return node, len(path) - depth
            node = callee
        return node, 0

    def add(self, sites: Iterable[Site], caller: StackNode | None = None) -> StackNode:
        node = caller
        for site in sites:
            if (node, site) not in self._nodes:
                self._nodes[node, site] = StackNode(node, site.function, site.line, self._sources)
            node = self._nodes[node, site]
        assert node
        return node
