"""Pairs files or functions whose names do not tell, by the rows of text that they share."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

_LEAST_SHARED = 0.5  # of the longer one's rows
_MOST_HOLDERS = 20  # a row that more have tells nothing, and would make the search quadratic


def pair_by_content(old: Mapping[Key, set[str]], new: Mapping[Key, set[str]]) -> dict[Key, Key]:
    """From old to new, one to one, the most alike first."""
    holders = defaultdict(list)
    for key, rows in new.items():
        for row in rows:
            holders[row].append(key)
    places = {key: place for place, key in enumerate(new)}
    candidates = []
    for key, rows in old.items():
        telling = (holders[row] for row in rows if len(holders.get(row, ())) <= _MOST_HOLDERS)
        for other in {other for keys in telling for other in keys}:
            likeness = len(rows & new[other]) / max(len(rows), len(new[other]))
            if likeness >= _LEAST_SHARED:
                candidates.append((likeness, key, other))
    candidates.sort(key=lambda each: (-each[0], places[each[2]]))
    pairs: dict[Key, Key] = {}
    taken = set()
    for _, key, other in candidates:
        if key not in pairs and other not in taken:
            pairs[key] = other
            taken.add(other)
    return pairs
