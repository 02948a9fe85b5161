"""A profile by process and thread: who spent time where, and what each is called."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from scaleprof._activity import LineKey
from scaleprof._landmarks import starts_a_process
from scaleprof._model import Cost, Frame, Process, Profile, StackCost

_MOST_RANK_RUNS = 3


class Job:
    """Processes, threads and stacks go by their indexes in the profile's lists."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    @cached_property
    def costs_of(self) -> defaultdict[int, list[StackCost]]:
        """By thread."""
        costs = defaultdict(list)
        for cost in self.profile.stack_costs:
            costs[cost.thread].append(cost)
        return costs

    @cached_property
    def threads_of(self) -> defaultdict[int, list[int]]:
        """By process."""
        threads = defaultdict(list)
        for index, thread in enumerate(self.profile.threads):
            threads[thread.process].append(index)
        return threads

    @cached_property
    def children_of(self) -> defaultdict[int, list[int]]:
        processes = self.profile.processes
        latest: dict[tuple[str | None, int | None], int] = {}  # a pid can be used again
        children = defaultdict(list)
        for index, process in enumerate(processes):
            if (parent := latest.get((process.host, process.parent_pid))) is not None:
                children[parent].append(index)
            latest[process.host, process.pid] = index
        return children

    @cached_property
    def user_stacks(self) -> list[int | None]:
        """For each stack, its part that ends at the innermost line of the user's."""
        return self.innermost(lambda frame: frame.is_user_code)

    @cached_property
    def wall_of(self) -> list[float]:
        """Each thread's wall time, which divides every share that is given "of a thread".

        Imports count, so that a main thread's share is also the share of the run.
        """
        totals = [0.0] * len(self.profile.threads)
        for cost in self.profile.stack_costs:
            totals[cost.thread] += cost.wall_s
        return totals

    @cached_property
    def steady_wall_of(self) -> list[float]:
        """Each thread's wall time, less its imports."""
        totals = [0.0] * len(self.profile.threads)
        for cost in self.profile.stack_costs:
            totals[cost.thread] += steady_wall_s(cost)
        return totals

    @cached_property
    def _process_starts(self) -> list[bool]:
        return [starts_a_process(frame.file, frame.function) for frame in self.profile.frames]

    def innermost(self, is_wanted: Callable[[Frame], bool]) -> list[int | None]:
        """For each stack, its part that ends at the innermost wanted frame, if it has one.

        A forked process inherits its parent's frames, which do not count.
        """
        wanted = [is_wanted(frame) for frame in self.profile.frames]
        starts = self._process_starts
        found: list[int | None] = []
        for index, stack in enumerate(self.profile.stacks):
            if wanted[stack.frame]:
                found.append(index)
            elif stack.caller is None or starts[stack.frame]:
                found.append(None)
            else:
                found.append(found[stack.caller])
        return found

    def frame(self, stack: int) -> Frame:
        return self.profile.frames[self.profile.stacks[stack].frame]

    def user_frames(self, stack: int) -> list[Frame]:
        """Innermost first."""
        frames = []
        part = self.user_stacks[stack]
        while part is not None:
            frames.append(self.frame(part))
            caller = self.profile.stacks[part].caller
            part = None if caller is None else self.user_stacks[caller]
        return frames

    def charged_line(self, stack: int) -> LineKey:
        return self._charged_lines[stack]

    @cached_property
    def _charged_lines(self) -> list[LineKey]:
        lines = [(frame.file, frame.line) for frame in self.profile.frames]
        stacks = self.profile.stacks
        parts = enumerate(self.user_stacks)
        return [lines[stacks[whole if part is None else part].frame] for whole, part in parts]

    def by_line(self, threads: Iterable[int]) -> defaultdict[LineKey, Cost]:
        lines: defaultdict[LineKey, Cost] = defaultdict(Cost)
        for thread in threads:
            for cost in self.costs_of[thread]:
                lines[self.charged_line(cost.stack)].add(cost)
        return lines

    def process_of(self, thread: int) -> Process:
        return self.profile.processes[self.profile.threads[thread].process]

    def main_threads(self, processes: Iterable[int]) -> list[int]:
        threads = (thread for process in processes for thread in self.threads_of[process])
        return [thread for thread in threads if self.profile.threads[thread].is_main]

    @cached_property
    def rank_threads(self) -> dict[int, list[int]]:
        """By rank, the threads that do its steps: those that meet the other ranks."""
        threads = self.profile.threads
        of_ranks = [i for i in range(len(threads)) if self.process_of(i).rank is not None]
        meeting_s: defaultdict[tuple[bool, str], float] = defaultdict(float)
        names = {
            i: (threads[i].is_main, "" if threads[i].is_main else threads[i].name) for i in of_ranks
        }
        for index in of_ranks:
            waits = (cost.waits_s.get("collective", 0.0) for cost in self.costs_of[index])
            meeting_s[names[index]] += sum(waits)
        chosen = max(meeting_s, key=lambda name: (meeting_s[name], name), default=None)
        by_rank = defaultdict(list)
        for index in of_ranks:
            if names[index] == chosen:
                by_rank[self.process_of(index).rank or 0].append(index)
        return dict(sorted(by_rank.items()))


def steady_wall_s(cost: StackCost) -> float:
    return 0.0 if cost.import_cpu_s or cost.import_wait_s else cost.wall_s


def role_of(process: Process) -> str:
    return "rank" if process.rank is not None else process.role or "process"


def process_name(processes: list[Process]) -> str:
    """For processes of one role: `rank 1`, `ranks 0-3` or `rank 1's DataLoader workers`."""
    if ranks := {process.rank for process in processes if process.rank is not None}:
        return ranks_name(ranks)
    name = role_of(processes[0])
    if sum(process.count for process in processes) > 1 and name.endswith(("worker", "process")):
        name += "s" if name.endswith("worker") else "es"
    owners = {process.owner_rank for process in processes}
    return name if len(owners) > 1 or None in owners else f"rank {owners.pop()}'s {name}"


def ranks_name(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0, 2-7` or, where that would be long, `31 ranks`."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    if len(runs) > _MOST_RANK_RUNS:
        return f"{len(ordered)} ranks"
    numbers = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
    return f"rank {numbers}" if len(ordered) == 1 else f"ranks {numbers}"
