"""The short rankings and summaries that the HTML itself holds."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from scaleprof._landmarks import BRIEF_CALLS
from scaleprof._model import Device, Line
from scaleprof._page.lines import PageLines
from scaleprof._reports import figures

_MOST_ROWS = 10
_LEAST_BYTES = 1 << 20
_LEAST_SECONDS = 0.005


class Measure(NamedTuple):
    """A column of a ranking."""

    heading: str
    meaning: str
    amounts: list[float | None]  # for each of the page's lines
    written: Callable[[float], str]
    least: float  # below which a line is not worth a row
    missing: str = "-"  # written for a line with no amount


class Ranking(NamedTuple):
    measures: list[Measure]
    indexes: list[int]  # of the page's lines


def memory_ranking(lines: PageLines) -> Ranking:
    def measure(
        heading: str, meaning: str, amounts: list[float | None], is_signed: bool = False
    ) -> Measure:
        write = figures.size_change if is_signed else figures.size
        return Measure(heading, meaning, amounts, lambda each: write(int(each)), _LEAST_BYTES)

    return _ranking(
        lines,
        measure(
            "At peak",
            "allocated on the line, and still held when its process was largest",
            [line.memory_at_peak_bytes for line in lines.all],
        )._replace(missing=figures.UNKNOWN),
        measure(
            "Untracked",
            "growth for which --memory saw no allocation",
            [line.memory_untracked_bytes for line in lines.all],
            is_signed=True,
        ),
        measure(
            "Piled up",
            "gained by a line whose allocations keep adding up",
            [line.memory_piled_bytes for line in lines.all],
        ),
        measure(
            "Growth",
            "the net change of resident memory while the line ran",
            [line.memory_growth_bytes for line in lines.all],
            is_signed=True,
        ),
        measure(
            "Mapped",
            "the same for pages of mapped files and shared memory, which growth leaves out",
            [line.mapped_growth_bytes for line in lines.all],
            is_signed=True,
        ),
        measure(
            "Device growth",
            "the net change of the devices' memory",
            lines.device_totals["memory_growth_bytes"],
            is_signed=True,
        ),
    )


def task_ranking(lines: PageLines) -> Ranking:
    """A library's own tasks, such as a notebook kernel's, await for the whole run."""
    has_own = any(line.is_user_code for line in lines.ranked)

    def measure(heading: str, meaning: str, amounts: list[float | None]) -> Measure:
        return Measure(heading, meaning, amounts, figures.seconds, _LEAST_SECONDS)

    return _ranking(
        lines,
        measure(
            "Blocks the loop",
            "time in long stretches that kept an event loop from its other tasks",
            [line.loop_blocked_s for line in lines.all],
        ),
        measure(
            "Longest block",
            "the longest such stretch that the line had a part in",
            [line.longest_block_s for line in lines.all],
        ),
        measure(
            "Awaited",
            "how long tasks stood suspended on the line, summed over the tasks",
            [line.await_s if line.is_user_code or not has_own else None for line in lines.all],
        ),
    )


def _ranking(lines: PageLines, *measures: Measure) -> Ranking:
    """The top lines of each measure in turn, and the measures that have any."""
    used, top = [], []
    for measure in measures:
        sizes = (
            (-abs(amount), index)
            for index, amount in enumerate(measure.amounts)
            if amount and lines.all[index].file != BRIEF_CALLS
        )
        largest = heapq.nsmallest(_MOST_ROWS, sizes)
        if indexes := [index for size, index in largest if -size >= measure.least]:
            used.append(measure)
            top += indexes
    return Ranking(used, list(dict.fromkeys(top)))


def hottest(ranked: list[Line]) -> Line | None:
    """The sum of many brief calls is nothing that could be fixed."""
    return next((line for line in ranked if line.file != BRIEF_CALLS and line.steady_s), None)


def by_host(devices: list[Device]) -> dict[str, list[Device]]:
    """A profile of one host has the single key ""."""
    hosts = defaultdict(list)
    for device in devices:
        hosts[device.id.rpartition("/")[0]].append(device)
    return hosts
