"""What each process did when, on the common clock and within a bound for the whole job."""

from collections import defaultdict
from collections.abc import Iterable
from heapq import nlargest
from itertools import chain, groupby
from operator import itemgetter

from scaleprof._merge.parts import Part
from scaleprof._model import Moment, ThreadGroup

MOST_MOMENTS = 30_000  # beyond this, the slices of time get longer
_LEAST_PER_PROCESS = 10
_STACKS_PER_SLICE = 2

Row = tuple[float, float, int, int, float, float]
_FIELDS = ("start_s", "end_s", "thread", "stack", "cpu_s", "wait_s")


def _rows(part: Part) -> Iterable[Row]:
    columns, offset_s = part.moments, part.offset_s
    shifted = columns | {
        "start_s": [offset_s + start_s for start_s in columns["start_s"]],
        "end_s": [offset_s + end_s for end_s in columns["end_s"]],
        "thread": [part.threads[thread] for thread in columns["thread"]],
    }
    return zip(*(shifted[name] for name in _FIELDS), strict=True)


def join_moments(parts: list[Part], threads: list[ThreadGroup]) -> list[Moment]:
    by_process: defaultdict[int, list[Row]] = defaultdict(list)
    for thread, run in groupby(chain.from_iterable(map(_rows, parts)), key=itemgetter(2)):
        by_process[threads[thread].process] += run
    most = sum(map(len, by_process.values()))
    if most > MOST_MOMENTS:
        most = max(_LEAST_PER_PROCESS, MOST_MOMENTS // len(by_process))
    moments = []
    for _, own in sorted(by_process.items()):
        own.sort(key=itemgetter(0))
        moments += [
            Moment(start_s=start, end_s=end, thread=thread, stack=stack, cpu_s=cpu, wait_s=wait)
            for start, end, thread, stack, cpu, wait in (
                own if len(own) <= most else _thinned(own, most)
            )
        ]
    return moments


def _thinned(rows: list[Row], most: int) -> list[Row]:
    """Joins neighbouring slices, and keeps the stacks with the most time in each."""
    slices = [list(run) for _, run in groupby(rows, key=itemgetter(0))]
    width = -(-len(slices) // (most // _STACKS_PER_SLICE))
    thinned = []
    for first in range(0, len(slices), width):
        joined = slices[first : first + width]
        seconds: dict[tuple[int, int], tuple[float, float]] = {}
        for run in joined:
            for _, _, thread, stack, cpu_s, wait_s in run:
                before = seconds.get((thread, stack), (0.0, 0.0))
                seconds[thread, stack] = before[0] + cpu_s, before[1] + wait_s
        span = joined[0][0][0], max(row[1] for row in joined[-1])
        longest = nlargest(_STACKS_PER_SLICE, seconds.items(), key=lambda item: sum(item[1]))
        thinned += [(*span, *place, *amounts) for place, amounts in longest]
    return thinned
