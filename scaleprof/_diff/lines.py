"""How each line changed, and how much of that could be noise. docs/diff.md gives the rules."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean

from scaleprof._diff import change
from scaleprof._diff.change import STEADY_PART, Change, Measure
from scaleprof._diff.matching import Pair
from scaleprof._diff.repeats import are_repeated
from scaleprof._diff.run import NO_LINE, Run, error_s, is_shared_out, own_wait_s
from scaleprof._diff.spread import critical_t, shift
from scaleprof._model import Line

_FALSE_ALARM_RATE = 0.002  # from sampling, over all lines together
_LEAST_UNCERTAIN_SHARE = 0.25  # a sample can fall to a neighbour, however large the line
_LEAST_TRACE_SHARE = 0.01  # its times are exact, but one interrupt can double a brief one
_QUEUEING_ON_A_SLEEP = 0.6  # of all hidden queueing; the rest falls to the lines that run
_LEAST_DEVICE_SHARE = 0.01
_LEAST_MEMORY_BYTES = 8 << 20  # allocators take and give back memory in large pieces
# As shares of the job's peak and of the line's own figure. Growth can fall to the next line.
_MEMORY_NOISE = {change.GROWTH.key: (0.1, 0.3), change.AT_PEAK.key: (0.02, 0.1)}

# For a rise, and again for a fall, over all lines together. Each line has a part by its size.
_SPREAD_LEVEL = 0.0025
# Three runs in all would ask for a t in the hundreds, and so hide what two single runs show.
_MOST_STANDARD_ERRORS = 8.0
_LEAST_REST = 0.1  # of a line's CPU time, for the other lines to tell the machine's speed

# An unresolved line has these by its part of the wall time, which says nothing of the line.
SHARED_OUT = (change.IDLE, change.ENERGY)
_NO_CHANGE = Change(0.0, 0.0, 0.0)


class LineChanges:
    """`variation` is how much the machine's speed may differ. Repeated runs can only widen it."""

    def __init__(self, old: Run, new: Run, pairs: list[Pair], variation: float) -> None:
        self._old, self._new = old, new
        self._runs = [*old.runs, *new.runs]
        self._pairs = pairs
        self._lines = [(pair.old or NO_LINE, pair.new or NO_LINE) for pair in pairs]
        self._is_rewritten = [pair.match in ("edited", "added", "removed") for pair in pairs]
        self._variation = variation
        self._cpu_variation = max(variation, _measured_variation(old, new))
        traced_s = old.profile.elapsed_s if old.profile.from_trace else None
        self._least_s = _LEAST_TRACE_SHARE * (traced_s or 0.0)
        self._sigmas = NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / 2 / max(len(pairs), 1))
        # The indexes of the pairs that are unresolved in any run.
        self.unresolved = frozenset(
            index
            for index, (before, after) in enumerate(self._lines)
            if _is_unresolved(old, before) or _is_unresolved(new, after)
        )

    def by_measure(self) -> dict[Measure, list[Change]]:
        """A change for every pair, in their order, for what all runs have measured."""
        if not all(run.profile.sampled_lines for run in self._runs):
            return {}
        changes = {change.CPU: self._cpu(), change.WAIT: self._waits()}
        optional: dict[Measure, Callable[[Measure], list[Change]]] = {
            change.AWAIT: self._awaits,
            change.IDLE: self._idle,
            change.KERNEL: self._kernels,
            change.ENERGY: self._energy,
            change.GROWTH: self._memory,
            change.AT_PEAK: self._memory,
        }
        for measure, compare in optional.items():
            if all(_has(run, measure.key) for run in self._runs):
                changes[measure] = compare(measure)
        if are_repeated(self._old, self._new):
            for measure, of_pairs in changes.items():
                whole = sum(abs(each.old) + abs(each.new) for each in of_pairs)
                for index, each in enumerate(of_pairs):
                    if each.is_real:
                        of_pairs[index] = self._within_spread(measure, [index], each, whole)
        return changes

    def joint(self, measure: Measure) -> Change:
        """Of the unresolved lines together, for a measure that is shared out among them."""
        indexes = sorted(self.unresolved)
        olds, news = self._by_run(measure, indexes)
        old, new = fmean(olds), fmean(news)
        # They have what the resolved lines leave of the device's total.
        errors_s = (
            _error_s(side, line)
            for index, lines in enumerate(self._lines)
            if index not in self.unresolved and measure is change.IDLE
            for side, line in zip((self._old, self._new), lines, strict=True)
        )
        least = _LEAST_DEVICE_SHARE * sum(map(min, self._on_devices(measure)))
        if measure is change.IDLE:
            joint = self._timed(old, new, math.hypot(least, *errors_s))
        else:
            wall_s = sum(line.wall_s for index in indexes for line in self._lines[index])
            joint = self._drawn(old, new, wall_s, least)
        if joint.is_real and are_repeated(self._old, self._new):
            return self._within_spread(measure, indexes, joint, old + new)
        return joint

    def _by_run(self, measure: Measure, indexes: list[int]) -> tuple[list[float], list[float]]:
        """Each old and each new run's figure, summed over those pairs."""

        def of_side(side: Run, lines: list[Line | None]) -> list[float]:
            sums = [0.0] * len(side.runs)
            for line in lines:
                for number, own in enumerate(side.lines_of(line)):
                    sums[number] += _value(measure, side.runs[number], own)
            return sums

        pairs = [self._pairs[index] for index in indexes]
        olds, news = [pair.old for pair in pairs], [pair.new for pair in pairs]
        return of_side(self._old, olds), of_side(self._new, news)

    def _within_spread(
        self, measure: Measure, indexes: list[int], least: Change, whole: float
    ) -> Change:
        """Widens the allowance to what the line's own runs show (weighted Bonferroni)."""
        olds, news = self._by_run(measure, indexes)
        shifts = [shift(olds, news, least.noise)]
        if measure is change.CPU:
            steady = _at_mean_speed(self._old, olds), _at_mean_speed(self._new, news)
            shifts.append(shift(*steady, least.noise))
        share = (abs(least.old) + abs(least.new)) / whole / len(shifts)
        level = _SPREAD_LEVEL * 2 ** math.floor(math.log2(share))  # so that few need working out
        critical = _critical(level, shifts[0].degrees_of_freedom)
        noise = min(each.noise(least.amount, critical) for each in shifts)
        return least._replace(noise=max(least.noise, noise))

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
            machine = self._cpu_variation * min(old, new)
            changes.append(Change(old, new, math.hypot(sampling, machine)))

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
        uneven = STEADY_PART * self._cpu_variation * min(own.old, own.new)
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

    def _awaits(self, _: Measure) -> list[Change]:
        return [self._timed(old.await_s or 0.0, new.await_s or 0.0) for old, new in self._lines]

    def _on_devices(self, measure: Measure) -> list[tuple[float, float]]:
        return [
            (_value(measure, self._old, old), _value(measure, self._new, new))
            for old, new in self._lines
        ]

    def _own(self, changes: list[Change]) -> list[Change]:
        return [_NO_CHANGE if i in self.unresolved else each for i, each in enumerate(changes)]

    def _idle(self, measure: Measure) -> list[Change]:
        values = self._on_devices(measure)
        least = _LEAST_DEVICE_SHARE * sum(map(min, values))
        changes = []
        for idle_s, (old, new) in zip(values, self._lines, strict=True):
            error = math.hypot(least, _error_s(self._old, old), _error_s(self._new, new))
            changes.append(self._timed(*idle_s, error))
        return self._own(changes)

    def _kernels(self, measure: Measure) -> list[Change]:
        values = self._on_devices(measure)
        least = _LEAST_DEVICE_SHARE * sum(map(min, values))
        share = STEADY_PART * self._variation
        return [Change(old, new, math.hypot(least, share * min(old, new))) for old, new in values]

    def _energy(self, measure: Measure) -> list[Change]:
        values = self._on_devices(measure)
        least = _LEAST_DEVICE_SHARE * sum(map(min, values))
        changes = [
            self._drawn(*joules, old.wall_s + new.wall_s, least)
            for joules, (old, new) in zip(values, self._lines, strict=True)
        ]
        return self._own(changes)

    def _drawn(self, old: float, new: float, both_s: float, least: float) -> Change:
        """Energy is as uncertain as the time over which it was drawn."""
        share = self._sampling(both_s, 0.0, self._wait_sample_s) / both_s if both_s else 0.0
        machine = self._machine(old, new) * min(old, new)
        return Change(old, new, math.hypot(least, machine, share * (old + new)))

    def _memory(self, measure: Measure) -> list[Change]:
        key = measure.key
        peak = max(run.profile.peak_memory_bytes or 0 for run in self._runs)
        of_peak, of_itself = _MEMORY_NOISE[key]
        least = max(_LEAST_MEMORY_BYTES, of_peak * peak)
        changes = []
        for old, new in self._lines:
            # A line that was sampled and has no figure may hold any amount.
            of_runs = *self._old.lines_of(old), *self._new.lines_of(new)
            is_known = all(getattr(each, key) is not None or each.is_blank for each in of_runs)
            values = getattr(old, key) or 0, getattr(new, key) or 0
            changes.append(memory_change(*values, least, of_itself) if is_known else _NO_CHANGE)
        return changes


