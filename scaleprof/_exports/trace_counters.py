"""A timeline as counters, each of which keeps its value until the next point."""

from collections.abc import Iterator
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
    "power_w": ("power", "W"),
    "voltage_v": ("voltage", "V"),
    "temperature_c": ("temperature", "C"),
}


class Counter(NamedTuple):
    name: str
    unit: str
    points: list[tuple[int, float]]  # in microseconds, as the gaps are
    gaps: list[tuple[int, int]]  # with no reading, which a counter has no way to show


def counters(timeline: Timeline, job_end_s: float | None) -> Iterator[Counter]:
    """With `job_end_s` it is a process's, which uses nothing once it has ended."""
    steps = _steps(timeline.get("time_s", []))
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
        step_us = steps[0][1] - steps[0][0]
        if job_end_s is not None and end_us + step_us < microseconds(job_end_s):
            counter.points.append((end_us, 0))
        elif value is not None:
            counter.points.append((end_us, round(value, 6)))  # or the trace could end before it
        yield counter


def _steps(ends_s: list[float | None]) -> list[tuple[int, int]]:
    """A timeline gives each step's end. The first is taken to be as long as the second."""
    ends = list(accumulate((microseconds(end_s or 0.0) for end_s in ends_s), max))
    start = max(0, 2 * ends[0] - ends[1]) if len(ends) > 1 else 0
    return list(pairwise([start, *ends]))
