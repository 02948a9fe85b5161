"""A profile's stacks as the flat lists that other tools read, and what their parts are called."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from scaleprof._job import process_name
from scaleprof._landmarks import STAND_INS, starts_a_process
from scaleprof._model import Cost, Frame, Line, Profile
from scaleprof._reports import labels
from scaleprof._reports.text import printable

Path = tuple[int, ...]  # indexes of frames, outermost first

_LEAST_S = 1e-6  # what a saved profile rounds to


class Sample(NamedTuple):
    thread: int | None  # None in a profile that has lines but no stacks
    path: Path
    cost: Cost


class CallPaths:
    """Every name that it gives is printable and on one line."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.frames = profile.frames if profile.stack_costs else list(map(_frame, profile.lines))
        self._paths: dict[int, Path] = {}

    @cached_property
    def samples(self) -> list[Sample]:
        if costs := self.profile.stack_costs:
            return [Sample(cost.thread, self.path(cost.stack), cost) for cost in costs]
        return [Sample(None, (index,), line) for index, line in enumerate(self.profile.lines)]

    def path(self, stack: int) -> Path:
        """Without the frames that a forked process inherits, which do not cause its time."""
        inner: list[int] = []
        part: int | None = stack
        while part is not None and part not in self._paths:
            link = self.profile.stacks[part]
            inner.append(link.frame)
            part = None if link.frame in self._process_starts else link.caller
        # Only those asked for are kept, since all would take memory quadratic in the depth.
        self._paths[stack] = (() if part is None else self._paths[part]) + tuple(reversed(inner))
        return self._paths[stack]

    @cached_property
    def _process_starts(self) -> set[int]:
        frames = enumerate(self.profile.frames)
        return {index for index, frame in frames if starts_a_process(frame.file, frame.function)}

    @cached_property
    def short_files(self) -> dict[str, str]:
        return labels.short_file_names(self.frames)

    @cached_property
    def process_names(self) -> list[str]:
        """Without pids, so that they are the same in the next run."""
        return [printable(process_name([process])) for process in self.profile.processes]

    @cached_property
    def process_titles(self) -> list[str]:
        """With what it takes to tell each process from the others."""
        processes = self.profile.processes
        has_hosts = len({process.host for process in processes}) > 1
        titles = []
        for name, process in zip(self.process_names, processes, strict=True):
            who = f"pid {process.pid}" if process.count == 1 else f"{process.count} processes"
            where = f" on {printable(process.host)}" if has_hosts and process.host else ""
            titles.append(f"{name} ({who}{where})")
        return titles


def frame_name(frame: Frame, short_files: dict[str, str]) -> str:
    """`step (train.py:52)`."""
    is_operator = not frame.line and frame.function in frame.file
    if is_operator or frame.file in STAND_INS:
        return printable(frame.function)
    return printable(f"{frame.function} ({short_files[frame.file]}:{frame.line})")


def unmeasured(profile: Profile) -> tuple[str, ...]:
    """The figures of a Cost that hold 0 only because they cannot be None."""
    return ("system_s", "helper_s", "samples") if profile.from_trace else ()


def wait_name(kind: str | None = None) -> str:
    """The frame on top of a line that holds its time off the CPU."""
    return f"[waiting: {printable(kind)}]" if kind else "[waiting]"


def timed_parts(cost: Cost) -> Iterator[tuple[str | None, float]]:
    """Its CPU time, with no name, then its unparked waiting by the name of each kind."""
    if cost.cpu_s > 0:
        yield None, cost.cpu_s
    left_s = cost.blocked_s
    for kind, seconds in cost.waits_s.items():
        if (seconds := min(seconds, left_s)) > 0:
            left_s -= seconds
            yield wait_name(kind), seconds
    if left_s > _LEAST_S * (1 + len(cost.waits_s)):
        yield wait_name(), left_s


def _frame(line: Line) -> Frame:
    function = line.function or "<unknown>"
    return Frame(file=line.file, line=line.line, function=function, is_user_code=line.is_user_code)
