"""How the job as a whole changed, and how much of that could be noise."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter

from scaleprof._diff import change
from scaleprof._diff.change import STEADY_PART, Change, Measure
from scaleprof._diff.lines import memory_change
from scaleprof._diff.repeats import are_repeated, took_turns
from scaleprof._diff.run import Run
from scaleprof._diff.spread import within_spread
from scaleprof._unknowns import largest, total

_START_UP_NOISE_S = 0.05
_LEAST_EXPLAINED_SHARE = 0.5
_LEAST_UTILIZATION_POINTS = 2.0
_STEP_SIGMAS = 3
_LEAST_QUEUED_SHARE = 0.02

# One-sided error rates for repeated runs. A judged time that changed by a tenth or more gets the
# laxer one, at which four runs a side settle a quarter where the runs scatter by 6%.
_LARGE_CHANGE = 0.1
_LARGE_CHANGE_LEVEL = 0.05
_LEVEL = 0.005
_BUSY_CROWDING = 0.15
_DURATIONS = (change.ELAPSED, change.UNQUEUED)
_JUDGED = (change.STEP, change.MEAN_STEP, *_DURATIONS, change.CPU)

_Reader = Callable[[Run], float | None]


class Totals:
    """With repeated runs, a figure is their median, and `variation` gives only the least noise."""

    def __init__(
        self, old: Run, new: Run, by_lines: dict[Measure, float], variation: float
    ) -> None:
        """`by_lines` has the sums of the lines' real changes."""
        self._old, self._new = old, new
        self._variation = variation
        self._by_lines = by_lines
        self._are_repeated, self._took_turns = are_repeated(old, new), took_turns(old, new)
        self._fixed_s = 0.0 if old.profile.from_trace else _START_UP_NOISE_S
        self._by_run: dict[Measure, tuple[list[float], list[float]]] = {}

    def by_measure(self) -> dict[Measure, Change]:
        """Only what all runs have measured."""
        totals = dict([*self._steps(), *self._times(), *self._memory(), *self._devices()])
        if self._are_repeated:
            for measure, least in totals.items():
                level = self._level(measure, least)
                totals[measure] = within_spread(least, *self._by_run[measure], level)
        return totals

    def _level(self, measure: Measure, each: Change) -> float:
        # On a free machine, elapsed and CPU time move together and err together. On a busy one
        # each errs by itself, which would double the false alarms, and CPU time is the steadier.
        is_busy = max(self._old.crowding, self._new.crowding) > _BUSY_CROWDING
        is_telling = measure in _JUDGED and not (is_busy and measure in _DURATIONS)
        is_large = abs(each.amount) >= _LARGE_CHANGE * each.old
        return _LARGE_CHANGE_LEVEL if is_telling and is_large else _LEVEL

    def _both(self, measure: Measure, read: _Reader) -> tuple[float, float] | None:
        sides = self._old, self._new
        olds, news = ([v for run in side.runs if (v := read(run)) is not None] for side in sides)
        if (len(olds), len(news)) != (len(self._old.runs), len(self._new.runs)):
            return None
        self._by_run[measure] = olds, news
        return statistics.median(olds), statistics.median(news)

    def _times(self) -> Iterator[tuple[Measure, Change]]:
        by_cpu, by_waits = (self._by_lines.get(each, 0.0) for each in (change.CPU, change.WAIT))
        # The spread of repeated runs has that of their start-up in it.
        fixed_s = 0.0 if self._are_repeated else self._fixed_s
        durations: dict[Measure, _Reader] = {change.ELAPSED: lambda run: run.profile.elapsed_s}
        if self._queueing_can_be_taken_off():
            durations[change.UNQUEUED] = self._unqueued_s
        for measure, read in durations.items():
            if values := self._both(measure, read):
                quick, slow = self._quicker_first(*values)
                longer_s = slow.profile.elapsed_s
                cores = slow.line_cpu_s * (1 + slow.crowding) / longer_s if longer_s else 1.0
                queueing_s = slow.hidden_queueing_s / max(1.0, cores)
                queueing_s += slow.crowded_s(quick) if measure is change.ELAPSED else 0.0
                noise_s = self._share_of(quick) * min(values) + fixed_s
                noise_s += 0.0 if self._took_turns else queueing_s
                threads = (slow.line_cpu_s + slow.wait_s) / max(values) if max(values) else 1.0
                yield measure, _total(*values, noise_s, (by_cpu + by_waits) / max(1.0, threads))
        if values := self._both(change.CPU, lambda run: run.profile.cpu_s):
            yield change.CPU, _total(*values, self._variation * min(values) + fixed_s, by_cpu)
        if change.WAIT in self._by_lines and (
            values := self._both(change.WAIT, lambda run: run.wait_s)
        ):
            yield change.WAIT, _total(*values, self._wait_noise_s(*values), by_waits)

    def _queueing_can_be_taken_off(self) -> bool:
        """Among several threads, nothing tells how much of it held the job up."""
        runs = [*self._old.runs, *self._new.runs]
        return all(run.is_serial for run in runs) and any(
            run.queued_s > _LEAST_QUEUED_SHARE * (run.profile.elapsed_s or 0.0) for run in runs
        )

    def _unqueued_s(self, run: Run) -> float | None:
        """Where the sides took turns, a doubtful wait that only one of them has is its own."""
        lost_s = run.preempted_s if self._took_turns else run.queued_s
        lost_s += run.unnamed_queueing_s
        return run.profile.elapsed_s and max(0.0, run.profile.elapsed_s - lost_s)

    def _quicker_first(self, old: float, new: float) -> tuple[Run, Run]:
        return (self._old, self._new) if old <= new else (self._new, self._old)

    def _share_of(self, run: Run) -> float:
        """Of its elapsed time, that the machine could add: most on a CPU, and none asleep."""
        elapsed_s, cpu_s = run.profile.elapsed_s, run.profile.cpu_s
        if not elapsed_s:
            return self._variation
        host_s = max(0.0, elapsed_s - run.device_busy_s)
        running_s = host_s if cpu_s is None else min(host_s, cpu_s * (1 + run.crowding))
        asleep_s = run.waits_for("sleep")
        other_s = elapsed_s - running_s - min(asleep_s, host_s - running_s)
        return self._variation * (running_s + STEADY_PART * other_s) / elapsed_s

    def _wait_noise_s(self, old: float, new: float) -> float:
        quick, slow = self._quicker_first(old, new)
        stretch = max(1.0, (1 + slow.crowding) / (1 + quick.crowding))
        # Threads that share the GIL or a core trade waiting for running.
        traded_s = STEADY_PART * self._variation * quick.line_cpu_s
        # Each thread that waits for a delayed one is delayed too.
        fixed_s = self._fixed_s + traded_s + 2 * slow.hidden_queueing_s
        return ((1 + self._variation) * stretch - 1) * min(old, new) + fixed_s

    def _steps(self) -> Iterator[tuple[Measure, Change]]:
        """The mean shows what slows only some steps, such as a new checkpoint in every tenth."""
        for measure, steps_of, average, error in (
            (change.STEP, attrgetter("step_durations"), statistics.median, _error_of_median),
            (change.MEAN_STEP, attrgetter("later_step_durations"), statistics.mean, _error_of_mean),
        ):
            if values := self._both(measure, _averaged(steps_of, average)):
                sides = () if self._are_repeated else (self._old, self._new)
                scatter_s = _STEP_SIGMAS * math.hypot(*(error(steps_of(side)) for side in sides))
                machine_s = self._share_of(self._quicker_first(*values)[0]) * min(values)
                yield measure, Change(*values, math.hypot(scatter_s, machine_s))

    def _memory(self) -> Iterator[tuple[Measure, Change]]:
        for measure in (change.PEAK, change.PRIVATE_PEAK):
            if values := self._both(measure, attrgetter(f"profile.{measure.key}")):
                yield measure, memory_change(*values)

    def _devices(self) -> Iterator[tuple[Measure, Change]]:
        if values := self._both(change.UTILIZATION, _utilization_pct):
            busy = min(1.0, sum(values) / 200)
            points = _LEAST_UTILIZATION_POINTS + 100 * self._variation * busy * (1 - busy)
            yield change.UTILIZATION, Change(*values, points)
        shares = {change.IDLE: 1.0, change.KERNEL: STEADY_PART, change.ENERGY: 1.0}
        for measure, share in shares.items():
            if values := self._both(measure, partial(_summed, key=measure.key)):
                noise = share * self._variation * min(values) + self._floor(measure)
                yield measure, _total(*values, noise, self._by_lines.get(measure, 0.0))
        if values := self._both(change.DEVICE_PEAK, _device_peak_bytes):
            yield change.DEVICE_PEAK, memory_change(*values)

    def _floor(self, measure: Measure) -> float:
        """A device that is never idle has no idle time to take a share of."""
        if measure is not change.IDLE:
            return 0.0
        elapsed_s = self._old.profile.elapsed_s or 0.0
        return len(self._old.devices) * (
            elapsed_s * _LEAST_UTILIZATION_POINTS / 100 + self._fixed_s
        )


