"""How each line changed, and how much of that could be noise. docs/diff.md gives the rules."""

import math
from collections.abc import Callable
from statistics import NormalDist

from scaleprof._diff import change
from scaleprof._diff.change import STEADY_PART, Change, Measure
from scaleprof._diff.matching import Pair
from scaleprof._diff.run import Run, own_wait_s
from scaleprof._model import Line

_FALSE_ALARM_RATE = 0.002  # from sampling, over all lines together
_LEAST_UNCERTAIN_SHARE = 0.25  # a sample can fall to a neighbour, however large the line
_UNRESOLVED_ERROR_PCT = 50.0
_LEAST_TRACE_SHARE = 0.01  # its times are exact, but one interrupt can double a brief one
_QUEUEING_ON_A_SLEEP = 0.6  # of all hidden queueing; the rest falls to the lines that run
_LEAST_DEVICE_SHARE = 0.01
_LEAST_MEMORY_BYTES = 8 << 20  # allocators take and give back memory in large pieces
# As shares of the job's peak and of the line's own figure. Growth can fall to the next line.
_MEMORY_NOISE = {change.GROWTH.key: (0.1, 0.3), change.AT_PEAK.key: (0.02, 0.1)}

_NO_LINE = Line(file="", line=0)


class LineChanges:
    """Each method returns a change for every pair, in their order."""

    def __init__(self, old: Run, new: Run, pairs: list[Pair], variation: float) -> None:
        self._old, self._new = old, new
        self._lines = [(pair.old or _NO_LINE, pair.new or _NO_LINE) for pair in pairs]
        self._is_rewritten = [pair.match in ("edited", "added", "removed") for pair in pairs]
        self._variation = variation
        traced_s = old.profile.elapsed_s if old.profile.from_trace else None
        self._least_s = _LEAST_TRACE_SHARE * (traced_s or 0.0)
        self._sigmas = NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / 2 / max(len(pairs), 1))

    def by_measure(self) -> dict[Measure, list[Change]]:
        """Only what both profiles have measured."""
        if not (self._old.profile.sampled_lines and self._new.profile.sampled_lines):
            return {}
        changes = {change.CPU: self._cpu(), change.WAIT: self._waits()}
        optional: dict[Measure, Callable[[str], list[Change]]] = {
            change.AWAIT: self._awaits,
            change.IDLE: self._idle,
            change.KERNEL: self._kernels,
            change.ENERGY: self._energy,
            change.GROWTH: self._memory,
            change.AT_PEAK: self._memory,
        }
        for measure, compare in optional.items():
            if _has(self._old, measure.key) and _has(self._new, measure.key):
                changes[measure] = compare(measure.key)
        return changes

    def _sampling(self, old: float, new: float, sample_s: float, whole_s: float = 0.0) -> float:
        """Counts of samples are binomial, since a clock tells the whole."""
        rest = max(_LEAST_UNCERTAIN_SHARE, 1 - (old + new) / whole_s) if whole_s else 1.0
        return max(self._least_s, self._sigmas * math.sqrt(sample_s * (old + new) * rest))

    def _cpu(self) -> list[Change]:
        """A slower machine slows all lines, so a smaller change counts if the others lack it."""
        sample_s = (self._old.cpu_sample_s + self._new.cpu_sample_s) / 2
        whole_s = self._old.line_cpu_s + self._new.line_cpu_s
        changes = []
        for before, after in self._lines:
            old, new = before.cpu_s, after.cpu_s
            sampling = self._sampling(old, new, sample_s, whole_s)
            changes.append(Change(old, new, math.hypot(sampling, self._variation * min(old, new))))

        is_witness = [
            not (each.is_real or is_rewritten)
            for each, is_rewritten in zip(changes, self._is_rewritten, strict=True)
        ]
        witnesses = [each for each, counts in zip(changes, is_witness, strict=True) if counts]
        old_s, new_s = sum(each.old for each in witnesses), sum(each.new for each in witnesses)
        for index, each in enumerate(changes):
            if not each.is_real and abs(each.amount) > sample_s:
                rest = (old_s - each.old, new_s - each.new) if is_witness[index] else (old_s, new_s)
                noise = self._against_the_rest(each, *rest, sample_s)
                changes[index] = Change(each.old, each.new, min(each.noise, noise))
        return changes

    def _against_the_rest(self, own: Change, old_s: float, new_s: float, sample_s: float) -> float:
        both_s = own.old + own.new
        if min(old_s, new_s) <= 0.01 * both_s:
            return math.inf
        uneven = STEADY_PART * self._variation * min(own.old, own.new)
        sampling = self._sampling(own.old, own.new, sample_s)
        drift = math.copysign(own.old, own.amount) * (new_s / old_s - 1)
        with_theirs = sampling * math.sqrt(1 + both_s / (old_s + new_s))
        return max(math.hypot(sampling, uneven), drift + math.hypot(with_theirs, uneven))

    def _waits(self) -> list[Change]:
        whole_s = self._old.wait_s + self._new.wait_s
        changes = []
        for before, after in self._lines:
            old, new = own_wait_s(before), own_wait_s(after)
            kinds = (before if old < new else after).waits_s
            longer, its_line = (self._new, after) if old < new else (self._old, before)
            is_asleep = its_line.waits_s.get("sleep", 0.0) > max(old, new) / 2
            queueing_s = longer.hidden_queueing_s * (_QUEUEING_ON_A_SLEEP if is_asleep else 1.0)
            device_s = kinds.get("device", 0.0)
            varying_s = max(0.0, min(old, new) - kinds.get("sleep", 0.0) - device_s)
            machine = self._machine(old, new) * varying_s + STEADY_PART * self._variation * device_s
            sampling = self._sampling(old, new, self._wait_sample_s, whole_s)
            changes.append(Change(old, new, math.hypot(sampling, machine) + queueing_s))
        return changes

    @property
    def _wait_sample_s(self) -> float:
        return (self._old.wait_sample_s + self._new.wait_sample_s) / 2

    def _machine(self, old: float, new: float) -> float:
        """The share by which a wait for other threads' work could have grown or shrunk."""
        longer, shorter = (self._new, self._old) if new > old else (self._old, self._new)
        stretch = max(1.0, (1 + longer.crowding) / (1 + shorter.crowding))
        return (1 + self._variation) * stretch - 1

    def _timed(self, old: float, new: float, error: float = 0.0) -> Change:
        sampling = self._sampling(old, new, self._wait_sample_s)
        return Change(
            old, new, math.hypot(sampling, self._machine(old, new) * min(old, new), error)
        )

    def _awaits(self, _: str) -> list[Change]:
        return [self._timed(old.await_s or 0.0, new.await_s or 0.0) for old, new in self._lines]

    def _on_devices(self, key: str) -> list[tuple[float, float]]:
        def total(run: Run, line: Line) -> float:
            return sum(getattr(each, key) or 0.0 for each in run.figures_of(line))

        return [(total(self._old, old), total(self._new, new)) for old, new in self._lines]

    def _idle(self, key: str) -> list[Change]:
        values = self._on_devices(key)
        least = _LEAST_DEVICE_SHARE * sum(map(min, values))
        return [
            self._timed(
                *idle_s, math.hypot(least, _error_s(self._old, old), _error_s(self._new, new))
            )
            for idle_s, (old, new) in zip(values, self._lines, strict=True)
        ]

    def _kernels(self, key: str) -> list[Change]:
        values = self._on_devices(key)
        least = _LEAST_DEVICE_SHARE * sum(map(min, values))
        share = STEADY_PART * self._variation
        return [Change(old, new, math.hypot(least, share * min(old, new))) for old, new in values]

    def _energy(self, key: str) -> list[Change]:
        """It is as uncertain as the time over which it was drawn."""
        values = self._on_devices(key)
        least = _LEAST_DEVICE_SHARE * sum(map(min, values))
        changes = []
        for (old, new), (before, after) in zip(values, self._lines, strict=True):
            both_s = before.wall_s + after.wall_s
            share = self._sampling(both_s, 0.0, self._wait_sample_s) / both_s if both_s else 0.0
            machine = self._machine(old, new) * min(old, new)
            changes.append(Change(old, new, math.hypot(least, machine, share * (old + new))))
        return changes

    def _memory(self, key: str) -> list[Change]:
        peak = max(run.profile.peak_memory_bytes or 0 for run in (self._old, self._new))
        of_peak, of_itself = _MEMORY_NOISE[key]
        least = max(_LEAST_MEMORY_BYTES, of_peak * peak)
        values = ((getattr(old, key) or 0, getattr(new, key) or 0) for old, new in self._lines)
        return [memory_change(old, new, least, of_itself) for old, new in values]


def memory_change(
    old: float, new: float, least: float = _LEAST_MEMORY_BYTES, share: float = 0.1
) -> Change:
    return Change(old, new, math.hypot(least, share * min(abs(old), abs(new))))


def _has(run: Run, key: str) -> bool:
    lines = run.profile.lines
    if hasattr(_NO_LINE, key):
        return any(getattr(line, key) is not None for line in lines)
    figures = (each for line in lines if line.devices for each in run.figures_of(line))
    return any(getattr(each, key) is not None for each in figures)


def _error_s(run: Run, line: Line) -> float:
    """Of the line's idle time, from the error bars of its utilization."""
    error_s = 0.0
    for each in run.figures_of(line):
        guess = 0.0 if each.resolved else _UNRESOLVED_ERROR_PCT
        error_pct = guess if each.error_pct is None else each.error_pct
        error_s += error_pct / 100 * ((each.busy_s or 0.0) + (each.idle_s or 0.0))
    return error_s
