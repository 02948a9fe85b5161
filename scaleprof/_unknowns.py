"""Arithmetic over figures of which some are unknown. With none known, neither is the result."""

from collections.abc import Iterable
from typing import TypeVar

_Number = TypeVar("_Number", int, float)


def total(values: Iterable[_Number | None]) -> _Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def largest(values: Iterable[_Number | None]) -> _Number | None:
    return max((value for value in values if value is not None), default=None)


def weighted_total(pairs: Iterable[tuple[float | None, float]]) -> float | None:
    return total(value * weight for value, weight in pairs if value is not None)


def weighted_mean(pairs: Iterable[tuple[float | None, float]]) -> float | None:
    known = [(value, weight) for value, weight in pairs if value is not None]
    if not known:
        return None
    if total_weight := sum(weight for _, weight in known):
        return sum(value * weight for value, weight in known) / total_weight
    return sum(value for value, _ in known) / len(known)