def memory_change(
    old: float, new: float, least: float = _LEAST_MEMORY_BYTES, share: float = 0.1
) -> Change:
    return Change(old, new, math.hypot(least, share * min(abs(old), abs(new))))


def _has(run: Run, key: str) -> bool:
    lines = run.profile.lines
    if hasattr(NO_LINE, key):
        return any(getattr(line, key) is not None for line in lines)
    figures = (each for line in lines if line.devices for each in run.figures_of(line))
    return any(getattr(each, key) is not None for each in figures)


def _value(measure: Measure, run: Run, line: Line) -> float:
    if measure is change.WAIT:
        return own_wait_s(line)
    if hasattr(NO_LINE, measure.key):
        return getattr(line, measure.key) or 0.0
    return sum(getattr(each, measure.key) or 0.0 for each in run.figures_of(line))


def _is_unresolved(side: Run, line: Line) -> bool:
    return bool(line.devices) and any(map(is_shared_out, side.figures_of(line)))


def _error_s(side: Run, line: Line) -> float:
    return sum(map(error_s, side.figures_of(line)))


def _critical(level: float, degrees_of_freedom: int) -> float:
    return min(_MOST_STANDARD_ERRORS, critical_t(level, degrees_of_freedom))


def _measured_variation(old: Run, new: Run) -> float:
    """The share by which the machine's mean speed could differ between the sides, by their runs."""
    olds, news = ([run.line_cpu_s for run in side.runs] for side in (old, new))
    if not are_repeated(old, new) or not all(olds + news):
        return 0.0
    of_all = shift(olds, news, 0.0)
    return math.expm1(_critical(_SPREAD_LEVEL, of_all.degrees_of_freedom) * of_all.error)


def _at_mean_speed(side: Run, seconds: Sequence[float]) -> Sequence[float]:
    """A line's CPU time in each run, had the other lines taken as long as they do on average."""
    rests = [run.line_cpu_s - own for run, own in zip(side.runs, seconds, strict=True)]
    if min(rests) <= _LEAST_REST * max(seconds):
        return seconds
    mean = fmean(rests)
    return [own * mean / rest for own, rest in zip(seconds, rests, strict=True)]
