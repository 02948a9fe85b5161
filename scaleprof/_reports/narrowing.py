"""`--process`: the part of a profile that some of its processes make up."""

import re
from dataclasses import dataclass, field, fields, replace

from scaleprof._errors import UsageError
from scaleprof._job import Job, process_name, ranks_name, role_of
from scaleprof._model import Cost, Finding, Line, Process, Profile

_MOST_LISTED = 8


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class _Narrowed(Profile):
    other_lines: list[Line] = field(default_factory=list)


def lines_of_other_processes(profile: Profile) -> list[Line]:
    """Those with device figures that `narrowed` has left out, without their source."""
    return profile.other_lines if isinstance(profile, _Narrowed) else []


def narrowed(profile: Profile) -> Profile:
    """By `profile.focus`. Raises UsageError for a choice that names no process.

    Devices and their kernels stay the whole job's.
    """
    if not profile.focus:
        return profile
    chosen = sorted({index for word in profile.focus for index in _choose(profile.processes, word)})
    job = Job(profile)
    threads = [thread for process in chosen for thread in job.threads_of[process]]
    process_numbers = {old: new for new, old in enumerate(chosen)}
    thread_numbers = {old: new for new, old in enumerate(threads)}
    processes = [profile.processes[index] for index in chosen]

    costs = job.by_line(threads)
    lines = [
        _with_cost(line, costs[line.file, line.line])
        for line in profile.lines
        if (line.file, line.line) in costs
    ]
    known_s = [process.cpu_s for process in processes if process.cpu_s is not None]
    attributed_s = sum(line.cpu_s for line in lines)
    cpu_s = max(sum(known_s), attributed_s) if known_s or lines else None
    return replace(
        _Narrowed(**{each.name: getattr(profile, each.name) for each in fields(Profile)}),
        other_lines=[
            replace(line, source=None)
            for line in profile.lines
            if line.devices and (line.file, line.line) not in costs
        ],
        cpu_s=cpu_s,
        unattributed_cpu_s=None if cpu_s is None else cpu_s - attributed_s,
        peak_memory_bytes=_peak(profile, processes, profile.peak_memory_bytes, "peak_rss_bytes"),
        peak_private_bytes=_peak(
            profile, processes, profile.peak_private_bytes, "peak_private_bytes"
        ),
        findings=_concerning(profile.findings, job, threads),
        lines=sorted(lines, key=lambda line: -line.ranked_s),
        processes=processes,
        threads=[
            replace(thread, process=process_numbers[thread.process])
            for thread in (profile.threads[index] for index in threads)
        ],
        stack_costs=[
            replace(cost, thread=thread_numbers[thread])
            for thread in threads
            for cost in job.costs_of[thread]
        ],
        moments=[
            replace(moment, thread=thread_numbers[moment.thread])
            for moment in profile.moments
            if moment.thread in thread_numbers
        ],
        steps=[
            replace(step, process=process_numbers[step.process])
            for step in profile.steps
            if step.process in process_numbers
        ],
    )


def _peak(profile: Profile, chosen: list[Process], of_job: int | None, name: str) -> int | None:
    """Peaks do not add up: they come at different times, and processes share pages."""
    if len(chosen) == len(profile.processes):
        return of_job
    is_single = sum(process.count for process in chosen) == 1
    return getattr(chosen[0], name) if is_single else None


def _with_cost(line: Line, cost: Cost) -> Line:
    part = replace(line, **{name: getattr(cost, name) for name in Cost.__annotations__})
    # Only the line tells holding nothing from holding what `--memory` cannot follow.
    is_known = line.memory_at_peak_bytes is not None
    part.memory_at_peak_bytes = (cost.memory_at_peak_bytes or 0) if is_known else None
    return part


def _concerning(findings: list[Finding], job: Job, threads: list[int]) -> list[Finding]:
    """Those whose line or cause the threads have run, directly or through a call."""
    stacks = {job.user_stacks[cost.stack] for each in threads for cost in job.costs_of[each]}
    frames = (frame for stack in stacks if stack is not None for frame in job.user_frames(stack))
    places = {(frame.file, frame.line) for frame in frames} | job.by_line(threads).keys()
    return [
        each
        for each in findings
        if each.file is None
        or (each.file, each.line) in places
        or (each.cause and (each.cause.file, each.cause.line) in places)
    ]


def _choose(processes: list[Process], word: str) -> list[int]:
    def having(*names: str) -> list[int]:
        wanted = {_plain(name) for name in names}
        return [index for index, process in enumerate(processes) if wanted & _names(process)]

    bare = word.strip()
    found = having(word) or (
        having(f"rank {bare}") or having(f"pid {bare}") if bare.isdigit() else []
    )
    if not found:
        raise UsageError(f"--process {word!r} names no process of this job; {_choices(processes)}")
    return found


def _names(process: Process) -> set[str]:
    role = role_of(process)
    names = {role, role.removesuffix(" worker"), process_name([process]), f"pid {process.pid}"}
    if process.owner_rank is not None:  # a rank comes with its own workers
        names.add(f"rank {process.owner_rank}")
    return {_plain(name) for name in names}


def _plain(name: str) -> str:
    """Without regard to case, spacing or a plural."""
    return re.sub(r"[\s_:=-]|(?<=worker)s$|(?<=rank)s$|(?<=process)es$", "", name.casefold())


def _choices(processes: list[Process]) -> str:
    if not processes:
        return "it lists none"
    roles = dict.fromkeys(role_of(process) for process in processes if process.rank is None)
    kinds = [f"a role ({_listed([repr(role) for role in roles])})"] if roles else []
    if ranks := [process.rank for process in processes if process.rank is not None]:
        kinds.append(f"a rank's number ({ranks_name(ranks)})")
    kinds.append(f"a pid ({_listed([str(process.pid) for process in processes])})")
    return f"give {' or '.join(kinds)}"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
