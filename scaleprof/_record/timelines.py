"""Turns the processes' histories into the profile's timelines and moments."""

import functools
from collections.abc import Callable, Iterator

from scaleprof._model import Moment
from scaleprof._record.groups import Group, ThreadPlace
from scaleprof._record.history import FINEST_SLICE_S, MOST_SLICES, History

_MOMENTS_PER_SLICE = 2
_MOST_MOMENTS = 20_000
_FEWEST_MOMENT_SLICES = 10
_LEAST_MOMENT_SHARE = 0.1  # of the slice's first
_OTHER_THREADS_WAIT_WEIGHT = 0.2


def slice_count(elapsed_s: float) -> int:
    return max(1, min(MOST_SLICES // 2, int(elapsed_s / FINEST_SLICE_S)))


def timeline(history: History[ThreadPlace], elapsed_s: float) -> dict[str, list[float | None]]:
    count = slice_count(elapsed_s)
    slices = history.resliced(elapsed_s, count)
    if not slices:
        return {}
    columns: dict[str, list[float | None]] = {"time_s": [], "cpu_pct": [], "rss_bytes": []}
    private: list[float | None] = []
    read, last_read = None, max((i for i in slices if slices[i].rss_bytes), default=-1)
    for index in range(min(slices), max(slices) + 1):
        part = slices.get(index)
        if part and part.rss_bytes:
            read = part
        elif not part and index < last_read:  # between the lives of a shared entry
            read = None
        cpu_pct = round(100 * part.cpu_s * count / elapsed_s, 1) if part and part.has_cpu else None
        columns["time_s"].append(round((index + 1) * elapsed_s / count, 4))
        columns["cpu_pct"].append(cpu_pct)
        columns["rss_bytes"].append(read.rss_bytes if read else None)
        private.append(read.private_bytes if read else None)
    return {**columns, "private_bytes": private} if any(private) else columns


def moments(
    history: History[ThreadPlace],
    elapsed_s: float,
    process_count: int,
    indexes_of: Callable[[ThreadPlace], tuple[int, int]],
) -> Iterator[Moment]:
    """`indexes_of` gives a place's thread and stack in the profile."""
    affordable = max(_FEWEST_MOMENT_SLICES, _MOST_MOMENTS // (_MOMENTS_PER_SLICE * process_count))
    count = min(slice_count(elapsed_s), affordable)
    idle_frames = functools.cache(Group.idle_frames)
    for index, part in sorted(history.resliced(elapsed_s, count).items()):
        ranked = []
        for (group, node), (cpu_s, wait_s) in part.places.items():
            wait_s = 0.0 if node in idle_frames(group) else wait_s
            weight = 1.0 if group.is_main else _OTHER_THREADS_WAIT_WEIGHT / max(1, group.count)
            ranked.append((cpu_s + wait_s * weight, (group, node), cpu_s, wait_s))
        ranked.sort(key=lambda entry: -entry[0])
        for score, place, cpu_s, wait_s in ranked[:_MOMENTS_PER_SLICE]:
            if score > _LEAST_MOMENT_SHARE * ranked[0][0]:
                thread, stack = indexes_of(place)
                yield Moment(
                    start_s=round(index * elapsed_s / count, 4),
                    end_s=round((index + 1) * elapsed_s / count, 4),
                    thread=thread,
                    stack=stack,
                    cpu_s=round(cpu_s, 4),
                    wait_s=round(wait_s, 4),
                )
