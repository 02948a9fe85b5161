"""The timeline's data: readings rounded to what a chart can show, and what ran when."""

import math

from scaleprof._job import Job
from scaleprof._model import Profile
from scaleprof._page.lines import PageLines
from scaleprof._page.stacks import PageStacks

# Each reading is sent as a whole number of these units.
_UNITS = {
    "utilization_pct": 1,
    "memory_bytes": 1 << 20,
    "power_w": 0.1,
    "cpu_pct": 1,
    "rss_bytes": 1 << 17,
    "private_bytes": 1 << 17,
}
_LEAST_TICKS = 20_000  # in the run; times are sent as whole ticks


def has_timeline(profile: Profile) -> bool:
    timelines = [each.timeline for each in profile.devices]
    timelines += [each.timeline for each in profile.processes]
    return any(_known_readings(each) for each in timelines)


def timeline_data(
    profile: Profile, job: Job, lines: PageLines, stacks: PageStacks
) -> dict[str, object]:
    clocks: dict[tuple[float | None, ...], int] = {}  # most devices share theirs

    tick_s = 10.0 ** math.floor(math.log10(max(profile.elapsed_s or 1.0, 1e-6) / _LEAST_TICKS))

    def ticks(seconds: float) -> int:
        return round(seconds / tick_s)

    def series(timeline: dict[str, list[float | None]]) -> dict[str, object] | None:
        if not (names := _known_readings(timeline)):
            return None
        readings = {name: _in_units(timeline[name], _UNITS[name]) for name in names}
        return {"clock": clocks.setdefault(tuple(timeline["time_s"]), len(clocks)), **readings}

    moments = profile.moments
    return {
        "units": _UNITS,
        "tick_s": tick_s,
        "devices": [series(each.timeline) for each in profile.devices],
        "processes": [series(each.timeline) for each in profile.processes],
        "clocks": [[ticks(time_s or 0.0) for time_s in clock] for clock in clocks],
        "moments": {
            "start": [ticks(each.start_s) for each in moments],
            "length": [ticks(each.end_s) - ticks(each.start_s) for each in moments],
            "thread": [each.thread for each in moments],
            "stack": [stacks.number[each.stack] for each in moments],
            "line": [lines.index.get(job.charged_line(each.stack), -1) for each in moments],
            "cpu": [ticks(each.cpu_s) for each in moments],
            "wait": [ticks(each.wait_s) for each in moments],
        },
    }


def _known_readings(timeline: dict[str, list[float | None]]) -> list[str]:
    names = _UNITS if timeline.get("time_s") else ()
    return [name for name in names if any(each is not None for each in timeline.get(name, []))]


def _in_units(values: list[float | None], unit: float) -> list[int | None]:
    return [None if value is None else round(value / unit) for value in values]
