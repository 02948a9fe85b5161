"""Follows lines where the whole source is not known, by the shape of each function's samples.

Edits above a function shift all of its lines alike, so the shift that lays most of the old
lines on new ones of like cost is taken for the true one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from scaleprof._activity import LineKey
from scaleprof._diff.files import File
from scaleprof._model import Line

_LINES_THAT_PROPOSE = 6  # the costliest of a function, on each side
_LEAST_LIKENESS_AFTER_AN_EDIT = 0.5
_MOST_EDITS = 4
_BONUS_FOR_THE_EXPECTED_SHIFT = 1.0  # the most that one line can score

_Lines = dict[int, Line]
_Functions = dict[tuple[str, str | None], _Lines]  # by file and name


def follow_shapes(
    old: Iterable[File], new: Iterable[File], files: dict[str, str]
) -> Iterator[tuple[LineKey, LineKey]]:
    """Yields old and new places. `files` pairs paths."""
    before, after = _functions(old), _functions(new)
    shifts: dict[tuple[str, str], int] = {}  # that of the function above
    for function, other in _pair_functions(before, after, files).items():
        paths = function[0], other[0]
        numbers = _aligned(before[function], after[other], shifts.get(paths, 0), _MOST_EDITS)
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


def _aligned(old: _Lines, new: _Lines, expected: int, edits: int) -> dict[int, int]:
    """From old number to new. Lines above and below those that fit may have another shift."""
    if not old or not new or not edits:
        return {}
    least = 0.0 if edits == _MOST_EDITS else _LEAST_LIKENESS_AFTER_AN_EDIT

    def fitting(shift: int) -> dict[int, float]:
        scores = ((n, _likeness(old[n], new[n + shift])) for n in old if n + shift in new)
        return {n: score for n, score in scores if score > (0 if shift == expected else least)}

    def merit(shift: int) -> tuple[float, int]:
        scores = fitting(shift).values()
        bonus = _BONUS_FOR_THE_EXPECTED_SHIFT if scores and shift == expected else 0.0
        return len(scores) + sum(scores) + bonus, -abs(shift - expected)

    proposed = {after - before for before in _costliest(old) for after in _costliest(new)}
    is_plain = len(old) == len(new) == len(fitting(expected))
    shift = expected if is_plain else max(sorted(proposed | {expected}), key=merit)
    pairs = {number: number + shift for number in fitting(shift)}
    if not pairs:
        return {}
    first, last = min(pairs), max(pairs)
    above = _between(old, None, first), _between(new, None, first + shift)
    below = _between(old, last, None), _between(new, last + shift, None)
    return pairs | _aligned(*above, shift, edits - 1) | _aligned(*below, shift, edits - 1)


def _between(lines: _Lines, low: int | None, high: int | None) -> _Lines:
    return {
        number: line
        for number, line in lines.items()
        if (low is None or number > low) and (high is None or number < high)
    }


def _costliest(lines: _Lines) -> list[int]:
    return sorted(lines, key=lambda number: -lines[number].ranked_s)[:_LINES_THAT_PROPOSE]


def _likeness(old: Line, new: Line) -> float:
    """Above 0 for all lines that could be the same, and at most 1."""
    if old.source and new.source:
        return float(old.source.strip() == new.source.strip())
    shared_s = min(old.cpu_s, new.cpu_s) + min(old.wait_s, new.wait_s)
    return (shared_s + 1e-6) / (max(old.cpu_s, new.cpu_s) + max(old.wait_s, new.wait_s) + 1e-6)
