"""The values of a trace that cannot be right, told as a few examples of each kind and a count."""

from collections import Counter, defaultdict
from typing import Any

_MOST_NAMED = 3
_LONGEST_TEXT = 120


class Faults:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: defaultdict[str, list[str]] = defaultdict(list)

    def note(self, what: str, event: dict[str, Any], value: object) -> None:
        """`what` goes on from "Left out"."""
        self._counts[what] += 1
        if self._counts[what] <= _MOST_NAMED:
            name, ts = shortened(event.get("name")), shortened(event.get("ts"))
            self._examples[what].append(f"{name} at ts {ts} has {shortened(value)}")

    def warnings(self) -> list[str]:
        texts = []
        for what, count in self._counts.items():
            more = [f"and {count - _MOST_NAMED} more, {count} in all"] * (count > _MOST_NAMED)
            texts.append(f"Left out {what}: {'; '.join(self._examples[what] + more)}.")
        return texts


def shortened(value: object) -> str:
    text = "null" if value is None else str(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
