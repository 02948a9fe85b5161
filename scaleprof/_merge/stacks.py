"""One table of frames and stacks for all parts."""

import dataclasses
import os
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

from scaleprof._model import Frame, Profile, Stack, StackCost

_FRAME_FIELDS = [field.name for field in dataclasses.fields(Frame)]
_COST_FIELDS = [field.name for field in dataclasses.fields(StackCost)]

_FrameRow = tuple[Any, ...]
_Link = tuple[int, int | None]  # a frame and its caller's stack


class PackedStacks(NamedTuple):
    """The bulk of a profile as plain values, which pass between processes many times faster.

    It has only the frames and stacks that its packer meets for the first time. Their indexes go
    on from those that it has packed before.
    """

    packer: bytes
    frames: list[_FrameRow]
    stacks: list[_Link]
    cost_columns: dict[str, list[Any]]


class Packer:
    def __init__(self) -> None:
        self._name = os.urandom(8)
        self._frames: dict[_FrameRow, int] = {}
        self._stacks: dict[_Link, int] = {}

    def take_stacks(self, profile: Profile) -> PackedStacks:
        """Leaves the profile without them."""
        packed = PackedStacks(self._name, [], [], {})
        frames, stacks = [], list[int]()
        for row in map(attrgetter(*_FRAME_FIELDS), profile.frames):
            if (index := self._frames.get(row)) is None:
                index = self._frames[row] = len(self._frames)
                packed.frames.append(row)
            frames.append(index)
        for stack in profile.stacks:
            link = frames[stack.frame], None if stack.caller is None else stacks[stack.caller]
            if (index := self._stacks.get(link)) is None:
                index = self._stacks[link] = len(self._stacks)
                packed.stacks.append(link)
            stacks.append(index)
        for name in _COST_FIELDS:
            packed.cost_columns[name] = list(map(attrgetter(name), profile.stack_costs))
        packed.cost_columns["stack"] = [stacks[cost.stack] for cost in profile.stack_costs]
        profile.frames, profile.stacks, profile.stack_costs = [], [], []
        return packed


class StackPool:
    def __init__(self) -> None:
        self._frames: dict[_FrameRow, int] = {}
        self._stacks: dict[_Link, int] = {}
        self._indexes_by_packer: dict[bytes, tuple[list[int], list[int]]] = {}

    def add(self, packed: PackedStacks) -> list[StackCost]:
        """In each packer's order. Returns the costs, which now refer to the pool's stacks."""
        frames, stacks = self._indexes_by_packer.setdefault(packed.packer, ([], []))
        frames += [self._frames.setdefault(row, len(self._frames)) for row in packed.frames]
        for frame, caller in packed.stacks:
            link = frames[frame], None if caller is None else stacks[caller]
            stacks.append(self._stacks.setdefault(link, len(self._stacks)))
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
