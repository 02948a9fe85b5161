"""Keeps source text from when a file is first sampled, since a job may outlive its files."""

import importlib.util
import os
import stat
from collections.abc import Callable

from scaleprof._permissions import Restrictions, restrictions_of

_LARGEST_FILE_BYTES = 4 << 20
_LONGEST_LINE = 1000


class Sources:
    def __init__(self) -> None:
        self._lines: dict[str, list[str] | None] = {}
        self.restrictions: dict[str, Restrictions] = {}
        # From a file's name in Python, its name in the profile and its text, if it has no file.
        self.find_in_memory: Callable[[str], tuple[str, str] | None] = lambda file: None

    def adopt(self, file: str) -> str:
        """Returns the name that the profile gives it."""
        if found := self.find_in_memory(file):
            file = found[0]
            self._lines[file] = found[1].split("\n")
        return file

    def lines(self, file: str) -> list[str] | None:
        if file not in self._lines:
            text = _read(file) if os.path.isabs(file) else None
            if text is not None:
                self.restrictions[file] = restrictions_of(file)
            # Not splitlines: the compiler does not end a line at a form feed.
            self._lines[file] = None if text is None else text.split("\n")
        return self._lines[file]

    def line(self, file: str, number: int) -> str | None:
        lines = self.lines(file)
        return lines[number - 1][:_LONGEST_LINE] if lines and 0 < number <= len(lines) else None


def _read(file: str) -> str | None:
    try:
        status = os.stat(file)  # opening a pipe would take the program's input, or block
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE_BYTES:
            return None
        with open(file, "rb") as stream:
            data = stream.read(_LARGEST_FILE_BYTES)
    except (OSError, ValueError):
        return None
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, ValueError, LookupError):
        return data.decode("utf-8", "replace")
