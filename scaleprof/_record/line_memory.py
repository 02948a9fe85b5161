"""The lines' memory figures, from resident memory and from tracked allocations together."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection

from scaleprof._activity import LineKey
from scaleprof._model import Cost, Line
from scaleprof._record.groups import ThreadPlace
from scaleprof._record.growth import Growth
from scaleprof._record.heap import Heap, Tracked

_LEAST_UNTRACKED_BYTES = 8 << 20
# Growth is placed by samples, so some of each line's lands on the lines around it.
_LEAST_SHARE_OF_UNTRACKED, _LEAST_SHARE_OF_TRACKED = 0.05, 0.5
_LEAST_HELD_BYTES = 1 << 20

_ONLY_A_WAIT = re.compile(
    r"""\s*
    ((if|elif|else|for|while)\b ([^()]|range\([^()]*\)|\.is_\w+\(\))* :\s*)?
    (await\s+)? ([\w\[\]]+\.)*
    (_?(sleep|wait|acquire|pause)\(([^;\#]*\))? | join\((timeout\s*=[^;\#]*|[\d.]*)\))
    \s*(\#.*)?""",
    re.VERBOSE,
)
_LONGEST_WAIT_LINE = 300


def only_waits(place: ThreadPlace) -> bool:
    """Whether the line does nothing but sleep or wait. Going to sleep takes CPU time too."""
    return _is_only_a_wait(place[1].source)


@functools.lru_cache(maxsize=4096)
def _is_only_a_wait(source: str) -> bool:
    return len(source) <= _LONGEST_WAIT_LINE and bool(_ONLY_A_WAIT.fullmatch(source))


def settle_memory(growth: Growth[ThreadPlace], heap: Heap) -> None:
    """Brings one process's costs up to date."""
    heap.settle()
    rising = growth.rising_bytes()
    grown: defaultdict[LineKey, list[Cost]] = defaultdict(list)
    for place, growth_bytes in growth.private.bytes_by_place.items():
        if place:
            group, node = place
            cost = group.costs[node]
            cost.memory_growth_bytes, cost.memory_rising_bytes = growth_bytes, rising.get(place)
            cost.memory_untracked_bytes = None
            grown[node.charged_line].append(cost)
    for place, mapped_bytes in growth.mapped.bytes_by_place.items():
        if place:
            place[0].costs[place[1]].mapped_growth_bytes = mapped_bytes
    if (tracked := heap.tracked()) is None:
        return
    gains = {
        line: sum(max(cost.memory_growth_bytes or 0, cost.memory_rising_bytes or 0) for cost in of)
        for line, of in grown.items()
        if line not in heap.importing_lines  # a library's own variables are no allocations
    }
    for line, untracked_bytes in untracked(gains, tracked).items():
        costs = grown[line]
        max(
            costs, key=lambda c: c.memory_growth_bytes or 0
        ).memory_untracked_bytes = untracked_bytes
        heap.withhold_peak(line)


def untracked(gains: dict[LineKey, int], tracked: dict[LineKey, Tracked]) -> dict[LineKey, int]:
    """The part of each line's gain in resident memory that no tracked allocation accounts for.

    A line that keeps what it allocates may get the pages that another has freed, and it is then
    the other that needs fresh ones. So what lines keep beyond their own gain accounts for the
    gains of others, first of those that free the most.
    """
    nothing = Tracked()
    spare = sum(max(0.0, own.kept_bytes - gains.get(line, 0)) for line, own in tracked.items())
    found = {}
    for line in sorted(gains, key=lambda line: -tracked.get(line, nothing).freed_bytes):
        most_bytes = tracked.get(line, nothing).most_bytes
        excess = max(0.0, gains[line] - most_bytes)
        reused = min(excess, spare)
        spare -= reused
        if excess - reused >= _LEAST_SHARE_OF_TRACKED * most_bytes:
            found[line] = round(excess - reused)
    least_bytes = max(_LEAST_UNTRACKED_BYTES, _LEAST_SHARE_OF_UNTRACKED * sum(found.values()))
    return {line: amount for line, amount in found.items() if amount >= least_bytes}


def fill_in_peaks(lines: Collection[Line]) -> None:
    """With `--memory`, a line that holds nothing has 0, unless it may hold untracked memory."""
    has_untracked = any(line.memory_untracked_bytes for line in lines)
    for line in lines:
        held_bytes = line.memory_at_peak_bytes or 0
        # An untracked allocator also hands out pages that it has already, with no growth to show.
        is_suspect = has_untracked or (line.memory_growth_bytes or 0) >= _LEAST_UNTRACKED_BYTES
        may_hold_more = (
            is_suspect
            and held_bytes < _LEAST_HELD_BYTES
            and line.python_s < line.cpu_s / 2
            and not line.is_mostly_import
            and not _is_only_a_wait(line.source or "")
        )
        is_unknown = line.memory_untracked_bytes or may_hold_more
        line.memory_at_peak_bytes = None if is_unknown else held_bytes
