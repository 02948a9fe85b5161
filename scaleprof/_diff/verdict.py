"""Whether the job got slower, and whether that fails `--fail-above`."""

import math
from typing import NamedTuple

from scaleprof._diff import change
from scaleprof._diff.change import Change, Measure
from scaleprof._diff.comparison import Comparison
from scaleprof._errors import UsageError
from scaleprof._reports import figures


class Verdict(NamedTuple):
    text: str
    fails: bool = False
    slowdown_pct: float = 0.0  # what `--fail-above` is compared with: 0 unless it is real


class _Slowdown(NamedTuple):
    measure: Measure
    change: Change
    pct: float
    remark: str = ""


def judge(comparison: Comparison, limit_pct: float | None) -> Verdict:
    """Raises UsageError if there is a limit, and the profiles cannot be held to it."""
    if limit_pct is not None:
        _check_comparable(comparison)
    if comparison.old.profile.from_trace != comparison.new.profile.from_trace:
        return Verdict("A trace and a sampled profile do not tell which job took longer.")
    slowdowns = _slowdowns(comparison)
    real = [each for each in slowdowns if each.change.is_real and each.pct > 0]
    text = _sentence(real, slowdowns)
    pct = max((each.pct for each in real), default=0.0)
    if limit_pct is None:
        return Verdict(text, slowdown_pct=pct)
    if round(pct, 6) > limit_pct:
        return Verdict(f"Failed --fail-above {limit_pct:g}. {text}", True, pct)
    doubtful = (each for each in slowdowns if each.pct > limit_pct)
    if unproven := max(doubtful, key=lambda each: each.pct, default=None):
        text = (
            f"{_capitalized(_moved(unproven))}, but no line accounts for that, and a busy "
            f"machine or one whose speed varies by {comparison.noise_pct:g}% could cause it. "
            "On a steady one, give a lower --noise."
        )
    return Verdict(f"Passed --fail-above {limit_pct:g}. {text}", False, pct)


def _check_comparable(comparison: Comparison) -> None:
    old, new = comparison.old, comparison.new
    for run in (old, new):
        if not run.profile.complete:
            raise UsageError(
                f"{run.name} was saved before its job ended, so --fail-above cannot judge it; "
                "give the profile of a whole run"
            )
    if old.profile.from_trace != new.profile.from_trace:
        raise UsageError(
            f"only one of {old.name} and {new.name} comes from a trace, so --fail-above cannot "
            "judge them; record both in the same way"
        )
    if not _slowdowns(comparison):
        raise UsageError(
            f"{old.name} and {new.name} do not both have an elapsed time or a CPU time, so "
            "--fail-above cannot judge them; record them again"
        )


def _slowdowns(comparison: Comparison) -> list[_Slowdown]:
    """The job's duration first. Negative where it got faster."""
    totals, old, new = comparison.totals, comparison.old, comparison.new
    if step := totals.get(change.STEP):  # a trace is as long as its maker chose
        return [_Slowdown(change.STEP, step, _pct(step.amount, step.old))]
    slowdowns = []
    if elapsed := totals.get(change.ELAPSED):
        crowded_s = new.crowded_s(old) if elapsed.amount > 0 else 0.0
        own_s = max(0.0, elapsed.amount - crowded_s) if crowded_s else elapsed.amount
        pct = _pct(own_s, elapsed.old)
        is_reduced = _reads_lower(pct, _pct(elapsed.amount, elapsed.old))
        remark = f", or {figures.percent(pct)} without waits for a busy machine"
        slowdowns.append(_Slowdown(change.ELAPSED, elapsed, pct, remark if is_reduced else ""))
    # More CPU time is the fair price of a shorter run, as with more workers.
    is_faster = elapsed and elapsed.is_real and elapsed.amount + old.crowded_s(new) < 0
    if (cpu := totals.get(change.CPU)) and not is_faster:
        duration_s = (
            elapsed.old - old.crowding * cpu.old - old.hidden_queueing_s if elapsed else 0.0
        )
        pct = _pct(cpu.amount, max(cpu.old, duration_s))
        is_reduced = _reads_lower(pct, _pct(cpu.amount, cpu.old))
        remark = f", which is {figures.percent(abs(pct))} of the old elapsed time"
        if elapsed and round(pct) != round(_pct(cpu.amount, elapsed.old)):
            remark += " without waits for a busy machine"
        slowdowns.append(_Slowdown(change.CPU, cpu, pct, remark if is_reduced else ""))
    return slowdowns


def _pct(amount: float, base: float) -> float:
    return 100 * amount / max(base, 1e-6)


def _reads_lower(pct: float, whole_pct: float) -> bool:
    return round(pct) != round(whole_pct) and abs(pct) < 0.95 * abs(whole_pct)


def _sentence(real: list[_Slowdown], slowdowns: list[_Slowdown]) -> str:
    if real:
        return f"Slower: {'; '.join(map(_moved, real))}."
    if not slowdowns:
        return "The profiles do not tell which job took longer."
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
