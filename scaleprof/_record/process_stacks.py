"""What the ids in one process's records stand for.

The sampler defines each stack and function again in every era that it uses them in (see
src/native/stacks.c and sites.c). So only the latest definitions need to be kept.
"""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from scaleprof._record.folding import GAPS, RARE_GENERATED, Path, Site
from scaleprof._record.frames import StackNode
from scaleprof._record.origins import Caller
from scaleprof._record.source_text import Code
from scaleprof._record.spool import STACK_FRAME, check_amount
from scaleprof._record.stacks import Definition, StackTable, stands_alone

# An era has 512 stacks or 1,024 functions at most. The rest is for records that come late.
_LEAST_STACKS, _LEAST_FUNCTIONS = 1024, 1280
_MOST_FOLDED_BYTES = 128 << 10
_MOST_HELD_GENERATIONS = 4
_WATCHFUL_BATCHES = 20

_Value = TypeVar("_Value")


class _Recent(Generic[_Value]):
    """Keeps an entry until at least `size` others have been used since."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.newer: dict[int, _Value] = {}
        self._older: dict[int, _Value] = {}
        self._held: list[dict[int, _Value]] = []

    @property
    def is_full(self) -> bool:
        return len(self.newer) >= self._size

    def get(self, key: int) -> _Value | None:
        for generation in (self.newer, self._older, *self._held):
            if (value := generation.get(key)) is not None:
                self.newer[key] = value
                return value
        return None

    def hold(self) -> None:
        """Keeps the present entries and the next ones too, until this is called again."""
        self._held = [self.newer, self._older]

    def age(self) -> None:
        if self.is_full:
            self._older, self.newer = self.newer, {}
            if 0 < len(self._held) < _MOST_HELD_GENERATIONS:
                self._held.insert(0, self.newer)


class ProcessStacks:
    def __init__(self, table: StackTable, pid: int, folder: str) -> None:
        self._table = table
        self._pid = pid
        self._folder = folder
        self._reset()

    def _reset(self) -> None:
        # Told when a stack's time goes to another node than before.
        self.on_move: Callable[[int, StackNode, StackNode], None] = lambda stack, old, new: None
        self._functions: _Recent[Definition] = _Recent(_LEAST_FUNCTIONS)
        self._whole: _Recent[StackNode] = _Recent(_LEAST_STACKS)
        self._stand_ins: _Recent[StackNode] = _Recent(_LEAST_STACKS)
        # Of the stacks that may yet get in whole. The last to be used comes last.
        self._frames: dict[int, bytes] = {}
        self._unplaced: set[int] = set()
        self._coming_s: dict[int, float] = {}  # in this batch, and not yet weighed
        self._watchful_batches = 0

    def close(self) -> None:
        """The process has ended."""
        self._reset()

    @property
    def is_folding(self) -> bool:
        """Whether a stack was folded of late. Only then is it worth reading a batch twice."""
        return self._watchful_batches > 0

    def expect(self, seconds_by_stack: dict[int, float]) -> None:
        """With the batch's times known ahead, a hot stack mostly gets in with its first sample."""
        self._coming_s = seconds_by_stack

    def define_function(
        self, function_id: int, fingerprint: int, first_line: int, name: str, file: str
    ) -> None:
        if self._definition(function_id) is None:
            code = Code(name, first_line, fingerprint)
            definition = self._table.describe(self._pid, self._folder, code, file)
            if not self._table.share(function_id, definition):
                self._functions.newer[function_id] = definition

    def define_stack(self, stack: int, frames: bytes) -> None:
        if self._whole.get(stack) is None:
            self._frames[stack] = frames
            self._unplaced.add(stack)

    def note_load(self, stack: int, *fields: Any) -> None:
        leaf = self.unfolded(stack) or self.node(stack)
        self._table.origins.note_load(self._pid, self._folder, _callers(leaf), *fields)

    def note_heap_report(self) -> None:
        """The blocks of the next 20 ms are reported only with a later one, however late that is."""
        self._whole.hold()
        self._stand_ins.hold()

    def node(self, stack: int, weight_s: float = 0.0) -> StackNode | None:
        """Where the stack's costs go. None if it was never defined."""
        if node := self._whole.newer.get(stack):
            return node
        if stack in self._coming_s:
            weight_s, self._coming_s[stack] = self._coming_s[stack], 0.0
        if stack in self._frames and (weight_s or stack in self._unplaced):
            return self._place(stack, weight_s)
        return self._whole.get(stack) or self._stand_ins.get(stack)

    def unfolded(self, stack: int) -> StackNode | None:
        """A stack that is not listed whole, with all of its frames."""
        frames = self._frames.get(stack)
        return self._table.unlisted_stack(self._path(frames, 0.0)[0]) if frames else None

    def end_batch(self, waits: Iterable[int]) -> None:
        """`waits` are the stacks on which threads may still stand."""
        self._coming_s = {}
        self._watchful_batches -= 1
        for stack in list(self._unplaced):
            self._place(stack, 0.0)
        excess = sum(map(len, self._frames.values())) - _MOST_FOLDED_BYTES
        if excess > 0 or self._whole.is_full or self._stand_ins.is_full:
            standing = set(waits)
            for stack in standing:
                self.node(stack)
            for stack in [each for each in self._frames if each not in standing]:
                if excess > 0:
                    excess -= len(self._frames.pop(stack))
        for recent in (self._functions, self._whole, self._stand_ins):
            recent.age()
        self._table.forget_unused_texts()

    def _place(self, stack: int, weight_s: float) -> StackNode:
        self._unplaced.discard(stack)
        frames = self._frames.pop(stack)
        path, refused = self._path(frames, weight_s)
        before = self._stand_ins.get(stack)
        if before and None in refused:
            return before  # it was placed while all of its functions were still known
        node, is_whole = self._table.stacks.place(path, weight_s)
        if is_whole and not refused:
            self._whole.newer[stack] = node
        else:
            self._stand_ins.newer[stack], self._frames[stack] = node, frames
            self._watchful_batches = _WATCHFUL_BATCHES
        if before and before is not node:
            self.on_move(stack, before, node)
        return node

    def _path(self, frames: bytes, weight_s: float) -> tuple[Path, set[str | None]]:
        """With the units of generated code that are folded in it, and None for a forgotten one."""
        known = self._table.known_sites
        path: list[Site] = []
        refused: set[str | None] = set()
        for key in STACK_FRAME.iter_unpack(frames):
            path.append(known.get(key) or self._site_above(path, key, weight_s, refused))
        return tuple(path), refused

    def _site_above(
        self,
        path: list[Site],
        frame: tuple[int, int],
        weight_s: float,
        refused: set[str | None],
    ) -> Site:
        """May change the end of `path`."""
        function_id, line = frame
        table, definition = self._table, self._definition(function_id)
        if definition is None:  # only generated functions are ever forgotten
            refused.add(None)
            return RARE_GENERATED[False]
        if site := definition.sites.get(line):
            return site
        check_amount(line)
        unit = definition.function.generated_unit
        is_new = unit and not definition.version and unit not in refused
        if unit and is_new and table.units.admits(unit, weight_s):
            definition = self._functions.newer[function_id] = table.describe(
                self._pid, self._folder, definition.code, definition.file, is_admitted=True
            )
        function, version, code, _, sites = definition
        if path:
            path[-1] = table.as_caller_of(path[-1], function)
        caller = next((site for site in reversed(path) if site not in GAPS), None)
        is_user_code = table.is_user_code(function, caller)
        if version is None:
            refused.add(unit)
            return RARE_GENERATED[is_user_code]
        as_called = function if is_user_code else function._replace(in_user_file=False)
        site = table.site(as_called, version, line, code.first_line)
        if function_id in table.definitions and stands_alone(function):
            table.known_sites[frame] = site
        elif stands_alone(function):
            sites[line] = site
        return site

    def _definition(self, function_id: int) -> Definition | None:
        return self._table.definitions.get(function_id) or self._functions.get(function_id)


def _callers(node: StackNode | None) -> Iterable[Caller]:
    while node:
        yield Caller(node.function.file, node.function.name, node.is_user_code)
        node = node.caller
