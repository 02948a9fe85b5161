"""Notices another writer of a file, on this host or on one that shares the folder."""

import contextlib
import os
import stat
import sys
import time
import weakref
import zlib
from collections.abc import Iterator

_LONGEST_TURN_S = 2.0
_COMPARED_BYTES = 1 << 24


class Claim:
    """A file is ours to replace while it holds what we found there at first, or last wrote."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._known = _fingerprint(path)

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Yields whether the file is ours. Other writers wait until the block ends."""
        folder, name = os.path.split(self._path)
        # Ranks end at the same moment, and mkdir is atomic even where locks are not supported.
        marker = os.path.join(folder, f".scaleprof-{zlib.crc32(os.fsencode(name)):08x}.turn")
        deadline_s = time.monotonic() + _LONGEST_TURN_S  # its maker may have been killed
        with contextlib.suppress(OSError):
            while not _make_folder(marker) and time.monotonic() < deadline_s:
                time.sleep(0.005)
        try:
            yield _fingerprint(self._path) in (None, self._known) and not _is_held(self._path)
        finally:
            with contextlib.suppress(OSError):
                os.rmdir(marker)

    def note_written(self, data: bytes) -> None:
        self._known = len(data), zlib.crc32(data[:_COMPARED_BYTES])

    def hold(self) -> None:
        """For a file that grows in place, where a replacement would go unnoticed."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY)
            weakref.finalize(self, os.close, descriptor)
            _lock(descriptor, is_exclusive=True)


def _make_folder(path: str) -> bool:
    try:
        os.mkdir(path)
    except FileExistsError:
        return False
    return True


def _fingerprint(path: str) -> tuple[int, int] | None:
    """By content, since network and bucket file systems may change a file's number and times."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would block
            return None
        with open(path, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size  # read() allocates all that it is asked for
            return size, zlib.crc32(stream.read(min(size, _COMPARED_BYTES)))
    except OSError:
        return None


def _is_held(path: str) -> bool:
    try:
        if os.path.isfile(path):
            with open(path, "rb") as stream:
                _lock(stream.fileno(), is_exclusive=False)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _lock(descriptor: int, is_exclusive: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
