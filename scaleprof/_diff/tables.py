"""The rows that every form of a comparison shows."""

from typing import NamedTuple

from scaleprof._diff import change
from scaleprof._diff.change import Change, Measure
from scaleprof._diff.comparison import Comparison
from scaleprof._diff.matching import Pair
from scaleprof._diff.repeats import are_repeated
from scaleprof._diff.run import Run
from scaleprof._landmarks import BRIEF_CALLS
from scaleprof._model import Line
from scaleprof._reports import figures, labels

NOISE = "noise"
NO_REAL_CHANGE = "No line changed by more than noise."

_TITLES = {  # with the rows that fit a short screen
    change.CPU: ("CPU time", "over all threads", 8),
    change.WAIT: ("Waits", "summed over threads, without waits for a busy machine", 4),
    change.AWAIT: ("Awaits", "summed over tasks", 3),
    change.IDLE: ("Device idle time", "while the line ran or waited", 4),
    change.KERNEL: ("Kernel time", "of the kernels that the line launched", 4),
    change.ENERGY: ("Device energy", "while the line ran or waited", 2),
    change.GROWTH: ("Memory growth", "net change of private resident memory", 3),
    change.AT_PEAK: ("Memory at the peak", "allocated on the line and live then", 3),
}
_TRACED = "Host time", "wall time, summed over threads"
_LEAST_SHARE_OF_ALL = 0.002


class Row(NamedTuple):
    name: str  # of the total, or of the line's place
    cells: dict[str, str]  # by heading
    change: Change
    word: str  # which way it went, or NOISE
    tone: str  # "worse", "better" or NOISE
    function: str = ""
    source: str = ""
    history: str = ""  # where the line was, or that it is new
    old_source: str = ""  # of an edited line
    path: str = ""

    @property
    def size(self) -> float:
        return max(abs(self.change.old), abs(self.change.new))


class Table(NamedTuple):
    title: str
    meaning: str
    rows: list[Row]
    left_out: int = 0  # real changes


def runs_text(side: Run) -> str:
    """How many runs a side has, and how long they took."""
    times = [run.profile.elapsed_s for run in side.runs if run.profile.elapsed_s is not None]
    text = figures.counted(len(side.runs), "run")
    if len(times) < 2:
        return text
    return f"{text} of {figures.seconds(min(times))} to {figures.seconds(max(times))}"


def noise_text(comparison: Comparison) -> str:
    if are_repeated(comparison.old, comparison.new):
        return (
            "Totals are the medians of the runs, and lines the means. Noise is what sampling or "
            "the spread of the runs could cause."
        )
    return (
        "Noise is what sampling could cause, or a machine whose speed varies by "
        f"{figures.percent(comparison.noise_pct)}."
    )


def total_rows(comparison: Comparison) -> list[Row]:
    totals = comparison.totals.items()
    return [
        _row(measure.label, _for(comparison, measure), each)
        for measure, each in totals
        if each.old or each.new
    ]


def line_tables(comparison: Comparison, top: int | None, room: int = 1) -> list[Table]:
    """The real changes, in `room` times a short screen's rows. With `top`, noise follows them."""
    chosen = {
        measure: _chosen(comparison.pairs, changes, top, room * _TITLES[measure][2])
        for measure, changes in comparison.lines.items()
    }
    names = _FileNames(comparison)
    tables = []
    for measure, (indexes, left_out) in chosen.items():
        rows = [_line_row(comparison, measure, index, names) for index in indexes]
        joint = comparison.joint.get(measure)
        if joint and (joint.is_real or (top and (joint.old or joint.new))):
            rows.append(_joint_row(comparison, measure))
        if rows:
            is_wall = measure is change.CPU and comparison.new.profile.from_trace
            tables.append(Table(*(_TRACED if is_wall else _TITLES[measure][:2]), rows, left_out))
    return tables


def _chosen(
    pairs: list[Pair], changes: list[Change], top: int | None, most: int
) -> tuple[list[int], int]:
    listed = [
        index
        for index, each in enumerate(changes)
        if (each.is_real or (top and (each.old or each.new)))
        and pairs[index].latest.file != BRIEF_CALLS
    ]
    real = sum(changes[index].is_real for index in listed)
    listed.sort(key=lambda index: (not changes[index].is_real, -abs(changes[index].amount)))
    if not top:
        least = _LEAST_SHARE_OF_ALL * sum(abs(each.old) for each in changes)
        listed = [
            index for index in listed[:most] if abs(changes[index].amount) >= least
        ] or listed[:1]
    return listed[:top], max(0, real - len(listed[:top]))


