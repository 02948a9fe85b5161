"""Loops that a PyTorch DataLoader holds up, and the lines on which it makes the batches."""

import re
from collections import defaultdict
from collections.abc import Iterator

from scaleprof._activity import LineKey
from scaleprof._findings import stalls as shared
from scaleprof._findings.loops import Loops
from scaleprof._findings.stalls import Stall, working_s
from scaleprof._job import Job, steady_wall_s
from scaleprof._landmarks import LOADER_WORKER, starts_a_process
from scaleprof._model import Finding, StackCost

_FETCHER = "/torch/utils/data/_utils/fetch.py"
_PINNER = "/torch/utils/data/_utils/pin_memory.py"

# Those who are waited for must have been at work for this much of the wait to be its cause.
_LEAST_EXPLAINED = 0.5

# As in `batches = iter(loader)`.
_ASSIGNMENT = re.compile(r"^\s*(?:\w+\.)*(\w+)\s*(?:\[[^=]*\]\s*|:[^=]*)?=(?!=)")

Path = tuple[LineKey, ...]  # the user's lines on a stack, innermost first

_TEXTS = {
    "workers": "{line} waits {extent} for DataLoader workers; they spend {cause}.",
    "restarts": "{line} waits {extent} for DataLoader workers, which start anew each time; they "
    "spend {cause}. persistent_workers=True keeps them.",
    "pinning": "{line} waits {extent} for the DataLoader's pin-memory thread; it spends {cause}.",
    "handover": "{line} waits {extent} for DataLoader workers, though they are mostly idle: the "
    "time goes to starting them or to handing batches over.",
    "unseen": "{line} waits {extent} for DataLoader workers, which were not profiled.",
    "inline": "{line} waits {extent} for a DataLoader with no workers (num_workers=0); it spends "
    "{cause}.",
}


def loader_waits(job: Job, loops: Loops) -> list[Finding]:
    alike: defaultdict[tuple[LineKey, str], list[Stall]] = defaultdict(list)
    for stall, case in _Search(job, loops).stalls():
        alike[stall.line, case].append(stall)
    findings = []
    for (_, case), stalls in alike.items():
        text = _TEXTS[case].format(
            line=shared.subject(job, stalls),
            extent=shared.extent(job, stalls),
            cause=shared.on_cause(job, stalls) if shared.main_cause(stalls) else "",
        )
        findings.append(shared.finding("loader_wait", stalls, text))
    return findings


