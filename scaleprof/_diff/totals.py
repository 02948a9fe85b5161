"""How the job as a whole changed, and how much of that could be noise."""

import math
import statistics
from collections.abc import Callable, Iterator

from scaleprof._diff import change
from scaleprof._diff.change import STEADY_PART, Change, Measure
from scaleprof._diff.lines import memory_change
from scaleprof._diff.run import Run
from scaleprof._unknowns import largest, total

_START_UP_NOISE_S = 0.05
_LEAST_EXPLAINED_SHARE = 0.5
_LEAST_UTILIZATION_POINTS = 2.0
_STEP_SIGMAS = 3


class Totals:
    def __init__(
        self, old: Run, new: Run, lines: dict[Measure, list[Change]], variation: float
    ) -> None:
        self._old, self._new = old, new
        self._variation = variation
        self._fixed_s = 0.0 if old.profile.from_trace else _START_UP_NOISE_S
        self._by_lines = {
            measure: sum(each.amount for each in changes if each.is_real)
            for measure, changes in lines.items()
        }

    def by_measure(self) -> dict[Measure, Change]:
        """Only what both profiles have measured."""
        return dict([*self._times(), *self._memory(), *self._devices()])

    def _both(self, read: Callable[[Run], float | None]) -> tuple[float, float] | None:
        old, new = read(self._old), read(self._new)
        return None if old is None or new is None else (old, new)

    def _times(self) -> Iterator[tuple[Measure, Change]]:
        by_cpu, by_waits = (self._by_lines.get(each, 0.0) for each in (change.CPU, change.WAIT))
        if self._old.step_durations and self._new.step_durations:
            yield change.STEP, self._step()
        if values := self._both(lambda run: run.profile.elapsed_s):
            quick, slow = self._quicker_first(*values)
            cores = slow.line_cpu_s * (1 + slow.crowding) / max(values) if max(values) else 1.0
            queueing_s = slow.crowded_s(quick) + slow.hidden_queueing_s / max(1.0, cores)
            noise_s = self._share_of(quick) * min(values) + self._fixed_s + queueing_s
            threads = (slow.line_cpu_s + slow.wait_s) / max(values) if max(values) else 1.0
            yield change.ELAPSED, _total(*values, noise_s, (by_cpu + by_waits) / max(1.0, threads))
        if values := self._both(lambda run: run.profile.cpu_s):
            yield change.CPU, _total(*values, self._variation * min(values) + self._fixed_s, by_cpu)
        if change.WAIT in self._by_lines:
            values = self._old.wait_s, self._new.wait_s
            yield change.WAIT, _total(*values, self._wait_noise_s(*values), by_waits)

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

    def _step(self) -> Change:
        runs = self._old.step_durations, self._new.step_durations
        old, new = map(statistics.median, runs)
        scatter_s = _STEP_SIGMAS * math.hypot(*map(_error_of_median, runs))
        machine_s = self._share_of(self._quicker_first(old, new)[0]) * min(old, new)
        return Change(old, new, math.hypot(scatter_s, machine_s))

    def _memory(self) -> Iterator[tuple[Measure, Change]]:
        if values := self._both(lambda run: run.profile.peak_memory_bytes):
            yield change.PEAK, memory_change(*values)

    def _devices(self) -> Iterator[tuple[Measure, Change]]:
        if values := self._both(_utilization_pct):
            busy = min(1.0, sum(values) / 200)
            points = _LEAST_UTILIZATION_POINTS + 100 * self._variation * busy * (1 - busy)
            yield change.UTILIZATION, Change(*values, points)
        shares = {change.IDLE: 1.0, change.KERNEL: STEADY_PART, change.ENERGY: 1.0}
        for measure, share in shares.items():
            old, new = (_summed(run, measure.key) for run in (self._old, self._new))
            if old is not None and new is not None:
                noise = share * self._variation * min(old, new) + self._floor(measure)
                yield measure, _total(old, new, noise, self._by_lines.get(measure, 0.0))
        if values := self._both(_device_peak_bytes):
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
