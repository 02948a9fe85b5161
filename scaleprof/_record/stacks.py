"""The job's distinct stacks, and the line that each is charged to."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from scaleprof._activity import LineKey
from scaleprof._landmarks import role_shown_by, starts_a_process, waits_for_others
from scaleprof._model import Cost
from scaleprof._record.border import Border, is_pseudo_file
from scaleprof._record.origins import Caller, Origins
from scaleprof._record.source_text import Code
from scaleprof._record.sources import Sources, Version
from scaleprof._record.spool import NO_STACK, TRUNCATED_STACK, Kind

_IMPORT_MACHINERY = "<frozen importlib._bootstrap"

_DYNAMO_GRAPH_CALL = "torch/_dynamo/eval_frame.py", "_fn"

_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")


class Function(NamedTuple):
    name: str
    file: str
    in_user_file: bool
    library_path: str | None = None
    role: str | None = None
    starts_a_process: bool = False
    has_source: bool = False
    is_librarys_command: bool = False  # where it is the `python -c` code, and so has no caller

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

    def text_has(self, words: str) -> bool:
        """Anywhere in the text that this frame runs, or perhaps if that is unknown."""
        source = self._sources and self._sources.source(self.function.file)
        return not source or source.text is None or words in source.text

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
    """Code with no file is the user's if they run it, unless a library wrote it for them."""
    file = function.file
    if not function.in_user_file or not is_pseudo_file(file):
        return function.in_user_file
    if caller is None:
        return not function.is_librarys_command
    if function.has_source:  # then it is known who compiled it
        return True
    if not caller.is_user_code or caller.function.file == file or function.name == "<module>":
        return caller.is_user_code
    name = function.short_name
    # dataclasses and namedtuple make these, and a user's file has such words anyway.
    return not name.startswith(("__", "<lambda>")) and caller.text_has(f"def {name}(")


class StackTable:
    """Ids are hashes of content, so all processes share one table."""

    def __init__(self, border: Border, sources: Sources) -> None:
        self.origins = Origins(border, sources)
        self._border = border
        self._sources = sources
        self._functions: dict[int, tuple[Function, Version, int]] = {}
        truncated = Function("<outer frames left out>", "<truncated>", in_user_file=False)
        self.nodes: dict[int, StackNode] = {TRUNCATED_STACK: StackNode(None, truncated, 1)}
        # Code objects that differ can give the same frame, as in two versions of a file.
        self._distinct: dict[tuple[StackNode | None, Function, int], StackNode] = {}
        self._on_first_line: set[StackNode] = set()  # of their functions

    def feed(self, kind: int, fields: tuple[Any, ...], pid: int, folder: str) -> None:
        """Takes a record of one of CODE_KINDS, from a process that started in `folder`."""
        if kind == Kind.LOAD:
            self.origins.note_load(pid, folder, _callers(self.nodes.get(fields[0])), *fields[1:])
            return
        function_id, fingerprint, first_line, name, file = fields
        if function_id in self._functions:
            return
        code = Code(name, first_line, fingerprint)
        file, version, in_user_file = self.origins.of_function(pid, folder, code, file)
        function = Function(
            name,
            file,
            in_user_file,
            self._border.library_path(file),
            role_shown_by(file, name),
            starts_a_process(file, name),
            has_source=version.source is not None,
            is_librarys_command=(name, file) == ("<module>", "<string>")
            and self.origins.runs_a_librarys_command(pid),
        )
        self._functions[function_id] = function, version, first_line

    def define_stack(self, stack_id: int, caller_id: int, function_id: int, line: int) -> None:
        if stack_id in self.nodes:
            return
        caller, defined = self.nodes.get(caller_id), self._functions.get(function_id)
        if not defined or not (caller or caller_id == NO_STACK):
            return
        function, version, first_line = defined
        if caller and caller.is_user_code and self._is_dynamos(caller, function):
            generated = caller.function._replace(in_user_file=False)
            caller = self._node(caller.caller, generated, caller.line)
        file, shown_line = version.place(line)
        if file != function.file:
            function = function._replace(file=file)
        node = self.nodes[stack_id] = self._node(caller, function, shown_line)
        if line == first_line:
            self._on_first_line.add(node)

    def _node(self, caller: StackNode | None, function: Function, line: int) -> StackNode:
        key = caller, function, line
        if key not in self._distinct:
            self._distinct[key] = StackNode(caller, function, line, self._sources)
        return self._distinct[key]

    def _is_dynamos(self, caller: StackNode, callee: Function) -> bool:
        """torch.compile replaces a function's code, and keeps the name of the user's file.

        While a graph runs, that code stands on the `def` or on the last graph break, neither of
        which does the work.
        """
        if callee.short_name.startswith("torch_dynamo_resume_in_"):
            return True
        runs_a_graph = (callee.library_path, callee.short_name) == _DYNAMO_GRAPH_CALL
        return runs_a_graph and caller in self._on_first_line


def _callers(node: StackNode | None) -> Iterator[Caller]:
    while node:
        yield Caller(node.function.file, node.function.name, node.is_user_code)
        node = node.caller
