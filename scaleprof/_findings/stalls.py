"""What the findings about workers share: a line that is held up, and the workers behind it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from scaleprof._activity import LineKey
from scaleprof._findings.loops import Loops
from scaleprof._findings.naming import place_name
from scaleprof._job import Job, ranks_name
from scaleprof._landmarks import BRIEF_CALLS, FORK_SERVER, STAND_INS, starts_a_process
from scaleprof._model import Finding, Place, StackCost

_LEAST_S = 0.5
_LEAST_SHARE_OF_LOOP = 0.25
_LEAST_SHARE_OF_THREAD = 0.1

_IMPORT_MACHINERY = "<frozen importlib._bootstrap"
_NOWHERE = BRIEF_CALLS, 1

Seconds = defaultdict[LineKey, float]


@dataclass
class Stall:
    """One thread's loss on one line."""

    thread: int
    line: LineKey
    stack: int
    lost_s: float = 0.0
    whole_s: float = 0.0  # the time in the loop or, with none, the thread's
    is_in_loop: bool = False
    start_up_s: float = 0.0  # waited for besides `lost_s`
    causes: Seconds = field(default_factory=lambda: defaultdict(float))

    def is_serious(self, job: Job, loops: Loops, start_up_s: float = 0.0) -> bool:
        """Sets `whole_s`. What is lost to starting up once is no fault, and is taken off."""
        self.lost_s, self.start_up_s = self.lost_s - start_up_s, start_up_s
        thread_s = job.steady_wall_of[self.thread] - start_up_s
        if self.lost_s < max(_LEAST_S, _LEAST_SHARE_OF_THREAD * thread_s):
            return False
        loop_s = loops.wall_s(self.thread, self.stack)
        self.is_in_loop = loop_s is not None
        self.whole_s = max(self.lost_s, thread_s if loop_s is None else loop_s - start_up_s)
        return self.lost_s >= _LEAST_SHARE_OF_LOOP * self.whole_s


def waits_of_kind(job: Job, kind: str) -> list[tuple[Stall, list[StackCost]]]:
    found: dict[tuple[int, LineKey], tuple[Stall, list[StackCost]]] = {}
    for cost in job.profile.stack_costs:
        if kind in cost.waits_s:
            key = cost.thread, job.charged_line(cost.stack)
            stall, costs = found.setdefault(key, (Stall(*key, cost.stack), []))
            stall.lost_s += cost.waits_s[kind]
            costs.append(cost)
    return list(found.values())


def workers_of(job: Job, thread: int, role: str) -> list[int]:
    """The main threads of the workers that a thread's process has started."""
    processes = job.profile.processes
    children = list(job.children_of[job.profile.threads[thread].process])
    for server in [child for child in children if processes[child].role == FORK_SERVER]:
        children += job.children_of[server]
    return job.main_threads(child for child in children if processes[child].role == role)


def working_s(cost: StackCost) -> float:
    return max(0.0, cost.wall_s - cost.parked_s)


def cause_line(job: Job, stack: int) -> LineKey:
    has_user_code = job.user_stacks[stack] is not None
    return job.charged_line(stack) if has_user_code else library_line(job, stack)


def library_line(job: Job, stack: int) -> LineKey:
    """The innermost line that can be looked up. Within an import, that is the line that imports."""
    line = None
    part: int | None = stack
    while part is not None:
        frame = job.frame(part)
        if frame.file.startswith(_IMPORT_MACHINERY):
            line = None
        elif line is None and frame.file not in STAND_INS:
            line = frame.file, frame.line
        if frame.is_user_code or starts_a_process(frame.file, frame.function):
            break
        part = job.profile.stacks[part].caller
    return line or _NOWHERE


def main_cause(stalls: Iterable[Stall]) -> tuple[LineKey, float] | None:
    """The line that takes the most, and its share."""
    seconds: Counter[LineKey] = Counter()
    for stall in stalls:
        seconds.update(stall.causes)
    total_s = seconds.total()
    del seconds[_NOWHERE]
    if not seconds.total():
        return None
    line, line_s = seconds.most_common(1)[0]
    return line, line_s / total_s


def subject(job: Job, stalls: list[Stall]) -> str:
    """The line, and the ranks if it does not hold up all of them."""
    name = place_name(job.profile, *stalls[0].line)
    ranks = {job.process_of(stall.thread).rank for stall in stalls}
    if None in ranks or ranks >= job.rank_threads.keys():
        return name
    return f"{name} on {ranks_name(rank or 0 for rank in ranks)}"


def extent(job: Job, stalls: list[Stall]) -> str:
    lost_s = sum(stall.lost_s for stall in stalls)
    if all(stall.is_in_loop for stall in stalls):
        return f"{lost_s / sum(stall.whole_s for stall in stalls):.0%} of the loop"
    # As in the tables, of which a reader will look up the line.
    wait_s = lost_s + sum(stall.start_up_s for stall in stalls)
    wall_s = sum(job.wall_of[stall.thread] for stall in stalls)
    return f"{wait_s / max(wait_s, wall_s):.0%} of its thread's time"


def on_cause(job: Job, stalls: list[Stall]) -> str:
    """`it on data.py:131`, to follow "they spend"."""
    cause = main_cause(stalls)
    assert cause
    part = "it" if cause[1] >= 0.5 else f"{100 * cause[1]:.0f}% of it"
    return f"{part} on {place_name(job.profile, *cause[0])}"


def finding(kind: str, stalls: list[Stall], text: str) -> Finding:
    cause = main_cause(stalls)
    return Finding(
        kind=kind,
        file=stalls[0].line[0],
        line=stalls[0].line[1],
        cause=Place(file=cause[0][0], line=cause[0][1]) if cause else None,
        text=text,
        lost_s=sum(stall.lost_s for stall in stalls),
    )
