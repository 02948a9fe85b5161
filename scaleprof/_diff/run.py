"""What a comparison needs to know about one profile."""

import os
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from scaleprof._model import Device, Line, LineDevice, Profile

NO_LINE = Line(file="", line=0)
DEVICE_SUMS = ("busy_s", "idle_s", "kernel_s", "energy_j")

_CPU_SAMPLE_S = 0.004
_WAIT_SAMPLE_S = 0.01
# An import's waiting has no kind. Up to this many times its CPU time, it is taken to be the
# machine's doing: a cold disk cache or no free core.
_IMPORT_STRETCH = 4
# Seconds of hidden queueing for each second that is known as such, from runs on a busy machine.
_HIDDEN_QUEUEING = 1.25
_HIDDEN_QUEUEING_UNDER_A_LOCK = 5.0  # a thread that loses its core holds up the others
_MOST_SERIAL_THREADS = 1.1  # on average, so a logger that seldom wakes does not count
_LINE_TIMES = (
    *("python_s", "native_s", "system_s", "wait_s", "parked_s", "helper_s"),
    *("import_cpu_s", "import_wait_s", "await_s"),
)

_Timed = TypeVar("_Timed", Line, LineDevice, Device, Profile)


def queued_s(line: Line) -> float:
    """The waiting that the machine caused, and not the program."""
    importing_s = min(line.import_wait_s, _IMPORT_STRETCH * line.import_cpu_s)
    return min(line.blocked_s, line.waits_s.get("core", 0.0) + importing_s)


def own_wait_s(line: Line) -> float:
    return line.blocked_s - queued_s(line)


def is_shared_out(figure: LineDevice) -> bool:
    """Whether its time and energy are a part of its neighbours', and not the line's own."""
    return not figure.resolved and bool(figure.busy_s or figure.idle_s or figure.energy_j)


def error_s(figure: LineDevice) -> float:
    """Of a line's idle time, from the error bar of its utilization."""
    return (figure.error_pct or 0.0) / 100 * ((figure.busy_s or 0.0) + (figure.idle_s or 0.0))


def scaled(timed: _Timed, names: tuple[str, ...], factor: float) -> _Timed:
    copy = replace(timed)
    for name in names:
        if value := getattr(timed, name):
            setattr(copy, name, value * factor)
    return copy


def scaled_line(line: Line, factor: float) -> Line:
    copy = scaled(line, _LINE_TIMES, factor)
    copy.waits_s = {kind: seconds * factor for kind, seconds in line.waits_s.items()}
    copy.devices = {id_: scaled(each, DEVICE_SUMS, factor) for id_, each in line.devices.items()}
    return copy


