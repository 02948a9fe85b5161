"""One of the profiles to join: where and when it ran, and whether it was given before."""

import dataclasses
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from scaleprof._errors import UsageError
from scaleprof._merge.stacks import Columns
from scaleprof._model import Process, Profile

_NO_RANK = -1


@dataclass(eq=False)
class Part:
    name: str
    profile: Profile
    moments: Columns
    offset_s: float = 0.0  # from the common start
    device_ids: dict[str, str] = field(default_factory=dict)  # the merged id for each of its own
    threads: list[int] = field(default_factory=list)  # and the merged index

    @property
    def end_s(self) -> float:
        return self.offset_s + (self.profile.elapsed_s or 0.0)

    @property
    def hosts(self) -> set[str]:
        named = [process.host for process in self.profile.processes]
        return set(filter(None, named + [device.host for device in self.profile.devices]))

    @property
    def traced(self) -> frozenset[tuple[str | None, int, int | None]]:
        """The processes of a trace, which are the same in each of their profiling cycles."""
        processes = self.profile.processes if self.profile.from_trace else []
        return frozenset((process.host, process.pid, process.rank) for process in processes)

    @property
    def order(self) -> tuple[int, list[str], float]:
        ranks = [each.rank for each in self.profile.processes if each.rank is not None]
        return min(ranks, default=_NO_RANK), sorted(self.hosts), self.profile.started_unix_s or 0.0


def align(parts: list[Part]) -> float | None:
    """Sets the offsets and returns the common start. A part that has no start gets that one."""
    starts = [part.profile.started_unix_s for part in parts]
    first = min((start for start in starts if start is not None), default=None)
    for part, start in zip(parts, starts, strict=True):
        part.offset_s = 0.0 if start is None or first is None else start - first
    return first


@dataclass(frozen=True)
class _Sighting:
    name: str
    rank: int | None
    start_s: float | None
    elapsed_s: float
    is_merged: bool

    def is_same_run(self, other: "_Sighting") -> bool:
        """For two with the same host and pids, which containers make common."""
        if None not in (self.rank, other.rank) and self.rank != other.rank:
            return False
        if self.start_s is None or other.start_s is None:
            return True
        if not (self.is_merged or other.is_merged):
            return abs(self.start_s - other.start_s) < 2e-6  # a saved one is rounded
        # A merged profile does not say when each of its runs began.
        ends_s = self.start_s + self.elapsed_s, other.start_s + other.elapsed_s
        return max(self.start_s, other.start_s) <= min(ends_s)


class Register:
    """Knows a run by its first process, so also in a copy, a checkpoint or a merged profile."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, list[_Sighting]] = {}

    def enter(self, name: str, profile: Profile) -> None:
        """Raises UsageError if it holds a run that was entered before."""
        runs = dict(_runs(profile))
        whole = _Sighting(name, None, profile.started_unix_s, profile.elapsed_s or 0, len(runs) > 1)
        sightings = {key: dataclasses.replace(whole, rank=rank) for key, rank in runs.items()}
        for key, sighting in sightings.items():
            for earlier in self._seen.get(key, ()):
                if sighting.is_same_run(earlier):
                    problem = f"{earlier.name} and {name} hold the same run"
                    if earlier.name == name:
                        problem = f"{name} is given twice"
                    raise UsageError(f"{problem}, which would count twice; leave one out")
        for key, sighting in sightings.items():
            self._seen.setdefault(key, []).append(sighting)


def _runs(profile: Profile) -> Iterator[tuple[Hashable, int | None]]:
    listed = {(process.host, process.pid) for process in profile.processes}
    roots: list[Process] = [
        process for process in profile.processes if (process.host, process.parent_pid) not in listed
    ]
    for process in roots or profile.processes:
        yield (process.host, process.pid, process.parent_pid), process.rank
    if not profile.processes:  # from `monitor`
        for device in profile.devices:
            yield (device.host, device.uuid or device.id.rpartition("/")[2]), None
        if not profile.devices:
            yield tuple(profile.command), None
