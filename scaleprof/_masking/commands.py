"""Rewrites the command lines of a profile, and what quotes them."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from scaleprof._masking.source import mask_source
from scaleprof._masking.text import mask_text
from scaleprof._model import Process, Profile

_PYTHON = r"(?:.*/)?(?:python|pypy)[\d.]*t?"
_CODE_OPTION = r"-[A-VYZabd-ln-z]*c"  # -W, -X and -m take the rest as their value
_OPTION_WITH_A_VALUE = r"-[A-VYZabd-ln-z]*[WX]|--check-hash-based-pycs"


def mask_command(command: list[str]) -> list[str]:
    words = [word.replace("\0", "\ufffd") for word in command]  # a saved profile may hold any text
    code = dict(python_code_in(words))
    others = ["" if index in code else word for index, word in enumerate(words)]
    _, *result = mask_text("\0".join(["", *others])).split("\0")
    for index, start in code.items():
        result[index] = words[index][:start] + mask_source(words[index][start:])
    return command if result == words else result


def python_code_in(command: list[str]) -> Iterator[tuple[int, int]]:
    """For each `python -c`: the index of the word that holds the program, and where it starts."""
    index = 0
    for first, word in enumerate(command):
        if first < index or "py" not in word or not re.fullmatch(_PYTHON, word):
            continue
        index = first + 1
        while index < len(command) and command[index].startswith("-"):
            if option := re.match(_CODE_OPTION, command[index]):
                if option[0] != command[index]:
                    yield index, option.end()
                elif index + 1 < len(command):
                    yield index + 1, 0
            if option or command[index].startswith("-m"):
                break
            index += 2 if re.fullmatch(_OPTION_WITH_A_VALUE, command[index]) else 1


def with_commands(
    profile: Profile, change: Callable[[list[str]], list[str]], role_of: Callable[[str], str]
) -> Profile:
    """A copy. `change` keeps the number of words, and `role_of` takes a word that it changed."""
    processes = []
    quoted: dict[str, list[tuple[list[str], list[str]]]] = {}
    for process in profile.processes:
        command = change(process.command)
        if command != process.command:
            quoted.setdefault(str(process.pid), []).append((process.command, command))
            process = replace(process, command=command, role=_role(process, command, role_of))
        processes.append(process)
    return replace(
        profile,
        command=change(profile.command),
        processes=processes,
        warnings=[_requoted(warning, quoted) for warning in profile.warnings],
    )


def _role(process: Process, command: list[str], role_of: Callable[[str], str]) -> str | None:
    """A process with no other role is named after the end of a word of its command."""
    for old, new in zip(process.command, command, strict=True):
        if old != new and process.role == os.path.basename(old.rstrip("/")):
            return role_of(new)
    return process.role


def _requoted(warning: str, changes: dict[str, list[tuple[list[str], list[str]]]]) -> str:
    """A warning names a process by its pid and the start of its command, cut anywhere."""
    if not (named := re.search(r"\b(\d+) \(", warning)):
        return warning
    before, rest = warning[: named.end()], warning[named.end() :]
    for old, new in changes.get(named[1], ()):
        old_line, new_line = " ".join(old), " ".join(new)
        quoted = len(os.path.commonprefix([rest, old_line]))  # noqa: RUF071 (no path)
        if not new_line.startswith(old_line[:quoted]):
            return before + new_line[: None if quoted == len(old_line) else quoted] + rest[quoted:]
    return warning
