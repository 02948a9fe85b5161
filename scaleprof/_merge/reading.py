"""Reads many profiles on several cores, since parsing them is most of a merge."""

import contextlib
import os
from collections.abc import Generator, Sequence
from itertools import repeat

from scaleprof._merge.forks import Fork, usable_cores
from scaleprof._merge.quick_load import quick_load
from scaleprof._merge.stacks import PackedStacks, Packer, take_tables
from scaleprof._merge.watches import compact_timeline
from scaleprof._model import Profile
from scaleprof._profile_json import load_profile

_Loaded = tuple[Profile, PackedStacks]

_LEAST_BYTES_PER_READER = 4 << 20
_MOST_READERS = 4  # more would only wait for the merging


def load_profiles(paths: Sequence[str]) -> Generator[_Loaded, None, None]:
    """In order. For a process with one thread. Raises UsageError as load_profile does."""
    count, packer = _reader_count(paths), Packer()
    with contextlib.ExitStack() as ending:
        shares = (map(_load, paths[first::count], repeat(Packer())) for first in range(count))
        readers = [ending.enter_context(contextlib.closing(Fork(share))) for share in shares]
        for index, path in enumerate(paths):
            loaded = readers[index % count].next() if readers else None
            yield loaded or _load(path, packer)


def _load(path: str, packer: Packer) -> _Loaded:
    if os.path.isfile(path) and (loaded := quick_load(path)):  # a pipe is read only once
        profile, tables = loaded
    else:
        profile = load_profile(path)
        tables = take_tables(profile)
    for device in profile.devices:
        compact_timeline(device.timeline)
    return profile, packer.pack(tables)


def _reader_count(paths: Sequence[str]) -> int:
    if not all(map(os.path.isfile, paths)):
        return 0
    worthwhile = sum(map(os.path.getsize, paths)) // _LEAST_BYTES_PER_READER
    count = min(usable_cores(), len(paths), worthwhile, _MOST_READERS)
    return count if count > 1 else 0
