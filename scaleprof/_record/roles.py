"""What each process of the job is: its role, and the rank that it is or belongs to."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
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


class NearestAncestor:
    """Remembers its way, so that a deep chain of processes is walked only once."""

    def __init__(self, is_wanted: Callable[["JobProcess"], bool]) -> None:
        self._is_wanted = is_wanted
        self._found: dict[JobProcess, JobProcess | None] = {}

    def of(self, process: "JobProcess") -> "JobProcess | None":
        walked = []
        while process not in self._found:
            walked.append(process)
            parent = process.parent and process.parent.entry
            if parent is None or self._is_wanted(parent):
                self._found[process] = parent
            else:
                process = parent
        self._found.update(dict.fromkeys(walked, self._found[process]))
        return self._found[process]


def identify(processes: list["JobProcess"]) -> dict["JobProcess", Identity]:
    sampled_ancestor = NearestAncestor(lambda process: bool(process.folds))
    roles = _roles(processes, sampled_ancestor)
    ranks = {each: number for call in _spawn_calls(processes) for number, each in enumerate(call)}
    ranks |= _ranks_by_variables(roles, sampled_ancestor)
    for process in processes:
        if process.identity and process.identity.rank is not None:
            ranks[process] = process.identity.rank
    # What starts ranks is none itself, whatever Slurm told it.
    starters = set(map(NearestAncestor(ranks.__contains__).of, ranks))
    ranks = {process: number for process, number in ranks.items() if process not in starters}
    owner = NearestAncestor(ranks.__contains__)
    identities = {}
    for process, role in roles.items():
        if process in ranks:
            identities[process] = Identity(RANK, ranks[process])
        else:
            owner_rank = ranks[above] if (above := owner.of(process)) else None
            identities[process] = Identity(CHILD if role == RANK else role, None, owner_rank)
    return identities


def finished_spawned_ranks(processes: list["JobProcess"]) -> Iterator["JobProcess"]:
    """Those whose numbers are final, since no other rank of their call can still show itself."""
    calls = list(_spawn_calls(processes))
    latest = {call[0].parent_pid: call for call in calls}
    for call in calls:
        parent = call[0].parent
        is_over = latest[call[0].parent_pid] is not call or (parent and parent.ended_s is not None)
        if is_over and all(process.ended_s is not None for process in call):
            yield from call


def _roles(
    processes: list["JobProcess"], sampled_ancestor: NearestAncestor
) -> dict["JobProcess", str]:
    shown: defaultdict[object, set[str]] = defaultdict(set)
    for process in processes:
        if process.role_shown and not process.identity:
            shown[_family(process)].add(process.role_shown)
    roles = {}
    for process in processes:
        role = process.identity.role if process.identity else process.role_shown
        if role in (None, CHILD) and process.ended_s is not None and process.is_barely_sampled:
            # It ended before it showed its purpose, so it is taken for what its siblings are.
            siblings = shown[_family(process)] - {CHILD, RANK}
            role = next(iter(siblings)) if len(siblings) == 1 else role
        roles[process] = role or _role_by_command(process, sampled_ancestor)
    return roles


def _family(process: "JobProcess") -> object:
    is_spawned = _program(process.command) == CHILD  # these commands differ in a descriptor
    return process.parent and process.parent.entry, is_spawned or tuple(process.command)


def _role_by_command(process: "JobProcess", sampled_ancestor: NearestAncestor) -> str:
    program = _program(process.command)
    if process.folds and program != AGENT and not sampled_ancestor.of(process):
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


def _ranks_by_variables(
    roles: dict["JobProcess", str], sampled_ancestor: NearestAncestor
) -> dict["JobProcess", int]:
    """Children inherit the variables, so the rank is the first Python process that has them."""
    ranks = {}
    for process, role in roles.items():
        given = process.given_rank
        if given is None or role == AGENT or not process.may_be_a_rank:
            continue
        elder = sampled_ancestor.of(process) if process.folds else process.parent
        if given != elder.given_rank if elder else given.world_size != 1:
            ranks[process] = given.number
    return ranks


def _spawn_calls(processes: list["JobProcess"]) -> Iterator[list["JobProcess"]]:
    """torch.multiprocessing.spawn numbers its processes in the order in which it starts them."""
    families: defaultdict[int, list[JobProcess]] = defaultdict(list)
    for process in processes:
        if process.role_shown == RANK and not process.identity:
            families[process.parent_pid or 0].append(process)
    for parent_pid, family in families.items():
        calls: list[list[JobProcess]] = []
        ended_s = -math.inf
        for process in sorted(family, key=lambda process: process.first_seen_s):
            if process.first_seen_s > ended_s:
                calls.append([])
            calls[-1].append(process)
            ended_s = max(ended_s, process.ended_s or math.inf)
        for call in calls:  # pids wrap
            yield sorted(call, key=lambda process: (process.pid - parent_pid) % _PID_LIMIT)
