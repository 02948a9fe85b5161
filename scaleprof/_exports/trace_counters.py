"""A timeline as counters, each of which keeps its value until the next point."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from scaleprof._exports.trace_slices import microseconds
from scaleprof._reports.text import printable

Timeline = dict[str, list[float | None]]

# Perfetto calls a counter by its name and then its unit.
_NAMES = {
    "utilization_pct": ("utilization", "%"),
    "cpu_pct": ("CPU", "%"),
    "memory_bytes": ("memory", "bytes"),
    "rss_bytes": ("resident memory", "bytes"),
    "private_bytes": ("private memory", "bytes"),
    "power_w": ("power", "W"),
    "voltage_v": ("voltage", "V"),
    "temperature_c": ("temperature", "C"),
}


class Counter(NamedTuple):
    name: str
    unit: str
    points: list[tuple[int, float]]  # in microseconds, as the gaps are
    gaps: list[tuple[int, int]]  # with no reading, which a counter has no way to show


def shortest_step_us(timelines: Iterable[Timeline]) -> int | None:
    ends = (_ends_us(timeline) for timeline in timelines)
    return min((each[1] - each[0] for each in ends if len(each) > 1), default=None)


def counters(
    timeline: Timeline, usual_step_us: int | None = None, job_end_s: float | None = None
) -> Iterator[Counter]:
    """With `job_end_s` it is a process's, which uses nothing once it has ended."""
    if not (ends := _ends_us(timeline)):
        return
    # A timeline gives only each step's end. The first is as long as the second, if there is one.
    step_us = shortest_step_us([timeline]) or usual_step_us or ends[0]
    steps = list(pairwise([max(0, ends[0] - step_us), *ends]))
    for key, values in timeline.items():
        if key == "time_s" or all(value is None for value in values[: len(steps)]):
            continue
        counter = Counter(*_NAMES.get(key, (printable(key), "value")), points=[], gaps=[])
        for value, run in groupby(zip(steps, values, strict=False), key=lambda each: each[1]):
            spans = [span for span, _ in run]
            start_us, end_us = spans[0][0], spans[-1][1]
            if value is None:
                counter.gaps.append((start_us, end_us))
            else:
                counter.points.append((start_us, round(value, 6)))
        if job_end_s is not None and end_us + step_us // 2 < microseconds(job_end_s):
            counter.points.append((end_us, 0))
        elif value is not None:
            counter.points.append((end_us, round(value, 6)))  # or the trace could end before it
        yield counter


def _ends_us(timeline: Timeline) -> list[int]:
    return list(accumulate((microseconds(end_s or 0) for end_s in timeline.get("time_s", [])), max))
