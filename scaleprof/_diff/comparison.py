"""Two profiles, compared."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from scaleprof._diff.change import DEFAULT_NOISE_PCT, Change, Measure
from scaleprof._diff.footing import on_one_footing
from scaleprof._diff.lines import LineChanges
from scaleprof._diff.matching import Pair, pair_lines
from scaleprof._diff.run import Run
from scaleprof._diff.totals import Totals
from scaleprof._reports import figures
from scaleprof._reports.no_source import without_source

_MATERIAL_CROWDING_SHARE = 0.05
_FULL_CROWDING = 0.5


@dataclass(frozen=True)
class Comparison:
    old: Run
    new: Run
    noise_pct: float
    totals: dict[Measure, Change]
    pairs: list[Pair]
    lines: dict[Measure, list[Change]]  # in the order of the pairs
    notes: list[str]


def compare(old: Run, new: Run, noise_pct: float = DEFAULT_NOISE_PCT) -> Comparison:
    """`noise_pct` is how much the machine's speed may differ between the runs."""
    old, new, notes = on_one_footing(old, new)
    pairs = pair_lines(old.profile, new.profile)
    # Threads that take turns on a core evict each other's caches, so their CPU time varies more.
    crowding = min(1.0, max(old.crowding, new.crowding) / _FULL_CROWDING)
    variation = noise_pct / 100 * (1 + crowding)
    lines = LineChanges(old, new, pairs, variation).by_measure()
    totals = Totals(old, new, lines, variation).by_measure()
    return Comparison(old, new, noise_pct, totals, pairs, lines, [*_notes(old, new), *notes])


def without_text(comparison: Comparison) -> Comparison:
    old, new = (
        Run(run.name, without_source(run.profile)) for run in (comparison.old, comparison.new)
    )
    pairs = [
        Pair(before and replace(before, source=None), after and replace(after, source=None), match)
        for before, after, match in comparison.pairs
    ]
    return replace(comparison, old=old, new=new, pairs=pairs)


def _notes(old: Run, new: Run) -> Iterator[str]:
    """What else differs between the runs, and could pass for a change in the program."""
    for run, other in ((old, new), (new, old)):
        if not run.profile.complete:
            yield f"{run.name} is a checkpoint, saved before its job ended."
        if run.profile.exit_code:
            yield f"The job of {run.name} failed, so it may not have done all its work."
        if run.profile.from_trace and not other.profile.from_trace:
            yield f"Only {run.name} comes from a trace, whose times are not those of sampling."
        if other.profile.sampled_lines and not run.profile.sampled_lines:
            yield f"{run.name} has no lines, so only the totals are compared."
        crowded_s = run.crowded_s(other)
        if crowded_s > _MATERIAL_CROWDING_SHARE * (run.profile.elapsed_s or 0.0):
            lost = figures.seconds(crowded_s)
            yield f"{run.name} lost about {lost} more to a busy machine, which counts as noise."
    before, after = _setting(old), _setting(new)
    for what in before:
        if before[what] and after[what] and before[what] != after[what]:
            yield f"The {what} went from {before[what]} to {after[what]}."


def _setting(run: Run) -> dict[str, object]:
    return {
        "number of ranks": len({each.rank for each in run.profile.processes} - {None}),
        "number of devices that the job may use": len(run.devices),
        "kind of device": " and ".join(sorted({each.name for each in run.devices if each.name})),
    }
