"""Merges the entries of processes that came and went, so that their number has a limit."""

import re
from collections import defaultdict
from typing import TYPE_CHECKING

from scaleprof._landmarks import OTHER, RANK
from scaleprof._record.roles import Identity, NearestAncestor, finished_spawned_ranks, identify

if TYPE_CHECKING:
    from scaleprof._record.processes import JobProcess

# Against the job's age, so that a longer run lists no more processes than a short one.
_LONG_LIFE_SHARE = 0.25
_MOST_OF_ONE_KIND = 8
_MOST_ENTRIES = 32  # and two more for each process that the job has run side by side
# A kind that keeps coming needs time to add up, however brief each of its processes is.
_LATEST_KINDS = 8

_Kind = list["JobProcess"]


def merge_short_lives(
    processes: list["JobProcess"], job_age_s: float, width: int
) -> list["JobProcess"]:
    """Returns the entries that are left, in their order. Of those merged, the first stays."""
    while True:
        identities = identify(processes)
        for process in finished_spawned_ranks(processes):
            process.identity = identities[process]
        short = [each for each in processes[1:] if _is_short(each, job_age_s)]
        kinds = _kinds(short, identities)
        crowds = [each for each in kinds if len(each) > 1 and _count(each) > _MOST_OF_ONE_KIND]
        if not crowds:
            break
        for first, *others in crowds:
            for other in others:
                first.absorb(other)
        processes = _listed(processes)  # their children are siblings now

    rare = _rare(kinds, _MOST_ENTRIES + 2 * width)
    if _merge_unlike([each for each in short if each in rare or _is_mixed(each)], set(short)):
        # The processes that they have their variables from, or pass them to, may be gone now.
        for process, identity in identities.items():
            process.may_be_a_rank = identity.rank is not None
    return _listed(processes)


def _listed(processes: list["JobProcess"]) -> list["JobProcess"]:
    return [process for process in processes if not process.merged_into]


def _count(kind: _Kind) -> int:
    return sum(process.count for process in kind)


def _is_mixed(process: "JobProcess") -> bool:
    return process.identity is not None and process.identity.role == OTHER


def _is_short(process: "JobProcess", job_age_s: float) -> bool:
    # A spawned rank is numbered by its place among the others.
    if process.ended_s is None or (process.role_shown == RANK and not process.identity):
        return False
    life_s = process.ended_s - process.first_seen_s
    return process.count > 1 or life_s < _LONG_LIFE_SHARE * job_age_s


def _coverage(process: "JobProcess") -> object:
    """What the warnings go by, so that they stay true of a shared entry."""
    return bool(process.folds), process.is_unsampled_python, process.trouble


def _kinds(short: list["JobProcess"], identities: dict["JobProcess", Identity]) -> list[_Kind]:
    """Siblings that are alike, and those like them further down a chain of short lives."""
    kinds: defaultdict[object, _Kind] = defaultdict(list)
    in_chain: dict[JobProcess | None, dict[object, object]] = {}  # the kinds down to each process
    for process in short:
        if not _is_mixed(process):
            role, rank, owner_rank = identities[process]
            likeness = re.sub(r"\d+", "N", role), rank, owner_rank, _coverage(process)
            parent = process.parent and process.parent.entry
            in_chain[process] = {likeness: (likeness, parent)} | in_chain.get(parent, {})
            kinds[in_chain[process][likeness]].append(process)
    return list(kinds.values())


def _rare(kinds: list[_Kind], most_entries: int) -> set["JobProcess"]:
    """Those for which there is no room, after the kinds that took the most CPU time."""
    kinds = sorted(kinds, key=lambda kind: max(each.ended_s or 0.0 for each in kind))
    kinds = kinds[:-_LATEST_KINDS]
    kinds.sort(key=lambda kind: -sum(each.cpu_s or 0.0 for each in kind))
    rare = set()
    for kind in kinds:
        most_entries -= len(kind)
        if most_entries < 0:
            rare.update(kind)
    return rare


def _merge_unlike(processes: list["JobProcess"], short: set["JobProcess"]) -> bool:
    """Into one entry for each lasting process above them. Returns whether any were merged."""
    lasting_ancestor = NearestAncestor(lambda process: process not in short)
    groups: defaultdict[tuple[JobProcess | None, object], _Kind] = defaultdict(list)
    for process in processes:
        groups[lasting_ancestor.of(process), _coverage(process)].append(process)
    for (ancestor, _), (first, *others) in groups.items():
        for other in others:
            first.absorb(other)
        if others:
            first.identity, first.given_rank = Identity(OTHER), None
            if ancestor:
                first.parent, first.parent_pid = ancestor, ancestor.pid
    return len(groups) < len(processes)
