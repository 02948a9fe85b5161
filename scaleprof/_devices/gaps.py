"""The stretches in which a device was not read, and the warnings that name them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from scaleprof._devices.backend import GAP
from scaleprof._devices.notices import SAME_MOMENT_S, subject_and_verb
from scaleprof._model import Gap

MOST_LISTED = 32
_MOST_CAUSES = 4  # each has a warning, and a tool's last words can differ every time


class Cause(NamedTuple):
    """Its warning reads "<device> <what> at <time><aside>"."""

    reason: str  # as a clause
    what: str | None  # None where another warning tells of it
    aside: str = ""


LATE = Cause("the driver had not answered yet", None)
SILENCE = Cause("the device did not answer", "stopped answering")
PAUSE = Cause(
    "scaleprof was suspended or held up",
    "was not read",
    ", while scaleprof was suspended or held up",
)
_OTHER_CAUSES = Cause("", "was lost", " (for further reasons)")


def loss(reason: str) -> Cause:
    return Cause(reason or "the device was lost", "was lost", f" ({reason})" if reason else "")


class _Stretch(NamedTuple):
    start_s: float
    end_s: float
    cause: Cause


@dataclass(slots=True)
class _Tally:
    """The gaps of one cause."""

    start_s: float  # of the first
    end_s: float  # of the first; infinite while it lasts
    later_count: int = 0
    later_s: float = 0.0


class GapLog:
    def __init__(self, started_s: float) -> None:
        self._started_s = started_s
        self._open: _Stretch | None = None
        self._longest: list[_Stretch] = []
        self._unlisted_s = 0.0
        self._tallies: dict[Cause, _Tally] = {}

    @property
    def open_cause(self) -> Cause | None:
        return self._open.cause if self._open else None

    def begin(self, start_s: float, cause: Cause) -> None:
        """A gap keeps its first cause."""
        self._open = self._open or _Stretch(start_s, math.inf, cause)

    def end(self, end_s: float) -> None:
        if self._open:
            gap, self._open = self._open._replace(end_s=end_s), None
            _count(self._tallies, gap, end_s)
            self._longest.append(gap)
            if len(self._longest) >= MOST_LISTED:  # one place is for a gap that still lasts
                shortest = min(self._longest, key=lambda each: each.end_s - each.start_s)
                self._longest.remove(shortest)
                self._unlisted_s += shortest.end_s - shortest.start_s

    def figures(self, until_s: float) -> tuple[list[Gap], float]:
        """The listed gaps, and the time in all."""
        gaps = [
            Gap(
                start_s=start_s - self._started_s,
                end_s=min(end_s, until_s) - self._started_s,
                cause=cause.reason,
            )
            for start_s, end_s, cause in filter(None, [*self._longest, self._open])
            if start_s < min(end_s, until_s)
        ]
        return gaps, self._unlisted_s + sum(gap.end_s - gap.start_s for gap in gaps)

    def tallies(self, until_s: float) -> dict[Cause, _Tally]:
        tallies = {cause: replace(tally) for cause, tally in self._tallies.items()}
        if self._open:
            _count(tallies, self._open, until_s)
        return tallies


def _count(tallies: dict[Cause, _Tally], gap: _Stretch, until_s: float) -> None:
    cause = gap.cause if gap.cause in tallies or len(tallies) < _MOST_CAUSES else _OTHER_CAUSES
    if tally := tallies.get(cause):
        tally.later_count += 1
        tally.later_s += max(0.0, until_s - gap.start_s)
    else:
        tallies[cause] = _Tally(gap.start_s, gap.end_s)


def gap_warnings(logs: Mapping[str, GapLog], started_s: float, until_s: float) -> list[str]:
    """One for each cause. Devices whose gaps begin and end together share it."""
    groups: list[tuple[Cause, _Tally, list[str]]] = []
    for device_id, log in logs.items():
        for cause, tally in log.tallies(until_s).items():
            for known, joint, device_ids in groups:
                if known == cause and _are_alike(joint, tally):
                    joint.start_s = min(joint.start_s, tally.start_s)
                    joint.end_s = max(joint.end_s, tally.end_s)
                    device_ids.append(device_id)
                    break
            else:
                groups.append((cause, tally, [device_id]))
    warnings = []
    for cause, tally, device_ids in sorted(groups, key=lambda group: group[1].start_s):
        if cause.what:
            start_s = min(tally.start_s, until_s) - started_s
            end = "the end" if tally.end_s >= until_s else f"{tally.end_s - started_s:.1f} s"
            later = f", and {tally.later_count:,} more like it, of {tally.later_s:.1f} s in all"
            warnings.append(
                f"{subject_and_verb(device_ids, cause.what)} at {start_s:.1f} s{cause.aside}"
                f"{GAP} until {end}{later * bool(tally.later_count)}."
            )
    return warnings


def _are_alike(one: _Tally, other: _Tally) -> bool:
    return one.later_count == other.later_count and all(
        math.isclose(*times_s, abs_tol=SAME_MOMENT_S)
        for times_s in ((one.start_s, other.start_s), (one.end_s, other.end_s))
    )
