"""Masks each part of a profile that holds the program's text."""

import functools
import os
from collections import Counter
from collections.abc import Callable

from scaleprof._masking.commands import mask_command, with_commands
from scaleprof._masking.source import mask_source
from scaleprof._masking.text import mask_text
from scaleprof._model import Frame, Line, Profile


class Masker:
    """Remembers its results, since checkpoints and the ranks of a job repeat most of their text."""

    def __init__(self) -> None:
        self._source = _remembering(mask_source)
        self._text = _remembering(mask_text)
        self._command = functools.cache(lambda words: mask_command(list(words)))
        self._rows = functools.cache(
            lambda text: list(zip(text.split("\n"), self._source(text).split("\n"), strict=True))
        )
        self._files: dict[str, str] = {}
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
        return profile

    def _mask_sources(self, profile: Profile) -> None:
        originals = profile.sources
        profile.sources = {file: self._source(text) for file, text in originals.items()}
        rows_by_file = {file: self._rows(text) for file, text in originals.items()}
        for line in profile.lines:
            if not line.source:
                continue
            # Only the whole file tells what a line in the middle of a statement is part of.
            rows = rows_by_file.get(line.file, [])
            old, new = rows[line.line - 1] if 0 < line.line <= len(rows) else ("", "")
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
        if name not in self._files:
            bare = name[1:-1] if name.startswith("<") and name.endswith(">") else name
            masked = bare if os.path.isabs(name) else self._text(bare)
            self._files[name] = name
            if masked != bare:
                self._alike[masked] += 1
                number = f" #{self._alike[masked]}" * (self._alike[masked] > 1)
                self._files[name] = name.replace(bare, masked + number)
        return self._files[name]


def _remembering(mask: Callable[[str], str]) -> Callable[[str], str]:
    results: dict[str, str] = {}

    def remembered(text: str) -> str:
        if text not in results:
            result = mask(text)
            results[text] = results.setdefault(result, result)
        return results[text]

    return remembered
