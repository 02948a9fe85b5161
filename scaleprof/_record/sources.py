"""The source text that the profile shows, under a name for each version of a file that ran."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from scaleprof._activity import LineKey
from scaleprof._permissions import Restrictions
from scaleprof._record.shelf import Shelf
from scaleprof._record.source_text import SourceText, is_same_text

_LONGEST_LINE = 1000
_MAX_MATCHED_LINES = 5000  # difflib's time can grow with the square of the edited part
_MAX_COMPARED_LINES = 100_000  # and with its cube, where it passes over the lines again and again
_MAX_VERSIONS = 500  # of one file at a time: more than the table of stacks keeps

_LATELY_S = 1.0
_MOST_RECENT_BYTES = 2 << 20
_MOST_NEW_TRANSIENT_TEXTS = 64
_MOST_NEW_TRANSIENT_BYTES = 2 << 20
# Of large texts, the latest stay whole: so many bytes of transient ones, and as many of others.
_LARGE_TEXT_BYTES = 128 << 10
_MOST_LARGE_BYTES = 12 << 20


class _Block(NamedTuple):
    """Lines that two versions share. The starts count from 0."""

    old_start: int
    new_start: int
    size: int


class _Dropped(NamedTuple):
    text_hash: int
    restrictions: Restrictions


@dataclass(eq=False)
class Version:
    """`source` is None for code whose text could not be had.

    A transient text is one of those that a job can bring without end: it was made during the run,
    or it is the script of a child process.
    """

    name: str
    source: SourceText | None
    previous: "Version | None" = None
    number: int = 1
    is_transient: bool = False
    _unchanged_blocks: list[_Block] | None = None
    # The lines that have been on a stack, if the text is large. They outlast it.
    quotes: dict[int, str | None] = field(default_factory=dict)
    _dropped: _Dropped | None = None

    @property
    def is_large(self) -> bool:
        return self.source is not None and self.source.held_bytes > _LARGE_TEXT_BYTES

    @property
    def restrictions(self) -> Restrictions:
        if self.source:
            return self.source.restrictions
        return self._dropped.restrictions if self._dropped else frozenset()

    def line(self, number: int) -> str | None:
        line = self.source.line(number) if self.source else self.quotes.get(number)
        return line and line[:_LONGEST_LINE]

    def drop_text(self) -> None:
        if self.source:
            self._dropped = _Dropped(hash(self.source.text), self.restrictions)
            self.source = None

    def takes(self, source: SourceText | None) -> bool:
        """Whether that is its text. If it had dropped the text, it has it again."""
        if self._dropped and source and hash(source.text) == self._dropped.text_hash:
            source.restrictions |= self._dropped.restrictions
            self.source, self._dropped = source, None
        return not self._dropped and is_same_text(self.source, source)

    def follow(self, previous: "Version | None") -> None:
        if previous is not self.previous:
            self.previous, self._unchanged_blocks = previous, None

    def place(self, line: int) -> LineKey:
        """A line that an edit has only moved stays with the first version that had it."""
        version = self
        while version.previous and (earlier := version._line_in_previous(line)):
            if not version.previous.line(earlier) and version.line(line):  # its text was dropped
                break
            version, line = version.previous, earlier
        if version.is_large:
            version.quotes[line] = version.line(line)
        return version.name, line

    def _line_in_previous(self, line: int) -> int | None:
        if self._unchanged_blocks is None:
            old, new = (
                each.source.split() if each and each.source else []
                for each in (self.previous, self)
            )
            self._unchanged_blocks = _matching_blocks(old, new)
        for block in self._unchanged_blocks:
            if 0 < line - block.new_start <= block.size:
                return line - block.new_start + block.old_start
        return None


def _matching_blocks(old: list[str], new: list[str]) -> list[_Block]:
    head = _count_same_at_start(old, new)
    tail = _count_same_at_start(old[head:][::-1], new[head:][::-1])
    old_end, new_end = len(old) - tail, len(new) - tail
    blocks = [_Block(0, 0, head), _Block(old_end, new_end, tail)]
    if max(old_end, new_end) - head > _MAX_MATCHED_LINES:
        return blocks

    from difflib import SequenceMatcher  # few jobs need it, and all would wait for it

    matcher = SequenceMatcher(None, old[head:old_end], new[head:new_end])
    unmatched, compared = [(0, old_end - head, 0, new_end - head)], 0
    while unmatched and compared < _MAX_COMPARED_LINES:
        old_from, old_to, new_from, new_to = unmatched.pop()
        compared += old_to - old_from
        a, b, size = matcher.find_longest_match(old_from, old_to, new_from, new_to)
        if size:
            blocks.append(_Block(head + a, head + b, size))
            unmatched += (old_from, a, new_from, b), (a + size, old_to, b + size, new_to)
    return blocks


def _count_same_at_start(old: list[str], new: list[str]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


class Sources:
    """Holds a text for as long as the table of stacks has a use for it."""

    def __init__(self) -> None:
        # Cells and the like. By its name in Python: that in the profile, and its text.
        self.in_memory: dict[str, tuple[str, str]] = {}
        self._on_disk: WeakValueDictionary[str, SourceText] = WeakValueDictionary()
        # Children that come one after another import the same files, which are read only once.
        self._recent: Shelf[SourceText] = Shelf(_MOST_RECENT_BYTES)
        self._looked_up: dict[str, SourceText | None] = {}
        self._looked_until_s = 0.0
        self._versions: dict[str, list[Version]] = {}
        self._by_name: dict[str, Version] = {}
        self._large = {kind: Shelf[Version](_MOST_LARGE_BYTES) for kind in (False, True)}
        self._new_transient_count = self._new_transient_bytes = 0

    @property
    def restrictions(self) -> dict[str, Restrictions]:
        return {name: version.restrictions for name, version in self._by_name.items()}

    @property
    def is_crowded(self) -> bool:
        """Whether enough transient texts have come since `keep_only` to call it again."""
        return (
            self._new_transient_count > _MOST_NEW_TRANSIENT_TEXTS
            or self._new_transient_bytes > _MOST_NEW_TRANSIENT_BYTES
        )

    def is_transient(self, name: str) -> bool:
        return name in self._by_name and self._by_name[name].is_transient

    def keep_only(self, names: Collection[str]) -> None:
        """Forgets the versions that have any other name."""
        for name in [name for name in self._by_name if name not in names]:
            version = self._by_name.pop(name)
            self._large[version.is_transient].discard(version)
        for file, versions in list(self._versions.items()):
            versions[:] = [each for each in versions if each.name in self._by_name]
            if not versions:
                del self._versions[file]
            previous = None
            for version in versions:
                version.follow(previous)
                previous = version if version.source else previous
        self._new_transient_count = self._new_transient_bytes = 0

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
        if source is known:  # most texts that are asked for once never are again
            self._recent.put(source, source.held_bytes)
        return source

    def on_disk_lately(self, file: str) -> SourceText | None:
        """For libraries, which seldom change and bring functions by the thousand."""
        if time.monotonic() > self._looked_until_s:
            self._looked_up, self._looked_until_s = {}, time.monotonic() + _LATELY_S
        if file not in self._looked_up:
            self._looked_up[file] = self.on_disk(file, is_needed=False)
        return self._looked_up[file]

    def known_texts(self, file: str) -> Iterator[SourceText]:
        """Those that have run, the latest first."""
        return (each.source for each in reversed(self._versions.get(file, [])) if each.source)

    def version(self, file: str, source: SourceText | None, is_transient: bool = False) -> Version:
        versions = self._versions.setdefault(file, [])
        version = next((each for each in versions if each.takes(source)), None)
        if version is None and source and len(versions) >= _MAX_VERSIONS:
            return self.version(file, None, is_transient)
        version = version or self._add_version(file, source, is_transient)
        if source and version.is_large:
            for oldest in self._large[version.is_transient].put(version, source.held_bytes):
                oldest.drop_text()
        return version

    def _add_version(self, file: str, source: SourceText | None, is_transient: bool) -> Version:
        versions = self._versions[file]
        number = versions[-1].number + 1 if versions else 1
        name = f"{file} (version {number})" if versions else file
        previous = next((each for each in reversed(versions) if each.source), None)
        version = self._by_name[name] = Version(name, source, previous, number, is_transient)
        versions.append(version)
        if is_transient:
            self._new_transient_count += 1
            self._new_transient_bytes += source.held_bytes if source else 0
        return version

    def source(self, name: str) -> SourceText | None:
        version = self._by_name.get(name)
        return version.source if version else None

    def line(self, name: str, number: int) -> str | None:
        version = self._by_name.get(name)
        return version.line(number) if version else None
