"""Keeps apart the files that have one path but different text in different parts."""

import re
from collections import defaultdict
from itertools import count

from scaleprof._model import Profile

_VERSION = r" \(version \d+\)\Z"  # as a recording names a file that changed while it ran


class Versions:
    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self.differing: dict[str, tuple[str, str]] = {}  # by path: two parts that disagree
        self._names: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by path and text
        self._first_parts: dict[str, str] = {}

    def enter(self, part_name: str, profile: Profile) -> dict[str, str]:
        """Renames the files of its lines. Returns the new names, for its frames."""
        renamed = {}
        for file, text in profile.sources.items():
            path = re.sub(_VERSION, "", file)
            names, first_part = self._names[path], self._first_parts.setdefault(path, part_name)
            if text not in names:
                names[text] = self._free_name(path) if file in self.sources else file
                self.sources[names[text]] = text
                if first_part != part_name:
                    self.differing.setdefault(path, (first_part, part_name))
            if names[text] != file:
                renamed[file] = names[text]
        for line in profile.lines if renamed else ():
            line.file = renamed.get(line.file, line.file)
        return renamed

    def _free_name(self, path: str) -> str:
        names = (f"{path} (version {number})" for number in count(len(self._names[path]) + 1))
        return next(name for name in names if name not in self.sources)
