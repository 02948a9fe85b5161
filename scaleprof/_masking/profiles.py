"""Masks each part of a profile that holds the program's text."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from scaleprof._masking.commands import mask_command, with_commands
from scaleprof._masking.source import mask_source
from scaleprof._masking.text import mask_text
from scaleprof._model import Frame, Line, Profile

_Text = TypeVar("_Text", bound=Hashable)


class _Remembering(Generic[_Text]):
    """Forgets what a whole profile has not asked for, since a job's texts can keep changing."""

    def __init__(self, mask: Callable[[_Text], _Text]) -> None:
        self._mask = mask
        self._results: dict[_Text, _Text] = {}
        self._earlier: dict[_Text, _Text] = {}

    def __call__(self, text: _Text) -> _Text:
        if text not in self._results:
            result = self._earlier[text] if text in self._earlier else self._mask(text)
            self._results[text] = self._results.setdefault(result, result)
        return self._results[text]

    def end_profile(self) -> None:
        self._earlier, self._results = self._results, {}


class Masker:
    """Remembers its results, since checkpoints and the ranks of a job repeat most of their text."""

    def __init__(self) -> None:
        self._source = _Remembering(mask_source)
        self._text = _Remembering(mask_text)
        self._command: _Remembering[tuple[str, ...]] = _Remembering(
            lambda words: tuple(mask_command(list(words)))
        )
        self._masked_files: dict[str, str] = {}
        self._alike: Counter[str] = Counter()

    def masked(self, profile: Profile) -> Profile:
        """Uses the profile up."""
        profile = with_commands(
            profile, lambda command: list(self._command(tuple(command))), os.path.basename
        )
        profile.warnings = list(map(self._text, profile.warnings))
        for finding in profile.findings:
            finding.text = self._text(finding.text)
        self._mask_sources(profile)
        self._mask_names(profile)
        for cache in (self._source, self._text, self._command):
            cache.end_profile()
        return profile

    def _mask_sources(self, profile: Profile) -> None:
        originals = profile.sources
        profile.sources = {file: self._source(text) for file, text in originals.items()}
        by_file = defaultdict(list)
        for line in profile.lines:
            by_file[line.file].append(line)
        for file, lines in by_file.items():
            # Only the whole file tells what a line in the middle of a statement is part of.
            olds, news = (each.get(file, "").split("\n") for each in (originals, profile.sources))
            for line in lines:
                if not line.source:
                    continue
                index = line.line - 1
                old, new = (olds[index], news[index]) if 0 <= index < len(olds) else ("", "")
                if line.source == old:
                    line.source = new
                elif old.startswith(line.source):  # a very long line is cut off
                    line.source = new[: len(line.source)]
                else:
                    line.source = self._source(line.source)

    def _mask_names(self, profile: Profile) -> None:
        """A program names its threads, and the annotations of its trace, as it likes."""
        for process in profile.processes:
            process.role = process.role and self._text(process.role)
        for thread in profile.threads:
            thread.name = self._text(thread.name)
        in_functions: list[Line | Frame] = [*profile.lines, *profile.frames]
        for each in in_functions:
            if each.function and not each.function.isidentifier():
                each.function = self._text(each.function)
        causes = [finding.cause for finding in profile.findings]
        launchers = [kernel.launched_by for kernel in profile.kernels]
        for place in (*in_functions, *profile.findings, *causes, *launchers):
            if place and place.file:
                place.file = self._file(place.file)
        profile.sources = {self._file(file): text for file, text in profile.sources.items()}

    def _file(self, name: str) -> str:
        """An annotation or a URL may stand for a file. Those that differ stay apart."""
        if os.path.isabs(name):
            return name
        if name not in self._masked_files:
            bare = name[1:-1] if name.startswith("<") and name.endswith(">") else name
            if (masked := self._text(bare)) == bare:
                return name
            self._alike[masked] += 1
            number = f" #{self._alike[masked]}" * (self._alike[masked] > 1)
            self._masked_files[name] = name.replace(bare, masked + number)
        return self._masked_files[name]
