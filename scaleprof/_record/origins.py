"""Where each sampled function comes from: its file, its source text, and who wrote it."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from scaleprof._record import procfs, python_command
from scaleprof._record.border import Border, absolute_file, is_pseudo_file
from scaleprof._record.greeting import Greeting
from scaleprof._record.loads import Load, Loads
from scaleprof._record.source_text import Code, SourceText, decode
from scaleprof._record.sources import Sources, Version
from scaleprof._record.spool import LOAD_TEXT_IS_UTF8, LOAD_TEXT_LEFT_OUT, LoadKind

_PICKLED_FILE = "<dynamic-code>"  # cloudpickle 3.1.3 puts it in place of every file's name
_MAX_TEXTS_TRIED = 16  # for one pickled function, since each has to be compiled
_CELL = re.compile(r"^<ipython-input-|/ipykernel_\d+/\d+\.py$")  # the user's, whoever runs it
# The cells, child scripts and files without text that are kept as the user's modules are.
_MOST_OWN_TEXTS, _MOST_OWN_BYTES = 1000, 16 << 20
_STRING_LITERAL = re.compile(r""""[^"\n]*"|'[^'\n]*'""")


class Origin(NamedTuple):
    file: str
    version: Version
    in_user_file: bool


class Caller(NamedTuple):
    """A frame of the stack that loaded some code."""

    file: str
    function: str
    is_user_code: bool


class _Process(NamedTuple):
    loads: Loads
    command: list[str]
    parents_loads: Loads | None  # if its parent is a Python process
    script: str | None = None


