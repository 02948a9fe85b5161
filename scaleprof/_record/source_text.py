"""One version of a source file, and whether it is the text that some code was compiled from."""

import importlib.util
import math
import os
import stat
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import accumulate, zip_longest
from typing import BinaryIO

from scaleprof._file_access import open_regular, patiently
from scaleprof._permissions import Restriction, Restrictions, restrictions_of
from scaleprof._record.compiler import Code, Compiled, compile_text

__all__ = ["Code", "SourceText", "decode", "is_same_text", "restrictions_now"]

_MAX_FILE_BYTES = 4 << 20
_OVERHEAD_BYTES = 3 << 10  # of the objects that describe a text
_OPTIMIZATION_LEVELS = (0, 1, 2)


class SourceText:
    """A file's text is read when it is first needed, and is None if the file has changed by then.

    `path` and `status` are those of the file or zip archive that holds it, if one does.
    """

    def __init__(self, file: str, path: str | None, status: os.stat_result | None) -> None:
        self.path = path
        self.status = status
        self.restrictions: Restrictions = frozenset()  # on reading it, once it has been read
        self._file = file
        self._compiled: dict[int, Compiled] = {}

    @classmethod
    def in_memory(cls, file: str, text: str, is_private: bool = False) -> "SourceText":
        source = cls(file, None, None)
        source.text = text
        source.restrictions = frozenset([Restriction(file, None)] if is_private else [])
        return source

    @classmethod
    def on_disk(cls, file: str) -> "SourceText | None":
        try:
            found = patiently(file, lambda: _find(file)) if os.path.isabs(file) else None
        except TimeoutError:
            return None
        return cls(file, *found) if found else None

    def is_same_file(self, other: "SourceText | None") -> bool:
        return other is not None and _identity(self.status) == _identity(other.status)

    @property
    def modified_s(self) -> float:
        return self.status.st_mtime if self.status else math.inf

    @property
    def changed_s(self) -> float:
        """The file's change time, which unlike its modification time cannot be set back."""
        return self.status.st_ctime if self.status else math.inf

    @cached_property
    def text(self) -> str | None:
        try:
            data, self.restrictions = patiently(self._file, self._read)
        except OSError:
            return None
        return None if data is None else decode(data)

    @property
    def held_bytes(self) -> int:
        """Roughly what it takes up now. A file that has not been read stays so."""
        return _OVERHEAD_BYTES + len(vars(self).get("text") or "")

    def split(self) -> list[str]:
        # Not splitlines: the compiler does not end a line at a form feed.
        return [] if self.text is None else self.text.split("\n")

    def line(self, number: int) -> str | None:
        sums, newlines = self._summed_lengths, number - 1
        if self.text is None or not 0 < number < len(sums):
            return None
        return self.text[sums[number - 1] + newlines : sums[number] + newlines]

    @cached_property
    def _summed_lengths(self) -> "array[int]":
        """Of the first 0, 1, 2... lines. A list of short lines takes five times their text."""
        return array("I", accumulate(map(len, self.split()), initial=0))

    def defines(self, code: Code) -> bool:
        # Optimizing adds no function, so most texts that lack this one are compiled only once.
        levels = _OPTIMIZATION_LEVELS if self.has_place_for(code) else ()
        return any(code in self._compile(level).codes for level in levels)

    def may_define(self, code: Code) -> bool:
        """Rules most texts out without compiling them."""
        names = filter(str.isidentifier, code.name.split("."))
        if not all(name in (self.text or "") for name in names):
            return False
        line = self.line(code.first_line) or ""
        if code.short_name == "<lambda>":
            return "lambda" in line
        if code.short_name.startswith("<"):  # a comprehension starts at its bracket
            return any(bracket in line for bracket in "([{")
        return code.short_name in line or line.lstrip().startswith("@")

    def has_lines_of(self, text: str) -> bool:
        """Whether each line of `text` that is not blank is here too, under the same number.

        Tools add a last newline, or cut out one function, dedent it and pad it with blank lines.
        """
        if self.text is None or text == self.text:
            return self.text is not None
        pairs = zip_longest(text.removeprefix("\ufeff").split("\n"), self.split(), fillvalue="")
        return all(theirs.strip() in ("", own.strip()) for theirs, own in pairs)

    @property
    def is_in_another_language(self) -> bool:
        """As Hy's files are, which its import hook turns into syntax trees."""
        return self._compile(0).is_in_another_language

    @property
    def defeats_the_compiler(self) -> bool:
        """Whether it is too much for the compiler's process, or that process cannot run."""
        return self.text is not None and self._compile(0) == Compiled()

    def compiles_to(self, whole_fingerprint: int) -> bool:
        levels = _OPTIMIZATION_LEVELS
        return any(self._compile(level).whole == whole_fingerprint for level in levels)

    def has_place_for(self, code: Code) -> bool:
        """Whether it could be one of this text's functions, after a tool has rewritten it.

        TorchDynamo names what it makes after the function, as in torch_dynamo_resume_in_f_at_7.
        """
        return code.name == "<module>" or any(
            own.first_line == code.first_line and own.short_name in code.name
            for own in self._compile(0).codes
        )

    def _read(self) -> tuple[bytes | None, Restrictions]:
        if self.path is None or self.status is None:
            return None, frozenset()
        with open_regular(self.path) as stream:
            if self.path != self._file:
                data = _read_member(stream, os.path.relpath(self._file, self.path))
            else:  # no further than its size, which is 0 for the endless files of /proc
                size = self.status.st_size
                data = stream.read(size) if size <= _MAX_FILE_BYTES else None
            is_unchanged = _identity(os.fstat(stream.fileno())) == _identity(self.status)
        return data if is_unchanged else None, restrictions_of(self._file)

    def _compile(self, level: int) -> Compiled:
        if level not in self._compiled:
            self._compiled[level] = compile_text(self.text, level)
        return self._compiled[level]


def is_same_text(first: SourceText | None, second: SourceText | None) -> bool:
    return first is second or bool(first and second and first.text == second.text)


def decode(data: bytes) -> str:
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, ValueError, LookupError):
        return data.decode("utf-8", "replace")


def _identity(status: os.stat_result | None) -> tuple[int, int, int] | None:
    """Not the change time, which a new hard link moves too, as when uv makes an environment."""
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def _find(file: str) -> tuple[str, os.stat_result] | None:
    """The regular file that holds it."""
    path = file
    while True:
        try:
            status = os.stat(path)
        except NotADirectoryError:  # as in app.pyz/module.py
            path = os.path.dirname(path)
        except (OSError, ValueError):
            return None
        else:
            return (path, status) if stat.S_ISREG(status.st_mode) else None


def _read_member(archive: BinaryIO, member: str) -> bytes | None:
    import zipfile  # few jobs need it, and all would wait for it

    try:
        with zipfile.ZipFile(archive) as files, files.open(member) as stream:
            is_small = files.getinfo(member).file_size <= _MAX_FILE_BYTES
            return stream.read(_MAX_FILE_BYTES) if is_small else None
    except Exception:  # each method of compression has errors of its own
        return None


def restrictions_now(files: Iterable[str]) -> Restrictions:
    """A file that does not answer is taken for private."""
    by_folder = defaultdict(list)
    for file in files:
        by_folder[os.path.dirname(file)].append(file)
    found: set[Restriction] = set()
    for alike in by_folder.values():
        try:
            found |= patiently(alike[0], partial(restrictions_of, *alike))
        except TimeoutError:
            found |= {Restriction(file, None) for file in alike}
    return frozenset(found)
