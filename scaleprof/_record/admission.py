"""Decides which stacks and generated functions get into the job's table, so that it stays small.

Nothing is evicted, since costs, live blocks and timelines refer to what is in the table. Instead a
stack is admitted if there is room, and the room grows with the amount of code that has run, not
with time. Without room it is admitted once it is hot. Until then its time goes to the fullest of
its shorter forms that has been admitted.
"""

from collections.abc import Hashable
from operator import itemgetter

from scaleprof._record.folding import Forms, Path, Site, StackTree
from scaleprof._record.frames import StackNode
from scaleprof._record.sources import Sources

# A search that is 40 calls deep fills the first in 60 samples. The profile folds rare library
# calls anyway, so they need less room than the user's.
_FIRST_ROOM = 2000
_ROOM_PER_OWN_LINE, _ROOM_PER_LIBRARY_LINE = 16, 2
_MOST_ROOM = 100_000  # some 40 MB
_ROOM_FOR_GENERATED_UNITS = 64

_LEAST_HOT_S = 0.015  # four samples at the default rate
_HALF_LIFE = 40  # in thresholds, so a candidate needs about 1% of the time that is folded
_NODES_PER_DOUBLING, _UNITS_PER_DOUBLING = 2000, 32
_USUAL_NODES = 40  # a stack that needs more must be hotter in proportion
_LEAST_NODES = 16  # a stack's costs take as much memory as several nodes
_MOST_CANDIDATES = 2048


class _Threshold:
    """How much recent time makes a candidate hot.

    It doubles whenever a set amount has been admitted. So a run that is ten times as long admits
    at most 3.3 such amounts more, even if it never stops finding hot candidates.
    """

    def __init__(self, amount_per_doubling: int) -> None:
        self._amount_per_doubling = amount_per_doubling
        self._hot_s = _LEAST_HOT_S
        self._seconds: dict[int, float] = {}
        self._passed_s = 0.0

    def pass_time(self, seconds: float) -> None:
        """Older time fades, or any candidate would get there in a run that is long enough."""
        self._passed_s += min(seconds, _LEAST_HOT_S)  # long waits must not crowd out running
        if self._passed_s >= _HALF_LIFE * self._hot_s:
            self._passed_s = 0.0
            self._seconds = {key: so_far / 2 for key, so_far in self._seconds.items()}

    def weigh(self, candidate: Hashable, weight_s: float) -> float:
        """Returns its time so far, as a multiple of the threshold."""
        if len(self._seconds) >= _MOST_CANDIDATES:
            heaviest = sorted(self._seconds.items(), key=itemgetter(1))[-_MOST_CANDIDATES // 4 :]
            self._seconds = dict(heaviest)
        key = hash(candidate)
        seconds = self._seconds[key] = self._seconds.get(key, 0.0) + weight_s
        return seconds / self._hot_s

    def admit(self, candidate: Hashable, amount: int) -> None:
        del self._seconds[hash(candidate)]
        self._hot_s *= 2 ** (amount / self._amount_per_doubling)


class StackAdmission:
    def __init__(self, sources: Sources) -> None:
        self._tree = StackTree(sources)
        self._folded: dict[Path, StackNode] = {}
        self._room = _FIRST_ROOM
        # Each has the room to itself, since whole stacks would leave none for the others.
        self._whole_nodes = self._nodes_without_recursion = 0
        self._threshold = _Threshold(_NODES_PER_DOUBLING)

    def make_room_for(self, site: Site) -> None:
        """For a line that no stack has had before."""
        more = _ROOM_PER_OWN_LINE if site.function.in_user_file else _ROOM_PER_LIBRARY_LINE
        self._room = min(self._room + more, _MOST_ROOM)

    def place(self, path: Path, weight_s: float) -> tuple[StackNode, bool]:
        """The node that gets the stack's time for now, and whether that is the whole stack."""
        node, missing = self._tree.find(path)
        if node and not missing:
            return node, True
        if self._whole_nodes + missing <= self._room:
            self._whole_nodes += missing
            return self._tree.add(path[-missing:], node), True
        if self._is_hot(path, weight_s):
            return self._tree.add(path[-missing:], node), True
        self._threshold.pass_time(weight_s)
        return self._place_folded(Forms(path), weight_s), False

    def _place_folded(self, forms: Forms, weight_s: float) -> StackNode:
        form = forms.without_recursion
        if node := self._folded.get(form):
            return node
        amount = max(_LEAST_NODES, self._tree.find(form)[1])
        is_small = form != forms.whole or amount == _LEAST_NODES
        if is_small and self._nodes_without_recursion + amount <= self._room:
            self._nodes_without_recursion += amount
            return self._add_folded(form)
        if form != forms.whole and self._is_hot(form, weight_s):
            return self._add_folded(form)
        for shorter in forms.shorter():
            if node := self._folded.get(shorter):
                return node
            if shorter != form and self._is_hot(shorter, weight_s):
                return self._add_folded(shorter)
            form = shorter
        return self._add_folded(form)

    def _add_folded(self, form: Path) -> StackNode:
        node = self._folded[form] = self._tree.add(form)
        return node

    def _is_hot(self, path: Path, weight_s: float) -> bool:
        if (heat := self._threshold.weigh(path, weight_s)) < 1:
            return False
        amount = max(_LEAST_NODES, self._tree.find(path)[1])
        if heat * _USUAL_NODES < amount:
            return False
        self._threshold.admit(path, amount)
        return True


class UnitAdmission:
    """For generated code. All lines of a unit that has been admitted are listed."""

    def __init__(self) -> None:
        self._admitted: set[str] = set()
        self._threshold = _Threshold(_UNITS_PER_DOUBLING)

    def admits(self, unit: str, weight_s: float = 0.0) -> bool:
        if unit not in self._admitted and len(self._admitted) >= _ROOM_FOR_GENERATED_UNITS:
            if not weight_s or self._threshold.weigh(unit, weight_s) < 1:
                self._threshold.pass_time(weight_s)
                return False
            self._threshold.admit(unit, 1)
        self._admitted.add(unit)
        return True

    def add(self, unit: str) -> None:
        """For one that was admitted under another name."""
        self._admitted.add(unit)
