"""Lists the processes and threads of all parts, and points what refers to them at that list."""

from collections.abc import Hashable

from scaleprof._merge.parts import Part
from scaleprof._model import Profile, StackCost
from scaleprof._unknowns import total


def join_processes(merged: Profile, parts: list[Part]) -> None:
    """A process that was traced in several cycles is listed once."""
    traced: dict[Hashable, int] = {}
    for part in parts:
        processes = _add_processes(merged, part, traced)
        part.threads = _add_threads(merged, part, processes, traced)
        for cost in part.profile.stack_costs:
            cost.thread = part.threads[cost.thread]
        for step in part.profile.steps:
            step.process = processes[step.process]
            step.start_s += part.offset_s
            step.device = step.device and part.device_ids.get(step.device, step.device)
        merged.stack_costs += part.profile.stack_costs
        merged.steps += part.profile.steps
    if traced:
        merged.stack_costs = _summed(merged.stack_costs)


def _add_processes(merged: Profile, part: Part, traced: dict[Hashable, int]) -> list[int]:
    indexes = []
    for process in part.profile.processes:
        index = len(merged.processes)
        if part.profile.from_trace:
            index = traced.setdefault((process.host, process.pid, process.rank), index)
        if index == len(merged.processes):
            merged.processes.append(process)
        if ends_s := process.timeline.get("time_s"):
            ends_s[:] = [None if end_s is None else part.offset_s + end_s for end_s in ends_s]
        indexes.append(index)
    return indexes


def _add_threads(
    merged: Profile, part: Part, processes: list[int], traced: dict[Hashable, int]
) -> list[int]:
    indexes = []
    for thread in part.profile.threads:
        thread.process = processes[thread.process]
        index = len(merged.threads)
        if part.profile.from_trace:
            index = traced.setdefault((thread.process, thread.name), index)
        if index == len(merged.threads):
            merged.threads.append(thread)
        else:
            earlier = merged.threads[index]
            earlier.count = max(earlier.count, thread.count)
            earlier.wall_s = total([earlier.wall_s, thread.wall_s])
        indexes.append(index)
    return indexes


def _summed(costs: list[StackCost]) -> list[StackCost]:
    summed: dict[tuple[int, int, str | None], StackCost] = {}
    for cost in costs:
        if (
            first := summed.setdefault((cost.thread, cost.stack, cost.waits_for), cost)
        ) is not cost:
            first.add(cost)
    return list(summed.values())
