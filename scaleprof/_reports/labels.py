"""How every report names a command, a file and a line."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from string import ascii_lowercase

from scaleprof._landmarks import STAND_INS
from scaleprof._model import Frame, Line, Profile

_LONGEST_COMMAND = 2000
_LONGEST_SOURCE = 400  # generated code can hold megabytes on one line
FUNCTION_MARK = "*"
FUNCTION_LEGEND = (
    f"{FUNCTION_MARK} stands for a whole function: the trace tells only its first line."
)

_NAMELESS_FILES = ("__init__.py", "__main__.py")


def command_line(command: list[str]) -> str:
    return shortened(shlex.join(command), _LONGEST_COMMAND) or "unknown command"


def title(profile: Profile) -> str:
    return "monitor" if is_bare_monitor(profile) else command_line(profile.command)


def is_bare_monitor(profile: Profile) -> bool:
    return not profile.command and not profile.sampled_lines


def source_text(line: Line) -> str:
    return shortened((line.source or "").strip().replace("\t", " "), _LONGEST_SOURCE)


def is_operator(line: Line) -> bool:
    """Something with a name but no source, such as an operator or an annotation in a trace."""
    return not line.line and line.file.startswith("<") and line.file.endswith(">")


def location(line: Line, file_names: Mapping[str, str]) -> str:
    if line.file in STAND_INS:
        return line.file
    if is_operator(line):
        return line.file[1:-1]
    name = file_names.get(line.file) or line.file.rpartition("/")[2]
    return f"{name}:{line.line}{FUNCTION_MARK * line.stands_for_function}"


def function_name(line: Line) -> str:
    """Empty at the top level of a module, where the file's name says it all."""
    return "" if line.function in (None, "<module>", line.file) else str(line.function)


def function_beside(line: Line) -> str:
    """What goes after the line's `location`."""
    return "" if is_operator(line) else function_name(line)


def group_letters(lines: Iterable[Line]) -> dict[tuple[str, int | None], str]:
    """A letter for each device's groups of lines that cannot be told apart."""
    letters: dict[tuple[str, int | None], str] = {}
    used: Counter[str] = Counter()
    for line in lines:
        for id_, figure in line.devices.items():
            is_grouped = figure.group is not None and not figure.resolved
            if is_grouped and (id_, figure.group) not in letters:
                laps, place = divmod(used[id_], len(ascii_lowercase))
                letters[id_, figure.group] = f"({ascii_lowercase[place]}{laps or ''})"
                used[id_] += 1
    return letters


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def short_file_names(lines: Iterable[Line | Frame]) -> dict[str, str]:
    """For each file, the shortest end of its path that no other file's path ends with."""
    is_user_file = {line.file: line.is_user_code for line in lines}
    endings = {file: _endings(file) for file in is_user_file}
    uses = Counter(ending for of_file in endings.values() for ending in of_file)
    names = {}
    for file, candidates in endings.items():
        # A library's bare "utils.py" would pass for the user's own.
        needs_folder = not is_user_file[file] or file.endswith(_NAMELESS_FILES)
        unique = (ending for ending in candidates[int(needs_folder) :] if uses[ending] == 1)
        names[file] = next(unique, file)
    return names


def _endings(file: str) -> list[str]:
    """The ends of a path, shortest first. A name such as "<string>" has only itself."""
    if file.startswith("<"):
        return [file]
    parts = file.rstrip("/").split("/")
    return ["/".join(parts[start:]) for start in reversed(range(len(parts)))]
