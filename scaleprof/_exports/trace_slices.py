"""Lays out what a thread mostly ran in each slice of time as a flame chart."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from scaleprof._exports.call_paths import Path
from scaleprof._model import Frame, Moment

WAITING = -1  # in a path, the frame that holds time off the CPU

# Sampled times are not exact, and a gap would cut every frame of the stack in two.
_FULL_SHARE = 0.9


@dataclass(slots=True)
class Box:
    frame: int
    start_us: int
    end_us: int


def microseconds(seconds: float) -> int:
    """Whole ones, since a rounding error could make a frame outlast its caller."""
    return round(seconds * 1e6)


def outline(path: Path, frames: list[Frame]) -> Path:
    """Of each run of library frames, only the first and the last."""
    own = [True, *(frames[frame].is_user_code for frame in path), True]
    return tuple(frame for index, frame in enumerate(path) if any(own[index : index + 3]))


def flame_chart(moments: list[Moment], path_of: Callable[[int], Path]) -> list[Box]:
    """For one thread's moments. Boxes nest, and each comes before those inside it."""
    boxes: list[Box] = []
    stack: list[Box] = []
    for path, start_us, end_us in _pieces(moments, path_of):
        depth = 0
        for box, frame in zip(stack, path, strict=False):
            if box.frame != frame or box.end_us != start_us:
                break
            box.end_us = end_us
            depth += 1
        stack[depth:] = [Box(frame, start_us, end_us) for frame in path[depth:]]
        boxes += stack[depth:]
    return boxes


def _pieces(
    moments: list[Moment], path_of: Callable[[int], Path]
) -> Iterator[tuple[Path, int, int]]:
    """A slice's stacks side by side, as wide as their time. Their true order is not known."""
    slices: defaultdict[tuple[float, float], list[tuple[Path, float]]] = defaultdict(list)
    for moment in moments:
        path = path_of(moment.stack)
        parts = [(path, moment.cpu_s), ((*path, WAITING), moment.wait_s)]
        slices[moment.start_s, moment.end_s] += [part for part in parts if part[1] > 0]
    reached_us, last = 0, None
    for (start_s, end_s), parts in sorted(slices.items()):
        from_us = reached_us = max(reached_us, microseconds(start_s))
        room_us, total_s = microseconds(end_s) - from_us, sum(seconds for _, seconds in parts)
        if room_us <= 0 or not parts:
            continue
        # Threads that share an entry can have more time than the slice has room.
        width_us = room_us if total_s * 1e6 >= _FULL_SHARE * room_us else total_s * 1e6
        done_s = 0.0
        for path, seconds in sorted(parts, key=lambda part: (part[0] != last, part[0])):
            done_s += seconds
            until_us = from_us + round(width_us * (done_s / total_s))
            if until_us > reached_us:
                yield path, reached_us, until_us
                reached_us, last = until_us, path