class _FileNames:
    """Each side's by itself, so that two checkouts do not make every name long."""

    def __init__(self, comparison: Comparison) -> None:
        pairs = comparison.pairs
        self._old = labels.short_file_names(pair.old for pair in pairs if pair.old)
        self._new = labels.short_file_names(pair.new for pair in pairs if pair.new)

    def old(self, line: Line) -> str:
        return labels.location(line, self._old)

    def latest(self, pair: Pair) -> str:
        return labels.location(pair.latest, self._new if pair.new else self._old)


def _line_row(comparison: Comparison, measure: Measure, index: int, names: _FileNames) -> Row:
    pair = comparison.pairs[index]
    row = _row(names.latest(pair), _for(comparison, measure), comparison.lines[measure][index])
    if measure is change.IDLE:
        row.cells["busy"] = _busy(comparison, [pair])
    return row._replace(
        function=labels.function_beside(pair.latest),
        source=labels.source_text(pair.latest),
        path=pair.latest.file,
        history=_history(pair, names),
        old_source=labels.source_text(pair.old) if pair.old and pair.match == "edited" else "",
    )


def _joint_row(comparison: Comparison, measure: Measure) -> Row:
    """It comes last, since it is no line to rank."""
    name = figures.counted(len(comparison.unresolved), "unresolved line")
    row = _row(name, _for(comparison, measure), comparison.joint[measure])
    if measure is change.IDLE:
        row.cells["busy"] = _busy(comparison, [comparison.pairs[i] for i in comparison.unresolved])
    return row


def _history(pair: Pair, names: _FileNames) -> str:
    if pair.old is None or pair.new is None:
        return pair.match or ("only in new" if pair.new else "only in old")
    origin = names.old(pair.old)
    was = "" if origin == names.latest(pair) else f"was {origin}"
    return ", ".join(filter(None, ["edited" if pair.match == "edited" else "", was]))


def _busy(comparison: Comparison, pairs: list[Pair]) -> str:
    old = _utilization(comparison.old, [pair.old for pair in pairs if pair.old])
    new = _utilization(comparison.new, [pair.new for pair in pairs if pair.new])
    return f"{old} to {new}"


def _utilization(side: Run, lines: list[Line]) -> str:
    of_lines = [each for line in lines for each in side.figures_of(line)]
    busy_s = sum(each.busy_s or 0.0 for each in of_lines)
    watched_s = busy_s + sum(each.idle_s or 0.0 for each in of_lines)
    return figures.percent(100 * busy_s / watched_s) if watched_s else "-"


def _for(comparison: Comparison, measure: Measure) -> Measure:
    """With its times as fine as the profiles have them."""
    if measure.write is not figures.seconds:
        return measure
    return measure._replace(write=figures.seconds_of(comparison.new.profile))


def _row(name: str, measure: Measure, each: Change) -> Row:
    sign = "+" if each.amount > 0 else "-" if each.amount else ""
    is_percent = measure is change.UTILIZATION
    amount = f"{abs(each.amount):.0f} points" if is_percent else measure.write(abs(each.amount))
    old = measure.write(each.old)
    has_ratio = each.old > 0 and each.new >= 0 and not is_percent and not old.startswith("<")
    cells = {
        "old": old,
        "new": measure.write(each.new),
        "change": _signed(sign, amount),
        "of old": _ratio(each, sign) if has_ratio else "",
    }
    if not each.is_real:
        return Row(name, cells, each, NOISE if each.amount else "same", NOISE)
    word = measure.up if each.amount > 0 else measure.down
    return Row(name, cells, each, word, "worse" if (each.amount > 0) != is_percent else "better")


def _ratio(each: Change, sign: str) -> str:
    if each.new >= 10 * each.old:
        return f"{each.new / each.old:,.0f}x"
    return _signed(sign, figures.percent(100 * abs(each.amount) / each.old))


def _signed(sign: str, figure: str) -> str:
    return figure if figure.startswith("<") else sign + figure
