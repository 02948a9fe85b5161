"""The source text that the profile shows, under a name for each version of a file that ran."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._permissions import Restrictions
from scaleprof._record.source_text import SourceText, is_same_text

_LONGEST_LINE = 1000
_MAX_MATCHED_LINES = 5000  # difflib's time can grow with the square of the edited part
_MAX_VERSIONS = 200


class _Block(NamedTuple):
    """Lines that two versions share. The starts count from 0."""

    old_start: int
    new_start: int
    size: int


@dataclass(eq=False)
class Version:
    """`source` is None for code whose text could not be had."""

    name: str
    source: SourceText | None
    previous: "Version | None" = None

    def place(self, line: int) -> LineKey:
        """A line that an edit has only moved stays with the first version that had it."""
        version = self
        while version.previous and (earlier := version._line_in_previous(line)):
            version, line = version.previous, earlier
        return version.name, line

    def _line_in_previous(self, line: int) -> int | None:
        for block in self._unchanged_blocks:
            if 0 < line - block.new_start <= block.size:
                return line - block.new_start + block.old_start
        return None

    @cached_property
    def _unchanged_blocks(self) -> list[_Block]:
        old, new = (
            each.source.lines if each and each.source else [] for each in (self.previous, self)
        )
        return _matching_blocks(old, new)


def _matching_blocks(old: list[str], new: list[str]) -> list[_Block]:
    from difflib import SequenceMatcher  # few jobs need it, and all would wait for it

    head = _count_same_at_start(old, new)
    tail = _count_same_at_start(old[head:][::-1], new[head:][::-1])
    old_end, new_end = len(old) - tail, len(new) - tail
    between: list[_Block] = []
    if max(old_end, new_end) - head <= _MAX_MATCHED_LINES:
        blocks = SequenceMatcher(None, old[head:old_end], new[head:new_end]).get_matching_blocks()
        between = [_Block(head + a, head + b, size) for a, b, size in blocks]
    return [_Block(0, 0, head), *between, _Block(old_end, new_end, tail)]


def _count_same_at_start(old: list[str], new: list[str]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


class Sources:
    def __init__(self) -> None:
        # From a file's name in Python, its name in the profile and its text, if it has no file.
        self.find_in_memory: Callable[[str], tuple[str, str] | None] = lambda file: None
        self._on_disk: dict[str, SourceText] = {}
        self._versions: defaultdict[str, list[Version]] = defaultdict(list)
        self._by_name: dict[str, Version] = {}

    @property
    def restrictions(self) -> dict[str, Restrictions]:
        named = self._by_name.items()
        return {name: each.source.restrictions for name, each in named if each.source}

    def on_disk(self, file: str, is_needed: bool) -> SourceText | None:
        """The file as it is now. One that is needed is read at once, since a job may outlive it."""
        source, known = SourceText.on_disk(file), self._on_disk.get(file)
        if source is None:
            return None
        is_touched = is_needed and known and known.changed_s != source.changed_s
        if known and known.is_same_file(source) and not is_touched:
            source = known
        if is_needed and source.text is not None and known and known.text == source.text:
            known.status = source.status
            known.restrictions |= source.restrictions
            source = known
        self._on_disk[file] = source
        return source

    def known_texts(self, file: str) -> Iterator[SourceText]:
        """Those that have run, the latest first."""
        return (each.source for each in reversed(self._versions.get(file, [])) if each.source)

    def version(self, file: str, source: SourceText | None) -> Version:
        versions = self._versions[file]
        if len(versions) >= _MAX_VERSIONS and source not in list(self.known_texts(file)):
            source = None
        for version in versions:
            if is_same_text(version.source, source):
                return version
        name = f"{file} (version {len(versions) + 1})" if versions else file
        previous = next((each for each in reversed(versions) if each.source), None)
        versions.append(Version(name, source, previous))
        self._by_name[name] = versions[-1]
        return versions[-1]

    def source(self, name: str) -> SourceText | None:
        version = self._by_name.get(name)
        return version.source if version else None

    def line(self, name: str, number: int) -> str | None:
        source = self.source(name)
        lines = source.lines if source else []
        return lines[number - 1][:_LONGEST_LINE] if 0 < number <= len(lines) else None
