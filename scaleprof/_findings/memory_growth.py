"""Processes whose resident memory keeps growing. To load a data set once is not that."""

from bisect import bisect
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

from scaleprof._findings.naming import place_name
from scaleprof._job import Job, process_name, role_of
from scaleprof._model import Finding, Moment, Process
from scaleprof._reports.figures import size

_FEWEST_SLICES = 20
_SHORTEST_LIFE_S = 1.0
_LEAST_GROWTH_BYTES = 24 << 20
_LEAST_GROWTH_SHARE = 0.03
_WARM_UP_SHARE = 0.25
# At its exit a process frees all, which says nothing of the time before.
_LONGEST_EXIT_SHARE = 0.25
_LEVELS = 8
_LONGEST_PAUSE_SHARE = 0.4  # of the time after the warm-up
_LAST_PAUSE_OVER_OTHERS = 1.5
_LEAST_LATE_SHARE = 0.25  # of the growth comes in the second half
_SETTLED_SLICES = 3


class _Climb(NamedTuple):
    from_bytes: int
    to_bytes: int
    seconds: float

    @property
    def gained_bytes(self) -> int:
        return self.to_bytes - self.from_bytes


def growing_processes(job: Job) -> list[Finding]:
    """One for each role, largest first."""
    by_role: defaultdict[str, dict[int, _Climb]] = defaultdict(dict)
    imports = _moments_of_imports(job)
    for index, process in enumerate(job.profile.processes):
        if process.count == 1 and (climb := _climb(_course(process, imports[index]))):
            by_role[role_of(process)][index] = climb
    ranked = sorted(by_role.values(), key=lambda of: -sum(c.gained_bytes for c in of.values()))
    return [_finding(job, climbs) for climbs in ranked]


def _moments_of_imports(job: Job) -> defaultdict[int, list[Moment]]:
    """By process."""
    profile = job.profile
    importing = {(line.file, line.line) for line in profile.lines if line.is_mostly_import}
    moments: defaultdict[int, list[Moment]] = defaultdict(list)
    for moment in profile.moments:
        if job.charged_line(moment.stack) in importing:
            moments[profile.threads[moment.thread].process].append(moment)
    return moments


def _course(process: Process, imports: list[Moment]) -> list[tuple[float, int]]:
    """Seconds and bytes, as if all imports had been done before the start."""
    timeline = process.timeline
    # To read through a mapped data set raises the resident size too, and harms nothing.
    columns = (
        timeline.get("time_s", []),
        timeline.get("private_bytes", timeline.get("rss_bytes", [])),
    )
    points = [(at_s, int(rss)) for at_s, rss in zip(*columns, strict=False) if at_s and rss]
    middles_s = [(before[0] + after[0]) / 2 for before, after in pairwise(points)]
    skipped = {
        index
        for moment in imports
        for index in range(bisect(middles_s, moment.start_s), bisect(middles_s, moment.end_s))
    }
    course, skipped_s, skipped_bytes = points[-1:], 0.0, 0
    for index in reversed(range(len(middles_s))):
        (from_s, from_bytes), (to_s, to_bytes) = points[index : index + 2]
        if index in skipped:
            skipped_s += to_s - from_s
            skipped_bytes += to_bytes - from_bytes
        else:
            course.append((from_s + skipped_s, max(1, from_bytes + skipped_bytes)))
    return course[::-1]


def _climb(points: list[tuple[float, int]]) -> _Climb | None:
    if len(points) < _FEWEST_SLICES:
        return None
    highest = max(rss for _, rss in points)
    end = max(index for index, (_, rss) in enumerate(points) if rss >= 0.97 * highest) + 1
    if end < (1 - _LONGEST_EXIT_SHARE) * len(points):
        end = len(points) - 1
    if points[end - 1][0] - points[0][0] < _SHORTEST_LIFE_S:
        return None
    points = points[int(_WARM_UP_SHARE * end) : end]
    # What is never given back. The last few slices may hold a temporary that still would be.
    floors = list(accumulate((rss for _, rss in reversed(points)), min))[::-1]
    floors = floors[: 1 - _SETTLED_SLICES]
    climb = _Climb(floors[0], floors[-1], points[len(floors) - 1][0] - points[0][0])
    is_large = climb.gained_bytes >= max(_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE * floors[0])
    return climb if is_large and _never_levels_off(floors) else None


def _never_levels_off(floors: list[int]) -> bool:
    step = (floors[-1] - floors[0]) / _LEVELS
    levels = (floors[0] + step * (number - 0.25) for number in range(1, _LEVELS + 1))
    reached = [next(i for i, floor in enumerate(floors) if floor >= level) for level in levels]
    *pauses, last_pause = (b - a for a, b in pairwise([0, *reached, len(floors) - 1]))
    is_steady = max(pauses) <= _LONGEST_PAUSE_SHARE * len(floors)
    keeps_pace = floors[-1] - floors[len(floors) // 2] >= _LEAST_LATE_SHARE * _LEVELS * step
    return is_steady and keeps_pace and last_pause <= _LAST_PAUSE_OVER_OTHERS * max(pauses)


def _finding(job: Job, climbs: dict[int, _Climb]) -> Finding:
    profile = job.profile
    worst = max(climbs, key=lambda index: climbs[index].gained_bytes)
    climb, name = climbs[worst], process_name([profile.processes[index] for index in climbs])
    text = (
        f"The memory of {'the main process' if name == 'main' else name} keeps growing: "
        f"from {size(climb.from_bytes)} to {size(climb.to_bytes)}"
        f"{' in one of them' if len(climbs) > 1 else ''}, "
        f"at {size(round(60 * climb.gained_bytes / climb.seconds))} a minute."
    )
    finding = Finding(kind="memory_growth", text=text)
    if any(line.memory_at_peak_bytes is not None for line in profile.lines):
        finding.text += (
            " No line's allocations pile up, so look at arrays that are still being filled,"
            " fragmentation and libraries with allocators of their own."
        )
        return finding
    grown = {
        line: cost.memory_growth_bytes
        for line, cost in job.by_line(job.threads_of[worst]).items()
        if (cost.memory_growth_bytes or 0) > 0 and not cost.is_mostly_import
    }
    if grown:
        finding.file, finding.line = line = max(grown, key=lambda line: grown[line] or 0)
        finding.text += f" It grew most while {place_name(profile, *line)} ran."
    finding.text += " Run with --memory to name the line that allocates it."
    return finding
