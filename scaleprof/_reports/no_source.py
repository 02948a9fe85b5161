"""`--no-source`: a profile that can be shared without the program's text."""

import os
import re
from dataclasses import replace

from scaleprof._model import Process, Profile

_LEFT_OUT = "<source left out>"
# Not compiled here, since every run imports this module and few call it.
_PYTHON = r"(?:.*/)?(?:python|pypy)[\d.]*t?"
_CODE_OPTION = r"-[A-VYZabd-ln-z]*c"  # -W, -X and -m take the rest as their value
_OPTION_WITH_A_VALUE = r"-[A-VYZabd-ln-z]*[WX]|--check-hash-based-pycs"
# A shell's script is one word, in which the end of the code cannot be told.
_CODE_IN_A_SCRIPT = (
    r"(?s)(\bpython[\d.]*t?(?:\s+-[WX]\s+[^-\s]\S*|\s+-[^m\s]\S*)*?\s+-[A-VYZabd-ln-z]*c).+"
)


def without_source(profile: Profile) -> Profile:
    """A copy that keeps the names of files and functions, and the numbers of lines."""
    return replace(
        profile,
        command=_without_code(profile.command),
        processes=[_process_without_code(process) for process in profile.processes],
        warnings=[_without_quotes(warning, profile) for warning in profile.warnings],
        lines=[replace(line, source=None) for line in profile.lines],
        sources={},
    )


def _process_without_code(process: Process) -> Process:
    """A process with no other role is named after a word of its command."""
    bare = _without_code(process.command)
    removed = {os.path.basename(word.rstrip("/")) for word in set(process.command) - set(bare)}
    return replace(
        process, command=bare, role="python -c" if process.role in removed else process.role
    )


def _without_quotes(warning: str, profile: Profile) -> str:
    """A warning names a process by its pid and the start of its command."""
    for process in profile.processes:
        before, named, rest = warning.partition(f"{process.pid} (")
        if named and (bare := _without_code(process.command)) != process.command:
            quoted = os.path.commonprefix([rest, " ".join(process.command)])  # noqa: RUF071 (no path)
            warning = before + named + (" ".join(bare) if quoted else "") + rest[len(quoted) :]
    return warning


def _without_code(command: list[str]) -> list[str]:
    """The program of `python -c` stands in its command."""
    words = [re.sub(_CODE_IN_A_SCRIPT, rf"\1 {_LEFT_OUT}", word) for word in command]
    for start, word in enumerate(command):
        if re.fullmatch(_PYTHON, word):
            _blank_code(words, start + 1)
    return words


def _blank_code(words: list[str], index: int) -> None:
    """`index` is that of the interpreter's first argument."""
    while index < len(words) and words[index].startswith("-"):
        if option := re.match(_CODE_OPTION, words[index]):
            if option[0] != words[index]:
                words[index] = option[0] + _LEFT_OUT
            elif index + 1 < len(words):
                words[index + 1] = _LEFT_OUT
            return
        if words[index].startswith("-m"):
            return
        index += 2 if re.fullmatch(_OPTION_WITH_A_VALUE, words[index]) else 1
