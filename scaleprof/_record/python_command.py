"""What a Python command line runs."""

import re
from typing import NamedTuple

_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_CODE_OR_MODULE = re.compile("-[bBdEiIOPqsSuvx]*([cm])(.*)", re.DOTALL)


class Target(NamedTuple):
    """At most one is set."""

    script: str | None = None
    module: str | None = None
    code: str | None = None


def parse(command: list[str]) -> Target:
    words = iter(command[1:])
    for word in words:
        if word in _OPTIONS_WITH_A_VALUE:
            next(words, None)
        elif match := _CODE_OR_MODULE.fullmatch(word):
            value = match[2] or next(words, "")
            return Target(code=value) if match[1] == "c" else Target(module=value)
        elif word == "-":
            break
        elif not word.startswith("-"):
            return Target(script=word)
    return Target()
