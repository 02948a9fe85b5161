"""What a comparison needs to know about one profile."""

import statistics
from functools import cached_property

from scaleprof._model import Line, LineDevice, Profile

_CPU_SAMPLE_S = 0.004
_WAIT_SAMPLE_S = 0.01
# An import's waiting has no kind. Up to this many times its CPU time, it is taken to be the
# machine's doing: a cold disk cache or no free core.
_IMPORT_STRETCH = 4
# Seconds of hidden queueing for each second that is known as such, from runs on a busy machine.
_HIDDEN_QUEUEING = 1.25
_HIDDEN_QUEUEING_UNDER_A_LOCK = 5.0  # a thread that loses its core holds up the others


def queued_s(line: Line) -> float:
    """The waiting that the machine caused, and not the program."""
    importing_s = min(line.import_wait_s, _IMPORT_STRETCH * line.import_cpu_s)
    return min(line.blocked_s, line.waits_s.get("core", 0.0) + importing_s)


def own_wait_s(line: Line) -> float:
    return line.blocked_s - queued_s(line)


class Run:
    def __init__(self, name: str, profile: Profile) -> None:
        self.name = name
        self.profile = profile
        self.devices = [device for device in profile.devices if device.used_by_job is not False]
        self._unused = {device.id for device in profile.devices if device.used_by_job is False}
        self.line_cpu_s = sum(line.cpu_s for line in profile.lines)
        self.wait_s = sum(map(own_wait_s, profile.lines))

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
        return 0.0 if self.profile.from_trace else _WAIT_SAMPLE_S

    @cached_property
    def crowding(self) -> float:
        """Seconds of waiting for the machine, for each second on a CPU."""
        return sum(map(queued_s, self.profile.lines)) / self.line_cpu_s if self.line_cpu_s else 0.0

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
