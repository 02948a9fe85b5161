"""The functions, lines and stacks that all of the job's processes share."""

from collections import Counter, deque
from typing import NamedTuple

from scaleprof._landmarks import TRUNCATED_FILE, role_shown_by, starts_a_process
from scaleprof._record.admission import StackAdmission, UnitAdmission
from scaleprof._record.border import Border, is_pseudo_file
from scaleprof._record.folding import RECURSIVE, Path, Site
from scaleprof._record.frames import Function, StackNode
from scaleprof._record.origins import Origins
from scaleprof._record.source_text import Code
from scaleprof._record.sources import Sources, Version
from scaleprof._record.spool import OUTER_FRAMES, REPEATED_FRAMES

_DYNAMO_GRAPH_CALL = "torch/_dynamo/eval_frame.py", "_fn"

_MOST_SHARED_FUNCTIONS = 50_000
# `code.replace` makes any number of functions in a file that stays the same.
_UNCHECKED_FUNCTIONS_PER_FILE = 256
_MOST_WAITING_TEXTS = 32


class Definition(NamedTuple):
    """What a function's id stands for."""

    function: Function
    version: Version | None  # None for generated code that has not been admitted
    code: Code
    file: str  # as the program names it
    sites: dict[int, Site]  # by line, for a function that is not shared and stands alone


class StackTable:
    def __init__(self, border: Border, sources: Sources) -> None:
        self.origins = Origins(border, sources)
        self.stacks = StackAdmission(sources)
        self.units = UnitAdmission()
        # Ids are hashes of content, so those of lasting code hold for all processes.
        self.definitions: dict[int, Definition] = {}
        truncated = Function("<outer frames left out>", TRUNCATED_FILE, in_user_file=False)
        # By a function's id and a line, where the caller makes no difference.
        self.known_sites = {(OUTER_FRAMES, 1): Site(truncated, 1), (REPEATED_FRAMES, 1): RECURSIVE}
        self._border = border
        self._sources = sources
        # Code objects that differ can give the same frame, as in two versions of a file.
        self._sites: dict[tuple[Function, int], Site] = {}
        self._on_first_line: set[Site] = set()  # of their functions
        self._function_counts: Counter[str] = Counter()
        self._needed_texts: set[str] = set()
        self._waiting_texts: deque[str] = deque(maxlen=_MOST_WAITING_TEXTS)

    def describe(
        self, pid: int, folder: str, code: Code, given_file: str, is_admitted: bool = False
    ) -> Definition:
        file, version, in_user_file = self.origins.of_function(pid, folder, code, given_file)
        unit = self._generated_unit(version, code)
        function = Function(
            code.name,
            file,
            in_user_file,
            self._border.library_path(file),
            role_shown_by(file, code.name),
            starts_a_process(file, code.name),
            has_source=version.source is not None,
            is_librarys_command=(code.name, file) == ("<module>", "<string>")
            and self.origins.runs_a_librarys_command(pid),
            generated_unit=unit,
        )
        if unit and is_admitted:
            self.units.add(unit)
        if unit and not self.units.admits(unit):
            self._waiting_texts.append(version.name)
            return Definition(function, None, code, given_file, {})
        self._needed_texts.add(version.name)
        self._function_counts[version.name] += 1
        return Definition(function, version, code, given_file, {})

    def share(self, function_id: int, definition: Definition) -> bool:
        """Keeps it for good, unless it is of a kind that can come without end."""
        if definition.function.generated_unit or len(self.definitions) >= _MOST_SHARED_FUNCTIONS:
            return False
        self.definitions[function_id] = definition
        return True

    def forget_unused_texts(self) -> None:
        if self._sources.is_crowded:
            self._sources.keep_only({*self._needed_texts, *self._waiting_texts})

    def site(self, function: Function, version: Version, line: int, first_line: int) -> Site:
        file, shown_line = version.place(line)
        if file != function.file:
            unit = file if self._sources.is_transient(file) else None
            function = function._replace(file=file, generated_unit=unit)
            self._needed_texts.add(file)
        site = self._site(function, shown_line)
        if line == first_line:
            self._on_first_line.add(site)
        return site

    def is_user_code(self, function: Function, caller: Site | None) -> bool:
        """Code with no file is the user's if they run it, unless a library wrote it for them."""
        if not function.in_user_file or not is_pseudo_file(function.file):
            return function.in_user_file
        if caller is None:
            return not function.is_librarys_command
        if function.has_source:  # then it is known who compiled it
            return True
        outer = caller.function
        if not outer.in_user_file or outer.file == function.file or function.name == "<module>":
            return outer.in_user_file
        # dataclasses and namedtuple make these, and a user's file has such words anyway.
        if function.short_name.startswith(("__", "<lambda>")):
            return False
        source = self._sources.source(outer.file)
        return not source or source.text is None or f"def {function.short_name}(" in source.text

    def as_caller_of(self, caller: Site, callee: Function) -> Site:
        """torch.compile replaces a function's code, and keeps the name of the user's file.

        While a graph runs, that code stands on the `def` or on the last graph break, neither of
        which does the work.
        """
        is_dynamos = _resumes(callee) or (_runs_a_graph(callee) and caller in self._on_first_line)
        if is_dynamos and caller.function.in_user_file:
            return self._site(caller.function._replace(in_user_file=False), caller.line)
        return caller

    def unlisted_stack(self, path: Path) -> StackNode | None:
        node = None
        for site in path:
            node = StackNode(node, site.function, site.line, self._sources)
        return node

    def _site(self, function: Function, line: int) -> Site:
        if (site := self._sites.get((function, line))) is None:
            site = self._sites[function, line] = Site(function, line)
            self.stacks.make_room_for(site)
        return site

    def _generated_unit(self, version: Version, code: Code) -> str | None:
        source, of_function = version.source, f"{version.name}:{code.name}"
        if source is None and (version.is_transient or version.name == "<string>"):
            return of_function
        is_crowded = self._function_counts[version.name] >= _UNCHECKED_FUNCTIONS_PER_FILE
        if is_crowded and not (source and (code.name == "<module>" or source.may_define(code))):
            return of_function
        return version.name if version.is_transient else None


def stands_alone(function: Function) -> bool:
    """Whether its frames are the same whoever calls it, and leave their callers as they are."""
    depends_on_caller = (
        function.in_user_file
        and is_pseudo_file(function.file)
        and (function.is_librarys_command or not function.has_source)
    )
    return not (depends_on_caller or _resumes(function) or _runs_a_graph(function))


def _resumes(function: Function) -> bool:
    return function.short_name.startswith("torch_dynamo_resume_in_")


def _runs_a_graph(function: Function) -> bool:
    return (function.library_path, function.short_name) == _DYNAMO_GRAPH_CALL
