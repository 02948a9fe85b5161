"""What each process of the job is: its role, and the rank that it is or belongs to."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from scaleprof._landmarks import AGENT, CHILD, FORK_SERVER, MAIN, RANK, RESOURCE_TRACKER
from scaleprof._record import python_command

if TYPE_CHECKING:
    from scaleprof._record.processes import JobProcess

_PID_LIMIT = 1 << 22
_AGENT_PROGRAMS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_ROLES_BY_CODE = {
    "from multiprocessing.resource_tracker ": RESOURCE_TRACKER,
    "from multiprocessing.spawn ": CHILD,
    "from multiprocessing.forkserver ": FORK_SERVER,
}


class Identity(NamedTuple):
    role: str
    rank: int | None = None
    owner_rank: int | None = None


def identify(processes: list["JobProcess"]) -> dict["JobProcess", Identity]:
    """Parents must come before their children."""
    roles = _roles(processes)
    ranks = _spawned_ranks(roles) | _ranks_by_variables(roles)
    for process in list(ranks):  # what starts ranks is none itself, whatever Slurm told it
        for ancestor in _ancestors(process):
            ranks.pop(ancestor, None)
    identities = {}
    for process, role in roles.items():
        if process in ranks:
            identities[process] = Identity(RANK, ranks[process])
        else:
            owner = next((ranks[each] for each in _ancestors(process) if each in ranks), None)
            identities[process] = Identity(CHILD if role == RANK else role, None, owner)
    return identities


def _ancestors(process: "JobProcess") -> Iterator["JobProcess"]:
    seen = {process}  # merging can make a process its own ancestor
    while process.parent and (process := process.parent.entry) not in seen:
        seen.add(process)
        yield process


def _sampled_ancestor(process: "JobProcess") -> "JobProcess | None":
    return next((ancestor for ancestor in _ancestors(process) if ancestor.folds), None)


def _roles(processes: list["JobProcess"]) -> dict["JobProcess", str]:
    shown: defaultdict[object, set[str]] = defaultdict(set)
    for process in processes:
        if process.role_shown:
            shown[_family(process)].add(process.role_shown)
    roles = {}
    for process in processes:
        role = process.role_shown
        if role in (None, CHILD) and process.ended_s is not None and process.is_barely_sampled:
            # It ended before it showed its purpose, so it is taken for what its siblings are.
            siblings = shown[_family(process)] - {CHILD, RANK}
            role = next(iter(siblings)) if len(siblings) == 1 else role
        roles[process] = role or _role_by_command(process)
    return roles


def _family(process: "JobProcess") -> object:
    is_spawned = _program(process.command) == CHILD  # these commands differ in a descriptor
    return process.parent and process.parent.entry, is_spawned or tuple(process.command)


def _role_by_command(process: "JobProcess") -> str:
    program = _program(process.command)
    if process.folds and program != AGENT and not _sampled_ancestor(process):
        return MAIN
    is_fork = process.parent is not None and process.command == process.parent.command
    return CHILD if is_fork and process.folds else program


def _program(command: list[str]) -> str:
    """The name of the executable or, if that is Python, of what it runs."""
    name = os.path.basename(command[0]) if command else ""
    if name.startswith(("python", "pypy")):
        target = python_command.parse(command)
        if target.code is not None:
            code = target.code.removeprefix("import sys; ")
            known = (role for start, role in _ROLES_BY_CODE.items() if code.startswith(start))
            return next(known, "python -c")
        name = target.module or os.path.basename((target.script or name).rstrip("/"))
    return AGENT if name in _AGENT_PROGRAMS else name or "unknown program"


def _ranks_by_variables(roles: dict["JobProcess", str]) -> dict["JobProcess", int]:
    """Children inherit the variables, so the rank is the first Python process that has them."""
    ranks = {}
    for process, role in roles.items():
        given = process.given_rank
        if given is None or role == AGENT:
            continue
        elder = _sampled_ancestor(process) if process.folds else process.parent
        if given != elder.given_rank if elder else given.world_size != 1:
            ranks[process] = given.number
    return ranks


def _spawned_ranks(roles: dict["JobProcess", str]) -> dict["JobProcess", int]:
    """torch.multiprocessing.spawn numbers its processes in the order in which it starts them."""
    families: defaultdict[int, list[JobProcess]] = defaultdict(list)
    for process, role in roles.items():
        if role == RANK:
            families[process.parent_pid or 0].append(process)
    ranks = {}
    for parent_pid, family in families.items():
        family.sort(key=lambda process: (process.pid - parent_pid) % _PID_LIMIT)  # pids wrap
        number, ended_s = 0, float("inf")
        for process in family:
            if process.first_seen_s > ended_s:  # a later call of spawn
                number = 0
            own_end_s = process.ended_s or float("inf")
            ended_s = max(ended_s, own_end_s) if number else own_end_s
            ranks[process] = number
            number += 1
    return ranks
