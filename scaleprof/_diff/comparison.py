"""Two sides, each a run or repeated runs, compared."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from scaleprof._diff.change import DEFAULT_NOISE_PCT, Change, Measure
from scaleprof._diff.footing import on_one_footing
from scaleprof._diff.lines import SHARED_OUT, LineChanges
from scaleprof._diff.matching import Pair, pair_lines
from scaleprof._diff.repeats import are_repeated, took_turns
from scaleprof._diff.run import Run
from scaleprof._diff.spread import shift
from scaleprof._diff.totals import Totals
from scaleprof._reports import figures
from scaleprof._reports.no_source import without_source

_MATERIAL_CROWDING_SHARE = 0.05
_FULL_CROWDING = 0.5
# What remains of the guess beside a measured spread, since a machine also drifts.
_LEAST_MEASURED_NOISE_PCT = 2.0
_LEAST_MEASURED_LINE_NOISE_PCT = 15.0
_LEAST_VANISHED_SHARE = 0.5
_MATERIAL_ERROR = 0.08  # from which a quarter reads as under a tenth in about 1 case of 20


@dataclass(frozen=True)
class Comparison:
    old: Run
    new: Run
    noise_pct: float  # with repeated runs, the least
    totals: dict[Measure, Change]
    pairs: list[Pair]
    lines: dict[Measure, list[Change]]  # in the order of the pairs
    unresolved: frozenset[int]  # the pairs that have no idle time or energy of their own
    joint: dict[Measure, Change]  # what those have together
    notes: list[str]


def compare(old: Run, new: Run, noise_pct: float | None = None) -> Comparison:
    """`noise_pct` is how much the machine's speed may differ between the sides."""
    old, new, notes = on_one_footing(old, new)
    pairs = pair_lines(old.profile, new.profile)
    if are_repeated(old, new):
        noise_pct = _LEAST_MEASURED_NOISE_PCT if noise_pct is None else noise_pct
        variation = noise_pct / 100
        line_variation = max(variation, _LEAST_MEASURED_LINE_NOISE_PCT / 100)
    else:
        noise_pct = DEFAULT_NOISE_PCT if noise_pct is None else noise_pct
        # Threads that take turns on a core evict each other's caches, so CPU time varies more.
        crowding = min(1.0, max(old.crowding, new.crowding) / _FULL_CROWDING)
        variation = line_variation = noise_pct / 100 * (1 + crowding)
    changes = LineChanges(old, new, pairs, line_variation)
    lines, unresolved = changes.by_measure(), changes.unresolved
    has_group = len(unresolved) > 1  # the sum over one line would pass for that line's own
    joint = {each: changes.joint(each) for each in SHARED_OUT if each in lines and has_group}
    by_lines = {measure: _real_sum(of_pairs) for measure, of_pairs in lines.items()}
    for measure, each in joint.items():
        by_lines[measure] += _real_sum([each])
    totals = Totals(old, new, by_lines, variation).by_measure()
    doubts = [*_about_scatter(old, new), *_about_vanished_work(old, new, pairs)]
    notes = [*_notes(old, new), *doubts, *notes]
    return Comparison(old, new, noise_pct, totals, pairs, lines, unresolved, joint, notes)


def _real_sum(changes: list[Change]) -> float:
    return sum(each.amount for each in changes if each.is_real)


def without_text(comparison: Comparison) -> Comparison:
    old, new = copy.copy(comparison.old), copy.copy(comparison.new)
    old.profile, new.profile = without_source(old.profile), without_source(new.profile)
    pairs = [
        Pair(before and replace(before, source=None), after and replace(after, source=None), match)
        for before, after, match in comparison.pairs
    ]
    return replace(comparison, old=old, new=new, pairs=pairs)


def _notes(old: Run, new: Run) -> Iterator[str]:
    """What else differs between the runs, and could pass for a change in the program."""
    for run in (*old.runs, *new.runs):
        if not run.profile.complete:
            yield f"{run.name} is a checkpoint, saved before its job ended."
        if run.profile.exit_code:
            yield f"The job of {run.name} failed, so it may not have done all its work."
    known = {run.identity for run in old.runs if run.profile.started_unix_s}
    if stale := next((run for run in new.runs if run.identity in known), None):
        yield f"The run of {stale.name} is on both sides."
    for run, other in ((old, new), (new, old)):
        if run.profile.from_trace and not other.profile.from_trace:
            yield f"Only {run.name} comes from a trace, whose times are not those of sampling."
        if other.profile.sampled_lines and not run.profile.sampled_lines:
            yield f"{run.name} has no lines, so only the totals are compared."
        crowded_s = 0.0 if took_turns(old, new) else run.crowded_s(other)
        if crowded_s > _MATERIAL_CROWDING_SHARE * (run.profile.elapsed_s or 0.0):
            lost = figures.seconds(crowded_s)
            yield f"{run.name} lost about {lost} more to a busy machine, which counts as noise."
    before, after = _setting(old), _setting(new)
    for what in before:
        if before[what] and after[what] and before[what] != after[what]:
            yield f"The {what} went from {before[what]} to {after[what]}."


def _about_scatter(old: Run, new: Run) -> Iterator[str]:
    """The gate passes on the measured rise, which noise can also have lowered."""
    olds, news = ([run.profile.elapsed_s or 0.0 for run in side.runs] for side in (old, new))
    if are_repeated(old, new) and all(olds + news) and not old.profile.from_trace:
        error = math.expm1(shift(olds, news, 0.0).error)
        if error > _MATERIAL_ERROR:
            yield (
                "The runs scatter widely: the change in elapsed time has a standard error of "
                f"{100 * error:.0f} points. More runs or a quieter machine would narrow that."
            )


def _about_vanished_work(old: Run, new: Run, pairs: list[Pair]) -> Iterator[str]:
    """A shell's pipeline or an `except` can give a job that broke off the status 0."""
    whole_s = sum(line.steady_s for line in old.profile.lines)
    vanished_s = sum(
        before.steady_s
        for before, after, match in pairs
        if before and after and match != "edited" and not after.ranked_s
    )
    if vanished_s > _LEAST_VANISHED_SHARE * whole_s and not new.profile.exit_code:
        yield (
            f"Lines that took {figures.percent(100 * vanished_s / whole_s)} of the time of "
            f"{old.name} are unchanged but take none in {new.name}. Check that it did all its work."
        )


def _setting(run: Run) -> dict[str, object]:
    return {
        "number of ranks": len(run.ranks),
        "number of devices that the job may use": len(run.devices),
        "kind of device": " and ".join(sorted({each.name for each in run.devices if each.name})),
    }
