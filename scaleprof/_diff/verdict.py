"""Whether the job got slower, and what `--fail-above` makes of that."""

import math
from typing import NamedTuple

from scaleprof._diff import change
from scaleprof._diff.change import Change, Measure
from scaleprof._diff.comparison import Comparison
from scaleprof._diff.obstacles import first_obstacle
from scaleprof._diff.repeats import are_repeated, took_turns
from scaleprof._errors import UsageError
from scaleprof._reports import figures

PASSED, FAILED, UNDECIDED = 0, 1, 3  # exit statuses; 2 is that of a UsageError


class Verdict(NamedTuple):
    text: str
    status: int = PASSED
    slowdown_pct: float = 0.0  # the largest real rise
    rise_pct: float | None = None  # the largest rise, real or not
    limit_pct: float | None = None

    @property
    def fails(self) -> bool:
        return self.status == FAILED


class _Slowdown(NamedTuple):
    measure: Measure
    change: Change
    pct: float  # negative where the job got faster
    remark: str = ""


def judge(comparison: Comparison, limit_pct: float | None) -> Verdict:
    """Raises UsageError if there is a limit, and the profiles cannot be held to it."""
    if obstacle := first_obstacle(comparison.old, comparison.new):
        if limit_pct is None:
            return Verdict(f"The profiles do not tell which job is slower: {obstacle.cause}.")
        raise UsageError(f"--fail-above cannot judge, since {obstacle.cause}; {obstacle.remedy}")
    slowdowns = _slowdowns(comparison)
    real = [each for each in slowdowns if each.change.is_real and each.pct > 0]
    real_pct = max((each.pct for each in real), default=0.0)
    queued = _with_doubtful_queueing(comparison, slowdowns[0])
    largest = max([*slowdowns, *queued], key=lambda each: each.pct)
    text, status = _sentence(real, slowdowns), PASSED
    if limit_pct is not None:
        word = "Passed"
        if round(real_pct, 6) > limit_pct:
            word, status = "Failed", FAILED
        elif round(largest.pct, 6) > limit_pct:
            word, status = "Undecided on", UNDECIDED
            over = [each for each in slowdowns if round(each.pct, 6) > limit_pct]
            text = _doubt(comparison, over[0]) if over else _doubt_of_queueing(largest)
        text = f"{word} --fail-above {limit_pct:g}. {text}"
    if are_repeated(comparison.old, comparison.new):
        before, after = len(comparison.old.runs), len(comparison.new.runs)
        text += f" These are the medians of {figures.counted(before, 'old run')} and {after:,} new."
    return Verdict(text, status, real_pct, largest.pct, limit_pct)


def _slowdowns(comparison: Comparison) -> list[_Slowdown]:
    """The job's duration first."""
    totals, old, new = comparison.totals, comparison.old, comparison.new
    if change.STEP in totals:  # a trace is as long as its maker chose
        return [_whole(comparison, m) for m in (change.STEP, change.MEAN_STEP) if m in totals]
    elapsed = totals[change.ELAPSED]
    if change.UNQUEUED in totals:
        duration = _whole(comparison, change.UNQUEUED)
        is_faster = duration.pct < 0 and elapsed.amount < 0  # an estimate alone excuses nothing
    elif took_turns(old, new):
        duration = _whole(comparison, change.ELAPSED)
        is_faster = duration.pct < 0
    else:
        duration = _less_queueing(elapsed, new.crowded_s(old))
        is_faster = elapsed.amount + old.crowded_s(new) < 0
    cpu = totals.get(change.CPU)
    # More CPU time is the fair price of a shorter run, as with more workers.
    if not cpu or (is_faster and duration.change.is_real):
        return [duration]
    duration_s = elapsed.old - old.crowding * cpu.old - old.hidden_queueing_s
    pct = _pct(cpu.amount, max(cpu.old, duration_s))
    remark = f", which is {figures.percent(abs(pct))} of the old elapsed time"
    if round(pct) != round(_pct(cpu.amount, elapsed.old)):
        remark += " without waits for a busy machine"
    is_reduced = _reads_lower(pct, _pct(cpu.amount, cpu.old))
    return [duration, _Slowdown(change.CPU, cpu, pct, remark if is_reduced else "")]


