"""Reads many profiles on several cores, since parsing them is most of a merge."""

import contextlib
import os
import pickle
import sys
from collections.abc import Generator, Sequence
from typing import BinaryIO

from scaleprof._merge.quick_load import quick_load
from scaleprof._merge.stacks import PackedStacks, Packer, take_tables
from scaleprof._merge.watches import compact_timeline
from scaleprof._model import Profile
from scaleprof._profile_json import load_profile

_Loaded = tuple[Profile, PackedStacks]

_LEAST_BYTES_PER_READER = 4 << 20
_MOST_READERS = 4  # more would only wait for the merging
_PIPE_BYTES = 1 << 20  # so that a reader can go on to its next file


def load_profiles(paths: Sequence[str]) -> Generator[_Loaded, None, None]:
    """In order. For a process with one thread. Raises UsageError as load_profile does."""
    count, packer = _reader_count(paths), Packer()
    readers: list[tuple[int, BinaryIO]] = []
    try:
        with contextlib.suppress(OSError):
            for number in range(count):
                readers.append(_start_reader(paths[number::count], readers))
        for index, path in enumerate(paths):
            loaded = None
            if count and index % count < len(readers):
                # A reader ends at any fault. Reading the file here then tells what is wrong.
                with contextlib.suppress(EOFError, pickle.UnpicklingError):
                    loaded = pickle.load(readers[index % count][1])
            yield loaded or _load(path, packer)
    finally:
        for pid, pipe in readers:
            pipe.close()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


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
    if sys.platform != "linux" or not all(map(os.path.isfile, paths)):
        return 0
    worthwhile = sum(map(os.path.getsize, paths)) // _LEAST_BYTES_PER_READER
    count = min(len(os.sched_getaffinity(0)), len(paths), worthwhile, _MOST_READERS)
    return count if count > 1 else 0


def _start_reader(paths: Sequence[str], others: list[tuple[int, BinaryIO]]) -> tuple[int, BinaryIO]:
    import fcntl

    read_end, write_end = os.pipe()
    with open(write_end, "wb") as results:
        with contextlib.suppress(OSError):
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        if pid := os.fork():
            return pid, open(read_end, "rb")
        try:
            # With no other read end open, it ends as soon as nobody wants its results.
            for descriptor in (read_end, *(pipe.fileno() for _, pipe in others)):
                os.close(descriptor)
            packer = Packer()
            for path in paths:
                pickle.dump(_load(path, packer), results, pickle.HIGHEST_PROTOCOL)
                results.flush()
        finally:
            os._exit(0)
