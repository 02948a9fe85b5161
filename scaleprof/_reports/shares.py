"""What a line's time is a share of. Each kind of time has one divisor, which its heading names.

CPU time is divided by the job's, wall time by that of the threads that spend it, and a device's
time by the devices'. templates/shares.js does the same for the page's filter.
"""

from collections import defaultdict
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._job import Job, process_name, role_of
from scaleprof._model import Cost, Line, Profile, StackCost
from scaleprof._reports import figures
from scaleprof._reports.labels import shortened

OF_THREAD = "of thread"
OF_DEVICE_TIME = "of device time"
OF_BUSY_TIME = "of busy time"
OF_KERNEL_TIME = "of kernel time"
CPU_FIELDS = ("python_s", "native_s", "system_s", "helper_s")


class Share(NamedTuple):
    text: str
    thread: str = ""  # whose time it is a share of

    def in_words(self, longest_name: int) -> str:
        return (
            f"{self.text} of {shortened(self.thread, longest_name)}" if self.thread else self.text
        )


def cpu_heading(profile: Profile) -> str:
    return "of chosen CPU" if profile.focus else "of job CPU"


def kernel_share(profile: Profile, kernel_s: float) -> str:
    return figures.share(kernel_s, sum(device.kernel_s or 0.0 for device in profile.devices))


def without_imports(*costs: Cost) -> Cost:
    """Their CPU time by kind. A cost that has both sorts of time is taken to be alike in them."""
    steady = Cost()
    for cost in costs:
        share = cost.steady_cpu_s / cost.cpu_s if cost.cpu_s else 0.0
        for name in CPU_FIELDS:
            setattr(steady, name, getattr(steady, name) + share * getattr(cost, name))
    return steady


class Shares:
    def __init__(self, job: Job) -> None:
        profile = self._profile = job.profile
        self._job = job
        self._costs_on: defaultdict[LineKey, list[StackCost]] = defaultdict(list)
        for cost in profile.stack_costs:
            self._costs_on[job.charged_line(cost.stack)].append(cost)
        # A profile with no stacks does not tell its threads apart.
        of_whole = "of trace" if profile.from_trace else "of run"
        self.wall_heading = OF_THREAD if profile.stack_costs else of_whole
        self.running_heading = self.wall_heading if profile.from_trace else cpu_heading(profile)

    def running(self, line: Line) -> Share:
        """Of its CPU time. A trace has the wall time of calls in its place."""
        if self._profile.from_trace:
            return self.wall(line, "steady_cpu_s")
        return Share(figures.share(line.steady_cpu_s, self._profile.cpu_s))

    def cpu(self, line: Line) -> Cost:
        """Its CPU time by kind, which for a line that also imports only its stacks can tell."""
        if not line.import_cpu_s:
            return line
        steady = without_imports(*self._costs_on.get((line.file, line.line), ()))
        return steady if steady.cpu_s else without_imports(line)

    def waiting(self, line: Line) -> Share:
        return self.wall(line, "steady_wait_s")

    def wall(self, line: Line, figure: str) -> Share:
        """The part of their time that the threads with most of this figure spend on it."""
        if not self._profile.stack_costs:
            return Share(figures.share(getattr(line, figure) or 0.0, self._profile.elapsed_s))
        if not (seconds := self._foremost(line, figure)):
            return Share(figures.UNKNOWN)
        wall_s = sum(self._job.wall_of[thread] for thread in seconds)
        return Share(figures.share(sum(seconds.values()), wall_s), self._name(list(seconds)))

    def runner(self, line: Line) -> str:
        """The processes that run the line most. Empty in a job of one."""
        has_several = len(self._profile.processes) > 1
        if not (threads := has_several and self._foremost(line, "steady_cpu_s")):
            return ""
        return process_name([self._job.process_of(thread) for thread in threads])

    def _foremost(self, line: Line, figure: str) -> dict[int, float]:
        """By thread, for those of one role and name that have the most.

        Ranks with under half as much as the first are left out, so that a straggler shows.
        """
        alike: defaultdict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        for cost in self._costs_on.get((line.file, line.line), ()):
            if seconds := getattr(cost, figure):
                role = role_of(self._job.process_of(cost.thread))
                of_kind = alike[role, self._own_name(cost.thread)]
                of_kind[cost.thread] = of_kind.get(cost.thread, 0.0) + seconds
        most = max(alike.values(), key=lambda each: sum(each.values()), default={})
        if not most or self._job.process_of(next(iter(most))).rank is None:
            return most
        least_s = max(most.values()) / 2
        return {thread: seconds for thread, seconds in most.items() if seconds >= least_s}

    def _own_name(self, thread: int) -> str:
        group = self._profile.threads[thread]
        return "" if group.is_main else group.name

    def _name(self, threads: list[int]) -> str:
        """A main thread goes by its process's name."""
        process = process_name([self._job.process_of(thread) for thread in threads])
        if not (name := self._own_name(threads[0])):
            return process
        return name if len(self._profile.processes) < 2 else f"{process}: {name}"