def _total(old: float, new: float, noise: float, by_lines: float) -> Change:
    """`by_lines` is the sum of the lines' real changes."""
    # Lines that trade time with each other explain a remainder that is only noise.
    is_explained = new != old and _LEAST_EXPLAINED_SHARE <= by_lines / (new - old) <= 4
    return Change(old, new, noise, is_explained)


def _averaged(
    steps_of: Callable[[Run], list[float]], average: Callable[[list[float]], float]
) -> _Reader:
    return lambda run: average(steps) if (steps := steps_of(run)) else None


def _error_of_mean(values: list[float]) -> float:
    return statistics.pstdev(values) / math.sqrt(max(1, len(values) - 1))


def _error_of_median(values: list[float]) -> float:
    """From the median deviation, so that one slow first step does not hide a change."""
    middle = statistics.median(values)
    deviation = 1.48 * statistics.median(abs(value - middle) for value in values)
    return 1.25 * deviation / math.sqrt(len(values))


def _summed(run: Run, key: str) -> float | None:
    return total(getattr(device, key) for device in run.devices)


def _utilization_pct(run: Run) -> float | None:
    known = [each.utilization_pct for each in run.devices if each.utilization_pct is not None]
    return statistics.fmean(known) if known else None


def _device_peak_bytes(run: Run) -> float | None:
    return largest(device.peak_memory_bytes for device in run.devices)
