"""One table of frames and stacks for all parts."""

import dataclasses
import os
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

from scaleprof._model import Frame, Moment, Profile, Stack, StackCost

TABLES: dict[str, Any] = {
    "frames": Frame,
    "stacks": Stack,
    "stack_costs": StackCost,
    "moments": Moment,
}
_FRAME_FIELDS = [field.name for field in dataclasses.fields(Frame)]

Columns = dict[str, list[Any]]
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
    cost_columns: Columns
    moment_columns: Columns


class Packer:
    def __init__(self) -> None:
        self._name = os.urandom(8)
        self._frames: dict[_FrameRow, int] = {}
        self._stacks: dict[_Link, int] = {}

    def pack(self, tables: dict[str, Columns]) -> PackedStacks:
        packed = PackedStacks(
            self._name, [], [], dict(tables["stack_costs"]), dict(tables["moments"])
        )
        frames, stacks = [], list[int]()
        for row in zip(*(tables["frames"][name] for name in _FRAME_FIELDS), strict=True):
            if (index := self._frames.get(row)) is None:
                index = self._frames[row] = len(self._frames)
                packed.frames.append(row)
            frames.append(index)
        for frame, caller in zip(
            tables["stacks"]["frame"], tables["stacks"]["caller"], strict=True
        ):
            link = frames[frame], None if caller is None else stacks[caller]
            if (index := self._stacks.get(link)) is None:
                index = self._stacks[link] = len(self._stacks)
                packed.stacks.append(link)
            stacks.append(index)
        for columns in (packed.cost_columns, packed.moment_columns):
            columns["stack"] = [stacks[index] for index in columns["stack"]]
        return packed


def take_tables(profile: Profile) -> dict[str, Columns]:
    """Leaves the profile without them."""
    tables = {}
    for table, model in TABLES.items():
        names = [field.name for field in dataclasses.fields(model)]
        tables[table] = {
            name: list(map(attrgetter(name), getattr(profile, table))) for name in names
        }
        setattr(profile, table, [])
    return tables


class StackPool:
    def __init__(self) -> None:
        self._frames: dict[_FrameRow, int] = {}
        self._stacks: dict[_Link, int] = {}
        self._indexes_by_packer: dict[bytes, tuple[list[int], list[int]]] = {}

    def add(self, packed: PackedStacks) -> tuple[list[StackCost], Columns]:
        """In each packer's order. Returns the costs and moments, which refer to the pool now."""
        frames, stacks = self._indexes_by_packer.setdefault(packed.packer, ([], []))
        frames += [self._frames.setdefault(row, len(self._frames)) for row in packed.frames]
        for frame, caller in packed.stacks:
            link = frames[frame], None if caller is None else stacks[caller]
            stacks.append(self._stacks.setdefault(link, len(self._stacks)))
        columns, moments = (
            table | {"stack": [stacks[index] for index in table["stack"]]}
            for table in (packed.cost_columns, packed.moment_columns)
        )
        # A column at a time is several times faster than the constructor.
        costs = [object.__new__(StackCost) for _ in columns["stack"]]
        for name, column in columns.items():
            list(map(setattr, costs, repeat(name), column))
        return costs, moments

    def frames(self) -> list[Frame]:
        return [Frame(**dict(zip(_FRAME_FIELDS, row, strict=True))) for row in self._frames]

    def stacks(self) -> list[Stack]:
        return [Stack(frame=frame, caller=caller) for frame, caller in self._stacks]
