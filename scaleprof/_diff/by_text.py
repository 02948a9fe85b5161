"""Follows lines from one version of the source to the next, function by function."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._diff.likeness import pair_by_content

_DEFINITION = re.compile(r"(?:async\s+def|def|class)\s+(\w+)")
_LARGEST_COMPARISON = 250_000  # pairs of rows, since difflib is quadratic or worse
_LARGEST_EDIT = 100  # likewise
_LONGEST_COMPARED = 200
_LEAST_LIKENESS = 0.6


class _Row(NamedTuple):
    place: LineKey
    text: str


_Scopes = dict[tuple[str, str], list[_Row]]  # by file and qualified name


def follow_text(
    old: dict[str, str], new: dict[str, str], files: dict[str, str]
) -> Iterator[tuple[LineKey, LineKey]]:
    """Yields old and new places. `old` and `new` are whole texts by path; `files` pairs paths."""
    before, after = _scopes(old), _scopes(new)
    for scope, other in _pair_scopes(before, after, files).items():
        for left, right in _aligned(before[scope], after[other]):
            yield left.place, right.place


def _scopes(texts: dict[str, str]) -> _Scopes:
    """By indentation, which unlike a parser works for every version of the language."""
    scopes = defaultdict(list)
    for path, text in texts.items():
        around = [(-1, "")]
        for number, row in enumerate(text.split("\n"), 1):
            if not (code := row.strip()):
                continue
            indent = len(row) - len(row.lstrip())
            while indent <= around[-1][0] and code[0] not in "#)":
                around.pop()
            if definition := _DEFINITION.match(code):
                around.append((indent, f"{around[-1][1]}.{definition[1]}"))
            scopes[path, around[-1][1]].append(_Row((path, number), code))
    return dict(scopes)


def _pair_scopes(
    old: _Scopes, new: _Scopes, files: dict[str, str]
) -> dict[tuple[str, str], tuple[str, str]]:
    """By name in the same file; the rest were renamed or moved, perhaps with edits."""
    namesakes = ((scope, (files.get(scope[0], ""), scope[1])) for scope in old)
    pairs = {scope: other for scope, other in namesakes if other in new}
    taken = set(pairs.values())
    return pairs | pair_by_content(
        {scope: {row.text for row in rows} for scope, rows in old.items() if scope not in pairs},
        {scope: {row.text for row in rows} for scope, rows in new.items() if scope not in taken},
    )


def _aligned(old: list[_Row], new: list[_Row]) -> Iterator[tuple[_Row, _Row]]:
    left, right = [row.text for row in old], [row.text for row in new]
    if left == right:
        yield from zip(old, new, strict=True)
    elif len(old) * len(new) > _LARGEST_COMPARISON and min(len(old), len(new)) > 1:
        old_cut, new_cut = _middle(left, right)
        yield from _aligned(old[:old_cut], new[:new_cut])
        yield from _aligned(old[old_cut:], new[new_cut:])
    else:
        pairs: dict[_Row, _Row] = {}
        edits = []
        for kind, *ends in SequenceMatcher(None, left, right, autojunk=False).get_opcodes():
            block = old[ends[0] : ends[1]], new[ends[2] : ends[3]]
            if kind == "equal":
                pairs.update(zip(*block, strict=True))
            else:
                edits.append(block)
        pairs |= _reordered(edits)
        taken = set(pairs.values())
        for before, after in edits:
            before = [row for row in before if row not in pairs and row.text[0] != "#"]
            after = [row for row in after if row not in taken and row.text[0] != "#"]
            pairs |= _edited(before, after)
        yield from pairs.items()


def _middle(old: list[str], new: list[str]) -> tuple[int, int]:
    """Where to cut both: at a row near the middle that each has once."""
    counts = Counter(old), Counter(new)
    middle = len(old) // 2
    for index in sorted(range(middle // 2, middle * 3 // 2), key=lambda each: abs(each - middle)):
        if index and counts[0][old[index]] == counts[1][old[index]] == 1:
            return index, new.index(old[index])
    return middle, len(new) // 2


def _reordered(edits: list[tuple[list[_Row], list[_Row]]]) -> dict[_Row, _Row]:
    """Rows that went from one place in the function to another, as out of a loop."""
    added = defaultdict(list)
    for _, after in edits:
        for row in after:
            added[row.text].append(row)
    return {row: added[row.text].pop(0) for before, _ in edits for row in before if added[row.text]}


def _edited(old: list[_Row], new: list[_Row]) -> dict[_Row, _Row]:
    """Rows that took each other's place: the most alike, and the rest in order if as many."""
    pairs: dict[_Row, _Row] = {}
    if 1 < len(old) * len(new) <= _LARGEST_EDIT:
        scored = ((_likeness(left, right), left, right) for left in old for right in new)
        for likeness, left, right in sorted(scored, key=lambda each: -each[0]):
            if likeness >= _LEAST_LIKENESS and left not in pairs and right not in pairs.values():
                pairs[left] = right
    olds = [row for row in old if row not in pairs]
    news = [row for row in new if row not in pairs.values()]
    return pairs | dict(zip(olds, news, strict=True)) if len(olds) == len(news) else pairs


def _likeness(old: _Row, new: _Row) -> float:
    left, right = (re.findall(r"\w+|\S", row.text[:_LONGEST_COMPARED]) for row in (old, new))
    return SequenceMatcher(None, left, right).ratio()
