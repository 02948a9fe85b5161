"""What to run: a script, a module or a command, checked before it starts."""

import importlib.machinery
import importlib.util
import os
import sys
from typing import NamedTuple

from scaleprof._cli import COMMANDS
from scaleprof._errors import UsageError
from scaleprof._job_command import python_command


class Target(NamedTuple):
    command: list[str]
    script: str | None = None


def parse_target(words: list[str]) -> Target:
    """`words` starts with a script, with -m or with --."""
    first, *rest = words
    if first == "--":
        if not rest:
            raise UsageError("nothing follows --; give the command to run")
        return Target(rest)
    python = python_command()
    if first.startswith("-m"):
        module, *arguments = [first[2:], *rest] if first[2:] else rest or [""]
        _check_module(module)
        return Target([*python, "-m", module, *arguments])
    _check_script(first)
    return Target([*python, *words], script=first)


def _check_script(script: str) -> None:
    if script == "-":
        return
    if not os.path.exists(script):
        raise UsageError(f"there is no script {script!r}; {_remedy_for_missing(script)}")
    if not os.access(script, os.R_OK):
        raise UsageError(f"cannot read the script {script!r}; check its permissions")
    finder = importlib.machinery.PathFinder
    if os.path.isdir(script) and not finder.find_spec("__main__", [script]):
        raise UsageError(f"{script!r} is a folder with no __main__.py; give the script to run")


def _remedy_for_missing(script: str) -> str:
    import difflib

    if script == "help":
        return "see `scaleprof --help`"
    if script.isalpha() and (alike := difflib.get_close_matches(script, COMMANDS, 1, 0.75)):
        return f"check the path, or use the command `scaleprof {alike[0]}`"
    return "check the path, or use `-m MODULE` for a module or `-- COMMAND` for a command"


def _check_module(module: str) -> None:
    if not module or module.startswith("."):
        raise UsageError("-m needs a module's full name, as in `scaleprof -m package.module`")
    if not _may_exist(module):
        raise UsageError(f"there is no module {module!r}; check its name, or install it")


def _may_exist(module: str) -> bool:
    """Runs none of the user's code, so it gives a package that rewires imports the benefit."""
    finder = importlib.machinery.PathFinder
    top, *parts = module.split(".")
    try:
        spec = finder.find_spec(top, [os.getcwd(), *sys.path])
        if spec is None or spec.loader is None:  # import hooks come before a namespace package
            spec = importlib.util.find_spec(top) or spec
        for part in parts:
            if spec is None or _rewires_imports(spec):
                break
            # By its last name alone: a namespace package would look for its imported parent.
            spec = finder.find_spec(part, list(spec.submodule_search_locations or []))
    except (ImportError, OSError, ValueError):
        return True
    return spec is not None


def _rewires_imports(spec: importlib.machinery.ModuleSpec) -> bool:
    if spec.origin is None:
        return False
    with open(spec.origin, "rb") as stream:
        source = stream.read()
    return any(word in source for word in (b"__path__", b"sys.modules", b"meta_path"))
