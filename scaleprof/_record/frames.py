"""The frames of a stack, and the line that the stack is charged to."""

from collections.abc import Callable
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._landmarks import STAND_INS, waits_for_others
from scaleprof._model import Cost
from scaleprof._record.sources import Sources

IMPORT_MACHINERY = "<frozen importlib._bootstrap"

COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")


class Function(NamedTuple):
    name: str
    file: str
    in_user_file: bool
    library_path: str | None = None
    role: str | None = None
    starts_a_process: bool = False
    has_source: bool = False
    is_librarys_command: bool = False  # where it is the `python -c` code, and so has no caller
    # Of code that a job can make without end: the file, or with no text the function, it is in.
    generated_unit: str | None = None

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


class StackNode:
    """One frame on top of its caller's stack."""

    __slots__ = (
        "_sources",
        "caller",
        "function",
        "is_folded",
        "is_importing",
        "is_user_code",
        "line",
        "role",
        "user_frame",
        "waits_for_others",
    )

    def __init__(
        self,
        caller: "StackNode | None",
        function: Function,
        line: int,
        sources: Sources | None = None,
    ) -> None:
        self._sources = sources
        self.caller = caller
        self.function = function
        self.line = line
        self.is_user_code = function.in_user_file
        self.is_folded: bool = function.file in STAND_INS or bool(caller and caller.is_folded)
        own_caller = self.own_caller
        self.role: str | None = function.role or (own_caller.role if own_caller else None)
        self.user_frame: StackNode | None = self
        # The top level of the user's own modules is their code like any other, not an import.
        self.is_importing = False
        if not self.is_user_code:
            self.user_frame = own_caller.user_frame if own_caller else None
            self.is_importing = function.file.startswith(IMPORT_MACHINERY) or bool(
                own_caller and own_caller.is_importing
            )
        self.waits_for_others = waits_for_others(function.library_path, function.short_name)

    @property
    def source(self) -> str:
        """Empty where it cannot be had."""
        return self.source_at(self.line)

    def source_at(self, line: int) -> str:
        """Another line of the text that this frame runs."""
        return (self._sources and self._sources.line(self.function.file, line)) or ""

    @property
    def own_caller(self) -> "StackNode | None":
        """None where the callers are only left over from starting the process."""
        return None if self.function.starts_a_process else self.caller

    @property
    def charged_frame(self) -> "StackNode":
        return self.user_frame or self

    @property
    def charged_line(self) -> LineKey:
        frame = self.charged_frame
        return frame.function.file, frame.line

    @property
    def enclosing_function(self) -> str:
        """A comprehension counts as part of the function that it is written in."""
        node = self
        while node.function.name.endswith(COMPREHENSIONS):
            outer, found, _ = node.function.name.rpartition(".<locals>.")
            if found and not outer.endswith(COMPREHENSIONS):
                return outer
            if not node.caller or node.caller.function.file != node.function.file:
                break
            node = node.caller
        return node.function.name


# From a thread's number, a stack's id in the spool, and the seconds that this use of the stack
# weighs. None if the stack was never defined.
CostAt = Callable[[int, int, float], tuple[StackNode, Cost] | None]
