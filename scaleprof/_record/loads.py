"""What source text one process has loaded, and so which text each of its functions came from.

A file on disk is no proof: it may have been edited since, or its .pyc file may be stale, or the
program may have compiled another text under its name. Where the order of events leaves no doubt,
the text is taken as it is. Otherwise it is compiled here, and the fingerprints decide.
"""

import contextlib
import glob
import importlib.util
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from scaleprof._file_access import patiently
from scaleprof._record.shelf import Shelf
from scaleprof._record.source_text import Code, SourceText, is_same_text
from scaleprof._record.spool import LoadKind

_MAX_LOADS_OF_A_FILE = 8
_MAX_ANCESTORS = 16
# Of the texts that were made while the process ran. Those that it was sampled in are kept anyway.
_MOST_NEW_BYTES = 3 << 20


@dataclass(slots=True)
class Load:
    kind: LoadKind
    source: SourceText | None  # as it was then, or else soon after
    fingerprint: int = 0  # of the whole module
    is_certain: bool = False  # that this is the text, without compiling it
    is_generated: bool = False

    def is_proven(self) -> bool:
        if self.source is None:
            return False
        return self.is_certain or self.source.compiles_to(self.fingerprint)


class Loads:
    """Times are Unix seconds. `forked_from` has the loads that the process may have inherited.

    `has_gaps` where some loads went unreported, such as those before a profiled block.
    """

    def __init__(
        self, started_s: float, has_gaps: bool = False, forked_from: "Loads | None" = None
    ) -> None:
        self.started_s = started_s
        self.has_gaps = has_gaps
        self.paths: dict[str, str] = {}  # that relative names stood for when they were loaded
        self._by_file: defaultdict[str, list[Load]] = defaultdict(list)
        self._tables = [self._by_file]
        self._new_files: Shelf[str] = Shelf(_MOST_NEW_BYTES)
        if forked_from:
            self.started_s = min(started_s, forked_from.started_s)
            self.has_gaps |= forked_from.has_gaps
            self.paths |= forked_from.paths
            self._tables += forked_from._tables[:_MAX_ANCESTORS]

    def add_script(self, file: str, on_disk: SourceText | None) -> None:
        """The interpreter compiles it without a word to the sampler."""
        if on_disk:
            is_certain = on_disk.changed_s < self.started_s
            self._add(file, Load(LoadKind.TEXT, on_disk, is_certain=is_certain))

    def add(self, file: str, load: Load) -> None:
        """Unless the load came with its text, its source is the file on disk."""
        if load.kind == LoadKind.TREE:
            parsed = next((each for each in self._of(file) if each.kind == LoadKind.PARSED), load)
            load.source, load.is_generated = parsed.source, parsed.is_generated
        elif load.kind == LoadKind.CACHED and load.source:
            # Python checks a .pyc file by the source's size and second at most, or not at all.
            load.is_certain = load.source.changed_s < min(_cache_time(file), self.started_s)
        self._add(file, load)
        if load.source and load.source.changed_s > self.started_s:
            size = sum(each.source.held_bytes for each in self._by_file[file] if each.source)
            for forgotten in self._new_files.put(file, size):
                for each in self._by_file[forgotten]:
                    each.source = None  # which keeps a later text from passing for the only one

    def is_generated(self, file: str, source: SourceText | None) -> bool:
        """A library may compile a text of its own under the name of one of the user's files."""
        loads = self._compiled(file)
        if own := next((load for load in loads if source and load.source is source), None):
            return own.is_generated
        is_on_disk = source is not None and source.path is not None
        return not is_on_disk and bool(loads) and all(load.is_generated for load in loads)

    def texts(self) -> Iterator[tuple[str, SourceText]]:
        for table in self._tables:
            for file, loads in table.items():
                yield from ((file, x.source) for x in loads if x.source and not x.is_generated)

    def text_of(
        self,
        code: Code,
        file: str,
        on_disk: SourceText | None,
        others: Iterator[SourceText],
        is_library: bool,
    ) -> SourceText | None:
        """The sampler does not report the loads of libraries. `others` ran in other processes."""
        loads = self._compiled(file)
        # Only Python files, since a template engine gives its code the name of the template.
        is_unreported = is_library or (self.has_gaps and file.endswith(".py"))
        if loads:
            first = loads[0].source
            is_alone = on_disk in (None, first) and all(load.source is first for load in loads)
            if is_alone and all(map(self._is_settled, loads)):
                return first
        elif on_disk and on_disk.modified_s < self.started_s and is_unreported:
            return on_disk

        candidates = [*(load.source for load in loads), on_disk, *others]
        if exact := next((each for each in candidates if each and each.defines(code)), None):
            return exact
        # Tools such as pytest and TorchDynamo change a function's code, and keep its lines.
        rewritten = self._perhaps_rewritten(file, loads, on_disk, code.name != "<module>")
        is_vouched_for = is_library
        for source in rewritten:
            if source.has_place_for(code) or (len(loads) == 1 and source.is_in_another_language):
                return source
            is_vouched_for |= source is on_disk
        # A check that could not be made is no sign of a second version of an unchanged file.
        if on_disk and is_vouched_for and on_disk.modified_s < self.started_s:
            is_only_text = all(load.source is on_disk for load in loads)
            return on_disk if is_only_text and on_disk.defeats_the_compiler else None
        return None

    def _is_settled(self, load: Load) -> bool:
        """Whether its text is known, and no unreported load can have had another."""
        may_be_one_of_several = self.has_gaps and not (
            load.source and load.source.modified_s < self.started_s
        )
        return not may_be_one_of_several and load.is_proven()

    def _perhaps_rewritten(
        self, file: str, loads: list[Load], on_disk: SourceText | None, is_function: bool
    ) -> Iterator[SourceText]:
        sources = [
            load.source
            for load in loads
            if load.source
            and (load.kind == LoadKind.TREE or (is_function and self._is_settled(load)))
        ]
        # Otherwise it may as well come from a text that was lost.
        if len(sources) == len(loads) and len(self._of(file)) < _MAX_LOADS_OF_A_FILE:
            yield from sources
        hook_times: list[float] = []
        if on_disk:
            with contextlib.suppress(TimeoutError):
                hook_times = patiently(file, lambda: list(_import_hook_cache_times(file)))
        if on_disk and any(on_disk.changed_s < max(each, self.started_s) for each in hook_times):
            yield on_disk

    def _add(self, file: str, load: Load) -> None:
        loads = self._by_file[file]
        alike = (x.source for x in loads if is_same_text(x.source, load.source))
        load.source = next(alike, load.source)
        loads[:] = [load, *(x for x in loads if (x.kind, x.source) != (load.kind, load.source))]
        del loads[_MAX_LOADS_OF_A_FILE:]

    def _compiled(self, file: str) -> list[Load]:
        return [load for load in self._of(file) if load.kind != LoadKind.PARSED]

    def _of(self, file: str) -> list[Load]:
        """The latest first."""
        return [load for table in self._tables for load in table.get(file, ())]


def _cache_time(file: str) -> float:
    try:
        return patiently(file, lambda: os.stat(importlib.util.cache_from_source(file))).st_mtime
    except OSError:
        return 0.0


def _import_hook_cache_times(file: str) -> Iterator[float]:
    """When import hooks cached this file, as in test_a.cpython-311-pytest-8.0.0.pyc."""
    stem = importlib.util.cache_from_source(file, optimization="").removesuffix(".pyc")
    for path in glob.glob(f"{glob.escape(stem)}[-.]*.pyc"):
        if not path.endswith((".opt-1.pyc", ".opt-2.pyc")):
            with contextlib.suppress(OSError):
                yield os.stat(path).st_mtime
