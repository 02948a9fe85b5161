"""One table of frames and stacks for all parts."""

import dataclasses
import os
from collections.abc import Iterable
from itertools import islice, repeat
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
_Indexes = tuple[list[int], list[int]]  # the new one of each frame, and of each stack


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


class _Numbering:
    """Gives each distinct frame and stack the next free index."""

    def __init__(self) -> None:
        self._frames: dict[_FrameRow, int] = {}
        self._stacks: dict[_Link, int] = {}

    def _enter(
        self, rows: Iterable[_FrameRow], links: Iterable[_Link], indexes: _Indexes
    ) -> _Indexes:
        """Adds to `indexes`, to which the links refer."""
        frames, stacks = indexes
        known_frames, known_stacks = self._frames, self._stacks
        frames += [known_frames.setdefault(row, len(known_frames)) for row in rows]
        for frame, caller in links:
            link = frames[frame], None if caller is None else stacks[caller]
            stacks.append(known_stacks.setdefault(link, len(known_stacks)))
        return indexes


class Packer(_Numbering):
    def __init__(self) -> None:
        super().__init__()
        self._name = os.urandom(8)

    def pack(self, tables: dict[str, Columns]) -> PackedStacks:
        frame_count, stack_count = len(self._frames), len(self._stacks)
        rows = zip(*(tables["frames"][name] for name in _FRAME_FIELDS), strict=True)
        links = zip(tables["stacks"]["frame"], tables["stacks"]["caller"], strict=True)
        _, stacks = self._enter(rows, links, ([], []))
        return PackedStacks(
            self._name,
            _keys_from(frame_count, self._frames),
            _keys_from(stack_count, self._stacks),
            _renumbered(tables["stack_costs"], stacks),
            _renumbered(tables["moments"], stacks),
        )


def _keys_from(start: int, known: dict[Any, int]) -> list[Any]:
    """Without a walk over the many before them."""
    return list(islice(reversed(known), len(known) - start))[::-1]


def _renumbered(table: Columns, stacks: list[int]) -> Columns:
    return table | {"stack": [stacks[index] for index in table["stack"]]}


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


class StackPool(_Numbering):
    def __init__(self) -> None:
        super().__init__()
        self._indexes_by_packer: dict[bytes, _Indexes] = {}

    def add(self, packed: PackedStacks, renamed: dict[str, str]) -> tuple[list[StackCost], Columns]:
        """In each packer's order. Returns the costs and moments, which refer to the pool now.

        `renamed` has new names for some of this part's files.
        """
        indexes = self._indexes_by_packer.setdefault(packed.packer, ([], []))
        _, stacks = self._enter(packed.frames, packed.stacks, indexes)
        if renamed:
            used = {*packed.cost_columns["stack"], *packed.moment_columns["stack"]}
            copies = self._copies({stacks[index] for index in used}, renamed)
            stacks = [copies.get(stack, stack) for stack in stacks]
        columns = _renumbered(packed.cost_columns, stacks)
        # A column at a time is several times faster than the constructor.
        costs = [object.__new__(StackCost) for _ in columns["stack"]]
        for name, column in columns.items():
            list(map(setattr, costs, repeat(name), column))
        return costs, _renumbered(packed.moment_columns, stacks)

    def _copies(self, leaves: set[int], renamed: dict[str, str]) -> dict[int, int]:
        """For these stacks and their callers: the same stack, with its files renamed."""
        rows, links = list(self._frames), list(self._stacks)
        needed = set()
        for leaf in leaves:
            stack: int | None = leaf
            while stack is not None and stack not in needed:
                needed.add(stack)
                stack = links[stack][1]
        copies: dict[int, int] = {}
        for stack in sorted(needed):  # callers first
            frame, caller = links[stack]
            file, *rest = rows[frame]
            frame = self._frames.setdefault((renamed.get(file, file), *rest), len(self._frames))
            link = frame, None if caller is None else copies[caller]
            copies[stack] = self._stacks.setdefault(link, len(self._stacks))
        return copies

    def frames(self) -> list[Frame]:
        return [Frame(**dict(zip(_FRAME_FIELDS, row, strict=True))) for row in self._frames]

    def stacks(self) -> list[Stack]:
        return [Stack(frame=frame, caller=caller) for frame, caller in self._stacks]
