"""Follows lines where the whole source is not known, by the shape of each function's samples.

An edit shifts all the lines below it alike, so the shifts that lay most of the old lines on new
ones of like cost are taken for the true ones.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._diff.files import File
from scaleprof._model import Line

_LINES_THAT_PROPOSE = 3  # the costliest of a function, on each side
# Against the 0.5 to 3 that a pair of lines scores.
_COST_OF_AN_EDIT_ABOVE = 0.4
_COST_OF_AN_EDIT_INSIDE = 1.3

_SCORE = attrgetter("score")
_Lines = dict[int, Line]
_Functions = dict[tuple[str, str | None], _Lines]  # by file and name


class _Link(NamedTuple):
    old: int
    new: int
    before: "_Link | None"


class _Path(NamedTuple):
    score: float
    last: _Link | None

    def ends_above(self, number: int) -> bool:
        """Lines keep their order."""
        return self.last is None or self.last.new < number


def follow_shapes(
    old: Iterable[File], new: Iterable[File], files: dict[str, str]
) -> Iterator[tuple[LineKey, LineKey]]:
    """Yields old and new places. `files` pairs paths."""
    before, after = _functions(old), _functions(new)
    shifts: dict[tuple[str, str], int] = {}  # that of the function above
    for function, other in _pair_functions(before, after, files).items():
        paths = function[0], other[0]
        numbers = _aligned(before[function], after[other], shifts.get(paths, 0))
        for number, moved in sorted(numbers.items()):
            shifts[paths] = moved - number
            yield (paths[0], number), (paths[1], moved)


def _functions(files: Iterable[File]) -> _Functions:
    functions: _Functions = defaultdict(dict)
    for file in files:
        for number, line in sorted(file.lines.items()):
            functions[file.path, line.function][number] = line
    return dict(functions)


def _pair_functions(
    old: _Functions, new: _Functions, files: dict[str, str]
) -> dict[tuple[str, str | None], tuple[str, str | None]]:
    """By name in the same file, and then in any file of the user's if the name is left once."""
    namesakes = ((function, (files.get(function[0], ""), function[1])) for function in old)
    pairs = {function: other for function, other in namesakes if other in new}
    left, right = _only_ones(old, set(pairs)), _only_ones(new, set(pairs.values()))
    return pairs | {(left[name], name): (right[name], name) for name in left if name in right}


def _only_ones(functions: _Functions, taken: set[tuple[str, str | None]]) -> dict[str, str]:
    """The file of each function whose name no other has."""
    paths = defaultdict(list)
    for (path, name), lines in functions.items():
        is_named = name and name.rpartition(".")[2].isidentifier()
        if is_named and (path, name) not in taken and next(iter(lines.values())).is_user_code:
            paths[str(name)].append(path)
    return {name: files[0] for name, files in paths.items() if len(files) == 1}


def _aligned(old: _Lines, new: _Lines, expected: int) -> dict[int, int]:
    """From old number to new, by the shifts that fit best with the fewest edits between them."""
    if len(old) == len(new) and all(_fit(old[n], new.get(n + expected), 1.0) for n in old):
        return {number: number + expected for number in old}
    proposed = {after - before for before in _costliest(old) for after in _costliest(new)}
    proposed |= {expected, min(new) - min(old), max(new) - max(old)}
    whole_s = sum(line.ranked_s for lines in (old, new) for line in lines.values()) or 1.0
    # For each shift, the best way to reach the current line with it.
    paths = {
        shift: _Path(0.0 if shift == expected else -_COST_OF_AN_EDIT_ABOVE, None)
        for shift in sorted(proposed, key=lambda shift: (abs(shift - expected), shift))
    }
    for number, line in old.items():
        best = max(paths.values(), key=_SCORE)
        edited = _Path(best.score - _COST_OF_AN_EDIT_INSIDE, best.last)
        for shift, path in paths.items():
            moved = number + shift
            if moved in new and (fit := _fit(line, new[moved], whole_s)):
                way = edited if edited.score > path.score and edited.ends_above(moved) else path
                paths[shift] = _Path(way.score + fit, _Link(number, moved, way.last))
    pairs = {}
    link = max(paths.values(), key=_SCORE).last
    while link:
        pairs[link.old], link = link.new, link.before
    return pairs


def _costliest(lines: _Lines) -> list[int]:
    return sorted(lines, key=lambda number: -lines[number].ranked_s)[:_LINES_THAT_PROPOSE]


def _fit(old: Line, new: Line | None, whole_s: float) -> float:
    """0 for lines that cannot be the same. Like costs count, and the more the larger they are."""
    if new is None:
        return 0.0
    if old.source and new.source:
        return 2.0 if old.source.strip() == new.source.strip() else 0.0
    old_s, new_s = old.cpu_s, new.cpu_s
    shared_s = min(old_s, new_s) + min(old.wait_s, new.wait_s)
    likeness = (shared_s + 1e-6) / (max(old_s, new_s) + max(old.wait_s, new.wait_s) + 1e-6)
    return 0.5 + likeness + min(1.5, 3 * shared_s / whole_s)