class _Search:
    def __init__(self, job: Job, loops: Loops) -> None:
        self._job = job
        self._loops = loops
        self._texts: dict[str, list[str]] = {}
        self._fetching = job.innermost(lambda frame: f"/{frame.file}".endswith(_FETCHER))
        self._pinning = job.innermost(lambda frame: f"/{frame.file}".endswith(_PINNER))
        self._stopping = job.innermost(lambda frame: frame.function.endswith("_shutdown_workers"))
        self._forking = job.innermost(lambda frame: starts_a_process(frame.file, frame.function))

    def stalls(self) -> Iterator[tuple[Stall, str]]:
        for stall in self._inline_stalls():
            if stall.is_serious(self._job, self._loops):
                yield stall, "inline"
        for stall, waits in shared.waits_of_kind(self._job, "loader"):
            if case := self._explain(stall, waits):
                yield stall, case

    def _inline_stalls(self) -> list[Stall]:
        job = self._job
        stalls: dict[tuple[int, LineKey], Stall] = {}
        for cost in job.profile.stack_costs:
            fetch = self._fetching[cost.stack]
            if fetch is None or job.user_stacks[fetch] is None:  # a worker has no such caller
                continue
            key = cost.thread, job.charged_line(fetch)
            stall = stalls.setdefault(key, Stall(*key, fetch))
            stall.lost_s += steady_wall_s(cost)
            stall.causes[self._own_line(cost, fetch)] += steady_wall_s(cost)
        # A thread that fetches ahead for another holds up nothing by being busy.
        return [stall for stall in stalls.values() if self._does_steps(stall.thread)]

    def _does_steps(self, thread: int) -> bool:
        job = self._job
        rank = job.process_of(thread).rank
        return job.profile.threads[thread].is_main or thread in job.rank_threads.get(rank or 0, ())

    def _own_line(self, cost: StackCost, fetch: int) -> LineKey:
        """A library's data set is charged to the loop's own line, which would explain nothing."""
        job = self._job
        if job.user_stacks[cost.stack] != job.user_stacks[fetch]:
            return job.charged_line(cost.stack)
        return shared.library_line(job, cost.stack)

    def _path(self, stack: int | None) -> Path:
        frames = [] if stack is None else self._job.user_frames(stack)
        return tuple((frame.file, frame.line) for frame in frames)

    def _longest_wait(self, waits: list[StackCost]) -> tuple[Path, float]:
        """With its share. One line serves several loaders if it is in a function or a wrapper."""
        seconds: defaultdict[Path, float] = defaultdict(float)
        for wait in waits:
            seconds[self._path(wait.stack)] += wait.waits_s["loader"]
        path = max(seconds, key=lambda path: seconds[path])
        return path, seconds[path] / sum(seconds.values())

    def _of_this_loader(self, costs: list[StackCost], path: Path) -> list[StackCost]:
        """Forked workers carry the lines that made them, which tell one loader's from another's."""
        by_origin: defaultdict[Path, list[StackCost]] = defaultdict(list)
        for cost in costs:
            if (start := self._forking[cost.stack]) is not None:
                by_origin[self._path(self._job.profile.stacks[start].caller)].append(cost)
        used = self._used_names(path)
        named = [origin for origin in by_origin if used & self._assigned_names(origin)]
        same_path = [origin for origin in by_origin if origin == path]
        same_line = [origin for origin in by_origin if origin[:1] == path[:1]]
        origins = same_path or named or same_line
        return [cost for origin in origins for cost in by_origin[origin]] or costs

    def _used_names(self, path: Path) -> set[str]:
        values = (_ASSIGNMENT.sub("", self._source(line)) for line in path)
        return {name for value in values for name in re.findall(r"\w+", value)}

    def _assigned_names(self, path: Path) -> set[str]:
        matches = (_ASSIGNMENT.match(self._source(line)) for line in path)
        return {match[1] for match in matches if match}

    def _source(self, line: LineKey) -> str:
        file, number = line
        if file not in self._texts:
            self._texts[file] = self._job.profile.sources.get(file, "").split("\n")
        return "".join(self._texts[file][number - 1 : number])

    def _explain(self, stall: Stall, waits: list[StackCost]) -> str | None:
        job = self._job
        workers = shared.workers_of(job, stall.thread, LOADER_WORKER)
        costs = [cost for thread in workers for cost in job.costs_of[thread]]
        count = sum(job.process_of(thread).count for thread in workers)
        life_s = sum(cost.wall_s for cost in costs) / count if count else 0.0
        # The loader makes its workers once, or once an epoch.
        starts = max(1, round(job.steady_wall_of[stall.thread] / life_s)) if life_s else 1
        starts = min(starts, max(count, 1))
        starting_s = sum(cost.import_s for cost in costs) / max(count, 1)
        stopping_s = sum(w.waits_s["loader"] for w in waits if self._stopping[w.stack] is not None)
        if not stall.is_serious(job, self._loops, starting_s + stopping_s / starts):
            return None
        if not costs:
            return "unseen"

        path, share = self._longest_wait(waits)
        costs = self._of_this_loader(costs, path)
        pin_costs = self._pin_costs(stall.thread)
        case = "workers"
        if _busy_share(pin_costs) > _busy_share(costs):
            costs, case = pin_costs, "pinning"
        imports_s = 0.0
        for cost in costs:
            seconds = working_s(cost)
            if cost.import_s:
                seconds *= 1 - 1 / starts
                imports_s += seconds
            stall.causes[shared.cause_line(job, cost.stack)] += seconds
        busy_s = sum(stall.causes.values())
        if busy_s < _LEAST_EXPLAINED * share * stall.lost_s or not shared.main_cause([stall]):
            stall.causes.clear()
            return "handover"
        return "restarts" if imports_s > busy_s / 2 else case

    def _pin_costs(self, waiter: int) -> list[StackCost]:
        job = self._job
        return [
            cost
            for thread in job.threads_of[job.profile.threads[waiter].process]
            for cost in job.costs_of[thread]
            if thread != waiter and self._pinning[cost.stack] is not None
        ]


def _busy_share(costs: list[StackCost]) -> float:
    wall_s = sum(cost.wall_s for cost in costs)
    return sum(map(working_s, costs)) / wall_s if wall_s else 0.0
