"""The job's distinct stacks, and the line that each is charged to."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from scaleprof._activity import LineKey
from scaleprof._landmarks import role_shown_by, starts_a_process, waits_for_others
from scaleprof._model import Cost
from scaleprof._record.border import Border, absolute_file, is_pseudo_file
from scaleprof._record.sources import Sources
from scaleprof._record.spool import NO_STACK, TRUNCATED_STACK

_IMPORT_MACHINERY = "<frozen importlib._bootstrap"

_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")


class Function(NamedTuple):
    name: str
    file: str
    in_user_file: bool
    library_path: str | None = None
    role: str | None = None
    starts_a_process: bool = False

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


class StackNode:
    """One frame on top of its caller's stack."""

    __slots__ = (
        "_sources",
        "caller",
        "function",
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
        self.is_user_code = _is_user_code(function, caller)
        own_caller = self.own_caller
        self.role: str | None = function.role or (own_caller.role if own_caller else None)
        self.user_frame: StackNode | None = self
        # The top level of the user's own modules is their code like any other, not an import.
        self.is_importing = False
        if not self.is_user_code:
            self.user_frame = own_caller.user_frame if own_caller else None
            self.is_importing = function.file.startswith(_IMPORT_MACHINERY) or bool(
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
        while node.function.name.endswith(_COMPREHENSIONS):
            outer, found, _ = node.function.name.rpartition(".<locals>.")
            if found and not outer.endswith(_COMPREHENSIONS):
                return outer
            if not node.caller or node.caller.function.file != node.function.file:
                break
            node = node.caller
        return node.function.name


# From a thread's number and a stack's id in the spool. None if the stack was never defined.
CostAt = Callable[[int, int], tuple[StackNode, Cost] | None]


def _is_user_code(function: Function, caller: StackNode | None) -> bool:
    if not function.in_user_file or not is_pseudo_file(function.file) or caller is None:
        return function.in_user_file
    # Code with no file is the user's if the user runs it, unless a library wrote it for them,
    # as dataclasses and namedtuple do.
    looks_generated = function.short_name.startswith(("__", "<lambda>"))
    return caller.is_user_code and (caller.function.file == function.file or not looks_generated)


class StackTable:
    """Ids are hashes of content, so all processes share one table."""

    def __init__(self, border: Border, sources: Sources) -> None:
        self._border = border
        self._sources = sources
        self._functions: dict[int, Function] = {}
        truncated = Function("<outer frames left out>", "<truncated>", in_user_file=False)
        self.nodes: dict[int, StackNode] = {TRUNCATED_STACK: StackNode(None, truncated, 1)}

    def feed(self, kind: int, fields: tuple[Any, ...], pid: int, folder: str) -> None:
        """Takes a record of one of CODE_KINDS, from a process that started in `folder`."""
        function_id, name, file = fields
        file, folders = self._sources.adopt(file), [folder]
        if not file.startswith(("/", "<")):
            with contextlib.suppress(OSError):  # it may have ended
                folders.insert(0, os.readlink(f"/proc/{pid}/cwd"))
        self.define_function(function_id, name, file, folders)

    def define_function(self, function_id: int, name: str, file: str, folders: list[str]) -> None:
        """A relative `file` is looked for in each of `folders`."""
        if function_id in self._functions:
            return
        if not is_pseudo_file(file):
            paths = (absolute_file(file, folder) for folder in folders)
            file = next((path for path in paths if os.path.exists(path)), file)
        is_user_file = self._border.is_user_file(file)
        if is_user_file:
            self._sources.lines(file)
        self._functions[function_id] = Function(
            name,
            file,
            is_user_file,
            self._border.library_path(file),
            role_shown_by(file, name),
            starts_a_process(file, name),
        )

    def define_stack(self, stack_id: int, caller_id: int, function_id: int, line: int) -> None:
        if stack_id in self.nodes:
            return
        caller, function = self.nodes.get(caller_id), self._functions.get(function_id)
        if function and (caller or caller_id == NO_STACK):
            self.nodes[stack_id] = StackNode(caller, function, line, self._sources)