def _whole(comparison: Comparison, measure: Measure) -> _Slowdown:
    total = comparison.totals[measure]
    return _Slowdown(measure, total, _pct(total.amount, total.old))


def _less_queueing(elapsed: Change, crowded_s: float) -> _Slowdown:
    own_s = max(0.0, elapsed.amount - crowded_s) if elapsed.amount > 0 else elapsed.amount
    pct = _pct(own_s, elapsed.old)
    is_reduced = _reads_lower(pct, _pct(elapsed.amount, elapsed.old))
    remark = f", or {figures.percent(pct)} without waits for a busy machine"
    return _Slowdown(change.ELAPSED, elapsed, pct, remark if is_reduced else "")


def _with_doubtful_queueing(comparison: Comparison, duration: _Slowdown) -> list[_Slowdown]:
    """The rise in elapsed time, with the waits that were set aside but may be the job's own.

    A job that starts too many threads, or pins them to one core, waits as on a busy machine.
    """
    old, new = comparison.old, comparison.new
    if duration.measure is change.STEP or took_turns(old, new):
        return []
    elapsed = _whole(comparison, change.ELAPSED)
    if duration.measure is change.UNQUEUED:
        before_s, after_s = (side.queued_s - side.preempted_s for side in (old, new))
        pct = duration.pct + _pct(after_s - before_s, duration.change.old)
        return [elapsed._replace(pct=min(pct, elapsed.pct))]
    # A busier machine in the old run can also hide lines that really wait longer in the new.
    longer_s = sum(each.amount for each in comparison.lines.get(change.WAIT, ()) if each.is_real)
    threads = (new.line_cpu_s + new.wait_s) / elapsed.change.new
    hidden_s = min(old.crowded_s(new) + elapsed.change.amount, longer_s / max(1.0, threads))
    return [elapsed._replace(pct=max(elapsed.pct, _pct(hidden_s, elapsed.change.old)))]


def _doubt(comparison: Comparison, slowdown: _Slowdown) -> str:
    moved = _capitalized(_moved(slowdown))
    if are_repeated(comparison.old, comparison.new):
        return f"{moved}, but that is within noise. More runs, recorded in turn, can settle it."
    return (
        f"{moved}, but a machine whose speed varies by {comparison.noise_pct:g}% could cause that. "
        "To settle it, give each side a folder of four runs or, on a steady machine, "
        "a lower --noise."
    )


def _doubt_of_queueing(elapsed: _Slowdown) -> str:
    return (
        f"{_capitalized(_moved(elapsed))}, but the sides differ in their waits for a core or in "
        "imports, which can cause a rise or hide one. To settle it, give each side a folder of "
        "four runs, recorded in turn."
    )


def _pct(amount: float, base: float) -> float:
    return 100 * amount / max(base, 1e-6)


def _reads_lower(pct: float, whole_pct: float) -> bool:
    return round(pct) != round(whole_pct) and abs(pct) < 0.95 * abs(whole_pct)


def _sentence(real: list[_Slowdown], slowdowns: list[_Slowdown]) -> str:
    if real:
        return f"Slower: {'; '.join(map(_moved, real))}."
    if faster := next((each for each in slowdowns if each.change.is_real and each.pct < 0), None):
        return f"Faster: {_moved(faster)}."
    return f"No change in speed beyond noise: {_moved(slowdowns[0])}."


def _moved(slowdown: _Slowdown) -> str:
    measure, (old, new, *_) = slowdown.measure, slowdown.change
    if math.isclose(old, new):
        return f"{measure.label} stayed at {measure.write(old)}"
    size = f" {figures.percent(abs(_pct(new - old, old)))}," if old else ""
    span = f"from {measure.write(old)} to {measure.write(new)}"
    return f"{measure.label} {'rose' if new > old else 'fell'}{size} {span}{slowdown.remark}"


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]