class Origins:
    def __init__(self, border: Border, sources: Sources) -> None:
        self._border = border
        self._sources = sources
        self._processes: dict[int, _Process] = {}
        self._unknown_process = _Process(Loads(math.inf, has_gaps=True), [], None)
        # Those that have run, and their files.
        self._user_texts: WeakKeyDictionary[SourceText, str] = WeakKeyDictionary()
        self._started_s = time.time()
        self._first_process: _Process | None = None
        self._own_texts: set[tuple[str, int]] = set()  # a file, and the hash of its text
        self._own_bytes = 0

    def add_process(self, greeting: Greeting) -> None:
        parent = self._processes.get(greeting.parent_pid)
        may_be_fork = parent and parent.command == greeting.command
        loads = Loads(
            procfs.started_unix_s(greeting.pid) or 0.0,
            has_gaps=greeting.was_running,
            forked_from=parent.loads if parent and may_be_fork else None,
        )
        parents_loads = parent.loads if parent else None
        if script := python_command.parse(greeting.command).script:
            script = absolute_file(script, greeting.folder)
            loads.add_script(script, self._sources.on_disk(script, is_needed=True))
        self._processes[greeting.pid] = _Process(loads, greeting.command, parents_loads, script)
        self._first_process = self._first_process or self._processes[greeting.pid]

    def remove_process(self, pid: int) -> None:
        self._processes.pop(pid, None)

    def note_load(
        self,
        pid: int,
        folder: str,
        callers: Iterable[Caller],
        fingerprint: int,
        kind: LoadKind,
        flags: int,
        name: str,
        data: bytes,
    ) -> None:
        loads = self._process(pid).loads
        if kind == LoadKind.MISSED:
            loads.has_gaps = True
            return
        text = None
        if kind in (LoadKind.TEXT, LoadKind.PARSED) and not flags & LOAD_TEXT_LEFT_OUT:
            text = _decode(data, is_utf8=bool(flags & LOAD_TEXT_IS_UTF8))
        file = _locate(name, pid, folder, text)
        if not os.path.isabs(name):
            loads.paths[name] = file
        source = on_disk = self._sources.on_disk(file, self._border.is_user_file(file))
        if text is not None and not (on_disk and on_disk.has_lines_of(text)):
            # It may have come from anywhere, and so from a file that is not for all to read.
            source = SourceText.in_memory(file, text, is_private=True)
        load = Load(kind, source, fingerprint, is_certain=text is not None)
        if source and kind != LoadKind.TREE and not _CELL.search(file):
            is_new = source.changed_s > loads.started_s
            if source is not on_disk or (is_new and not self._border.is_in_project(file)):
                load.is_generated = self._is_a_librarys_work(file, list(callers), on_disk)
        loads.add(file, load)

    def of_function(self, pid: int, folder: str, code: Code, file: str) -> Origin:
        process = self._process(pid)
        if found := self._find_in_memory(file):
            return self._origin(*found)
        if file == _PICKLED_FILE and (found := self._find_pickled(code)):
            return self._origin(*found)
        if file == "<string>":
            return self._origin(file, None)
        file = process.loads.paths.get(file) or _locate(file, pid, folder)
        is_library = self._border.library_path(file) is not None
        is_needed = self._border.is_user_file(file)
        if is_library and not is_needed:
            on_disk = self._sources.on_disk_lately(file)
        else:
            on_disk = self._sources.on_disk(file, is_needed)
        others = self._sources.known_texts(file)
        source = process.loads.text_of(code, file, on_disk, others, is_library)
        is_generated = process.loads.is_generated(file, source) or (
            source is None and _is_template(file, on_disk)
        )
        is_transient = not is_library and self._is_transient(process, file, source or on_disk)
        return self._origin(file, source, is_generated, is_transient)

    def runs_a_librarys_command(self, pid: int) -> bool:
        """Whether it is a `python -c` that a library has started, as execnet starts its workers."""
        process = self._process(pid)
        code = python_command.parse(process.command).code
        if code is None or process.parents_loads is None:
            return False
        words = set(re.findall(r"[^\W\d]\w*", _STRING_LITERAL.sub("", code)))
        return not any(
            all(word in (source.text or "") for word in words) and self._border.is_user_file(file)
            for file, source in self._texts_known_to([process.parents_loads])
        )

    def _process(self, pid: int) -> _Process:
        return self._processes.get(pid, self._unknown_process)

    def _is_transient(self, process: _Process, file: str, source: SourceText | None) -> bool:
        if source is None or source.changed_s > self._started_s:
            if self._border.is_standard_library(file):  # its frozen modules have no file
                return False
        elif file != process.script or (self._first_process and file == self._first_process.script):
            return False
        return not (self._is_hand_written(file, source) and self._has_room_for(file, source))

    def _is_hand_written(self, file: str, source: SourceText | None) -> bool:
        """Whether it is a cell, or a file of the user's that the job has not written."""
        if _CELL.search(file):
            return True
        if source is None:  # as with code that is deployed as .pyc files, or pickled elsewhere
            is_old = os.path.isabs(file) and file.endswith(".py")
        else:  # copying, linking and chmod move the change time alone
            is_old = source.modified_s < self._started_s
        is_in_place = self._border.is_in_project(file) or not self._border.is_scratch(file)
        return is_old and is_in_place and self._border.is_user_file(file)

    def _has_room_for(self, file: str, source: SourceText | None) -> bool:
        key = file, hash(source and source.text)
        if key not in self._own_texts:
            if len(self._own_texts) >= _MOST_OWN_TEXTS or self._own_bytes >= _MOST_OWN_BYTES:
                return False
            self._own_texts.add(key)
            self._own_bytes += source.held_bytes if source else 0
        return True

    def _origin(
        self,
        file: str,
        source: SourceText | None,
        is_generated: bool = False,
        is_transient: bool = False,
    ) -> Origin:
        in_user_file = self._border.is_user_file(file, is_generated)
        if in_user_file and source:
            in_user_file = self._border.is_user_file(file, _says_it_is_generated(source))
        version = self._sources.version(file, source, is_transient)
        if in_user_file and version.source:
            self._user_texts.setdefault(version.source, file)
        return Origin(file, version, in_user_file)

    def _find_in_memory(self, file: str) -> tuple[str, SourceText] | None:
        if not (found := self._sources.in_memory.get(file)):
            return None
        name, text = found
        known = (each for each in self._sources.known_texts(name) if each.text == text)
        return name, next(known, None) or SourceText.in_memory(name, text)

    def _find_pickled(self, code: Code) -> tuple[str, SourceText] | None:
        cells = filter(None, map(self._find_in_memory, self._sources.in_memory))
        loaded = self._texts_known_to(each.loads for each in self._processes.values())
        likely = (
            (file, source)
            for file, source in chain(cells, loaded)
            if source.may_define(code) and self._border.is_user_file(file)
        )
        tried = islice(likely, _MAX_TEXTS_TRIED)
        return next(((file, source) for file, source in tried if source.defines(code)), None)

    def _texts_known_to(self, processes: Iterable[Loads]) -> Iterator[tuple[str, SourceText]]:
        """Each once, and first those of the user's that have run anywhere."""
        yield from ((file, source) for source, file in self._user_texts.items())
        seen = set(self._user_texts)
        for file, source in chain.from_iterable(loads.texts() for loads in processes):
            if source not in seen:
                seen.add(source)
                yield file, source

    def _is_a_librarys_work(
        self, file: str, callers: list[Caller], on_disk: SourceText | None
    ) -> bool:
        """Whether a library made this text on the user's behalf. `callers` are innermost first."""
        outside = [each for each in callers if not self._border.is_standard_library(each.file)]
        if not outside:
            return False
        if outside[0].is_user_code:
            # The standard library mostly passes the user's text on, but timeit wraps it in its own.
            return callers[0].file.endswith("/timeit.py")
        library = callers.index(outside[0])
        # Frameworks import the user's modules by name, also ones that were edited a moment ago.
        is_import = any(each.function in ("_find_and_load", "reload") for each in callers[:library])
        if is_import and not self._border.is_scratch(file):
            return False
        for caller in callers[library:]:
            if caller.function == "<module>" or caller.is_user_code:
                break
            if caller.file.startswith("<frozen importlib"):  # it is an import hook
                return False
        # With none of the user's code running, it is a shell or a notebook that reads their text.
        return on_disk is not None or any(caller.is_user_code for caller in outside)


