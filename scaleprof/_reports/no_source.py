"""`--no-source`: a profile that can be shared without the program's text."""

import re
from dataclasses import replace

from scaleprof._masking.commands import python_code_in, with_commands
from scaleprof._model import Profile

_LEFT_OUT = "<source left out>"
# A shell's script is one word, in which the end of the code cannot be told. Not compiled here,
# since every run imports this module and few call it.
_CODE_IN_A_SCRIPT = (
    r"(?s)(\bpython[\d.]*t?(?:\s+-[WX]\s+[^-\s]\S*|\s+-[^m\s]\S*)*?\s+-[A-VYZabd-ln-z]*c).+"
)


def without_source(profile: Profile) -> Profile:
    """A copy that keeps the names of files and functions, and the numbers of lines."""
    return replace(
        with_commands(profile, _without_code, lambda word: "python -c"),
        lines=[replace(line, source=None) for line in profile.lines],
        sources={},
        restrictions=frozenset(),
    )


def _without_code(command: list[str]) -> list[str]:
    """The program of `python -c` stands in its command."""
    words = [re.sub(_CODE_IN_A_SCRIPT, rf"\1 {_LEFT_OUT}", word) for word in command]
    for index, start in python_code_in(command):
        words[index] = command[index][:start] + _LEFT_OUT
    return words
