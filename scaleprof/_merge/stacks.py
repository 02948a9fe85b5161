"""One table of frames and stacks for all parts."""

import dataclasses
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

from scaleprof._model import Frame, Profile, Stack, StackCost

_FRAME_FIELDS = [field.name for field in dataclasses.fields(Frame)]
_COST_FIELDS = [field.name for field in dataclasses.fields(StackCost)]


class PackedStacks(NamedTuple):
    """The bulk of a profile as plain values, which pass between processes many times faster."""

    frames: list[tuple[Any, ...]]
    stack_frames: list[int]
    stack_callers: list[int | None]
    cost_columns: dict[str, list[Any]]


def take_stacks(profile: Profile) -> PackedStacks:
    """Leaves the profile without them."""
    packed = PackedStacks(
        list(map(attrgetter(*_FRAME_FIELDS), profile.frames)),
        [stack.frame for stack in profile.stacks],
        [stack.caller for stack in profile.stacks],
        {name: list(map(attrgetter(name), profile.stack_costs)) for name in _COST_FIELDS},
    )
    profile.frames, profile.stacks, profile.stack_costs = [], [], []
    return packed


class StackPool:
    def __init__(self) -> None:
        self._frames: dict[tuple[Any, ...], int] = {}
        self._stacks: dict[tuple[int, int | None], int] = {}

    def add(self, packed: PackedStacks) -> list[StackCost]:
        """Returns the costs, which now refer to the pool's stacks."""
        all_frames, all_stacks = self._frames, self._stacks
        frames = [all_frames.setdefault(frame, len(all_frames)) for frame in packed.frames]
        stacks: list[int] = []
        for frame, caller in zip(packed.stack_frames, packed.stack_callers, strict=True):
            link = frames[frame], None if caller is None else stacks[caller]
            stacks.append(all_stacks.setdefault(link, len(all_stacks)))
        columns = dict(packed.cost_columns)
        columns["stack"] = [stacks[index] for index in columns["stack"]]
        # A column at a time is several times faster than the constructor.
        costs = [object.__new__(StackCost) for _ in columns["stack"]]
        for name, column in columns.items():
            list(map(setattr, costs, repeat(name), column))
        return costs

    def frames(self) -> list[Frame]:
        return [Frame(**dict(zip(_FRAME_FIELDS, row, strict=True))) for row in self._frames]

    def stacks(self) -> list[Stack]:
        return [Stack(frame=frame, caller=caller) for frame, caller in self._stacks]
