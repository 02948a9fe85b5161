"""Warnings about devices: one for each trouble, however many devices it strikes at once."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

SAME_MOMENT_S = 3.0


@dataclass(slots=True)
class _Trouble:
    time_s: float
    what: str
    consequence: str
    device_ids: list[str]


class Notices:
    def __init__(self, started_s: float) -> None:
        self._started_s = started_s
        self._troubles: list[_Trouble] = []
        self._told: set[tuple[str, str]] = set()

    def add(self, device_id: str, kind: str, time_s: float, what: str, consequence: str) -> None:
        """Notes a device's first trouble of a kind, as "<device> <what> at <time><consequence>"."""
        if (device_id, kind) in self._told:
            return
        self._told.add((device_id, kind))
        for trouble in self._troubles:
            is_alike = trouble.what == what and trouble.consequence == consequence
            if is_alike and abs(trouble.time_s - time_s) < SAME_MOMENT_S:
                trouble.device_ids.append(device_id)
                return
        self._troubles.append(_Trouble(time_s, what, consequence, [device_id]))

    def warnings(self) -> list[str]:
        return [
            f"{subject_and_verb(each.device_ids, each.what)} at "
            f"{each.time_s - self._started_s:.1f} s{each.consequence}."
            for each in self._troubles
        ]


def subject_and_verb(device_ids: list[str], what: str) -> str:
    if len(device_ids) > 1 and what.startswith("was "):
        what = "were" + what.removeprefix("was")
    return f"{compact_ids(device_ids)} {what}"


def compact_ids(device_ids: Iterable[str]) -> str:
    """As in "neuron:0 to neuron:127, nvidia:1"."""
    split_ids = (device_id.rpartition(":") for device_id in device_ids)
    numbered = sorted((vendor, int(number)) for vendor, _, number in split_ids)
    parts = []
    for _, group in groupby(enumerate(numbered), lambda item: (item[1][0], item[1][1] - item[0])):
        run = [f"{vendor}:{number}" for _, (vendor, number) in group]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return ", ".join(parts)