class Run:
    """One run, which is also the simplest side of a comparison."""

    def __init__(self, name: str, profile: Profile) -> None:
        self.name = name
        self.profile = profile
        self.devices = [device for device in profile.devices if device.used_by_job is not False]
        self._unused = {device.id for device in profile.devices if device.used_by_job is False}
        self.line_cpu_s = sum(line.cpu_s for line in profile.lines)
        self.wait_s = sum(map(own_wait_s, profile.lines))

    @property
    def runs(self) -> Sequence["Run"]:
        return [self]

    def lines_of(self, line: Line | None) -> Sequence[Line]:
        """One of this side's lines, as each of its runs has it."""
        return [line or NO_LINE]

    @property
    def identity(self) -> Hashable:
        """The same for copies of one profile."""
        profile = self.profile
        processes = tuple((each.host, each.pid, each.rank) for each in profile.processes)
        return profile.started_unix_s, profile.elapsed_s, profile.cpu_s, self.wait_s, processes

    @property
    def program(self) -> str:
        """The script, module or command, in any checkout and environment."""
        return "".join(map(os.path.basename, self._from_program[:1]))

    @property
    def arguments(self) -> list[str]:
        return self._from_program[1:]

    @cached_property
    def _from_program(self) -> list[str]:
        words = self.profile.command
        for index, word in enumerate(words):
            if word.endswith(".py") or (index and words[index - 1] == "-m"):
                return words[index:]
        return words

    @cached_property
    def ranks(self) -> frozenset[int]:
        return frozenset(each.rank for each in self.profile.processes if each.rank is not None)

    def figures_of(self, line: Line) -> list[LineDevice]:
        return [each for id_, each in line.devices.items() if id_ not in self._unused]

    @cached_property
    def cpu_sample_s(self) -> float:
        """What one sample stands for. A trace has exact times."""
        if self.profile.from_trace:
            return 0.0
        samples = sum(line.samples for line in self.profile.lines)
        return self.line_cpu_s / samples if samples else _CPU_SAMPLE_S

    @property
    def wait_sample_s(self) -> float:
        return 0.0 if self.profile.from_trace else _WAIT_SAMPLE_S / len(self.runs)

    @cached_property
    def is_serial(self) -> bool:
        """Whether one thread does the work, so that its waits for a core delay the job."""
        threads_s = sum(line.wall_s - line.parked_s for line in self.profile.lines)
        return threads_s <= _MOST_SERIAL_THREADS * (self.profile.elapsed_s or 0.0)

    @cached_property
    def queued_s(self) -> float:
        return sum(map(queued_s, self.profile.lines))

    @cached_property
    def preempted_s(self) -> float:
        """The part of a serial job's `queued_s` that other programs surely caused.

        The rest may be the job's own: it waited for its helper threads, or slept in an import.
        """
        lines, core_s, rate = self.profile.lines, self.waits_for("core"), self._core_wait_rate
        importing_s = sum(min(line.import_wait_s, rate * line.import_cpu_s) for line in lines)
        others_s = core_s + importing_s - sum(line.helper_s for line in lines)
        return min(self.queued_s, max(0.0, others_s))

    @cached_property
    def unnamed_queueing_s(self) -> float:
        """What `queued_s` lacks on a very busy machine: the rest of the imports' waits for a core,
        and those of start-up and shutdown, which are on no line."""
        lines, rate = self.profile.lines, self._core_wait_rate
        importing_s = sum(
            max(0.0, min(x.import_wait_s, rate * x.import_cpu_s) - _IMPORT_STRETCH * x.import_cpu_s)
            for x in lines
        )
        lineless_cpu_s = self.profile.unattributed_cpu_s or 0.0
        lineless_s = (self.profile.elapsed_s or 0.0) - sum(line.wall_s for line in lines)
        return importing_s + max(0.0, min(lineless_s - lineless_cpu_s, rate * lineless_cpu_s))

    @cached_property
    def _core_wait_rate(self) -> float:
        """For each second on a CPU, outside imports."""
        steady_s = sum(line.steady_cpu_s for line in self.profile.lines)
        return self.waits_for("core") / steady_s if steady_s else 0.0

    @cached_property
    def crowding(self) -> float:
        """Seconds of waiting for the machine, for each second on a CPU."""
        return self.queued_s / self.line_cpu_s if self.line_cpu_s else 0.0

    def crowded_s(self, other: "Run") -> float:
        """The elapsed time that this run would save, were its machine as free as the other's."""
        cpu_s = self.profile.cpu_s or self.line_cpu_s
        # The queueing is spread over the threads that were ready to run.
        ready_s = min(cpu_s * (1 + self.crowding), self.profile.elapsed_s or 0.0)
        return ready_s * max(0.0, self.crowding - other.crowding) / (1 + self.crowding)

    @cached_property
    def hidden_queueing_s(self) -> float:
        """The most of the program's own waiting that a busy machine could have caused.

        A thread that wakes and finds no free core still seems to be in its wait.
        """
        locked = min(1.0, self.waits_for("lock") / self.line_cpu_s) if self.line_cpu_s else 0.0
        factor = _HIDDEN_QUEUEING + _HIDDEN_QUEUEING_UNDER_A_LOCK * locked
        own_s = max(0.0, self.wait_s - self.waits_for("workers"))
        return min(own_s, factor * self.crowding * self.line_cpu_s)

    def waits_for(self, kind: str) -> float:
        return sum(line.waits_s.get(kind, 0.0) for line in self.profile.lines)

    @property
    def device_busy_s(self) -> float:
        """For the average device, or 0 if that is not known."""
        known = [device.busy_s for device in self.devices if device.busy_s is not None]
        return statistics.fmean(known) if known else 0.0

    @cached_property
    def step_durations(self) -> list[float]:
        """A step that used several devices is listed for each."""
        steps = {(step.process, step.number): step.duration_s for step in self.profile.steps}
        return list(steps.values())

    @cached_property
    def later_step_durations(self) -> list[float]:
        """Without each process's first step, which warms up."""
        first: dict[int, int] = {}
        steps = sorted(self.profile.steps, key=lambda step: step.number)
        later = (
            step for step in steps if first.setdefault(step.process, step.number) != step.number
        )
        return list({(step.process, step.number): step.duration_s for step in later}.values())
