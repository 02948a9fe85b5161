"""Processes whose resident memory keeps growing. To load a data set once is not that."""

from bisect import bisect
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._findings.memory_keepers import keepers_instead_of
from scaleprof._findings.naming import place_name
from scaleprof._job import Job, process_name, role_of
from scaleprof._model import Cost, Finding, Moment, Process, Profile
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
# A compiler or an archiver grows for as long as it works, and its memory goes with it.
_SHORTEST_UNSAMPLED_LIFE_S = 60.0
_LEAST_UNSAMPLED_LIFE_SHARE = 0.5
_MOST_KEEPERS = 2


class _Climb(NamedTuple):
    from_bytes: int
    to_bytes: int
    seconds: float

    @property
    def gained_bytes(self) -> int:
        return self.to_bytes - self.from_bytes


def growing_processes(job: Job, piles: list[Finding]) -> list[Finding]:
    """One for each role, largest first. `piles` are the findings of `--memory` about lines."""
    by_role: defaultdict[str, dict[int, _Climb]] = defaultdict(dict)
    imports = _moments_of_imports(job)
    for index, process in enumerate(job.profile.processes):
        is_judged = process.count == 1 and (process.profiled or _is_lasting(process, job.profile))
        if is_judged and (climb := _climb(_course(process, imports[index]))):
            by_role[role_of(process)][index] = climb
    ranked = sorted(by_role.values(), key=lambda of: -sum(c.gained_bytes for c in of.values()))
    return [finding for climbs in ranked if (finding := _finding(job, climbs, piles))]


def _is_lasting(process: Process, profile: Profile) -> bool:
    """Under `monitor` no process is sampled, and each is the user's own concern."""
    times_s = [time_s for time_s in process.timeline.get("time_s", []) if time_s]
    least_s = _LEAST_UNSAMPLED_LIFE_SHARE * (profile.elapsed_s or 0.0)
    life_s = times_s[-1] - times_s[0] if times_s else 0.0
    return not profile.sampled_lines or life_s >= max(_SHORTEST_UNSAMPLED_LIFE_S, least_s)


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


def _finding(job: Job, climbs: dict[int, _Climb], piles: list[Finding]) -> Finding | None:
    """None if it is no leak after all, or if the findings of `--memory` say it all."""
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
    costs, named = job.by_line(job.threads_of[worst]), {(pile.file, pile.line) for pile in piles}
    rising = {
        line: cost.memory_rising_bytes
        for line, cost in costs.items()
        if cost.memory_rising_bytes and not cost.is_mostly_import
    }
    untracked = {
        line: untracked_bytes
        for line in rising
        if (untracked_bytes := costs[line].memory_untracked_bytes)
    }
    if any(_is_one_temporary(costs[line], climb) for line in rising):
        return None
    piled_bytes = sum(costs[line].memory_piled_bytes or 0 for line in costs if line in named)
    if sum(untracked.values()) < _LEAST_GROWTH_BYTES and piled_bytes >= climb.gained_bytes / 2:
        return None
    suspects = untracked or {line: gain for line, gain in rising.items() if line not in named}
    if suspects:
        _name_line(finding, profile, max(suspects, key=suspects.__getitem__))
    if untracked:
        finding.text += (
            f" {size(sum(untracked.values()))} came from an allocator that --memory cannot follow,"
            " such as Arrow's or Polars's. Look for what holds on to the results."
        )
    elif _follows_allocations(profile):
        finding.text += (
            f" No {'other ' if piled_bytes else ''}line's allocations pile up, so look at arrays"
            " that are still being filled, fragmentation and libraries with allocators of their"
            " own."
        )
    elif profile.processes[worst].profiled:
        finding.text += " Run with --memory to name the line that allocates it."
    return finding


def _is_one_temporary(cost: Cost, climb: _Climb) -> bool:
    """Whether the line did little but fault the pages in, and then gave them back itself."""
    risen_bytes = cost.memory_rising_bytes or 0
    is_freed = (cost.memory_growth_bytes or 0) < risen_bytes / 4
    return is_freed and risen_bytes >= climb.gained_bytes / 2 and cost.system_s > cost.cpu_s / 2


def _name_line(finding: Finding, profile: Profile, line: LineKey) -> None:
    if keepers := keepers_instead_of(profile, line)[:_MOST_KEEPERS]:
        finding.text += (
            " Which line is to blame is unknown, since freed memory is reused by other lines."
            f" Objects are stored on {' and '.join(place_name(profile, *at) for at in keepers)}."
        )
    else:
        finding.file, finding.line = line
        finding.text += f" It grew most while {place_name(profile, *line)} ran."


def _follows_allocations(profile: Profile) -> bool:
    return any(line.memory_at_peak_bytes is not None for line in profile.lines)