def _locate(file: str, pid: int, folder: str, text: str | None = None) -> str:
    """A relative name is looked for in the process's folder now, and in the one it started in.

    If both have such a file, the one with this text is preferred.
    """
    if is_pseudo_file(file) or (os.path.isabs(file) and os.path.normpath(file) == file):
        return file
    folders = [folder]
    if not os.path.isabs(file):
        with contextlib.suppress(OSError):  # it may have ended
            folders.insert(0, os.readlink(f"/proc/{pid}/cwd"))
    paths = (absolute_file(file, each) for each in folders)
    found = {path: source for path in paths if (source := SourceText.on_disk(path))}
    if text is not None and len(found) > 1:
        found = {path: each for path, each in found.items() if each.has_lines_of(text)} or found
    return next(iter(found), file)


def _decode(data: bytes, is_utf8: bool) -> str:
    if not is_utf8:
        return decode(data)
    return data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def _is_template(file: str, on_disk: SourceText | None) -> bool:
    """Its code may come from the engine's own cache, or from before a profiled block."""
    return not file.endswith(".py") and on_disk is not None and on_disk.is_in_another_language


def _says_it_is_generated(source: SourceText) -> bool:
    """As protoc's files do. Those of nbdev are the user's notebooks, and name the file to edit."""
    lines = (source.line(number) or "" for number in range(1, 6))
    head = " ".join(line.lower() for line in lines if line.startswith("#"))
    is_marked = "@generated" in head or (
        "generated" in head and bool(re.search("do not (edit|modify|make changes)", head))
    )
    return is_marked and "file to edit" not in head
